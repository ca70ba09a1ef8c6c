"""Splits a reduction among blocks: each leaves its share in a buffer, and a later kernel combines the shares in order.

`cut` is for the reductions of a region, whose shares a reduction combines. `Split` is for a dot or attention, whose
shares are whole tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from flydsl.dtypes import DType
from flydsl.schedule.ir.buffers import Buffer, dense
from flydsl.schedule.ir.index import ZERO, Index, dot, variable
from flydsl.schedule.ir.region import IterationSpace, Placement, Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Apply, Expr, Load, OnePass, Reduced, Reduction, Rewriter
from flydsl.sizes import Extent

PART, SPLIT = "part", "split"  # the variables that number the shares, for `cut` and for `Split`


class PartialBuffer(NamedTuple):
    """Where a kernel leaves its share of one result of a reduction. The offset may use `PART` or `SPLIT`."""

    buffer: Buffer
    offset: Index

    @staticmethod
    def of(dtype: DType, shape: tuple[Extent, ...], order: Sequence[int], at: Sequence[Index]) -> PartialBuffer:
        buffer = Buffer("partials", "temporary", dtype, shape, dense(shape, order))
        return PartialBuffer(buffer, dot(at, buffer.strides))

    def load(self, *at: Index) -> Expr:
        return Load(dtype=self.buffer.dtype, indices=(dot(at, self.buffer.strides),), buffer=self.buffer)


Partials = dict[Reduction, tuple[PartialBuffer, ...]]


def cut(region: Region, over: str, parts: int, *, parts_fastest: bool) -> tuple[Partials, Region]:
    """Moves the end of the reductions over `over`, and the stores that wait for them, into a region of their own."""
    kept, count = (ROW, region.rows) if over == COL else (COL, region.cols)
    row, shape, order = variable(ROW, count), (count, parts), (0, 1) if parts_fastest else (1, 0)
    written, read, place = (variable(kept, count), variable(PART, parts)), (row, variable(COL, parts)), {kept: row}
    space = IterationSpace(shape, (0,), (1,))
    if over == ROW and region.run:  # each run has parts of its own, and gives a row for each column
        runs = region.rows // region.run
        space = IterationSpace((runs * count, parts // runs), (0,), (1,))
        run, column = variable(ROW, space.rows) // count, variable(ROW, space.rows) % count
        read, place = (column, run * space.cols + variable(COL, space.cols)), {ROW: run * region.run, COL: column}

    partials: Partials = {}
    replacements: dict[Expr, Expr] = {}
    for reduction in region.reductions if over == COL else region.column_reductions:
        partials[reduction] = tuple(PartialBuffer.of(e.dtype, shape, order, written) for e in reduction.operands)
        loads = tuple(share.load(*read) for share in partials[reduction])
        combiner = reduction.combiner.of_parts if isinstance(reduction.combiner, OnePass) else reduction.combiner
        replacements[reduction] = replace(reduction, operands=loads, combiner=combiner, over=COL, run=None)

    rewriter = Rewriter(replacements, place)
    waiting = [store for store in region.stores if store.placement == ("row" if over == COL else "column")]
    stores = (Store(s.buffer, rewriter.index(s.offset), rewriter.expr(s.value), "row") for s in waiting)
    return partials, Region(space, tuple(stores))


class Split:
    """A region whose contraction runs as `count` splits."""

    def __init__(self, region: Region, count: int) -> None:
        self.region, self.count = region, count
        self._stores: list[Store] = []

    def shares(self, value: Expr, placement: Placement = "element") -> list[Expr]:
        """Has each split store its own `value`. Returns the loads of them all."""
        shape = (self.count, self.region.rows, self.region.cols if placement == "element" else 1)
        at = variable(ROW, shape[1]), variable(COL, shape[2])
        share = PartialBuffer.of(value.dtype, shape, range(3), (variable(SPLIT, self.count), *at))
        self._stores.append(Store(share.buffer, share.offset, value, placement))
        return [share.load(ZERO + split, *at) for split in range(self.count)]

    def storing(self) -> Region:
        """The region that computes and stores the shares."""
        return Region(self.region.space, tuple(self._stores))


def fold(function: str, terms: Sequence[Expr]) -> Expr:
    """Pairwise, in order."""
    if not (half := len(terms) // 2):
        return terms[0]
    halves = fold(function, terms[:half]), fold(function, terms[half:])
    return Apply(dtype=terms[0].dtype, operands=halves, function=function)


def rewritten(region: Region, space: IterationSpace, rewriter: Rewriter) -> Region:
    def moved(store: Store) -> Store:
        value, *_ = [rewriter.expr(root) for root in store.roots]  # a scatter's indices too
        valid = store.valid and rewriter.expr(store.valid)
        return replace(store, value=value, offset=rewriter.index(store.offset), valid=valid)

    return Region(space, tuple(map(moved, region.stores)))


def _is_dense(buffer: Buffer) -> bool:
    return sum((n - 1) * stride for n, stride in zip(buffer.shape, buffer.strides, strict=True)) == buffer.size - 1


def direct_partials(region: Region) -> Partials | None:
    """The row stores themselves as the partial buffers, if each is the bare result of a reduction of its own."""
    stores = [store for store in region.stores if store.placement == "row"]
    if not all(_is_dense(store.buffer) for store in stores):  # a partial buffer is filled as one run of memory
        return None
    partials: Partials = {
        s.value.reduction: (PartialBuffer(s.buffer, s.offset),) for s in stores if isinstance(s.value, Reduced)
    }
    return partials if len(partials) == len(stores) == len(region.reductions) else None
