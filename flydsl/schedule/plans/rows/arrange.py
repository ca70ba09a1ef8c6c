"""Places a block's threads over rows and columns, for the plans that sweep along rows."""

from __future__ import annotations

import math
from dataclasses import replace

from flydsl.schedule.fusion.cost import bytes_moved, instructions, is_strided
from flydsl.schedule.ir.index import ZERO
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, ROW
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.coalescing import LINE_BYTES, coalesced_width
from flydsl.schedule.plans.limits import (
    MAX_IDLE_PARTS,
    check_shared,
    check_threads,
    check_unroll,
    check_width,
    register_room,
)
from flydsl.schedule.plans.records import ReductionSingleBlock, ReductionWarpRows
from flydsl.schedule.plans.rows.geometry import (
    PEELED_VECTORS,
    Geometry,
    ceil_div,
    natural_width,
    peel,
    power_above,
    run_length,
    whole_loads,
)
from flydsl.sizes import gcd, upper_bound
from flydsl.targets import Target

THREADS = 256
UNROLL, MAX_UNROLL = 4, 16
BYTES_IN_FLIGHT, UNROLLED_INSTRUCTIONS = 64, 256  # for each thread
OTHER_AXIS_GAIN = 2
LEAST_RUN = 128  # vectors


def vector_shape(region: Region, target: Target, pins: Pins) -> Geometry:
    """The vector's axis and width, with one thread for everything."""
    along_rows_only = pins.kind in (ReductionSingleBlock, ReductionWarpRows) or region.column_reductions
    strided = pins.get("vector_axis", "rows" if is_strided(region) and not along_rows_only else "columns") == "rows"
    if strided and along_rows_only:
        raise pins.refusal("this kernel's vectors have to run along its rows' columns", "no plan", "vector_axis")
    width = _widest(region, strided, target, pins.get("rows", 0))
    if not pins.values and (strided or not _is_long_run(region, width)):
        width, time = _coalesced(region, strided, target)
        # Where inputs lie in different orders, the axis with fewer bytes in gaps may still touch far more lines.
        if time > OTHER_AXIS_GAIN * bytes_moved(region) and not along_rows_only and upper_bound(region.rows) > 1:
            other, its_time = _coalesced(region, not strided, target)
            strided, width = (not strided, other) if OTHER_AXIS_GAIN * its_time < time else (strided, width)
    width = pins.get("width", width)
    unroll = UNROLL if pins.values else _unroll(region, width)
    check_width(width, target, pins)
    if strided and pins.get("rows", width) % width:
        raise pins.refusal(f"vectors of {width} do not divide {pins.get('rows')} rows", "illegal", "rows")
    return Geometry(region, strided, width, rows=width if strided else 1, lanes=1, unroll=unroll)


def _widest(region: Region, strided: bool, target: Target, rows: int = 0) -> int:
    width = natural_width(region, target)
    if strided:
        return gcd(width, region.rows, rows)
    return gcd(width, region.cols) if upper_bound(region.cols) < PEELED_VECTORS * width else width


def _coalesced(region: Region, strided: bool, target: Target) -> tuple[int, float]:
    along, shift = (ROW, lambda _: ZERO) if strided else (COL, lambda width: peel(region, width))
    return coalesced_width(region, along, _widest(region, strided, target), shift, target)


def instructions_per_vector(region: Region, width: int) -> int:
    return instructions(region) * width // max(upper_bound(region.rows * region.cols), 1)


def _unroll(region: Region, width: int) -> int:
    """Narrow vectors need more of them in flight, as long as the code stays short."""
    loaded = width * sum(load.dtype.itemsize for load in whole_loads(region))
    most = min(BYTES_IN_FLIGHT // max(loaded, 1), UNROLLED_INSTRUCTIONS // (instructions_per_vector(region, width) + 1))
    return min(max(power_above(most + 1) // 2, UNROLL), MAX_UNROLL) if loaded else UNROLL


def _is_long_run(region: Region, width: int) -> bool:
    """Whether each run of a row can be a part of its own, which is then aligned as a row is."""
    return (run_length(region) or 0) >= LEAST_RUN * width


def whole_warps(lanes: int, target: Target) -> int:
    return power_above(lanes) if lanes <= target.wave else ceil_div(lanes, target.wave) * target.wave


def least_lanes(shape: Geometry, target: Target) -> int:
    """Enough to cover a line of memory, as long as each still gets about as much as the widest vector holds."""
    widest = max(natural_width(shape.region, target), shape.width)
    return min(power_above(ceil_div(shape.vectors * shape.width, widest)), LINE_BYTES // target.access_bytes)


def arrange(shape: Geometry, lanes: int, target: Target, pins: Pins, row_threads: int | None = None) -> Geometry:
    """Settles a block's rows and lanes: from the pins where they say, else from the wishes given."""
    each = shape.width if shape.strided else 1
    threads, rows = pins.get("threads"), pins.get("rows")
    across = rows and rows // each
    along = pins.get("lanes") or (pins.get("warps") and pins.get("warps") * target.wave)
    needed = power_above(ceil_div(shape.region.rows, each))
    if threads and not along:
        along = threads // (across or math.gcd(threads, min(row_threads or max(threads // lanes, 1), needed)))
    along = along or min(lanes, max(target.max_threads // (across or 1), 1))
    if not across:
        across = threads // along if threads else min(row_threads or THREADS, max(THREADS // along, 1), needed)
    if not along or not across or (threads and threads != along * across):
        raise pins.refusal(f"{threads} threads do not divide among these rows and warps", "illegal", "threads")
    geometry = replace(shape, rows=across * each, lanes=along)
    return replace(geometry, unroll=pins.get("unroll", shape.unroll))


def check_geometry(geometry: Geometry, target: Target, pins: Pins) -> None:
    region = geometry.region
    check_threads(geometry.threads, target, pins)
    check_unroll(geometry.unroll, geometry.width, pins)
    vectors = geometry.vectors * (geometry.parts if geometry.run else 1)
    for count, work in ((geometry.parts, vectors), (geometry.resident or 1, geometry.groups)):
        if count > max(work, MAX_IDLE_PARTS):
            message = f"this cuts the work into {count:,} parts, and there is enough for {work:,}"
            raise pins.refusal(message, "too big", "blocks", "turns")
    if geometry.cluster > target.max_cluster:
        limit = f"{target.max_cluster} is the most" if target.max_cluster > 1 else "it has no clusters"
        raise pins.refusal(
            f"a cluster of {geometry.cluster} blocks is too big for {target}: {limit}", "too big", "cluster"
        )
    if geometry.cluster > 1 and region.column_reductions:
        raise pins.refusal("no plan reduces columns in a cluster", "no plan", "cluster")
    if geometry.registers > (room := register_room(geometry.threads, target)):
        message = f"a row of {region.cols:,} takes {geometry.registers:,} registers in each of {geometry.lanes} threads"
        message += f"; {target} has {room} to spare. Use more threads, or residence='shared' or 'streaming'"
        raise pins.refusal(message, "too big", "residence", "threads", "lanes")
    check_shared(geometry.shared_bytes(target), target, pins, "use fewer rows a block or residence='streaming'")
