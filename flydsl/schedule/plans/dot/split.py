"""Split K: one kernel stores each split's sums, and a second adds them in a fixed order and runs the epilogue."""

from __future__ import annotations

from dataclasses import replace

from flydsl.schedule.fusion.splitting import Split, fold, rewritten
from flydsl.schedule.ir.buffers import Buffer, row_major
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import IterationSpace, Region, Store
from flydsl.schedule.ir.scalar import COL, ROW, Expr, Load, Rewriter
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.rewrites import cast, flattened, row_sum
from flydsl.schedule.plans.planning import plan_kernels
from flydsl.schedule.plans.records import ReductionTree
from flydsl.schedule.plans.rows.geometry import ceil_div, power_above
from flydsl.targets import Target

FEW_SPLITS = 16  # that one thread adds
THREADS, LEAST_ROWS, UNROLL = 256, 8, 8  # of a block that reduces the parts; so many rows fill a sector


def split_region(problem: Problem, splits: int, target: Target) -> tuple[Region, list[Kernel]]:
    """The region that stores the parts, and the kernels that finish the work."""
    region, split = problem.region, Split(problem.region, splits)
    shares = [split.shares(replace(product, dtype=problem.accumulator, label=None)) for product in region.products]
    first = split.storing()
    if splits <= FEW_SPLITS:
        return first, plan_kernels(_unrolled(region, shares), target, Pins())
    adding, *rest = _reduced(region, [store.buffer for store in first.stores], splits)
    kernels = plan_kernels(adding, target, _adding_plan(problem.points, splits, target))
    return first, kernels + [kernel for each in rest for kernel in plan_kernels(each, target, Pins())]


def _adding_plan(points: int, splits: int, target: Target) -> Pins:
    """The parts are in the cache, so only latency counts: one launch, in which a thread waits for few loads in turn."""
    lanes = min(power_above(ceil_div(splits, UNROLL)), target.max_threads // LEAST_ROWS)
    rows = min(max(THREADS // lanes, LEAST_ROWS), power_above(points))
    fields = {"blocks": 1, "threads": lanes * rows, "rows": rows, "width": 1, "unroll": UNROLL}
    return Pins(ReductionTree, fields if points > 1 else {"blocks": 1})


def _unrolled(region: Region, shares: list[list[Expr]]) -> Region:
    pairs = zip(region.products, shares, strict=True)
    totals: dict[Expr, Expr] = {product: cast(fold("add", each), product.dtype) for product, each in pairs}
    return flattened(rewritten(region, region.space, Rewriter(totals)))


def _reduced(region: Region, buffers: list[Buffer], splits: int) -> list[Region]:
    """Each element of the result is a row of a reduction. An epilogue that is more than stores gets its own kernel."""
    points, dtype = region.rows * region.cols, buffers[0].dtype
    space, point = IterationSpace((points, splits), (0,), (1,)), variable(ROW, points)
    offset = variable(COL, splits) * points + point
    sums = [row_sum(Load(dtype=dtype, indices=(offset,), buffer=buffer)) for buffer in buffers]
    if not (
        region.reductions or region.column_reductions or any(store.valid or store.scatters for store in region.stores)
    ):
        totals: dict[Expr, Expr] = {p: cast(each, p.dtype) for p, each in zip(region.products, sums, strict=True)}
        stores = rewritten(
            region, space, Rewriter(totals, {ROW: point // region.cols, COL: point % region.cols})
        ).stores
        return [Region(space, tuple(replace(store, placement="row") for store in stores))]
    shape = (1, region.rows, region.cols)
    added = [Buffer("sums", "temporary", dtype, shape, row_major(shape)) for _ in buffers]
    stores = tuple(Store(buffer, point, each, "row") for buffer, each in zip(added, sums, strict=True))
    at = variable(ROW, region.rows) * region.cols + variable(COL, region.cols)
    return [Region(space, stores), _unrolled(region, [[Load(dtype=dtype, indices=(at,), buffer=b)] for b in added])]
