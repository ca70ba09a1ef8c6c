"""A chain: products and row reductions over the same rows, each of which may take the results of earlier ones.

Its expressions have rows of several lengths. The variable `COL` counts along whichever row an expression belongs to.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from flydsl.schedule.ir.guards import Guards
from flydsl.schedule.ir.index import Index
from flydsl.schedule.ir.region import Region, Store
from flydsl.schedule.ir.scalar import BATCH, COL, ROW, Contraction, Expr, K, Load, N, Reduced, Reduction, in_order
from flydsl.sizes import Extent


@dataclass(eq=False, kw_only=True)
class TileProduct(Contraction):
    """The sum over k of a(row, col = k) * b(batch, n, k), at the column n. The rows are those of `a`."""

    shape: tuple[Extent, Extent, int, int]  # the extents of batch, m, n and k
    tf32: bool
    family: ClassVar[str] = "chain"

    @property
    def width(self) -> int:
        return self.shape[2]

    @property
    def terms(self) -> int:
        return self.shape[3]


@dataclass(eq=False, kw_only=True)
class TileReduction(Reduction):
    """Of each run of `length` columns, in rows of `width`. A column has the result of the run that it lies in."""

    width: int
    length: int


@dataclass(eq=False, kw_only=True)
class Moved(Expr):
    """Its operand at another column of the same row. Its indices are that column, then the guards of its use."""

    width: int

    @property
    def column(self) -> Index:
        return self.indices[0]

    @property
    def guards(self) -> Guards:
        return self.indices[1:]


def is_held(expr: Expr) -> bool:
    """Whether it comes from a step of its own, so that a pass cannot compute it."""
    return isinstance(expr, TileProduct | Reduced | Moved)


def held_behind(*roots: Expr) -> list[Expr]:
    """The nearest of such values that the roots need."""
    inputs = (i for e in in_order(roots, is_held) for i in e.inputs)
    return [e for e in dict.fromkeys((*roots, *inputs)) if is_held(e)]


@dataclass(frozen=True, eq=False)
class Chain(Region):
    """Its iteration space is (batch, m, the longest row that it stores). Each store has rows of one of `widths`."""

    widths: tuple[int, ...]

    @cached_property
    def tile_products(self) -> list[TileProduct]:
        return [e for e in self.exprs if isinstance(e, TileProduct)]

    @cached_property
    def extents(self) -> dict[str, int]:
        """The largest, so `points` gives an upper bound."""
        widest, longest = (max(p.shape[axis] for p in self.tile_products) for axis in (2, 3))
        return {ROW: self.rows, COL: max(self.cols, widest, longest), BATCH: self.space.shape[0], N: widest, K: longest}

    def may_overwrite(self, loads: Sequence[Load], store: Store) -> bool:
        """Whether only the store's own tile reads these loads. Other blocks may read the rows that feed a product."""
        reductions = (e for e in self.reductions if not any(isinstance(x, TileProduct) for x in in_order([e])))
        others = (root for each in self.stores if each is not store for root in each.roots)
        return set(loads).isdisjoint(in_order([*self.tile_products, *reductions, *others]))

    @cached_property
    def reread(self) -> list[Load]:
        return []
