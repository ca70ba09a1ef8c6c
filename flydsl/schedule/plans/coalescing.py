"""What a warp's accesses cost in the first-level cache, and the vector width that follows from that.

That cache serves one line a cycle. Where a vector has to be read element by element, each of those accesses touches
as many lines as the whole vector would, so narrower vectors are cheaper.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from flydsl.schedule.fusion.cost import LAUNCH_BYTES, accesses, bytes_moved, instructions
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.guards import undivided
from flydsl.schedule.ir.index import Index, Variable, variable
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import COL, ROW, Load, in_order
from flydsl.schedule.ir.vectors import ELEMENT, alignment, is_fixed, picks, run_start, used_elements
from flydsl.sizes import is_dynamic, magnitude, upper_bound
from flydsl.targets import Target

LINE_BYTES = 128
BYTES_PER_LINE = 19  # what memory gives a compute unit in the cycle that a line takes
BYTES_PER_ISSUE = 0.12  # and for one thread's instruction, where no matrix unit works meanwhile
BUSY_SHARE = 0.6  # of the time of memory; beyond it the cache is what a kernel waits for
ELEMENTWISE_BUSY_SHARE = 0.8  # more, since each narrower vector there also works out its own addresses
_WARP, _VECTOR = 32, "vector"


def _accesses_per_vector(buffer: Buffer, offset: Index, guards: Sequence[Index], width: int, target: Target) -> int:
    used = used_elements(guards, width)
    if any(ELEMENT in _names(guard // width) for guard in guards if not is_fixed(guard)):
        return sum(used)
    if ELEMENT not in _names(offset):
        return 1
    if found := picks(buffer, offset, used, target.access_bytes, writes=False):
        return found.accesses
    start = run_start(offset, width)
    return sum(used) if start is None or not all(used) else width // min(alignment(buffer, start), width)


def _names(index: Index) -> set[str]:
    return {v.name for v in index.variables}


@functools.lru_cache(maxsize=16)
def cache_time(region: Region, along: str, width: int, shift: Index, target: Target) -> float:
    """In bytes of memory traffic, for vectors along the variable `along` that start `shift` early."""
    count, other = -(-(region.extents[along] + shift.most) // width), ROW if along == COL else COL
    place = variable(_VECTOR, count) * width + variable(ELEMENT, width) - shift
    lanes = [{_VECTOR: lane % count, other: lane // count % region.extents[other]} for lane in range(_WARP)]
    each: list[tuple[Buffer, Sequence[Index]]] = [(e.buffer, e.indices) for e in region.loads if COL in e.free]
    each += [(store.buffer, [store.offset]) for store in region.stores if store.placement == "element"]
    lines, guarded = 0.0, sum(len(indices) > 1 for _, indices in each)  # of a concatenation's loads, one is live
    for buffer, (first, *guards) in each:
        if not any(v.source for v in first.variables):
            indices = (first, *map(undivided, guards))
            offset, *guards = (index.substitute(lambda v: place if v.name == along else None) for index in indices)
            touched = {offset.evaluate(lane) * buffer.dtype.itemsize // LINE_BYTES for lane in lanes}
            lines += (
                len(touched) * _accesses_per_vector(buffer, offset, guards, width, target) / (guarded if guards else 1)
            )
    return BYTES_PER_LINE * lines * region.rows * region.cols / (_WARP * width)


def gather_time(region: Region, along: str) -> float:
    """The same for the loads at which neighbours along `along` each have an index of their own, from memory."""
    time = 0.0
    for load in region.loads:
        reach = 0
        for atom, scale in load.offset.terms:
            if isinstance(atom, Variable) and atom.source:
                indices = (e for e in in_order([atom.source]) if isinstance(e, Load))
                reach += magnitude(atom.extent * scale) * any(index.offset.step(along) != 0 for index in indices)
        lines = min(-(-reach * load.dtype.itemsize // LINE_BYTES), _WARP)
        time += BYTES_PER_LINE * lines * upper_bound(region.points(load.free)) / _WARP
    return time


def busiest_unit(region: Region, moved: float, along: str) -> float:
    """The time of a kernel without dots: that of memory, of the arithmetic, or of the cache."""
    return max(moved, instructions(region) * BYTES_PER_ISSUE, gather_time(region, along))


def coalesced_width(
    region: Region, along: str, widest: int, shift: Callable[[int], Index], target: Target
) -> tuple[int, float]:
    """The widest vector that keeps the cache ahead of memory, or else one near the best, and its `cache_time`."""
    buffers = [access.buffer for access in accesses(region)]
    if is_dynamic(region.rows, region.cols, *(n for buffer in buffers for n in (*buffer.shape, *buffer.strides))):
        return widest, 0
    if (moved := bytes_moved(region, along)) < LAUNCH_BYTES:
        return widest, 0
    enough, times = (ELEMENTWISE_BUSY_SHARE if region.is_elementwise else BUSY_SHARE) * moved, {}
    for width in (widest >> k for k in range(widest.bit_length())):
        times[width] = cache_time(region, along, width, shift(width), target)
        if times[width] <= enough:
            return width, times[width]
    return next((width, time) for width, time in times.items() if time <= min(times.values()) / BUSY_SHARE)
