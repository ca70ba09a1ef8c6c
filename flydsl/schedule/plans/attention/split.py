"""Split walks: one kernel stores each split's sums, and others combine them in order and run the epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flydsl import dtypes
from flydsl.schedule.fusion.splitting import Split, fold, rewritten
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Apply, Constant, Expr, Rewriter
from flydsl.schedule.plans.attention.exprs import Statistic
from flydsl.schedule.plans.attention.problem import Problem


def _apply(function: str, *operands: Expr | float) -> Expr:
    exprs = tuple(x if isinstance(x, Expr) else Constant(dtype=dtypes.float32, value=x) for x in operands)
    return Apply(dtype=dtypes.bool_ if function == "eq" else dtypes.float32, operands=exprs, function=function)


def split_region(problem: Problem, splits: int) -> tuple[Region, list[Region]]:
    region, split = problem.region, Split(problem.region, splits)
    combined: dict[Expr, Expr] = {}
    if problem.gain:
        (mean,) = problem.sums
        row_maxima, totals = (
            split.shares(Statistic(dtype=mean.dtype, operands=(mean,), position=k), "row") for k in range(2)
        )
        row_max = fold("maximum", row_maxima)
        shift = _apply("where", _apply("eq", row_max, -math.inf), 0.0, row_max)
        factors = (
            _apply("exp2", _apply("mul", _apply("sub", x, shift), problem.gain / math.log(2))) for x in row_maxima
        )
        weights = [_apply("mul", *pair) for pair in zip(factors, totals, strict=True)]
        total = fold("add", weights)
        terms = [_apply("mul", *pair) for pair in zip(weights, split.shares(mean), strict=True)]
        combined[mean] = _apply("where", _apply("eq", total, 0.0), 0.0, _apply("div", fold("add", terms), total))
        combined |= {e: (row_max, total)[e.position] for e in region.exprs if isinstance(e, Statistic)}
    else:
        combined = {e: fold("add", split.shares(e)) for e in problem.sums}
    return split.storing(), elementwise_regions(rewritten(region, region.space, Rewriter(combined)).stores, region)


def elementwise_regions(stores: Sequence[Store], region: Region) -> list[Region]:
    """For stores of `region` that now load its sums."""
    return [
        _flattened(chosen, region.rows, cols)
        for placement, cols in (("element", region.cols), ("row", 1))
        if (chosen := [store for store in stores if store.placement == placement])
    ]


def _flattened(stores: Sequence[Store], rows: int, cols: int) -> Region:
    flat = variable(COL, rows * cols)
    rewriter = Rewriter({}, {ROW: flat // cols, COL: flat % cols})
    moved = (Store(s.buffer, rewriter.index(s.offset), rewriter.expr(s.value), "element") for s in stores)
    return Region(IterationSpace((rows, cols), (), (0, 1)), tuple(moved))
