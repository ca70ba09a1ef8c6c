"""Why the fields of a plan that sweeps along rows have their values."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.plans.elementwise.reasons import width_reason
from flydsl.schedule.plans.records import SWEEPING, RowPipeline, Scan
from flydsl.schedule.plans.rows.geometry import Geometry
from flydsl.schedule.plans.wording import counted, grid_of
from flydsl.targets import Target


def rows_reasons(kernel: Kernel, target: Target) -> dict[str, str]:
    if not isinstance(kernel.plan, SWEEPING):
        return {}
    plan, geometry = kernel.plan, Geometry.of(kernel.plan, kernel.region)
    each = f"with {geometry.lanes} on a row, each takes {counted(geometry.steps, 'vector')} of it"
    if isinstance(plan, RowPipeline):
        blocks = "as many as the device holds at once, so that few partial column sums are left"
    elif geometry.run:
        blocks = f"one for each contiguous run of {geometry.run:,} elements"
    elif geometry.parts == 1:
        blocks = "one block for each group of rows is enough, and needs no joining"
    elif isinstance(plan, Scan):
        blocks = f"so many cover a row of {counted(geometry.vectors, 'vector')}"
    else:
        blocks = f"uncut, the rows would make only {grid_of(geometry.groups, target)}"
    return {
        "threads": each,
        "rows": f"{'rows share a block to fill it' if geometry.rows > 1 else 'a row has a block to itself'}; "
        f"that makes {grid_of(geometry.blocks, target)}",
        "warps": f"{counted(geometry.lanes, 'thread')} on a row, in warps of {target.wave}",
        "cluster": "one block's registers would not hold the row"
        if geometry.cluster > 1
        else f"{target} has no clusters"
        if target.max_cluster == 1
        else "a cluster is used only where it keeps a long row in registers",
        "residence": {
            "registers": f"the row takes {counted(geometry.registers, 'register')} of each thread",
            "shared": f"the row is too long for registers, and takes {geometry.shared_bytes(target):,} B here",
            "streaming": "the row would take over half of a compute unit's shared memory",
        }[geometry.residence],
        "width": width_reason(kernel, target),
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
        "items": f"a thread's share of the row takes {counted(geometry.registers, 'register')}",
    }
