"""The order in which persistent blocks take their tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.tiling import Tiling


@dataclass(frozen=True)
class TileOrder:
    """Deals `layers` grids of `down` x `across` tiles to `blocks` blocks.

    Tiles run down a `band` of rows before they move across, so those in progress share operands in the cache. The
    blocks of a `cluster` take tiles that lie one above another; the last of them may lie outside the grid.
    `layers`, `down` and `across` are each an int or an `Extent`, and a block may get no tile.
    """

    layers: Any
    down: Any
    across: Any
    blocks: int
    band: int = 1
    cluster: int = 1

    @property
    def _stacks(self) -> Extent:
        return Extent.of(self.down).pieces(self.cluster)

    @property
    def count(self) -> Value:
        """How many tiles this block has."""
        teams, team = self.blocks // self.cluster, fx.Uint32(fx.block_idx.x) // self.cluster
        runs = (self._stacks * self.layers * self.across).to(fx.Uint32)
        return fx.Int32((runs + teams - 1 - team) // teams)

    def place(self, serial: Value) -> tuple[Value, Value, Value]:
        """The layer, row and column of one of this block's tiles."""
        number = fx.Uint32(fx.block_idx.x) // self.cluster + fx.Uint32(serial) * (self.blocks // self.cluster)
        band = max(self.band // self.cluster, 1)
        place = Tiling((self.layers, self._stacks, self.across, 1), (1, 1, 1), group=band).place(number)
        return place.batch, place.row * self.cluster + fx.Uint32(fx.block_idx.x) % self.cluster, place.col

    def column(self) -> tuple[Value, Value]:
        """The column of all this block's tiles, and the block's number among those that have it.

        It takes one layer, bands of one tile, and a number of clusters that is a multiple of `across`.
        """
        team, rank = divmod(fx.Uint32(fx.block_idx.x), self.cluster)
        down, column = divmod(team, self.across)
        return column, down * self.cluster + rank

    def run(self, body: Callable[[Value, Value, Value, Value], None], first: Value = 0, every: int = 1) -> None:
        """Calls `body(serial, layer, row, column)` for `every` so many of the block's tiles, from the `first` on.

        `serial` counts all of the block's tiles from 0, and the other three are `Uint32`.
        """

        def one(serial: Value, nothing: tuple[()]) -> tuple[()]:
            body(serial, *self.place(serial))
            return nothing

        fx.loop(fx.Int32(first), self.count, every, one, (), unroll=1)
