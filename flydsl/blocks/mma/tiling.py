"""Which block takes which tile of the result, and which of its steps along K."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.blocks.memory.extents import Extent


@dataclass(frozen=True)
class Place:
    """One block's work: tile (`row`, `col`) of a matrix of the batch, for `steps` steps from step `first` on."""

    batch: Value
    row: Value
    col: Value
    split: Value
    first: Value
    steps: Value  # a Python int if the splits are equal; it can be 0 if K is a run-time length


@dataclass(frozen=True)
class Tiling:
    """Cuts a product of `shape` (batch, m, n, k) into tiles of `tile` (m, n, k), and each tile's steps into `splits`.

    Tiles are numbered down bands that are `group` tiles high. The hardware deals blocks to `chiplets` in turn, each
    with a cache of its own, so each of those gets a run of neighbouring tiles. `blocks` blocks take the tiles in turn;
    by default there is one for each. Coordinates are of the unsigned type `index`.

    If B is zero outside some steps, and K is not split, `spans` has the first and the count for each column of tiles.
    """

    shape: tuple[Any, Any, Any, Any]  # each an int or an Extent
    tile: tuple[int, int, int]
    splits: int = 1
    group: int = 1
    blocks: int | None = None
    chiplets: int = 1
    index: Any = fx.Uint32
    spans: tuple[tuple[int, int], ...] = ()

    @property
    def extents(self) -> tuple[Extent, ...]:
        return tuple(map(Extent.of, self.shape))

    @property
    def pieces(self) -> tuple[Extent, ...]:
        """Tiles down, tiles across, and steps."""
        return tuple(extent.pieces(size) for extent, size in zip(self.extents[1:], self.tile, strict=True))

    @property
    def counts(self) -> tuple[Value, ...]:
        """The values of `pieces`, which are ints for a static shape."""
        return tuple(count.value for count in self.pieces)

    @property
    def places(self) -> Value:
        return self._places.value

    @property
    def _places(self) -> Extent:
        down, across, _ = self.pieces
        return self.extents[0] * down * across * self.splits

    def place(self, number: Value) -> Place:
        batches, (down, across, steps) = self.extents[0].most, self.pieces
        number = fx.Uint32(number)
        if self.chiplets > 1 and (places := self._places).most > self.chiplets:
            chiplet, (each, longer) = number % self.chiplets, divmod(places.to(fx.Uint32), self.chiplets)
            number = chiplet * each + fx.min(chiplet, longer) + number // self.chiplets
        rest, number = _divide(number, down * across, batches * self.splits)
        batch, split = _divide(rest, Extent.of(self.splits), batches)
        group = min(self.group, down.most)
        band, number = _divide(number, across * group, -(-down.most // group))
        if down.is_static or not down.is_ragged(group):
            col, row = _divide(number, Extent.of(group), across.most)
            if down.is_ragged(group):
                is_last, low = band == down.most // group, down.most % group
                col, row = fx.where(is_last, number // low, col), fx.where(is_last, number % low, row)
        else:
            col, row = divmod(number, fx.min(down.to(fx.Uint32) - band * group, group))
        each, longer = divmod(steps.to(fx.Uint32), self.splits)
        first = split * each + fx.min(split, longer)
        count = (split < longer).to(fx.Uint32) + each if steps.is_ragged(self.splits) else each
        if self.spans:
            first, count = span_of(self.spans, col)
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


def span_of(spans: Sequence[tuple[int, int]], column: Value) -> tuple[Value, Value]:
    """The entry for a column that is known at run time, as `Uint32`s."""
    first, count = map(fx.Uint32, spans[0])
    for number, (earlier, span) in enumerate(itertools.pairwise(spans), 1):
        if span != earlier:
            first, count = (
                fx.where(column >= number, fx.Uint32(n), old) for n, old in zip(span, (first, count), strict=True)
            )
    return first, count


def _divide(number: Value, divisor: Extent, bound: int) -> tuple[Value, Value]:
    """The quotient, which is below `bound`, and the remainder. One that must be 0 is a constant."""
    if divisor.most == 1:
        return number, fx.Uint32(0)
    by = divisor.to(fx.Uint32)
    return (fx.Uint32(0), number) if bound == 1 else (number // by, number % by)
