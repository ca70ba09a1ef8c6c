"""The threads of a region that sorts its rows, or keeps the smallest of each. Few on a row do the least work."""

from __future__ import annotations

from dataclasses import replace

from flydsl.dtypes import DType
from flydsl.schedule.fusion.cost import is_strided
from flydsl.schedule.ir.index import ZERO
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.sorts import Smallest, sorts_of
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.records import Plan, RowPipeline
from flydsl.schedule.plans.rows.geometry import Geometry, ceil_div, natural_width, peel, power_above
from flydsl.sizes import gcd, upper_bound
from flydsl.targets import Target

THREADS = 128  # in a block, unless one row has more
MAX_LANES = 512
ITEMS, ITEMS_OF_FEW_ROWS, MAX_ITEMS = 16, 8, 33  # for each thread of a sort
BUSY_THREADS = 512  # for each compute unit
SHARED_SHARE = 0.9  # the rest is for the kernel's reductions
MIN_STRIDED_ROWS = 4  # in a block, for its loads to run across them
TURNS = 8  # lists that a thread merges into its own, for each that it takes from another thread
MAX_HELD = 64  # elements in a thread's registers
SECTOR_BYTES = 32


def longest_sorted(word: DType, target: Target) -> int:
    """The longest row that one block sorts."""
    fits = int(SHARED_SHARE * target.shared_bytes) // ((ITEMS + 1) * word.itemsize)
    return ITEMS * min(power_above(fits + 1) // 2, MAX_LANES)


def with_threads(region: Region, target: Target, pins: Pins) -> Pins:
    """The pins, and what a sort or a top-k in the region wants for the fields that they leave open."""
    if sorts_of(region):
        return _for_sort(region, target, pins)
    tops = [r.combiner for r in region.reductions if isinstance(r.combiner, Smallest)]
    if any(top.lists for top in tops):  # each term has many words
        return replace(pins, values={"width": 1, "unroll": 1} | pins.values)
    counts = [top.count for top in tops]
    if not counts or pins.values or is_strided(region):
        return pins
    width, length = natural_width(region, target), upper_bound(region.cols)
    each = min(TURNS * max(*counts, width), MAX_HELD)
    filling = ceil_div(target.units * BUSY_THREADS, upper_bound(region.rows))
    lanes = max(
        length // each, SECTOR_BYTES // target.access_bytes, min(filling, ceil_div(length, max(*counts, width)))
    )
    values = {"unroll": max(ceil_div(max(counts), width), 4)} | (
        {"lanes": power_above(lanes)} if lanes <= target.wave else {}
    )
    return replace(pins, values=values)


def _for_sort(region: Region, target: Target, pins: Pins) -> Pins:
    if pins.kind not in (None, RowPipeline) or pins.get("cluster", 1) > 1 or region.column_reductions:
        raise pins.refusal("a sort needs a RowPipeline with no cluster, and no sums of columns", "no plan", "plan")
    length, rows = upper_bound(region.cols), upper_bound(region.rows)
    is_few = rows * length < target.units * BUSY_THREADS * ITEMS_OF_FEW_ROWS
    lanes = min(power_above(ceil_div(length, ITEMS_OF_FEW_ROWS if is_few else ITEMS)), MAX_LANES)
    strided = is_strided(region) and lanes * MIN_STRIDED_ROWS <= 2 * THREADS
    width = gcd(natural_width(region, target), power_above(ceil_div(length, lanes)))
    is_ragged = peel(region, width) != ZERO or ceil_div(length, lanes * width) * width > ceil_div(length, lanes) + 1
    wishes = {
        "cluster": 1,
        "vector_axis": "rows" if strided else "columns",
        "width": 1 if strided or is_ragged else width,
    }
    if not pins.values.keys() & {"threads", "warps", "lanes", "rows"}:
        wishes |= {"lanes": lanes, "rows": min(max(THREADS * (1 + strided) // lanes, 1), power_above(rows))}
    return replace(pins, kind=RowPipeline, values=wishes | pins.values)


def check_sort(plan: Plan, region: Region, pins: Pins) -> None:
    if not sorts_of(region):
        return
    g = Geometry.of(plan, region)
    if g.lanes != power_above(g.lanes) or (g.strided and g.width > 1):
        raise pins.refusal(
            "a sort has a power of two of threads on a row, and no vectors of rows", "no plan", "threads"
        )
    if g.steps * g.width > MAX_ITEMS:
        message = f"each thread would sort {g.steps * g.width:,} elements; {MAX_ITEMS} is the most"
        raise pins.refusal(message, "too big", "threads", "lanes")
