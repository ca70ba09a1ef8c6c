"""Why the fields of a chain's plan have their values."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.plans.chain.planning import geometry_of
from flydsl.targets import Target


def chain_reasons(kernel: Kernel, target: Target) -> dict[str, str]:
    geometry = geometry_of(kernel, target)
    reasons = dict.fromkeys(geometry.fields, "of the plans that fit, this one has the lowest estimated time")
    if not geometry.is_tiled:
        reasons["bn"] = "a block holds whole rows"
    if geometry.spans_rows:
        reasons["cluster"] = "the blocks of a cluster hold the tiles of the rows that they reduce"
    return reasons | {"splits": "a later step needs the whole sum"}
