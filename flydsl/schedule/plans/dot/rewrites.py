"""Pieces for putting other expressions in the place of a region's products."""

from __future__ import annotations

from flydsl.dtypes import DType
from flydsl.graph.ops.combiners import builtin_combiner
from flydsl.schedule.fusion.splitting import rewritten
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.region import IterationSpace, Region
from flydsl.schedule.ir.scalar import COL, ROW, Apply, Expr, Reduction, Rewriter, results_of


def cast(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else Apply(dtype=dtype, operands=(expr,), function="cast")


def row_sum(term: Expr) -> Expr:
    add = builtin_combiner("add", term.dtype, 0)
    return results_of(Reduction(dtype=term.dtype, operands=(term,), combiner=add, over=COL))[0]


def flattened(region: Region) -> Region:
    """A region without reductions has one row."""
    if not region.is_elementwise:
        return region
    space, flat = region.space, variable(COL, region.rows * region.cols)
    rewriter = Rewriter({}, {ROW: flat // region.cols, COL: flat % region.cols})
    return rewritten(region, IterationSpace(space.shape, (), space.row_axes + space.col_axes), rewriter)
