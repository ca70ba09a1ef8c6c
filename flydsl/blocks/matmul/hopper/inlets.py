"""Tiles of an epilogue's inputs, which TMA brings to shared memory while earlier tiles are finished."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.hopper.shifted_rows import BAND, PAIR
from flydsl.blocks.memory.access import Value
from flydsl.blocks.mma.operands import Source
from flydsl.blocks.mma.ring import Ring
from flydsl.blocks.mma.tma_tiles import Matrices, TmaTiles, band_copy
from flydsl.expr import nvvm

PIECE = 32  # columns that a warp reads at a time


class Inlets:
    """A ring of `stages` tiles of `shape` from each of the `matrices`, which `warps` warps read instead of a source.

    Fills are numbered like the block's tiles. Load a tile's fill before its operands, and wait for it after them: then
    a warpgroup that skips the tiles of other turns cannot mistake an earlier fill for its own.
    """

    def __init__(
        self, allocator: Any, matrices: Mapping[Source, Matrices], shape: tuple[int, int], stages: int, warps: int
    ) -> None:
        self.shape = shape
        self.tiles = {source: TmaTiles(allocator, [each], shape, stages) for source, each in matrices.items()}
        self.ring = Ring(allocator, stages, warps)

    def load(self, fill: Value, batch: Value, row: Value, column: Value) -> None:
        """In one thread: starts to fetch the tiles at this place, which counts tiles."""
        landed = self.ring.acquire(fill, sum(tiles.nbytes for tiles in self.tiles.values()))
        for tiles in self.tiles.values():
            tiles.load(self.ring.stage(fill), batch, row, column, landed)

    def read(self, source: Source, fill: Value, row: Value, piece: Value) -> list[Value]:
        """The thread's pairs in one piece of the band that starts at this row of the result, column by column."""
        tiles, band = self.tiles[source], fx.Int32(fx.Uint32(row) % self.shape[0] // BAND)
        return read_band(tiles.tensor[None, None, self.ring.stage(fill)], band, piece, PIECE)


def read_band(tile: Any, band: Value, piece: Value, columns: int) -> list[Value]:
    """The thread's pairs in one piece of so many columns, of a tile in shared memory."""
    copy, registers = band_copy(nvvm.LdMatrix, tile.dtype, columns)
    fx.copy(copy, copy.partition_S(fx.local_tile(tile, (BAND, columns), (band, piece))), copy.retile(registers))
    pairs = (fx.make_view(fx.get_iter(registers) + k, fx.make_layout(PAIR)) for k in range(0, columns // 2, PAIR))
    return [pair.load() for pair in pairs]
