"""The order in which persistent blocks take their tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import flydsl.expr as fx
from flydsl.blocks.access import Value


@dataclass(frozen=True)
class TileOrder:
    """Deals `layers` grids of `down` x `across` tiles to `blocks` blocks.

    Tiles run down a `band` of rows before they move across, so those in progress share operands in the cache. The
    blocks of a `cluster` take tiles that lie one above another; the last of them may lie outside the grid.
    """

    layers: int
    down: int
    across: int
    blocks: int
    band: int = 1
    cluster: int = 1

    @property
    def _stacks(self) -> int:
        return -(-self.down // self.cluster)

    def _place(self, number: Value) -> tuple[Value, Value, Value]:
        stacks, band = self._stacks, min(max(self.band // self.cluster, 1), self._stacks)
        layer, number = divmod(number, stacks * self.across) if self.layers > 1 else (fx.Uint32(0), number)
        first, within = number // (band * self.across) * band, number % (band * self.across)
        column, row = divmod(within, band)
        if last := stacks % band:
            is_last = first + last == stacks
            column, row = fx.where(is_last, within // last, column), fx.where(is_last, within % last, row)
        rank = fx.Uint32(fx.block_idx.x) % self.cluster
        return layer, (first + row) * self.cluster + rank, column

    def run(self, body: Callable[[Value, Value, Value, Value], None], first: Value = 0, every: int = 1) -> None:
        """Calls `body(serial, layer, row, column)` for `every` so many of the block's tiles, from the `first` on.

        `serial` counts all of the block's tiles from 0, and the other three are `Uint32`.
        """
        teams, team = self.blocks // self.cluster, fx.Uint32(fx.block_idx.x) // self.cluster
        count = (self.layers * self._stacks * self.across + teams - 1 - team) // teams

        def one(serial: Value, nothing: tuple[()]) -> tuple[()]:
            body(serial, *self._place(team + fx.Uint32(serial) * teams))
            return nothing

        fx.loop(fx.Int32(first), fx.Int32(count), every, one, (), unroll=1)
