"""Grouped products on the engines with a block for each tile: a block finds its group, and multiplies within it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import flydsl.expr as fx
from flydsl.blocks.matmul.epilogue import Epilogue
from flydsl.blocks.memory.access import Truth, Value
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.memory.indices import Check
from flydsl.blocks.mma.operands import Operand, Source, Spot
from flydsl.blocks.mma.tiling import Place, Tiling

Cuts = Literal["rows", "terms"]


@dataclass(frozen=True)
class Groups:
    """`count` runs of a product's rows or terms, along an axis of `length`. `end(group)` reads where one ends.

    If rows are cut, those after the last run are one more group, which has no terms.
    """

    cuts: Cuts
    count: int
    length: int | Extent
    end: Callable[[Value], Value]
    check: Check

    @property
    def total(self) -> int:
        return self.count + (self.cuts == "rows")

    def edge(self, group: Value) -> Value:
        """Where a group starts, as a `Uint32` that never passes the axis. After the last run, edges are the length."""
        length = fx.Uint32(Extent.of(self.length).value)
        edge = fx.where(group > self.count, length, fx.min(self._given(group), length))
        return fx.where(group == 0, fx.Uint32(0), edge)

    def _given(self, group: Value) -> Value:
        return fx.Uint32(self.end(fx.min(fx.max(fx.Uint32(group), 1), self.count) - 1))

    def verify(self, group: Value) -> None:
        """Fails the check if the run with this number, or else the last, ends before its start or after the axis."""
        group = fx.min(fx.Uint32(group), self.count - 1)
        stop = self.check.at_most(self._given(group + 1), fx.Uint32(Extent.of(self.length).value))
        self.check.at_most(self.edge(group), stop)


def last_not_above(key: Callable[[Value], Value], count: int, wanted: Value) -> Value:
    """The last of `count` numbers whose key is at most `wanted`. Keys never fall, and the first is 0."""
    found = fx.Uint32(0)
    for bit in reversed(range((count - 1).bit_length())):
        further = fx.min(found + (1 << bit), count - 1)
        found = fx.where(key(further) <= wanted, further, found)
    return found


@dataclass(frozen=True)
class _OneTile(Tiling):
    """The product of one group, of which the block takes the tile with this `number`, if that `exists`."""

    number: Value = 0
    exists: Truth = True

    def for_each(self, body: Callable[[Place], None]) -> None:
        fx.branch(self.exists, lambda: body(self.place(self.number)))


class GroupTile:
    """A block's part of a grouped product. `whole` has the product's shape, with a batch of 1, and its tile.

    To cut rows, the grid has a row of tiles for each `bm` rows and one more for each group. A group then starts at a
    row of tiles that follows from its first row alone, so no block needs to add up the others' tiles.
    """

    def __init__(self, groups: Groups, whole: Tiling) -> None:
        self._cuts_rows, self._index = groups.cuts == "rows", whole.index
        (_, m, n, k), bm, block = whole.extents, whole.tile[0], fx.Uint32(fx.block_idx.x)
        groups.verify(block)
        if self._cuts_rows:
            across = whole.pieces[1].to(fx.Uint32)
            group = last_not_above(lambda g: groups.edge(g) // bm + g, groups.total, block // across)
        else:
            group, number = divmod(block, fx.Uint32(whole.places))
        first = groups.edge(group)
        size = fx.max(groups.edge(group + 1), first) - first
        self._group, self._first, size = map(self._uniform, (fx.min(group, groups.count - 1), first, size))
        exists: Truth = True
        if self._cuts_rows:
            number = block - (first // bm + group) * across
            exists = number < (fx.Uint32(size) + (bm - 1)) // bm * across
            terms = self._uniform(fx.where(group < groups.count, fx.Uint32(k.value), 0))
            m, k = Extent(size, 1, m.most), Extent(terms, 0, k.most, k.multiple)
        else:
            k = Extent(size, 0, k.most)
        shape = (1, m.plain, n.plain, k)
        self.tiling = _OneTile(shape, whole.tile, group=whole.group, index=whole.index, number=number, exists=exists)

    def _uniform(self, value: Value) -> Value:
        """A buffer descriptor has to be the same in a whole wave, and the compiler cannot see that of a load."""
        if fx.current_target().vendor == "amd":
            value = fx.Uint32(fx.rocdl.readfirstlane(fx.Int32, fx.Int32(value)))
        return self._index(value)

    def factors(self, a: Operand, bs: Sequence[Operand]) -> tuple[Operand, list[Operand]]:
        """The group's parts of the whole operands, whose vectors must not run along the axis that is cut."""
        if self._cuts_rows:
            return self._moved(a, row=self._first), [self._moved(b, batch=self._group) for b in bs]
        return self._moved(a, col=self._first), [self._moved(b, col=self._first) for b in bs]

    def _moved(self, operand: Operand, **by: Value) -> Operand:
        memory, compute = operand.memory, operand.compute
        if whole := memory:
            corner = [by.get(name, self._index(0)) for name in ("batch", "row", "col")]
            memory = replace(whole, start=lambda _: whole.offset(*corner))
        sources = _moved_sources(operand.sources, by)
        return replace(operand, sources=sources, compute=compute and _moving(compute, by), memory=memory)

    def epilogue(self, whole: Epilogue) -> Epilogue:
        by = {"row": self._first} if self._cuts_rows else {"batch": self._group}
        stores = [_moving(store, by) for store in whole.stores]
        return replace(
            whole, compute=_moving(whole.compute, by), stores=stores, sources=_moved_sources(whole.sources, by)
        )


def _moving(function: Callable[..., Any], by: dict[str, Value]) -> Callable[..., Any]:
    def moved(at: Spot, *values: Value) -> Any:
        return function(replace(at, **{name: getattr(at, name) + step for name, step in by.items()}), *values)

    return moved


def _moved_sources(sources: Sequence[Source], by: dict[str, Value]) -> list[Source]:
    return [replace(source, read=_moving(source.read, by)) for source in sources]
