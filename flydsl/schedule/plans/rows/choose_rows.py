"""Completes the plan of a region with reductions."""

from __future__ import annotations

import math
from dataclasses import fields, replace

from flydsl.schedule.fusion.cost import bytes_moved, instructions
from flydsl.schedule.fusion.rewrites import builtin_of, fewer_passes
from flydsl.schedule.ir.index import ZERO
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, Load
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.limits import WORKING_REGISTERS, register_room
from flydsl.schedule.plans.records import (
    Plan,
    ReductionAtomic,
    ReductionSingleBlock,
    ReductionTree,
    ReductionWarpRows,
    RowPipeline,
)
from flydsl.schedule.plans.rows.arrange import (
    LEAST_RUN,
    MAX_UNROLL,
    THREADS,
    UNROLL,
    arrange,
    check_geometry,
    instructions_per_vector,
    least_lanes,
    vector_shape,
    whole_warps,
)
from flydsl.schedule.plans.rows.choose_sort import with_threads
from flydsl.schedule.plans.rows.geometry import (
    SPARE_REGISTERS,
    Geometry,
    ceil_div,
    power_above,
    run_length,
    whole_loads,
)
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.targets import Target

WARP_STEPS = 8  # a row that takes a warp more steps than this gets a block
LEAST_STEPS = 8  # for each thread, or a row is not cut among more blocks
STEP_INSTRUCTIONS = 64  # a step with so many counts as one
STRIDED_STEPS = 64  # the most for each thread, where there are rows enough to fill the device
LEAST_RUN_LANES = 8
# (most threads on a row, most registers of each that hold it): the first that takes the row is used.
IN_BLOCK = ((256, 16), (256, 32), (256, 64))
IN_CLUSTER = ((256, 64), (512, 64))
IN_LARGE_BLOCK = ((512, 64), (1024, 32))
WITH_COLUMN_SUMS = ((512, 64), (512, 80), (1024, 32))  # alone on its unit, a block gains by meeting in fewer warps
IN_SMALL_BLOCK = (128, 64)  # for heavy arithmetic: the work that each thread repeats for the row counts then
SHORT_WIDTH, SHORT_LANES = 4, 4  # the most of each for a short strided row
HEAVY = 3  # instructions for each byte
SHARED_PART = 32 << 10  # of a row, in each block of a cluster
SHARED_SHARE = 0.5  # of a unit's shared memory, so that one block can load while another computes


def choose_rows(region: Region, target: Target, pins: Pins) -> tuple[Plan, Region, str]:
    """The plan, the region as that plan runs it, and the reason for the plan."""
    streamed = fewer_passes(region)
    shape = vector_shape(region, target, pins)
    one_pass = len(streamed.passes) == 1 and not region.column_reductions
    kind, reason = pins.kind, ""
    if kind is None:
        # The plain two passes cost nothing more while the row fits a block's registers.
        cheap = streamed is not region and not shape.strided and upper_bound(region.cols) <= math.prod(IN_BLOCK[1])
        if not one_pass or cheap or pins.get("cluster", 1) > 1:
            kind = RowPipeline
    elif kind is not RowPipeline and not one_pass:
        message = f"{kind.__name__} makes one pass over a row, and this kernel needs more; use RowPipeline"
        raise pins.refusal(message, "no plan", "plan")

    if kind is RowPipeline:
        geometry, reason = _pipeline(shape, streamed, target, pins)
    else:
        geometry = _reduction(replace(shape, region=streamed), target, pins, kind)
        kind, reason = _name(geometry, target, kind)
    _check(geometry, kind, target, pins)
    return _record(geometry, kind, target, pins), geometry.region, reason


def finishing_kernel(region: Region, target: Target) -> Kernel:
    """The second kernel of a reduction that `rewrites.cut` has cut."""
    plan, region, _ = choose_rows(region, target, with_threads(region, target, Pins(ReductionTree, {"blocks": 1})))
    return Kernel(region, plan, "it joins the parts that the last kernel left")


def loaded_ahead(geometry: Geometry, target: Target) -> list[Load]:
    """What a resident block loads a turn early, since no other block on its compute unit loads while it computes."""
    if not geometry.resident or geometry.resident >= geometry.groups or geometry.blocks_per_unit(target) > 1:
        return []
    loads = whole_loads(geometry.region)
    words = geometry.steps * sum(ceil_div(geometry.width * load.dtype.itemsize, 4) for load in loads)
    room = register_room(geometry.threads, target) + WORKING_REGISTERS - SPARE_REGISTERS
    return loads if geometry.registers + words <= room else []


def _across(shape: Geometry, target: Target, pins: Pins, may_cut: bool, most_lanes: int = THREADS) -> Geometry:
    """A block for a strided axis: a warp's width of rows, or fewer if that is the only way to more blocks."""
    vectors = ceil_div(upper_bound(shape.region.rows), shape.width)
    row_threads = min(power_above(vectors), 32)
    while not may_cut and row_threads > 2 and ceil_div(vectors, row_threads) < target.units:
        row_threads //= 2
    lanes = min(THREADS // row_threads, power_above(ceil_div(shape.region.cols, UNROLL)), most_lanes)
    return arrange(shape, lanes, target, pins, min(THREADS // lanes, power_above(vectors)))


def _reduction(shape: Geometry, target: Target, pins: Pins, kind: type[Plan] | None) -> Geometry:
    rows, vectors = upper_bound(shape.region.rows), shape.vectors
    room = target.units * target.threads_per_unit // (2 if shape.strided else 1)
    least_steps = _least_steps(shape)
    long = vectors >= 2 * least_steps * (32 if shape.strided else THREADS)
    may_cut = kind not in (ReductionSingleBlock, ReductionWarpRows) and pins.get("blocks") != 1 and long
    if may_cut and (by_runs := _by_runs(shape, target, pins)):
        return by_runs
    if shape.strided:
        # Threads on a strided row meet through shared memory, so they share one only if rows are few or long.
        sharing = max(ceil_div(room, ceil_div(rows, shape.width)), ceil_div(vectors, STRIDED_STEPS))
        geometry = _across(shape, target, pins, may_cut, power_above(sharing))
    else:
        lanes = max(power_above(ceil_div(vectors, UNROLL)), least_lanes(shape, target))
        plenty = rows * target.wave >= room and vectors <= WARP_STEPS * target.wave
        # The largest blocks spare the second launch, if there are enough rows for them to fill the device.
        enough = rows * target.max_threads >= room / 2
        widest = max(THREADS, power_above(room // rows + 1) // 2) if enough else THREADS
        lanes = min(lanes, target.wave if kind is ReductionWarpRows or plenty else min(widest, target.max_threads))
        geometry = arrange(
            shape, lanes, target, pins, 1 if kind is ReductionSingleBlock or lanes > target.wave else None
        )
    wanted = min(room // (geometry.threads * geometry.groups), vectors // (geometry.lanes * least_steps))
    geometry = replace(geometry, parts=pins.get("blocks", max(wanted, 1) if may_cut else 1))
    if geometry.threads * geometry.blocks < room / 2 or geometry.steps < LEAST_STEPS:
        return geometry
    # A full device has loads enough in flight, unless it is kept half empty to leave fewer partial rows.
    return replace(
        geometry, unroll=pins.get("unroll", min(2 * shape.unroll, MAX_UNROLL) if shape.strided else shape.unroll // 2)
    )


def _least_steps(shape: Geometry) -> int:
    """Fewer where a step is long: it has much arithmetic, or loads that wait for other loads."""
    each = instructions_per_vector(shape.region, shape.width)
    gathers = any(load.inputs and COL in load.free for load in shape.region.loads)
    return max(LEAST_STEPS // max(each // STEP_INSTRUCTIONS, 4 if gathers else 1), 1)


def _by_runs(shape: Geometry, target: Target, pins: Pins) -> Geometry | None:
    """A part for each contiguous run of a row, where vectors across their ends would make every load a gather."""
    run = None if shape.strided else run_length(shape.region)
    if not run or run % shape.width == 0 or run < LEAST_RUN * shape.width:
        return None
    shape = replace(shape, parts=shape.region.cols // run)
    lanes = min(max(power_above(shape.vectors // (2 * LEAST_STEPS)), LEAST_RUN_LANES), THREADS)
    busy = upper_bound(shape.region.rows) * shape.parts * lanes >= target.units * THREADS
    if pins.get("blocks", shape.parts if busy else 1) != shape.parts:
        return None
    return replace(arrange(shape, lanes, target, pins), unroll=pins.get("unroll", UNROLL // 2))


def _name(geometry: Geometry, target: Target, kind: type[Plan] | None) -> tuple[type[Plan], str]:
    if kind:
        return kind, ""
    if geometry.strided:
        return ReductionTree, "the reduced axis is strided"
    if geometry.run:
        return ReductionTree, "a row lies in runs that start within vectors, so each is a part"
    if geometry.parts > 1:
        return ReductionTree, "too few outputs to fill the device with a block for each"
    if target.wave % geometry.lanes == 0:
        return ReductionWarpRows, "a row is short enough for one warp"
    return (ReductionSingleBlock if geometry.rows == 1 else ReductionTree), "a row is long enough for a block"


def _short_and_strided(shape: Geometry, target: Target, pins: Pins) -> Geometry | None:
    """Threads on a strided row meet through shared memory, once for each row of a vector, so few should share one."""
    if not shape.strided or shape.region.scans or pins.values:
        return None
    width = min(shape.width, SHORT_WIDTH)
    shape = replace(shape, width=width, rows=width, residence="registers")
    lanes = power_above(ceil_div(shape.registers, IN_SMALL_BLOCK[1]))
    threads = upper_bound(shape.region.rows) // width * lanes
    if not shape.registers or lanes > SHORT_LANES or threads < target.units * target.threads_per_unit // 2:
        return None
    return arrange(shape, lanes, target, pins, IN_SMALL_BLOCK[0] // lanes)


def _pipeline(shape: Geometry, streamed: Region, target: Target, pins: Pins) -> tuple[Geometry, str]:
    region, wanted = shape.region, pins.get("residence")
    if region.column_reductions or region.scans:
        if wanted not in (None, "registers"):
            raise pins.refusal(
                "a row that is scanned, or summed into columns, stays in registers", "no plan", "residence"
            )
        wanted = "registers"
    if pins.get("blocks") and not region.column_reductions:
        raise pins.refusal("blocks is for kernels that also reduce columns; this one does not", "no plan", "blocks")

    if short := _short_and_strided(shape, target, pins):
        return short, "a short row fits the registers of a few threads"

    def sized(residence: str, lanes: int, cluster: int = 1) -> Geometry:
        start = replace(shape, region=region if residence == "registers" else streamed)
        if shape.strided:
            geometry = _across(start, target, pins, may_cut=False)
        else:
            lanes = whole_warps(lanes, target)
            geometry = arrange(start, lanes, target, pins, max(THREADS // 2 // lanes, 1))
        return replace(geometry, residence=residence, cluster=pins.get("cluster", cluster))  # type: ignore[arg-type]

    # What one vector of the row takes in registers.
    held = max(replace(shape, residence="registers", lanes=shape.vectors).registers, shape.width)
    clusters = [n for n in (2, 4, 8) if n <= target.max_cluster and not shape.strided and not region.column_reductions]
    options = [(1, *limits) for limits in IN_BLOCK]
    options += [(cluster, *limits) for limits in IN_CLUSTER for cluster in clusters]
    options += [(1, *limits) for limits in (WITH_COLUMN_SUMS if region.column_reductions else IN_LARGE_BLOCK)]
    # Shared memory holds narrow data as it is, where registers would hold it widened.
    packed = shape.width * sum(load.dtype.itemsize for load in region.reread)
    if clusters and not wanted and packed < 4 * held and shape.vectors * held > math.prod(IN_BLOCK[-1]):
        cluster = next((n for n in clusters if shape.vectors * packed <= n * SHARED_PART), clusters[-1])
        geometry = sized(
            "shared", THREADS if shape.vectors >= cluster * THREADS * LEAST_STEPS else THREADS // 2, cluster
        )
        if geometry.shared_bytes(target) <= SHARED_SHARE * target.shared_bytes:
            return geometry, "the row is narrow data, and fits the shared memory of a cluster"
    if instructions(region) > HEAVY * bytes_moved(region):
        options.insert(0, (1, *IN_SMALL_BLOCK))

    geometry = shape
    for cluster, most_lanes, most_registers in options if wanted in (None, "registers") else ():
        steps = max(most_registers // held, 1)
        lanes = max(ceil_div(shape.vectors, steps * pins.get("cluster", cluster)), least_lanes(shape, target))
        # A range of sizes ends at a power of two, and a row that starts within a vector takes one more.
        spare = target.wave * (is_dynamic(region.cols) and shape.shift != ZERO and most_lanes < target.max_threads)
        geometry = sized("registers", min(lanes, most_lanes + spare), cluster)
        pinned_lanes = pins.values.keys() & {"lanes", "warps", "threads"}
        if geometry.steps <= steps or (pinned_lanes and geometry.registers <= IN_BLOCK[-1][1]):
            break
    else:
        if wanted != "registers":
            geometry = sized("shared", min(shape.vectors, 2 * THREADS))
            if wanted == "shared" or (
                not wanted and geometry.shared_bytes(target) <= SHARED_SHARE * target.shared_bytes
            ):
                return geometry, "the row is too long for registers"
            return sized("streaming", min(shape.vectors, 2 * THREADS)), "the row is too long to stay on the chip"

    if not region.column_reductions:
        return geometry, "the row fits the registers of " + ("a cluster" if geometry.cluster > 1 else "one block")
    per_unit = geometry.blocks_per_unit(target)
    resident = pins.get("blocks", min(geometry.groups, target.units * per_unit))
    return replace(geometry, resident=resident), "rows and columns are reduced in one pass"


def _check(geometry: Geometry, kind: type[Plan], target: Target, pins: Pins) -> None:
    region = geometry.region
    check_geometry(geometry, target, pins)
    if kind is ReductionSingleBlock and geometry.rows > 1:
        raise pins.refusal(f"ReductionSingleBlock has one row a block, not {geometry.rows}", "no plan", "rows")
    if kind is ReductionWarpRows and target.wave % geometry.lanes:
        message = (
            f"ReductionWarpRows gives a row a warp of {target.wave} or a part of one, not {geometry.lanes} threads"
        )
        raise pins.refusal(message, "no plan", "threads", "rows", "lanes")
    if kind is not RowPipeline and pins.get("cluster", 1) > 1:
        raise pins.refusal(f"{kind.__name__} has no clusters; use RowPipeline", "no plan", "cluster")
    if kind is ReductionAtomic:
        for reduction in region.reductions:
            function, dtype = builtin_of(reduction), reduction.dtype
            if dtype.bits < 32 or not (function == "add" or (function in ("maximum", "minimum") and dtype.is_integer)):
                message = "atomics take sums, and integer maxima and minima, of 32 or 64 bits; use combine='tree'"
                raise pins.refusal(message, "no plan", "plan")


def _record(geometry: Geometry, kind: type[Plan], target: Target, pins: Pins) -> Plan:
    values = {
        "threads": geometry.threads,
        "rows": geometry.rows,
        "warps": ceil_div(geometry.lanes, target.wave),
        "cluster": geometry.cluster,
        "residence": geometry.residence,
        "width": geometry.width,
        "unroll": geometry.unroll,
        "prefetch": pins.get("prefetch"),
        "vector_axis": "rows" if geometry.strided else "columns",
        "blocks": geometry.resident if kind is RowPipeline else geometry.parts,
    }
    return kind(**{f.name: values[f.name] for f in fields(kind)})
