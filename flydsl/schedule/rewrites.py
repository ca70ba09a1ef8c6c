"""Rewrites of whole regions: the online softmax, and cutting a reduction in two for a second kernel to finish."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from flydsl import dtypes
from flydsl.graph.ir import Number
from flydsl.schedule.buffers import Buffer, dense
from flydsl.schedule.index import Index, dot, variable
from flydsl.schedule.region import Frame, Region, Store
from flydsl.schedule.scalar import COL, ROW, Apply, Constant, Expr, Load, Reduced, Reduction, Rewriter, results_of

PART = "part"


def builtin_of(reduction: Reduction) -> str | None:
    return None if reduction.combiner == "online" else reduction.combiner.builtin


def _reduces(expr: Expr, function: str) -> Expr | None:
    """The operand, if `expr` is the row reduction of one float32 value with this function."""
    if not isinstance(expr, Reduced) or expr.dtype != dtypes.float32:
        return None
    reduction = expr.reduction
    return reduction.operands[0] if reduction.over == COL and builtin_of(reduction) == function else None


def _applies(expr: Expr | None, function: str) -> tuple[Expr, ...]:
    return expr.operands if isinstance(expr, Apply) and expr.function == function else ()


def _number(value: Number) -> Expr:
    return Constant(dtype=dtypes.float32, value=value)


@functools.lru_cache(maxsize=4)
def online_softmax(region: Region) -> Region:
    """Finds max(x) and sum(exp(x - max(x))) in one pass instead of two. Returns `region` itself if it has none."""
    pairs = []
    for total in region.exprs:
        shifted = _applies(_reduces(total, "add"), "exp")
        difference = _applies(shifted[0], "sub") if shifted else ()
        if difference and _reduces(difference[1], "maximum") is difference[0]:
            pairs.append((*difference, total))
    if not pairs:
        return region

    rewriter = Rewriter({})
    for x, peak, total in pairs:
        both = Reduction(dtype=x.dtype, operands=(rewriter.expr(x), _number(1.0)), combiner="online", over=COL)
        new_peak, new_total = results_of(both)
        # In a row of -inf the online form skips every element, where the plain one meets exp(-inf - -inf).
        empty = Apply(dtype=dtypes.bool_, operands=(new_peak, _number(-math.inf)), function="eq")
        mended = Apply(dtype=x.dtype, operands=(empty, _number(math.nan), new_total), function="where")
        rewriter.done |= {peak: new_peak, total: mended}
    return Region(region.frame, tuple(replace(store, value=rewriter.expr(store.value)) for store in region.stores))


class Sink(NamedTuple):
    """Where a kernel leaves its share of one result of a reduction. The offset may use the variable `PART`."""

    buffer: Buffer
    offset: Index


Sinks = dict[Reduction, tuple[Sink, ...]]


def cut(region: Region, over: str, parts: int, *, parts_fastest: bool) -> tuple[Sinks, Region]:
    """Moves the end of the reductions over `over`, and the stores that wait for them, into a region of their own."""
    kept, count = (ROW, region.rows) if over == COL else (COL, region.cols)
    row = variable(ROW, count)
    shape = (count, parts)
    strides = dense(shape, (0, 1) if parts_fastest else (1, 0))
    written, read = (
        dot((variable(kept, count), variable(PART, parts)), strides),
        dot((row, variable(COL, parts)), strides),
    )

    sinks: Sinks = {}
    replacements: dict[Expr, Expr] = {}
    for reduction in region.reductions if over == COL else region.column_reductions:
        buffers = [Buffer("partials", "temporary", operand.dtype, shape, strides) for operand in reduction.operands]
        sinks[reduction] = tuple(Sink(buffer, written) for buffer in buffers)
        loads = tuple(Load(dtype=buffer.dtype, indices=(read,), buffer=buffer) for buffer in buffers)
        replacements[reduction] = replace(reduction, operands=loads, over=COL)

    rewriter = Rewriter(replacements, {kept: row})
    waiting = [store for store in region.stores if store.placement == ("row" if over == COL else "column")]
    stores = (Store(s.buffer, rewriter.index(s.offset), rewriter.expr(s.value), "row") for s in waiting)
    return sinks, Region(Frame(shape, (0,), (1,)), tuple(stores))


def _is_dense(buffer: Buffer) -> bool:
    return sum((n - 1) * stride for n, stride in zip(buffer.shape, buffer.strides, strict=True)) == buffer.size - 1


def direct_sinks(region: Region) -> Sinks | None:
    """The row stores themselves as sinks, if each is the bare result of a reduction of its own."""
    stores = [store for store in region.stores if store.placement == "row"]
    if not all(_is_dense(store.buffer) for store in stores):  # a sink is filled as one run of memory
        return None
    sinks: Sinks = {s.value.reduction: (Sink(s.buffer, s.offset),) for s in stores if isinstance(s.value, Reduced)}
    return sinks if len(sinks) == len(stores) == len(region.reductions) else None
