"""A matrix that threads read for themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import flydsl.expr as fx
from flydsl.blocks.attention.tiling import Spot, Step, Tiling, as_buffer
from flydsl.blocks.memory.access import Live, Truth, Value, splat
from flydsl.blocks.memory.extents import Extent

PADDING = 32  # features are padded with zeros to a multiple of this
_TILE_BYTES = 1 << 30  # more than any tile spans


class Memory(NamedTuple):
    """Rows of whole, aligned vectors that lie `stride` elements apart, from the pointer `start(at)` on.

    Rows must not overlap, and a tile of them must span under 1 GiB.
    """

    start: Callable[[Spot], Any]
    stride: int | Extent


class Matrix(NamedTuple):
    """`read(at)` gives `width` of a row's `features`, and 0 where it is not live.

    On AMD, tiles of other rows that have `memory` are read as buffers, which give 0 wherever the matrix has nothing.
    """

    read: Callable[[Spot], Value]
    features: int
    width: int
    memory: Memory | None = None

    @property
    def padded(self) -> int:
        return -(-self.features // PADDING) * PADDING

    @property
    def stride(self) -> Value:
        """Between the rows of its `memory`."""
        return Extent.of(cast(Memory, self.memory).stride).to(fx.Uint32)

    def fetch(self, at: Spot, vector: Value, exists: Truth = True) -> Value:
        """`vector` may reach into the padding."""
        live = Live(self.width) if self.features == self.padded else Live.of(vector, self.width, self.features)
        return splat(self.read(replace(at, feature=vector, live=live.where(exists))), self.width)

    def tile(self, tiling: Tiling, at: Spot, step: Step) -> Any:
        """The buffer of a step's rows, which is empty if that is not needed. Only scalar registers change for it."""
        memory, size = cast(Memory, self.memory), tiling.tile[1]
        first, stride = tiling.index(step.tile) * size, Extent.of(memory.stride)
        start = memory.start(replace(at, repeat=tiling.index(step.repeat))) + first * stride.to(tiling.index)
        rows = fx.Uint32(fx.min(tiling.others - first, size) if tiling.is_ragged else size)
        nbytes = ((rows - 1) * self.stride + self.features) * (start.dtype.width // 8)
        return as_buffer(start, size * stride.most, fx.where(step.needed, nbytes, fx.Uint32(0)))

    def offset(self, row: Value, feature: Value, dtype: Any) -> Value:
        """In a `tile`."""
        offset = fx.Uint32(row) * self.stride + fx.Uint32(feature)
        beyond = fx.Uint32(_TILE_BYTES // (dtype.width // 8))
        return offset if self.features == self.padded else fx.where(feature < self.features, offset, beyond)


def product_of_rows(own: Matrix, other: Matrix, at: Spot) -> Value:
    """One score, by one thread."""

    def add(vector: Value, sums: Value) -> Value:
        a, b = (x.fetch(at, vector.to(at.feature.dtype)).to(fx.Float32) for x in (own, other))
        return fx.fma(a, b, sums)

    zeros = fx.Vector.filled(own.width, 0.0, fx.Float32)
    return fx.loop(0, -(-own.features // own.width), 1, add, zeros, unroll=1).reduce("add")
