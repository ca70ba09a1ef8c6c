"""Why the fields of attention's plan have their values."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.targets import Target


def attention_reasons(kernel: Kernel, target: Target) -> dict[str, str]:
    if not isinstance(kernel.plan, FlashAttention):
        return {}
    fields = kernel.plan.pinned()
    return dict.fromkeys(fields, "the usual value for this head size and target") | {
        "splits": "the tiles of queries alone would leave compute units idle"
        if fields["splits"] > 1
        else "a second kernel to combine parts would cost more than it saves",
        "tma": "TMA can read the operands" if fields["tma"] else f"TMA does not suit these operands on {target}",
        "blocks": "resident blocks take the tiles in turn",
    }
