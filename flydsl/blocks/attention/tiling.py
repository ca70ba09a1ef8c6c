"""Which own rows a block takes, and which tiles of other rows it walks over."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.access import Live, Value

HEADER = 2


@dataclass(frozen=True)
class Spot:
    """A vector's place. The axis that it runs along counts vectors, and the others count elements."""

    batch: Value
    head: Value
    split: Value
    repeat: Value
    own: Value
    other: Value
    feature: Value
    live: Live = field(default_factory=Live)


class Lists(NamedTuple):
    """A table with a list for each (batch, head, own tile) of `shape`, in which an extent of 1 stands for all.

    A list has the number of partly masked tiles and the number that are not wholly masked. Then come all the other
    tiles' numbers: first the partly masked, and last the wholly masked.
    """

    pointer: Any
    shape: tuple[int, int, int]


@dataclass(frozen=True)
class Tiling:
    """Cuts `shape` (batches, heads, own rows, other rows) into tiles of `tile` (own, other).

    Each tile of other rows is taken `repeats` times, as the keys of grouped heads meet several heads of queries.
    `splits` blocks share each walk. `band` heads run together, so that they stay in the cache while their own tiles
    are handed out, from the last if `descending`. The longest walks should come first.
    """

    shape: tuple[int, int, int, int]
    tile: tuple[int, int]
    repeats: int = 1
    splits: int = 1
    band: int = 1
    descending: bool = False
    lists: Lists | None = None
    index: Any = fx.Uint32

    @property
    def counts(self) -> tuple[int, int]:
        return -(-self.shape[2] // self.tile[0]), -(-self.shape[3] // self.tile[1])

    @property
    def items(self) -> int:
        return math.prod(self.shape[:2]) * self.counts[0] * self.splits

    @property
    def is_ragged(self) -> bool:
        return self.shape[3] % self.tile[1] != 0

    def spot(self, batch: Value, head: Value, split: Value = 0) -> Spot:
        return Spot(*map(self.index, (batch, head, split, 0, 0, 0, 0)))


class Walk:
    """The work with this number: `count` steps, at least one, of which the first `masked` need their masks.

    A walk that `is_void` has nothing to add up. It takes a step all the same, whose result must be dropped.
    """

    def __init__(self, tiling: Tiling, number: Value) -> None:
        t = self.tiling = tiling
        down, across = t.counts
        rest, split = divmod(fx.Uint32(number), t.splits)
        rest, in_band = divmod(rest, t.band)
        band, tile = divmod(rest, down)
        self.layer, self.tile = band * t.band + in_band, down - 1 - tile if t.descending else tile
        batch, head = divmod(self.layer, t.shape[1])
        self.at = t.spot(batch, head, split)

        partial, total = fx.Uint32(t.is_ragged), fx.Uint32(across)
        if t.lists:
            position = fx.Uint64(0)
            for coordinate, extent in zip((batch, head, self.tile), t.lists.shape, strict=True):
                position = position * extent + (fx.Uint64(coordinate) if extent > 1 else 0)
            self._list = t.lists.pointer + position * (HEADER + across)
            partial, total = (fx.Uint32((self._list + k).load()) for k in range(HEADER))
        self._first, last = fx.Uint32(0), total
        if t.splits > 1:
            self._first, last = total * split // t.splits, total * (split + 1) // t.splits
        self.is_void = self._first == last if t.lists else False
        self.count = fx.max((last - self._first) * t.repeats, fx.Uint32(1))
        self.masked = (fx.max(partial, self._first) - self._first) * t.repeats

    def step(self, number: Value) -> tuple[Value, Value]:
        """The tile of other rows, and the repeat. Without lists the last tile, which may be ragged, comes first."""
        t = self.tiling
        entry, repeat = divmod(fx.Uint32(number), t.repeats)
        if t.lists:
            return fx.Uint32((self._list + (HEADER + self._first + entry)).load()), repeat
        return t.counts[1] - 1 - self._first - entry, repeat
