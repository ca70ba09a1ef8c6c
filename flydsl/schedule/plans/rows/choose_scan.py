"""Completes the `Scan` plan, and sizes the memory through which its blocks look back."""

from __future__ import annotations

from dataclasses import replace

from flydsl import dtypes
from flydsl.schedule.fusion.cost import is_one_scan
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.index import ZERO
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.region import Region
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.records import Scan
from flydsl.schedule.plans.rows.arrange import (
    LINE_BYTES,
    THREADS,
    arrange,
    check_geometry,
    least_lanes,
    vector_shape,
    whole_warps,
)
from flydsl.schedule.plans.rows.geometry import Geometry, ceil_div, power_above, whole_accesses
from flydsl.targets import Target

REGISTERS = 32  # of each thread, for its share of the row
BUSY = 2  # with this many groups of rows for each compute unit, no row is shared
PREFETCH = 1  # blocks; the point is to start loading while the block waits for its number
LONG = 4  # rounds of blocks, from which larger parts cost no parallelism
PARKING_SHARE = 0.92  # of a compute unit's shared memory
PARKED_TOGETHER = 4  # vectors; an odd one out makes the assembler spill
STATE_WORDS = 2  # a vector of states across a strided axis; each word costs many registers in the look-back


def choose_scan(region: Region, target: Target, pins: Pins) -> Kernel | None:
    """None if the scans belong in a `RowPipeline`."""
    if not region.commutative:
        raise pins.refusal("no plan has both a scan and a reduction that does not commute", "no plan", "plan")
    if pins.kind is Scan and not is_one_scan(region):
        raise pins.refusal(
            "Scan makes one pass over a row, and this kernel needs more; use RowPipeline", "no plan", "plan"
        )
    if pins.kind not in (None, Scan) or not is_one_scan(region) or pins.get("cluster", 1) > 1:
        return None

    shape = replace(vector_shape(region, target, pins), residence="registers")
    if shape.strided:
        shape = replace(shape, width=pins.get("width", min(shape.width, max(_strided_width(shape), STATE_WORDS))))
    geometry = _cut(shape, target, pins, REGISTERS)
    alone = pins.get("turns", 1) > 1 or pins.get("blocks", 1 if geometry.groups >= BUSY * target.units else 2) == 1
    serial = alone and pins.get("turns") != 1
    if shape.strided and not serial:
        # Each part looks back for many rows, so the states are narrower and the parts fewer.
        shape = replace(shape, width=pins.get("width", _strided_width(shape)))
        geometry = _cut(shape, target, pins, 2 * REGISTERS)
    parked = pins.get("parked", 0 if serial or "items" in pins.values else _parked(geometry, target))
    if parked:
        geometry = replace(_cut(shape, target, pins, REGISTERS // 2, parked), parked=parked)
        if geometry.steps <= parked or region.reread:
            message = "a scan parks fewer vectors than its items, and none if its inputs are used again after it"
            raise pins.refusal(message, "no plan", "parked")
    geometry = replace(geometry, serial=serial and geometry.parts > 1)
    blocks, turns = (1, geometry.parts) if serial else (geometry.parts, 1)
    if blocks != pins.get("blocks", blocks):
        raise pins.refusal("a row is shared among blocks, or taken in turns by one; not both", "no plan", "turns")
    if blocks > 1 and geometry.lanes == 1:
        raise pins.refusal("blocks that share a row need two threads each on it", "no plan", "threads", "blocks")
    check_geometry(geometry, target, pins)

    plan = Scan(
        blocks=blocks,
        threads=geometry.threads,
        items=geometry.items,
        parked=pins.get("parked", parked or None),
        turns=turns,
        rows=geometry.rows,
        width=geometry.width,
        vector_axis="rows" if shape.strided else "columns",
        prefetch=pins.get("prefetch", PREFETCH if blocks > target.units and not shape.strided else None),
    )
    if blocks == 1:
        return Kernel(
            region,
            plan,
            "there are rows enough for a block each" if turns > 1 else "a block holds a whole row",
            pins.lines,
        )
    size = 1 + geometry.groups * geometry.row_threads * look_back_words(geometry)
    scratch = Buffer("look-back", "temporary", dtypes.uint64, (size,), (1,))
    return Kernel(region, plan, "blocks share a row and look back", pins.lines, scratch=((scratch, 0),))


def _cut(shape: Geometry, target: Target, pins: Pins, registers: int, parked: int = 0) -> Geometry:
    """Cuts a row into parts, of each of which a thread holds about `registers`, and `parked` vectors more."""
    most = pins.get("items", pins.get("unroll", max(registers // replace(shape, items=1).registers, 1) + parked))
    counts = [pins.get("blocks"), pins.get("turns")]
    parts = max(filter(None, counts), default=1) if all(counts) or any(n and n > 1 for n in counts) else None
    lanes = ceil_div(shape.vectors, most * (parts or 1))
    if shape.strided:
        across = min(power_above(ceil_div(shape.region.rows, shape.width)), max(LINE_BYTES // _vector_bytes(shape), 1))
        lanes = min(power_above(lanes), THREADS // across)
        geometry = arrange(shape, lanes, target, pins, THREADS // lanes)
    else:
        # Where rows are not aligned, any vector of a thread may be a ragged end, and each pays for that.
        least = least_lanes(shape, target) if shape.shift == ZERO else min(shape.vectors, target.wave)
        lanes = whole_warps(min(max(lanes, least), THREADS), target)
        geometry = arrange(shape, lanes, target, pins)
    parts = parts or ceil_div(shape.vectors, geometry.lanes * most)
    items = pins.get("items", pins.get("unroll", ceil_div(shape.vectors, geometry.lanes * parts)))
    if parts * items * geometry.lanes < shape.vectors:
        message = f"{parts} parts of {geometry.lanes} threads with {items} items do not cover {shape.vectors:,} vectors"
        raise pins.refusal(message, "illegal", "blocks", "turns", "items")
    return replace(geometry, parts=parts, items=items, unroll=1)


def _parked(geometry: Geometry, target: Target) -> int:
    """A block loads nothing while it waits, so the more data a full device holds, the less the waits cost."""
    if geometry.strided or geometry.region.reread or geometry.blocks < 4 * LONG * target.units:
        return 0
    each = replace(geometry, parked=1).shared_bytes(target) - geometry.shared_bytes(target)
    fit = int(PARKING_SHARE * target.shared_bytes) // (geometry.blocks_per_unit(target) * each)
    return fit - fit % PARKED_TOGETHER


def _vector_bytes(shape: Geometry) -> int:
    return shape.width * min((access.buffer.dtype.itemsize for access in whole_accesses(shape.region)), default=4)


def _strided_width(shape: Geometry) -> int:
    """Narrow vectors, but at least a word of the narrowest data."""
    components = sum(len(scan.operands) for scan in shape.region.scans)
    return min(shape.width, max(STATE_WORDS // components, 4 * shape.width // _vector_bytes(shape), 1))


def look_back_digits(geometry: Geometry) -> tuple[int, list[int]]:
    """The radix in which parts are numbered, with as few digits as can be, and the totals that each digit has."""
    digits = 1
    while geometry.lanes**digits < geometry.parts:
        digits += 1
    radix = next(radix for radix in range(2, geometry.lanes + 1) if radix**digits >= geometry.parts)
    return radix, [ceil_div(geometry.parts, radix**digit) for digit in range(digits)]


def look_back_words(geometry: Geometry) -> int:
    """The 64-bit words that one team needs. The first word of the whole buffer counts the blocks instead."""
    each = sum(ceil_div(e.dtype.itemsize, 4) for scan in geometry.region.scans for e in scan.operands)
    return each * (geometry.width if geometry.strided else 1) * sum(look_back_digits(geometry)[1])
