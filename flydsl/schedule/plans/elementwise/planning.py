"""Completes the plan of a region without reductions."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from flydsl.schedule.fusion import cost
from flydsl.schedule.fusion.cost import bytes_moved, instructions, written
from flydsl.schedule.ir.index import ZERO, Division, variable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.coalescing import busiest_unit, coalesced_width
from flydsl.schedule.plans.elementwise.transposes import TILE, crossing_axis, fastest_axis, joined, run_of, staged_loads
from flydsl.schedule.plans.limits import MAX_UNROLLED, check_shared, check_threads, check_unroll, check_width
from flydsl.schedule.plans.records import ElementwiseRank2, ElementwiseVector, Plan
from flydsl.schedule.plans.rows.geometry import ceil_div, natural_width, power_above, whole_accesses
from flydsl.sizes import gcd, is_dynamic, upper_bound
from flydsl.targets import Target

THREADS = 256
BYTES_IN_FLIGHT = 16  # for each thread
STENCIL_READS, STENCIL_WIDTH = 3, 2
WARPS_IN_A_LINE = 4  # at least, since a warp with a vector that crosses into the next line runs both forms
HEAVY_INSTRUCTIONS = 100  # for each element; beyond this, unrolling only makes the code longer


def plan_elementwise(region: Region, target: Target, pins: Pins) -> list[Kernel]:
    return [Kernel(region, *choose_elementwise(region, target, pins), pins.lines)]


def elementwise_cost(region: Region, target: Target) -> float:
    # Transposed loads can be staged in shared memory; transposed stores are not.
    scattered = sum(written(region, store).waste(COL) for store in region.stores)
    return cost.LAUNCH_BYTES + busiest_unit(region, bytes_moved(region) + scattered, COL)


def choose_elementwise(region: Region, target: Target, pins: Pins) -> tuple[Plan, str]:
    crossed = crossing_axis(region)
    if pins.kind is ElementwiseRank2 or (pins.kind is None and crossed is not None):
        return _rank2(region, target, pins, crossed), "an input is contiguous along another axis than the output"
    return _vector(region, target, pins), "every output element needs only its own inputs"


def long_line(region: Region, width: int, target: Target) -> int | None:
    """The length of an inner axis that vectors do not divide, if few warps have a vector that crosses its end."""
    atoms = [atom for expr in region.exprs for index in expr.indices for atom, _ in index.terms]
    sizes = set()
    while atoms:
        if isinstance(atom := atoms.pop(), Division):
            atoms += [inner for inner, _ in atom.operand.terms]
            if atom.operand == variable(COL, region.cols) and not is_dynamic(atom.divisor) and atom.divisor % width:
                sizes.add(atom.divisor)
    return min(sizes) if sizes and min(sizes) >= WARPS_IN_A_LINE * target.wave * width else None


def is_stencil(region: Region) -> bool:
    """Whether a buffer is read at several shifts, some odd. Wide vectors would come in pieces, and saturate L1."""
    shifts = defaultdict(list)
    for access in whole_accesses(region):
        if access.offset.step(COL) == 1:
            shifts[access.buffer].append(access.offset.constant)
    many = (each for each in shifts.values() if len(each) >= STENCIL_READS)
    return any(gcd(2, *(shift - each[0] for shift in each)) == 1 for each in many)


def _vector(region: Region, target: Target, pins: Pins) -> Plan:
    # An access with gaps takes its elements singly, and each touches the more lines the wider the vectors are.
    whole = whole_accesses(region)
    narrowest = min((access.buffer.dtype.itemsize for access in whole if not access.waste(COL)), default=1)
    natural = min(natural_width(region, target), target.access_bytes // narrowest)
    is_narrowed = natural > STENCIL_WIDTH and is_stencil(region)
    width = min(STENCIL_WIDTH if is_narrowed else natural, power_above(region.cols))
    if not pins.get("width") and long_line(region, width, target) is None:  # whose fast path the estimate cannot see
        width, _ = coalesced_width(region, COL, width, lambda _: ZERO, target)
    width = pins.get("width", width)
    vectors = ceil_div(upper_bound(region.cols), width)
    threads = pins.get("threads", min(THREADS, ceil_div(vectors, target.wave) * target.wave))
    reads = [access for access in whole if access.buffer in region.reads]
    in_flight = width * sum(access.buffer.dtype.itemsize * access.gap(COL) for access in reads)
    unroll = 4 if is_narrowed else min(4, power_above(ceil_div(BYTES_IN_FLIGHT, max(in_flight, 1))))
    fills_device = vectors >= unroll * target.units * target.threads_per_unit
    heavy = instructions(region) > HEAVY_INSTRUCTIONS * upper_bound(region.cols)
    unroll = pins.get("unroll", unroll if fills_device and not heavy else 1)
    check_width(width, target, pins)
    check_threads(threads, target, pins)
    check_unroll(unroll, width, pins)
    return ElementwiseVector(threads=threads, width=width, unroll=unroll)


def _rank2(region: Region, target: Target, pins: Pins, crossed: int | None) -> Plan:
    shape, fastest = region.space.shape, fastest_axis(region)
    axes = pins.get("axes")
    others = [axis for axis in region.space.col_axes if axis != fastest]
    if axes is None and fastest is not None and others:
        axes = (others[-1] if crossed is None else crossed, fastest)
    if axes and (axes[0] == axes[1] or not all(0 <= axis < len(shape) for axis in axes)):
        raise pins.refusal(f"axes={axes} are not two different axes of {list(shape)}", "illegal", "axes")
    spans = pins.get(
        "spans", (joined(region, *axes), joined(region, *axes[::-1])) if axes and not pins.get("axes") else None
    )
    runs = [run_of(region, axis, count) for axis, count in zip(axes or (), spans or (1, 1), strict=False)]
    if spans and (min(spans) < 1 or [*map(len, runs)] != [*spans] or set(runs[0]) & set(runs[1])):
        raise pins.refusal(f"spans={spans} do not fit the axes {axes} of {list(shape)}", "illegal", "spans")
    height, length = (math.prod(shape[axis] for axis in run) for run in runs) if axes else (1, region.cols)

    natural = gcd(natural_width(region, target), length)
    threads_x, threads_y, cols, rows = (pins.get(name) for name in ("threads_x", "threads_y", "cols", "rows"))
    width = pins.get("width", gcd(natural, (cols or natural) // (threads_x if cols and threads_x else 1)))
    span = width * (threads_x or 1)
    longest = max(TILE, 8 * width) if upper_bound(height) > 1 and rows != 1 else THREADS * width
    cols = cols or ceil_div(min(longest, power_above(length)), span) * span
    threads_x = threads_x or _divisor_below(max(cols // width, 1), max(THREADS // (threads_y or 1), 1))
    rows = rows or ceil_div(min(TILE, power_above(height)), threads_y or 1) * (threads_y or 1)
    threads_y = threads_y or _divisor_below(rows, max(THREADS // threads_x, 1))
    if cols % (threads_x * width) or rows % threads_y:
        message = f"{threads_y} x {threads_x} threads with vectors of {width} do not divide a tile of {rows} x {cols}"
        raise pins.refusal(message, "illegal", "threads_x", "threads_y", "width")
    check_width(width, target, pins)
    check_threads(threads_x * threads_y, target, pins)
    if (each := rows * cols // (threads_x * threads_y)) > MAX_UNROLLED:
        message = f"a tile of {rows} x {cols} gives each thread {each} elements, and {MAX_UNROLLED} is the most"
        raise pins.refusal(f"{message}; use a smaller tile or more threads", "too big", "rows", "cols")

    plan = ElementwiseRank2(rows=rows, cols=cols, threads_x=threads_x, threads_y=threads_y, width=width, axes=axes)
    plan = replace(plan, spans=spans) if spans != (1, 1) or "spans" in pins.values else plan
    needed = rows * cols * sum(load.dtype.itemsize for load in staged_loads(region, axes, rows))
    if needed > target.shared_bytes // 2 and not pins.values.keys() & {"rows", "threads_y"} and rows > 1:
        return _rank2(region, target, Pins(pins.kind, {**pins.values, "rows": _fitting(rows, needed, target)}), crossed)
    check_shared(needed, target, pins, f"a tile of {_fitting(rows, needed, target)} x {cols} fits")
    return plan


def _fitting(rows: int, needed: int, target: Target) -> int:
    return max(1, rows // power_above(ceil_div(2 * needed, target.shared_bytes)))


def _divisor_below(n: int, limit: int) -> int:
    return next(d for d in range(min(n, limit), 0, -1) if n % d == 0)
