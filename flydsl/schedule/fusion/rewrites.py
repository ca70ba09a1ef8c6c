"""Rewrites of whole regions: two passes as one."""

from __future__ import annotations

import functools
from dataclasses import replace

from flydsl import dtypes
from flydsl.graph.ir.core import Number
from flydsl.graph.ir.rounding import round_number
from flydsl.schedule.fusion.rescaling import online_softmax
from flydsl.schedule.ir.index import ZERO
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import (
    COL,
    FINAL,
    MOMENTS,
    ROW,
    Apply,
    Constant,
    Expr,
    IndexValue,
    Reduced,
    Reduction,
    Rewriter,
    in_order,
    results_of,
)
from flydsl.sizes import Extent, is_dynamic


def builtin_of(reduction: Reduction) -> str | None:
    return reduction.combiner.builtin


def _reduces(expr: Expr, function: str, over: str = COL) -> Expr | None:
    """The operand, if `expr` is the reduction over `over` of one float32 value with this function."""
    if not isinstance(expr, Reduced) or expr.dtype != dtypes.float32:
        return None
    reduction = expr.reduction
    return reduction.operands[0] if reduction.over == over and builtin_of(reduction) == function else None


def _applies(expr: Expr | None, function: str) -> tuple[Expr, ...]:
    return expr.operands if isinstance(expr, Apply) and expr.function == function else ()


def _number(value: Number) -> Expr:
    return Constant(dtype=dtypes.float32, value=value)


def _apply(function: str, *operands: Expr) -> Expr:
    return Apply(dtype=dtypes.float32, operands=operands, function=function)


def _is_count(expr: Expr, count: Extent) -> bool:
    (expr,) = _applies(expr, "cast") or (expr,)
    if isinstance(expr, IndexValue):
        return expr.indices[0] == ZERO + count
    return isinstance(expr, Constant) and expr.value == count


def _is_mean(expr: Expr, x: Expr, count: Extent, over: str = COL) -> bool:
    if quotient := _applies(expr, "div"):
        return _reduces(quotient[0], "add", over) is x and _is_count(quotient[1], count)
    factors = _applies(expr, "mul")
    if not factors or is_dynamic(count) or not isinstance(factors[1], Constant):
        return False
    return _reduces(factors[0], "add", over) is x and factors[1].value == round_number(1 / count, dtypes.float32)


def _is_deviation(expr: Expr, count: Extent, over: str = COL) -> bool:
    """Whether it is x - mean(x), for the mean of `count` elements over `over`."""
    difference = _applies(expr, "sub")
    return bool(difference) and _is_mean(difference[1], difference[0], count, over)


def _squared(expr: Expr | None) -> Expr | None:
    factors = _applies(expr, "mul")
    return factors[0] if factors and factors[0] is factors[1] else None


def _moments_of(x: Expr, over: str) -> Reduction:
    operands = (_number(1.0), x, _number(-0.0))  # adding -0.0 takes no instruction
    return Reduction(dtype=x.dtype, operands=operands, combiner=MOMENTS, over=over)


def column_deviations(term: Expr, rows: Extent, known: dict[Expr, Reduction], run: int | None) -> Expr | None:
    """The sum down a column of x - mean(x) or of its square, from the moments of x. None for any other `term`.

    `known` keeps the moments of each sum of an x, and `run` is the sum's.
    """
    deviation = _squared(term) or term
    if term.dtype != dtypes.float32 or not _is_deviation(deviation, rows, ROW) or FINAL in deviation.operands[0].free:
        return None
    x, mean = deviation.operands
    count, centre, squares = results_of(known.setdefault(mean.operands[0], replace(_moments_of(x, ROW), run=run)))
    error = _apply("sub", centre, mean)
    drift = _apply("mul", count, error)
    return drift if deviation is term else _apply("fma", drift, error, squares)


@functools.lru_cache(maxsize=4)
def sums_from_moments(region: Region) -> Region:
    """Takes the sum of a column from its moments, if it has those anyway. Otherwise it returns `region` itself."""
    moments = {(r.operands[1], r.run): r for r in region.column_reductions if r.combiner is MOMENTS}
    keys = {e: (x, e.reduction.run) for e in region.exprs if isinstance(e, Reduced) and (x := _reduces(e, "add", ROW))}
    sums: dict[Expr, Reduction] = {e: moments[key] for e, key in keys.items() if key in moments}
    if not sums:
        return region
    kept = {e: e for e in in_order(moments.values())}
    rewriter = Rewriter(kept | {total: _apply("mul", *results_of(found)[:2]) for total, found in sums.items()})
    return Region(region.space, tuple(replace(store, value=rewriter.expr(store.value)) for store in region.stores))


def _one_pass_variance(region: Region) -> Region:
    """Finds sum((x - mean(x))²), and sum(x - mean(x)) if that is wanted too, in the pass that finds the mean."""
    found = []
    for total in () if region.scans else region.exprs:
        if (deviation := _squared(_reduces(total, "add"))) and _is_deviation(deviation, region.cols):
            found.append((deviation, total))
    if not found:
        return region

    rewriter = Rewriter({})
    for deviation, total in found:
        # Measured from the row's first element, a large mean costs the running means no precision.
        x, mean = map(rewriter.expr, deviation.operands)
        first = Rewriter({e: e for e in in_order([x]) if COL not in e.free}, {COL: ZERO}).expr(x)
        shifted = Apply(dtype=x.dtype, operands=(x, first), function="sub")
        count, centre, squares = results_of(_moments_of(shifted, COL))
        rewriter.done[total] = squares
        for drift in (e for e in region.exprs if _reduces(e, "add") is deviation):
            error = _apply("add", _apply("sub", first, mean), centre)
            rewriter.done[drift] = _apply("mul", count, error)
            rewriter.done[total] = _apply("fma", rewriter.done[drift], error, squares)
    return Region(region.space, tuple(replace(store, value=rewriter.expr(store.value)) for store in region.stores))


@functools.lru_cache(maxsize=4)
def fewer_passes(region: Region) -> Region:
    """For a row that does not stay in registers. Returns `region` itself if no two of its passes can be one."""
    return _one_pass_variance(online_softmax(region))
