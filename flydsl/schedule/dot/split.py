"""Split K: one kernel stores each split's sums, and a second adds them in order and runs the epilogue."""

from __future__ import annotations

from dataclasses import replace

from flydsl.schedule.buffers import Buffer, row_major
from flydsl.schedule.dot.problem import Problem
from flydsl.schedule.index import Index, dot, variable
from flydsl.schedule.region import Frame, Region, Store
from flydsl.schedule.scalar import COL, ROW, Apply, Expr, Load, Rewriter

SPLIT = "split"


def split_region(problem: Problem, splits: int) -> tuple[Region, Region]:
    region, dtype = problem.region, problem.accumulator
    shape = (splits, region.rows, region.cols)
    row, col = variable(ROW, region.rows), variable(COL, region.cols)
    stores, totals = [], {}
    for product in region.products:
        buffer = Buffer("partials", "temporary", dtype, shape, row_major(shape))
        offset = dot((variable(SPLIT, splits), row, col), buffer.strides)
        stores.append(Store(buffer, offset, replace(product, dtype=dtype, label=None), "element"))
        offsets = (dot((Index((), split), row, col), buffer.strides) for split in range(splits))
        total = _sum([Load(dtype=dtype, indices=(offset,), buffer=buffer) for offset in offsets])
        if dtype != product.dtype:
            total = Apply(dtype=product.dtype, operands=(total,), function="cast")
        totals[product] = total
    return Region(region.frame, tuple(stores)), _flattened(_rewritten(region, region.frame, Rewriter(dict(totals))))


def _sum(terms: list[Expr]) -> Expr:
    if len(terms) == 1:
        return terms[0]
    halves = _sum(terms[: len(terms) // 2]), _sum(terms[len(terms) // 2 :])
    return Apply(dtype=terms[0].dtype, operands=halves, function="add")


def _rewritten(region: Region, frame: Frame, rewriter: Rewriter) -> Region:
    stores = (replace(s, value=rewriter.expr(s.value), offset=rewriter.index(s.offset)) for s in region.stores)
    return Region(frame, tuple(stores))


def _flattened(region: Region) -> Region:
    """A region without reductions has one row."""
    if not region.is_elementwise:
        return region
    frame, flat = region.frame, variable(COL, region.rows * region.cols)
    rewriter = Rewriter({}, {ROW: flat // region.cols, COL: flat % region.cols})
    return _rewritten(region, Frame(frame.shape, (), frame.row_axes + frame.col_axes), rewriter)
