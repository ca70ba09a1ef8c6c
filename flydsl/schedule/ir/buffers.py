"""Tensors in global memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from flydsl.dtypes import DType
from flydsl.sizes import Extent, at, lower_bound, magnitude, upper_bound

ALLOCATION_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Buffer:
    """Strides count elements. The runtime aligns everything but inputs to `ALLOCATION_ALIGNMENT` bytes."""

    name: str
    role: Literal["input", "literal", "output", "temporary"]
    dtype: DType
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    alignment: int = ALLOCATION_ALIGNMENT
    data: Any = field(default=None, repr=False)  # a literal's row-major NumPy array

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """The bytes of its distinct elements, at the most."""
        axes = zip(self.shape, self.strides, strict=True)
        return (
            math.prod(upper_bound(n) if stride else min(upper_bound(n), 1) for n, stride in axes) * self.dtype.itemsize
        )

    @cached_property
    def origin(self) -> Extent:
        """How far element 0 lies above the lowest element, which only negative strides make more than 0."""
        return sum((1 - extent) * min(stride, 0) for extent, stride in zip(self.shape, self.strides, strict=True))

    @property
    def largest(self) -> Buffer:
        """A static buffer that reaches at least as far as this one can."""
        strides = tuple(
            upper_bound(stride) if upper_bound(stride) > 0 else lower_bound(stride) for stride in self.strides
        )
        return replace(self, shape=tuple(map(upper_bound, self.shape)), strides=strides)

    def at(self, values: Mapping[str, int]) -> Buffer:
        """With these values for the symbols of its dynamic sizes."""
        return replace(self, shape=at(self.shape, values), strides=at(self.strides, values))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def slowest_first(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes in the order of their places in memory. Axes that do not move keep their own places."""
    moving = iter(sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda a: -magnitude(strides[a])))
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


def dense(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps, for axes that run from slowest to fastest in `order`."""
    strides = row_major([shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))
