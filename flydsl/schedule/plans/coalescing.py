"""Chooses a vector's width by what a warp's accesses cost in the first-level cache.

That cache serves one line a cycle. Where a vector has to be read element by element, each of those accesses touches
as many lines as the whole vector would, so narrower vectors are cheaper.
"""

from __future__ import annotations

from collections.abc import Callable

from flydsl.schedule.fusion.cost import LAUNCH_BYTES, Access, accesses, bytes_moved
from flydsl.schedule.ir.index import Index, variable
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, ROW
from flydsl.schedule.ir.vectors import ELEMENT, alignment, picks, run_start
from flydsl.sizes import is_dynamic
from flydsl.targets import Target

LINE_BYTES = 128
BYTES_PER_LINE = 19  # what memory gives a compute unit in the cycle that a line takes
BUSY_SHARE = 0.6  # of the time of memory; beyond it the cache is what a kernel waits for
_WARP, _VECTOR = 32, "vector"


def _accesses_per_vector(access: Access, offset: Index, width: int, target: Target) -> int:
    if all(v.name != ELEMENT for v in offset.variables):
        return 1
    if found := picks(access.buffer, offset, [True] * width, target.access_bytes, writes=False):
        return found.accesses
    start = run_start(offset, width)
    return width if start is None else width // min(alignment(access.buffer, start), width)


def cache_time(region: Region, along: str, width: int, shift: Index, target: Target) -> float:
    """In bytes of memory traffic, for vectors along the variable `along` that start `shift` early."""
    count, other = -(-(region.extents[along] + shift.most) // width), ROW if along == COL else COL
    place = variable(_VECTOR, count) * width + variable(ELEMENT, width) - shift
    lanes = [{_VECTOR: lane % count, other: lane // count % region.extents[other]} for lane in range(_WARP)]
    lines = 0
    for access in accesses(region):
        if access.count == region.rows * region.cols and not any(v.source for v in access.offset.variables):
            offset = access.offset.substitute(lambda v: place if v.name == along else None)
            touched = {offset.evaluate(lane) * access.buffer.dtype.itemsize // LINE_BYTES for lane in lanes}
            lines += len(touched) * _accesses_per_vector(access, offset, width, target)
    return BYTES_PER_LINE * lines * region.rows * region.cols / (_WARP * width)


def coalesced_width(region: Region, along: str, widest: int, shift: Callable[[int], Index], target: Target) -> int:
    """The widest vector that keeps the cache ahead of memory, or else the one that comes close to doing so best."""
    buffers = [access.buffer for access in accesses(region)]
    if is_dynamic(region.rows, region.cols, *(n for buffer in buffers for n in (*buffer.shape, *buffer.strides))):
        return widest
    if (moved := bytes_moved(region, along)) < LAUNCH_BYTES:
        return widest
    enough, times = BUSY_SHARE * moved, {}
    for width in (widest >> k for k in range(widest.bit_length())):
        times[width] = cache_time(region, along, width, shift(width), target)
        if times[width] <= enough:
            return width
    return next(width for width, time in times.items() if time <= min(times.values()) / BUSY_SHARE)
