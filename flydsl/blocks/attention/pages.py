"""Tiles of other rows that TMA fetches from the pages of a cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.attention.tiling import Spot, Tiling
from flydsl.blocks.memory.access import Value
from flydsl.blocks.mma.tma_tiles import TmaTiles


class Pages(NamedTuple):
    """`find(at)` gives the page of an other row. Each has `size` rows.

    The matrix takes the page as its `split`, and its atom moves gcd(`size`, a tile's rows) rows.
    """

    find: Callable[[Spot], Value]
    size: int

    def of_tile(self, tiling: Tiling, at: Spot, tile: Value) -> list[tuple[Value, Value]]:
        """The page of each piece, and its first row there. Pieces past the end repeat the last."""
        length, piece = tiling.tile[1], math.gcd(tiling.tile[1], self.size)
        rows = [tiling.index(tile) * length + first for first in range(0, length, piece)]
        if tiling.is_ragged:
            rows = [fx.min(row, (tiling.others - 1) // piece * piece) for row in rows]
        return [(self.find(replace(at, other=row)), row % self.size) for row in rows]


def load_pieces(
    tiles: TmaTiles, stage: Value, layer: Value, pieces: Sequence[tuple[Value, Value]], landed: Any
) -> None:
    (source,), shape = tiles.sources, (tiles.shape[0] // len(pieces), tiles.shape[1])
    for number, (page, row) in enumerate(pieces):
        place = fx.local_tile(tiles.tensor[None, None, stage], shape, (number, 0))
        fx.copy(source.atom, source.tile(layer, (row, 0), shape, page), place, mbarrier=landed)
