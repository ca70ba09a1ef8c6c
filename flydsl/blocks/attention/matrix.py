"""A matrix that threads read for themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import flydsl.expr as fx
from flydsl.blocks.attention.tiling import Spot
from flydsl.blocks.memory.access import Live, Truth, Value, splat

PADDING = 32  # features are padded with zeros to a multiple of this


class Matrix(NamedTuple):
    """`read(at)` gives `width` of a row's `features`, and 0 where it is not live."""

    read: Callable[[Spot], Value]
    features: int
    width: int

    @property
    def padded(self) -> int:
        return -(-self.features // PADDING) * PADDING

    def fetch(self, at: Spot, vector: Value, exists: Truth = True) -> Value:
        """`vector` may reach into the padding."""
        live = Live(self.width) if self.features == self.padded else Live.of(vector, self.width, self.features)
        return splat(self.read(replace(at, feature=vector, live=live.where(exists))), self.width)


def product_of_rows(own: Matrix, other: Matrix, at: Spot) -> Value:
    """One score, by one thread."""

    def add(vector: Value, sums: Value) -> Value:
        a, b = (x.fetch(at, vector.to(at.feature.dtype)).to(fx.Float32) for x in (own, other))
        return fx.fma(a, b, sums)

    zeros = fx.Vector.filled(own.width, 0.0, fx.Float32)
    return fx.loop(0, -(-own.features // own.width), 1, add, zeros, unroll=1).reduce("add")
