"""Split K: one kernel stores each split's sums, and a second adds them in order and runs the epilogue."""

from __future__ import annotations

from dataclasses import replace

from flydsl.schedule.ir.buffers import Buffer, row_major
from flydsl.schedule.ir.index import Index, dot, variable
from flydsl.schedule.ir.region import Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Expr, Load, Rewriter
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.rewrites import cast, flattened, rewritten, total

SPLIT = "split"


def split_region(problem: Problem, splits: int) -> tuple[Region, Region]:
    region, dtype = problem.region, problem.accumulator
    shape = (splits, region.rows, region.cols)
    row, col = variable(ROW, region.rows), variable(COL, region.cols)
    stores = []
    totals: dict[Expr, Expr] = {}
    for product in region.products:
        buffer = Buffer("partials", "temporary", dtype, shape, row_major(shape))
        offset = dot((variable(SPLIT, splits), row, col), buffer.strides)
        stores.append(Store(buffer, offset, replace(product, dtype=dtype, label=None), "element"))
        offsets = (dot((Index((), split), row, col), buffer.strides) for split in range(splits))
        parts: list[Expr] = [Load(dtype=dtype, indices=(offset,), buffer=buffer) for offset in offsets]
        totals[product] = cast(total(parts), product.dtype)
    return Region(region.space, tuple(stores)), flattened(rewritten(region, region.space, Rewriter(totals)))
