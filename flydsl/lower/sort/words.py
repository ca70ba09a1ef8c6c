"""Packs an element's key and its index into one unsigned word, which sorts as the element does, and unpacks it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.graph.ir.ranges import Range
from flydsl.graph.ir.rounding import PRECISION
from flydsl.graph.ops.elementwise import isnan, minimum, where
from flydsl.graph.ops.promotion import astype, bitcast
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, upper_bound


def unsigned(bits: int) -> DType:
    """The narrowest that holds so many."""
    return dtypes.BY_NAME[f"uint{max(1 << (bits - 1).bit_length(), 8)}"]


@dataclass(frozen=True)
class Packing:
    """For elements of `dtype`, which lie in `span` if they are integers, in rows of `length`.

    A word that `has_index` makes the sort stable. Both zeros then have one key, and a float's sign follows the index.
    """

    dtype: DType
    span: Range
    length: Extent
    descending: bool
    has_index: bool

    @property
    def key_bits(self) -> int:
        return (
            self.dtype.bits if self.dtype.is_float else max(upper_bound(self.span.high) - self.span.low, 1).bit_length()
        )

    @property
    def _low_bits(self) -> int:
        needed = self.has_index * ((upper_bound(self.length) - 1).bit_length() + self.dtype.is_float)
        return 32 if needed and self.key_bits <= 32 < self.key_bits + needed else needed

    @property
    def word(self) -> DType | None:
        """None if 64 bits are too few."""
        bits = self.key_bits + self._low_bits
        return unsigned(max(bits, 32)) if bits <= 64 else None

    def key(self, x: Tensor) -> Tensor:
        """An unsigned number that is smaller for an element that comes earlier."""
        own, top = unsigned(self.dtype.bits), self.dtype.bits - 1
        if not self.dtype.is_float:
            high = upper_bound(self.span.high)
            return astype(astype(high - x if self.descending else x - self.span.low, own), unsigned(self.key_bits))
        integer, sign = dtypes.BY_NAME[f"int{top + 1}"], -(1 << top)
        if self.has_index:
            bits = bitcast(where(isnan(x), math.nan, x + 0.0), integer)
            key = bits ^ (bits >> top | sign)
            return bitcast(~key if self.descending else key, own)
        bits = bitcast(x, integer)
        is_negative = bits <= -(1 << PRECISION[self.dtype] - 1)  # which are those of -inf
        return bitcast(
            where(is_negative, bits, ~bits & ~sign) if self.descending else where(is_negative, ~bits, bits | sign), own
        )

    def element(self, key: Tensor) -> Tensor:
        top = self.dtype.bits - 1
        if not self.dtype.is_float:
            number = astype(key, self.dtype)
            return upper_bound(self.span.high) - number if self.descending else number + self.span.low
        signed = bitcast(~key if self.descending else key, dtypes.BY_NAME[f"int{top + 1}"])
        return bitcast(signed ^ (~signed >> top | -(1 << top)), self.dtype)

    def pack(self, x: Tensor, index: Tensor) -> Tensor:
        word = astype(self.key(x), self.word)
        if not self.has_index:
            return word
        low = astype(index, dtypes.uint32)
        if self.dtype.is_float:
            low = low << 1 | astype(bitcast(x, unsigned(self.dtype.bits)) >> self.dtype.bits - 1, dtypes.uint32)
        return word << self._low_bits | astype(low, self.word)

    def values(self, words: Tensor) -> Tensor:
        x = self.element(astype(words >> self._low_bits if self.has_index else words, unsigned(self.key_bits)))
        if not (self.has_index and self.dtype.is_float):
            return x
        own = unsigned(self.dtype.bits)
        return bitcast(bitcast(x, own) | astype(words, own) << self.dtype.bits - 1, self.dtype)

    def indices(self, words: Tensor) -> Tensor:
        """The minimum changes nothing, but shows that they need no check."""
        low = astype(words, dtypes.uint32) & (1 << self._low_bits) - 1
        return minimum(astype(low >> 1 if self.dtype.is_float else low, dtypes.int64), self.length - 1)
