"""Why a field that no directive pinned has its value, in the numbers that the heuristics went by."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.schedule.plans.dot.records import DotPlan
from flydsl.schedule.plans.elementwise import is_stencil
from flydsl.schedule.plans.records import SWEEPING, ElementwiseRank2, ElementwiseVector, RowPipeline, Scan
from flydsl.schedule.plans.rows.geometry import Geometry, ceil_div, natural_width, whole_accesses
from flydsl.sizes import most
from flydsl.targets import Target

_ESTIMATED = "of the plans that fit, this one has the lowest estimated time"


def reasons(kernel: Kernel, target: Target) -> dict[str, str]:
    """A reason for every field of the kernel's plan."""
    plan, otherwise = kernel.plan, "the usual value"
    if isinstance(plan, DotPlan):
        known, otherwise = _dot(kernel, target), _ESTIMATED
    elif isinstance(plan, FlashAttention):
        known, otherwise = _attention(kernel, target), "the usual value for this head size and target"
    elif isinstance(plan, SWEEPING):
        known = _rows(kernel, target)
    elif isinstance(plan, ElementwiseVector):
        known = _flat(kernel, target)
    elif isinstance(plan, ElementwiseRank2):
        known = _tiled(kernel, target)
    else:
        known = {"parts": "these kernels are small, and none waits for another"}
    return {name: known.get(name, otherwise) for name in plan.pinned()}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _grid(blocks: int, target: Target) -> str:
    return f"{_count(blocks, 'block')} for {target.units} compute units"


def _width(kernel: Kernel, target: Target) -> str:
    region, width = kernel.region, kernel.plan.pinned()["width"]
    if any(store.combine for store in region.stores):
        return "an atomic takes one element"
    if width != natural_width(region, target):
        if isinstance(kernel.plan, ElementwiseVector) and any(a.waste(COL) for a in whole_accesses(region)):
            return "an input has gaps, and wider vectors would spread each of its loads over more lines"
        if isinstance(kernel.plan, ElementwiseVector) and is_stencil(region):
            return "an input is read at odd shifts, where wider vectors would come in many pieces"
        return "a wider vector would not divide the axis that it runs along"
    dtypes = sorted((access.buffer.dtype for access in whole_accesses(region)), key=lambda dtype: dtype.itemsize)
    if not dtypes:
        return f"it fills an access of {target.access_bytes} B"
    if width * dtypes[0].itemsize == target.access_bytes:
        return f"{target.access_bytes} B of {dtypes[0]}, the widest access"
    return f"two accesses of {target.access_bytes} B hold that many {dtypes[-1]}"


def _flat(kernel: Kernel, target: Target) -> dict[str, str]:
    fields = kernel.plan.pinned()
    vectors, unroll = ceil_div(most(kernel.region.cols), fields["width"]), fields["unroll"]
    blocks = ceil_div(vectors, fields["threads"] * unroll)
    return {
        "threads": f"{_count(vectors, 'vector')} make {_grid(blocks, target)}",
        "width": _width(kernel, target),
        "unroll": "one vector for each thread keeps too few bytes in flight"
        if unroll > 1
        else "unrolling pays only when narrow loads and light arithmetic fill the device",
    }


def _tiled(kernel: Kernel, target: Target) -> dict[str, str]:
    fields = kernel.plan.pinned()
    return {
        "rows": "a transposed input is read in runs this long, as far as the axis and shared memory allow",
        "cols": f"the output is written in runs of {_count(fields['cols'] // fields['width'], 'vector')}",
        "threads_x": "neighbouring threads take neighbouring vectors of a tile's row",
        "threads_y": f"the block's other threads take {_count(fields['rows'] // fields['threads_y'], 'row')} each",
        "width": _width(kernel, target),
        "axes": "the output is contiguous along the second, and the tile spans the first as well",
    }


def _rows(kernel: Kernel, target: Target) -> dict[str, str]:
    plan, geometry = kernel.plan, Geometry.of(kernel.plan, kernel.region)
    each = f"with {geometry.lanes} on a row, each takes {_count(geometry.steps, 'vector')} of it"
    if isinstance(plan, RowPipeline):
        blocks = "as many as the device holds at once, so that few partial column sums are left"
    elif geometry.run:
        blocks = f"one for each contiguous run of {geometry.run:,} elements"
    elif geometry.parts == 1:
        blocks = "one block for each group of rows is enough, and needs no joining"
    elif isinstance(plan, Scan):
        blocks = f"so many cover a row of {_count(geometry.vectors, 'vector')}"
    else:
        blocks = f"uncut, the rows would make only {_grid(geometry.groups, target)}"
    return {
        "threads": each,
        "rows": f"{'rows share a block to fill it' if geometry.rows > 1 else 'a row has a block to itself'}; "
        f"that makes {_grid(geometry.blocks, target)}",
        "warps": f"{_count(geometry.lanes, 'thread')} on a row, in warps of {target.wave}",
        "cluster": "one block's registers would not hold the row"
        if geometry.cluster > 1
        else f"{target} has no clusters"
        if target.max_cluster == 1
        else "a cluster is used only where it keeps a long row in registers",
        "residence": {
            "registers": f"the row takes {_count(geometry.registers, 'register')} of each thread",
            "shared": f"the row is too long for registers, and takes {geometry.shared_bytes(target):,} B here",
            "streaming": "the row would take over half of a compute unit's shared memory",
        }[geometry.residence],
        "width": _width(kernel, target),
        "unroll": "the usual value; a row that stays in registers is loaded all at once"
        if geometry.residence == "registers"
        else "the loads in flight for each thread, fewer where many threads fill the device",
        "vector_axis": "neighbours in memory are neighbouring rows"
        if geometry.strided
        else "a row's elements are the nearest neighbours in memory",
        "blocks": blocks,
        "turns": "with rows enough for a block each, a block walks its row in parts"
        if plan.pinned().get("turns", 1) > 1
        else "no block has more of a row than it can hold at once",
        "parked": "shared memory holds more of the row than registers alone would",
        "prefetch": "there are more blocks than run at once, so a later one's data can be on its way",
        "items": f"a thread's share of the row takes {_count(geometry.registers, 'register')}",
    }


def _dot(kernel: Kernel, target: Target) -> dict[str, str]:
    fields = kernel.plan.pinned()
    batch, m, n, k = map(most, kernel.region.products[0].shape)
    tiles, steps = batch * ceil_div(m, fields["bm"]) * ceil_div(n, fields["bn"]), ceil_div(k, fields["bk"])
    tiling = f"the lowest estimated time; {m:,} x {n:,} gives {_count(tiles, 'tile')} for {target.units} compute units"
    return {
        "bm": tiling,
        "bn": tiling,
        "bk": f"{_count(k, 'term')} take {_count(steps, 'step')}",
        "stages": "more hide memory's latency, and fewer leave shared memory for other blocks",
        "splits": "the tiles alone would leave compute units idle"
        if fields.get("splits", 1) > 1
        else "a second kernel to add up parts would cost more than it saves",
        "group": "tiles that run together then share their operands in the cache",
        "blocks": "resident blocks take the tiles in turn",
        "input_stages": "so few steps cannot hide the loads of the epilogue, so TMA fetches its inputs tiles ahead",
        "atom": f"an instruction that {target} has for these dtypes",
    }


def _attention(kernel: Kernel, target: Target) -> dict[str, str]:
    fields = kernel.plan.pinned()
    return {
        "splits": "the tiles of queries alone would leave compute units idle"
        if fields["splits"] > 1
        else "a second kernel to combine parts would cost more than it saves",
        "tma": "TMA can read the operands" if fields["tma"] else f"TMA does not suit these operands on {target}",
        "blocks": "resident blocks take the tiles in turn",
    }
