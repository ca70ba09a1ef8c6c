"""Lengths that may be known only at run time, with what is known of them beforehand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Extent:
    """`value` lies between `least` and `most`, and is a multiple of `multiple`. Where blocks take one, an int does."""

    value: Any
    least: int
    most: int
    multiple: int = 1

    @staticmethod
    def of(length: int | Extent) -> Extent:
        return length if isinstance(length, Extent) else Extent(length, length, length, length)

    @property
    def is_static(self) -> bool:
        return isinstance(self.value, int)

    @property
    def plain(self) -> int | Extent:
        """The int that it stands for, if it is static."""
        return self.value if self.is_static else self

    def to(self, dtype: Any) -> Any:
        """Its value in an integer type. A static one stays an int."""
        return self.value if self.is_static else self.value.to(dtype)

    def __mul__(self, other: int | Extent) -> Extent:
        a, b = self, Extent.of(other)
        return Extent(a.value * b.value, a.least * b.least, a.most * b.most, a.multiple * b.multiple)

    def is_ragged(self, size: int) -> bool:
        """Whether the last piece of this size may be partly empty."""
        return self.multiple % size != 0

    def pieces(self, size: int) -> Extent:
        """How many pieces of this size cover it."""
        value, least, most = ((n + (size - 1)) // size for n in (self.value, self.least, self.most))
        multiple = 1 if self.is_ragged(size) else self.multiple // size
        return Extent.of(most) if least == most else Extent(value, least, most, multiple)
