"""Split walks: one kernel stores each split's sums, and others combine them in order and run the epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from flydsl import dtypes
from flydsl.schedule.ir.buffers import Buffer, row_major
from flydsl.schedule.ir.index import Index, dot, variable
from flydsl.schedule.ir.region import IterationSpace, Placement, Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Apply, Constant, Expr, Load, Rewriter
from flydsl.schedule.plans.attention.exprs import SPLIT, Statistic
from flydsl.schedule.plans.attention.problem import Problem


def _apply(function: str, *operands: Expr | float) -> Expr:
    exprs = tuple(x if isinstance(x, Expr) else Constant(dtype=dtypes.float32, value=x) for x in operands)
    return Apply(dtype=dtypes.bool_ if function == "eq" else dtypes.float32, operands=exprs, function=function)


def _fold(function: str, terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _apply(function, _fold(function, terms[:half]), _fold(function, terms[half:])) if half else terms[0]


def split_region(problem: Problem, splits: int) -> tuple[Region, list[Region]]:
    region, stores = problem.region, []

    def parts(value: Expr, placement: Placement) -> list[Expr]:
        shape = (splits, region.rows, region.cols if placement == "element" else 1)
        buffer = Buffer("partials", "temporary", dtypes.float32, shape, row_major(shape))
        at = variable(ROW, shape[1]), variable(COL, shape[2])
        stores.append(Store(buffer, dot((variable(SPLIT, splits), *at), buffer.strides), value, placement))
        offsets = (dot((Index((), split), *at), buffer.strides) for split in range(splits))
        return [Load(dtype=dtypes.float32, indices=(offset,), buffer=buffer) for offset in offsets]

    combined: dict[Expr, Expr] = {}
    if problem.gain:
        (mean,) = problem.sums
        row_maxima, totals = (parts(Statistic(dtype=mean.dtype, operands=(mean,), position=k), "row") for k in range(2))
        row_max = _fold("maximum", row_maxima)
        shift = _apply("where", _apply("eq", row_max, -math.inf), 0.0, row_max)
        factors = (
            _apply("exp2", _apply("mul", _apply("sub", x, shift), problem.gain / math.log(2))) for x in row_maxima
        )
        weights = [_apply("mul", *pair) for pair in zip(factors, totals, strict=True)]
        total = _fold("add", weights)
        terms = [_apply("mul", *pair) for pair in zip(weights, parts(mean, "element"), strict=True)]
        combined[mean] = _apply("where", _apply("eq", total, 0.0), 0.0, _apply("div", _fold("add", terms), total))
        combined |= {e: (row_max, total)[e.position] for e in region.exprs if isinstance(e, Statistic)}
    else:
        combined = {e: _fold("add", parts(e, "element")) for e in problem.sums}
    rewriter = Rewriter(combined)
    finished = [replace(store, value=rewriter.expr(store.value)) for store in region.stores]
    return Region(region.space, tuple(stores)), elementwise_regions(finished, region)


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
