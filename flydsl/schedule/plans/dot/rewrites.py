"""Pieces for putting other expressions in the place of a region's products."""

from __future__ import annotations

from dataclasses import replace

from flydsl.dtypes import DType
from flydsl.graph.ops.combiners import builtin_combiner
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Apply, Expr, Reduction, Rewriter, results_of


def cast(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else Apply(dtype=dtype, operands=(expr,), function="cast")


def total(terms: list[Expr]) -> Expr:
    if len(terms) == 1:
        return terms[0]
    halves = total(terms[: len(terms) // 2]), total(terms[len(terms) // 2 :])
    return Apply(dtype=terms[0].dtype, operands=halves, function="add")


def row_sum(term: Expr) -> Expr:
    add = builtin_combiner("add", term.dtype, 0)
    return results_of(Reduction(dtype=term.dtype, operands=(term,), combiner=add, over=COL))[0]


def rewritten(region: Region, space: IterationSpace, rewriter: Rewriter) -> Region:
    def moved(store: Store) -> Store:
        value, *_ = map(rewriter.expr, store.roots)
        valid = store.valid and rewriter.expr(store.valid)
        return replace(store, value=value, offset=rewriter.index(store.offset), valid=valid)

    return Region(space, tuple(map(moved, region.stores)))


def flattened(region: Region) -> Region:
    """A region without reductions has one row."""
    if not region.is_elementwise:
        return region
    space, flat = region.space, variable(COL, region.rows * region.cols)
    rewriter = Rewriter({}, {ROW: flat // region.cols, COL: flat % region.cols})
    return rewritten(region, IterationSpace(space.shape, (), space.row_axes + space.col_axes), rewriter)
