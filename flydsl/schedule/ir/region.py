"""A region: what one plan computes, as scalar expressions over a space of rows and columns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.index import Index, unflatten, variable
from flydsl.schedule.ir.scalar import (
    COL,
    FINAL,
    ROW,
    Contraction,
    Expr,
    Load,
    Prefix,
    Product,
    Reduced,
    Reduction,
    in_order,
)

Placement = Literal["element", "row", "column"]


@dataclass(frozen=True)
class IterationSpace:
    """A tensor's axes sorted into rows and columns, each slowest first. Reductions run over the columns."""

    shape: tuple[int, ...]
    row_axes: tuple[int, ...]
    col_axes: tuple[int, ...]

    @cached_property
    def rows(self) -> int:
        return math.prod(self.shape[axis] for axis in self.row_axes)

    @cached_property
    def cols(self) -> int:
        return math.prod(self.shape[axis] for axis in self.col_axes)

    @cached_property
    def coordinates(self) -> tuple[Index, ...]:
        rows = unflatten(variable(ROW, self.rows), self.shape, self.row_axes)
        cols = unflatten(variable(COL, self.cols), self.shape, self.col_axes)
        return tuple(row + col for row, col in zip(rows, cols, strict=True))

    def part(self, over: str) -> tuple[tuple[Index, ...], tuple[int, ...]]:
        """The coordinates and extents of the row axes or of the column axes, in the tensor's own order."""
        axes = sorted(self.row_axes if over == ROW else self.col_axes)
        return tuple(self.coordinates[axis] for axis in axes), tuple(self.shape[axis] for axis in axes)


@dataclass(frozen=True, eq=False)
class Store:
    """Writes once for each element of the space, for each row, or for each column."""

    buffer: Buffer
    offset: Index
    value: Expr
    placement: Placement
    scatters: bool = False  # it changes some elements of a buffer that an earlier kernel filled
    combine: str | None = None  # the function by which a scatter meets what is in memory
    valid: Expr | None = None  # where a scatter's indices are in range, or a convolution's result is not cropped

    @property
    def roots(self) -> tuple[Expr, ...]:
        sources = (v.source for v in self.offset.variables if v.source)
        return (self.value, *sources, *filter(None, [self.valid]))


def _is_ready(expr: Expr) -> bool:
    """Whether a pass along the row finds it already computed."""
    return COL not in expr.free or isinstance(expr, Prefix)


@dataclass(frozen=True, eq=False)
class Region:
    """Without reductions it has one row, and its columns are all its elements."""

    space: IterationSpace
    stores: tuple[Store, ...]

    @property
    def rows(self) -> int:
        return self.space.rows

    @property
    def cols(self) -> int:
        return self.space.cols

    @cached_property
    def exprs(self) -> list[Expr]:
        return in_order(root for store in self.stores for root in store.roots)

    @cached_property
    def loads(self) -> list[Load]:
        return [e for e in self.exprs if isinstance(e, Load)]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.buffer for load in self.loads))

    @cached_property
    def reductions(self) -> list[Reduction]:
        return [e for e in self.exprs if isinstance(e, Reduction) and e.over == COL]

    @cached_property
    def column_reductions(self) -> list[Reduction]:
        return [e for e in self.exprs if isinstance(e, Reduction) and e.over == ROW]

    @cached_property
    def run(self) -> int | None:
        """That of its column reductions."""
        return next((reduction.run for reduction in self.column_reductions if reduction.run), None)

    @cached_property
    def products(self) -> list[Product]:
        return [e for e in self.exprs if isinstance(e, Product)]

    @cached_property
    def contractions(self) -> list[Contraction]:
        return [e for e in self.exprs if isinstance(e, Contraction)]

    @property
    def family(self) -> str:
        """The name of the plans that can run it."""
        return self.contractions[0].family if self.contractions else "elementwise" if self.is_elementwise else "rows"

    @cached_property
    def scans(self) -> list[Prefix]:
        return [e for e in self.exprs if isinstance(e, Prefix)]

    @property
    def is_elementwise(self) -> bool:
        return not (self.reductions or self.column_reductions or self.contractions or self.scans)

    @property
    def commutative(self) -> bool:
        return all(reduction.commutative for reduction in self.reductions)

    @cached_property
    def level(self) -> dict[Expr, int]:
        """How many passes over the row must end before each expression can be computed."""
        level: dict[Expr, int] = {}
        for e in self.exprs:
            waits = isinstance(e, Prefix) or (isinstance(e, Reduced) and FINAL not in e.free)
            level[e] = max((level[i] for i in e.inputs), default=0) + waits
        return level

    @cached_property
    def passes(self) -> list[list[Expr]]:
        """For each pass over the row, the expressions that it stores or reduces."""
        roots = [(self.level[s.value], s.value) for s in self.stores if s.placement == "element"]
        roots += [(self.level[r], e) for r in self.reductions + self.column_reductions for e in r.operands]
        roots += [(self.level[scan] - 1, e) for scan in self.scans for e in scan.operands]
        return [[e for at, e in roots if at == k] for k in range(1 + max((at for at, _ in roots), default=0))]

    @cached_property
    def needs(self) -> list[list[Expr]]:
        """For each pass, all that it computes along the row."""
        return [in_order(roots, _is_ready) for roots in self.passes]

    @cached_property
    def carried(self) -> list[list[Expr]]:
        """After each pass but the last, the values that later passes take over when nothing is computed twice."""
        carried = []
        for k in range(1, len(self.passes)):
            done = {e for needs in self.needs[:k] for e in needs}
            later = in_order((e for roots in self.passes[k:] for e in roots), lambda e: e in done or _is_ready(e))  # noqa: B023
            wanted = [*(i for e in later for i in e.inputs), *(e for roots in self.passes[k:] for e in roots)]
            carried.append([e for e in dict.fromkeys(wanted) if e in done or isinstance(e, Prefix)])
        return carried

    @cached_property
    def reread(self) -> list[Load]:
        """The loads of a whole row that more than one pass needs."""
        passes = [set(needs) for needs in self.needs]
        whole = [load for load in self.loads if self.points(load.free) == self.rows * self.cols]
        return [load for load in whole if sum(load in needs for needs in passes) > 1]

    def points(self, free: frozenset[str]) -> int:
        """How many different values an expression of these variables takes."""
        return math.prod(extent for name, extent in self.extents.items() if name in free)

    @cached_property
    def extents(self) -> dict[str, int]:
        return {ROW: self.rows, COL: self.cols, **(self.contractions[0].extents if self.contractions else {})}
