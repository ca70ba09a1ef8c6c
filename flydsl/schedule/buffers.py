"""Tensors in global memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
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

    @property
    def nbytes(self) -> int:
        """The bytes of its distinct elements."""
        distinct = (extent if stride else min(extent, 1) for extent, stride in zip(self.shape, self.strides, strict=True))
        return math.prod(distinct) * self.dtype.itemsize


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
