"""Why the fields of an elementwise plan have their values."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import COL
from flydsl.schedule.plans.elementwise.bins import on_chip
from flydsl.schedule.plans.elementwise.planning import is_stencil
from flydsl.schedule.plans.records import ElementwiseRank2, ElementwiseVector
from flydsl.schedule.plans.rows.geometry import ceil_div, natural_width, whole_accesses
from flydsl.schedule.plans.wording import counted, grid_of
from flydsl.sizes import upper_bound
from flydsl.targets import Target


def elementwise_reasons(kernel: Kernel, target: Target) -> dict[str, str]:
    if isinstance(kernel.plan, ElementwiseRank2):
        return _tiled(kernel, target)
    is_flat = isinstance(kernel.plan, ElementwiseVector)
    return _flat(kernel, target) if is_flat else {"parts": "these kernels are small, and none waits for another"}


def width_reason(kernel: Kernel, target: Target) -> str:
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
    vectors, unroll = ceil_div(upper_bound(kernel.region.cols), fields["width"]), fields["unroll"]
    blocks = ceil_div(vectors, fields["threads"] * unroll)
    grid = grid_of(blocks, target)
    if bins := on_chip(kernel, target):
        grid = f"{grid_of(bins.blocks, target)}, each of which combines its updates in shared memory first"
    return {
        "threads": f"{counted(vectors, 'vector')} make {grid}",
        "width": width_reason(kernel, target),
        "unroll": "one vector for each thread keeps too few bytes in flight"
        if unroll > 1
        else "unrolling pays only when narrow loads and light arithmetic fill the device",
    }


def _tiled(kernel: Kernel, target: Target) -> dict[str, str]:
    fields = kernel.plan.pinned()
    return {
        "rows": "a transposed input is read in runs this long, as far as the axis and shared memory allow",
        "cols": f"the output is written in runs of {counted(fields['cols'] // fields['width'], 'vector')}",
        "threads_x": "neighbouring threads take neighbouring vectors of a tile's row",
        "threads_y": f"the block's other threads take {counted(fields['rows'] // fields['threads_y'], 'row')} each",
        "width": width_reason(kernel, target),
        "spans": "short axes that follow each other in every tensor fill a tile together",
        "axes": "the output is contiguous along the second, and the tile spans the first as well",
    }
