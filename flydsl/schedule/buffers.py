"""Tensors in global memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from flydsl.dtypes import DType

ALLOCATION_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Buffer:
    """Strides count elements. The runtime aligns everything but inputs to `ALLOCATION_ALIGNMENT` bytes."""

    name: str
    role: Literal["input", "literal", "output", "temporary"]
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = ALLOCATION_ALIGNMENT
    data: Any = field(default=None, repr=False)  # a literal's row-major NumPy array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """The bytes of its distinct elements."""
        axes = zip(self.shape, self.strides, strict=True)
        return math.prod(extent if stride else min(extent, 1) for extent, stride in axes) * self.dtype.itemsize

    @cached_property
    def origin(self) -> int:
        """How far element 0 lies above the lowest element, which only negative strides make more than 0."""
        return sum((1 - extent) * min(stride, 0) for extent, stride in zip(self.shape, self.strides, strict=True))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def slowest_first(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes in the order of their places in memory. Axes that do not move keep their own places."""
    moving = iter(sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda a: -abs(strides[a])))
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


def dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps, for axes that run from slowest to fastest in `order`."""
    strides = row_major([shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))
