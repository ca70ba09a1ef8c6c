"""Which block takes which tile of the result, and which of its steps along K."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.access import Value


@dataclass(frozen=True)
class Place:
    """One block's work: tile (`row`, `col`) of a matrix of the batch, for `steps` steps from step `first` on."""

    batch: Value
    row: Value
    col: Value
    split: Value
    first: Value
    steps: Value  # a Python int if the splits are equal


@dataclass(frozen=True)
class Tiling:
    """Cuts a product of `shape` (batch, m, n, k) into tiles of `tile` (m, n, k), and each tile's steps into `splits`.

    Tiles are numbered down bands that are `group` tiles high. The hardware deals blocks to `chiplets` in turn, each
    with a cache of its own, so each of those gets a run of neighbouring tiles. `blocks` blocks take the tiles in turn;
    by default there is one for each. Coordinates are of the unsigned type `index`.
    """

    shape: tuple[int, int, int, int]
    tile: tuple[int, int, int]
    splits: int = 1
    group: int = 1
    blocks: int | None = None
    chiplets: int = 1
    index: Any = fx.Uint32

    @property
    def counts(self) -> tuple[int, int, int]:
        """Tiles down, tiles across, and steps."""
        down, across, steps = (-(-extent // size) for extent, size in zip(self.shape[1:], self.tile, strict=True))
        return down, across, steps

    @property
    def places(self) -> int:
        return self.shape[0] * self.counts[0] * self.counts[1] * self.splits

    def place(self, number: Value) -> Place:
        down, across, steps = self.counts
        number = fx.Uint32(number)
        if self.chiplets > 1 and self.places > self.chiplets:
            chiplet, (each, longer) = number % self.chiplets, divmod(self.places, self.chiplets)
            number = chiplet * each + fx.min(chiplet, longer) + number // self.chiplets
        rest, number = _divide(number, down * across, self.places)
        batch, split = _divide(rest, self.splits, self.shape[0] * self.splits)
        group = min(self.group, down)
        band, number = _divide(number, group * across, down * across)
        col, row = _divide(number, group, group * across)
        if low := down % group:
            is_last = band == down // group
            col, row = fx.where(is_last, number // low, col), fx.where(is_last, number % low, row)
        each, longer = divmod(steps, self.splits)
        first = split * each + fx.min(split, longer)
        count = (split < longer).to(fx.Uint32) + each if longer else each
        index = self.index
        return Place(index(batch), index(band * group + row), index(col), index(split), index(first), count)

    def for_each(self, body: Callable[[Place], None]) -> None:
        """Calls `body` for each of this block's places."""
        block = fx.Uint32(fx.block_idx.x)
        if self.blocks is None:
            body(self.place(block))
            return

        def turn(number: Value, carried: tuple[()]) -> tuple[()]:
            body(self.place(number))
            fx.barrier()  # the next tile reuses the shared memory
            return carried

        fx.loop(block, fx.Uint32(self.places), fx.Uint32(self.blocks), turn, unroll=1)


def _divide(number: Value, divisor: int, bound: int) -> tuple[Value, Value]:
    """The quotient and the remainder of a number below `bound`. One that must be 0 is a constant."""
    if divisor == 1:
        return number, fx.Uint32(0)
    return (fx.Uint32(0), number) if bound <= divisor else (number // divisor, number % divisor)
