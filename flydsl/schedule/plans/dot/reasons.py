"""Why the fields of a dot's plan have their values."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.schedule.plans.wording import counted
from flydsl.sizes import upper_bound
from flydsl.targets import Target


def dot_reasons(kernel: Kernel, target: Target) -> dict[str, str]:
    fields = kernel.plan.pinned()
    batch, m, n, k = map(upper_bound, kernel.region.products[0].shape)
    tiles, steps = batch * ceil_div(m, fields["bm"]) * ceil_div(n, fields["bn"]), ceil_div(k, fields["bk"])
    tiling = f"the lowest estimated time; {m:,} x {n:,} gives {counted(tiles, 'tile')} for {target.units} compute units"
    return dict.fromkeys(fields, "of the plans that fit, this one has the lowest estimated time") | {
        "bm": tiling,
        "bn": tiling,
        "bk": f"{counted(k, 'term')} take {counted(steps, 'step')}",
        "stages": "more hide memory's latency, and fewer leave shared memory for other blocks",
        "splits": "the tiles alone would leave compute units idle"
        if fields.get("splits", 1) > 1
        else "a second kernel to add up parts would cost more than it saves",
        "group": "tiles that run together then share their operands in the cache",
        "blocks": "resident blocks take the tiles in turn",
        "input_stages": "so few steps cannot hide the loads of the epilogue, so TMA fetches its inputs tiles ahead",
        "atom": f"an instruction that {target} has for these dtypes",
    }
