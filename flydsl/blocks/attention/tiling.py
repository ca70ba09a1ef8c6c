"""Which own rows a block takes, and which tiles of other rows it walks over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.attention.reach import Limit, Reach
from flydsl.blocks.memory.access import Live, Truth, Value, join
from flydsl.blocks.memory.extents import Extent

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
    near: tuple[Value, int] | None = None  # `other` as a value that a thread's vectors share, plus a number

    @property
    def base(self) -> Value:
        return self.near[0] if self.near else self.other

    def distances(self, scale: int) -> Value:
        """Of the vector's elements from those of `base`'s first, times `scale`, as constant floats."""
        width = self.live.width
        return join([fx.Float32(((self.near[1] if self.near else 0) * width + k) * scale) for k in range(width)])


class Step(NamedTuple):
    """A tile of other rows, and which `repeat` of it. One that is fetched past the end of a walk is not `needed`."""

    tile: Value
    repeat: Value
    needed: Truth = True


class Lists(NamedTuple):
    """A table with a list for each (batch, head, own tile) of `shape`, in which an extent of 1 stands for all.

    A list has the number of partly masked tiles and the number that are not wholly masked. Then come all the other
    tiles' numbers: first the partly masked, and last the wholly masked.
    """

    pointer: Any
    shape: tuple[int | Extent, int | Extent, int | Extent]


@dataclass(frozen=True)
class Tiling:
    """Cuts `shape` (batches, heads, own rows, other rows) into tiles of `tile` (own, other).

    Each tile of other rows is taken `repeats` times, as the keys of grouped heads meet several heads of queries.
    `splits` blocks share each walk. `band` heads run together, so that they stay in the cache while their own tiles
    are handed out, from the last if `descending`. The longest walks should come first.

    Masked tiles are skipped by `lists`, or by `limits(at, first, last)`, which is the mask for those own rows.
    """

    shape: tuple[int | Extent, ...]
    tile: tuple[int, int]
    repeats: int = 1
    splits: int = 1
    band: int = 1
    descending: bool = False
    lists: Lists | None = None
    index: Any = fx.Uint32
    limits: Callable[[Spot, Value, Value], Sequence[Limit]] | None = None

    @property
    def extents(self) -> tuple[Extent, ...]:
        return tuple(map(Extent.of, self.shape))

    @property
    def rows(self) -> Value:
        return self.extents[2].to(self.index)

    @property
    def others(self) -> Value:
        return self.extents[3].to(self.index)

    @property
    def pieces(self) -> tuple[Extent, Extent]:
        """The own tiles and the other tiles."""
        return self.extents[2].pieces(self.tile[0]), self.extents[3].pieces(self.tile[1])

    @property
    def counts(self) -> tuple[Value, Value]:
        return self.pieces[0].to(fx.Uint32), self.pieces[1].to(fx.Uint32)

    @property
    def items(self) -> Value:
        return (self.extents[0] * self.extents[1] * self.pieces[0] * self.splits).to(fx.Uint32)

    @property
    def is_ragged(self) -> bool:
        return self.extents[3].is_ragged(self.tile[1])

    @property
    def skips(self) -> bool:
        return bool(self.lists or self.limits)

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
        batch, head = divmod(self.layer, t.extents[1].to(fx.Uint32))
        self.at = t.spot(batch, head, split)

        partial, total = fx.Uint32(t.is_ragged), fx.Uint32(across)
        if t.lists:
            position = fx.Uint64(0)
            for coordinate, extent in zip((batch, head, self.tile), map(Extent.of, t.lists.shape), strict=True):
                position = position * extent.to(fx.Uint64) + (fx.Uint64(coordinate) if extent.most > 1 else 0)
            self._list = t.lists.pointer + position * (HEADER + across)
            partial, total = (_entry(self._list + k) for k in range(HEADER))
        elif t.limits:
            first = t.index(self.tile) * t.tile[0]
            limits = t.limits(self.at, first, fx.min(first + t.tile[0], t.rows) - 1)
            self._reach = Reach(limits, t.others, t.tile[1])
            partial, total = self._reach.partial, self._reach.total
        self._first, last = fx.Uint32(0), total
        if t.splits > 1:
            self._first, last = total * split // t.splits, total * (split + 1) // t.splits
        self.is_void = self._first == last if t.skips or t.pieces[1].least < t.splits else False
        self.count = fx.max((last - self._first) * t.repeats, fx.Uint32(1))
        self.masked = (fx.max(partial, self._first) - self._first) * t.repeats

    def step(self, number: Value) -> Step:
        """If no tile is skipped, the last and ragged one comes first."""
        t = self.tiling
        entry, repeat = divmod(fx.Uint32(number), t.repeats)
        if t.lists:
            return Step(_entry(self._list + (HEADER + self._first + entry)), repeat)
        if t.limits:
            return Step(self._reach.tile(self._first + entry), repeat)
        return Step(t.counts[1] - 1 - self._first - entry, repeat)


def _entry(pointer: Any) -> Value:
    """On AMD the scalar unit reads it, so that no wait for it also waits for the tiles."""
    return fx.Uint32(
        fx.rocdl.s_buffer_load(as_buffer(pointer, 1), 0) if fx.current_target().vendor == "amd" else pointer.load()
    )


def as_buffer(pointer: Any, most: int, nbytes: Value = None) -> Any:
    """An AMD buffer for up to `most` elements, however large the tensor that they lie in."""
    return fx.get_iter(
        fx.rocdl.make_buffer_tensor(fx.make_view(pointer, fx.make_layout(most)), num_records_bytes=nbytes)
    )
