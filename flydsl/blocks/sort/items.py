"""What a sort moves: items, which are an element's key above its index, in one or two unsigned words.

No two items of a row are equal, so every way of sorting them is stable.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Truth, Value, choose

Item = tuple[Value, ...]


def precedes(a: Item, b: Item) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def padding(types: Sequence[Any]) -> Item:
    """It follows every element's item."""
    return tuple(word((1 << word.width) - 1) for word in types)


def read(words: Sequence[Any], position: Value) -> Item:
    """`words` has a pointer for each word of an item."""
    return tuple(pointer[position] for pointer in words)


def write(words: Sequence[Any], position: Value, item: Item) -> None:
    for pointer, word in zip(words, item, strict=True):
        pointer[position] = word.to(pointer.dtype)


class Order:
    """Makes items of `word_bits` from elements. Both zeros have one key, and all NaNs have that of the largest."""

    def __init__(self, dtype: Any, descending: bool, word_bits: Sequence[int] = (64, 32)) -> None:
        self.dtype, self.types = dtype, [getattr(fx, f"Uint{bits}") for bits in word_bits]
        self._bits, self._key = getattr(fx, f"Uint{dtype.width}"), fx.Uint64 if dtype.width == 64 else fx.Uint32
        self._sign, self._ones = self._key(1 << dtype.width - 1), self._key((1 << dtype.width) - 1)
        self._descending = descending
        self._index_bits = 32 - dtype.width if word_bits[0] == 32 else 32

    def key(self, value: Value) -> Value:
        """An unsigned number of the element's width, which is smaller for an element that comes earlier."""
        key = value.bitcast(self._bits).to(self._key)
        if self.dtype.is_float:
            key = fx.where(fx.isnan(value), self._ones, fx.where(value < 0, key ^ self._ones, key | self._sign))
        elif self.dtype.signed:
            key ^= self._sign
        return key ^ self._ones if self._descending else key

    def item(self, value: Value, index: Value) -> Item:
        key, index, word = self.key(value), fx.Uint32(index), self.types[0]
        return (key, index) if len(self.types) == 2 else (key.to(word) << self._index_bits | index.to(word),)

    def index(self, item: Item) -> Value:
        return fx.Int32(item[1] if len(item) == 2 else item[0] & ((1 << self._index_bits) - 1))

    def value(self, item: Item, row: Any) -> Value:
        """The item's element. The key lacks a zero's sign and a NaN's payload, so those two are read from `row`."""
        key = item[0] if len(item) == 2 else (item[0] >> self._index_bits).to(self._key)
        key = key ^ self._ones if self._descending else key
        if not self.dtype.is_float:
            return (key ^ self._sign if self.dtype.signed else key).to(self._bits).bitcast(self.dtype)
        bits = fx.where(key >= self._sign, key - self._sign, key ^ self._ones)
        is_vague = (key == self._sign) | (key == self._ones)
        return fx.branch(is_vague, lambda: row[self.index(item)], lambda: bits.to(self._bits).bitcast(self.dtype))


@dataclass(frozen=True)
class Row:
    """A row of `length` elements at `x`, of which the first `count` are wanted.

    The results go to `values` and `indices`, either of which may be None, if the row `exists`.
    """

    order: Order
    x: Any
    length: int
    count: int
    values: Any
    indices: Any
    exists: Truth

    def take(self, position: Value) -> Item:
        """An element's item, or padding past the last."""
        inside = position < self.length
        item = self.order.item(self.x[fx.where(inside, position, 0)], position)
        return choose(inside, item, padding(self.order.types))

    def put(self, place: Value, item: Item) -> None:
        fx.branch((place < self.count) & self.exists, partial(self._put, place, item))

    def _put(self, place: Value, item: Item) -> None:
        if self.values is not None:
            self.values[place] = self.order.value(item, self.x)
        if self.indices is not None:
            self.indices[place] = self.order.index(item).to(self.indices.dtype)
