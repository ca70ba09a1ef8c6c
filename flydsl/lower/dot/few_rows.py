"""`MmaTile` for few rows, with both operands in registers."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from flydsl.lower.dot.mma_tile import operation_text
from flydsl.lower.dot.parts import MATMUL, Parts
from flydsl.lower.module import Module
from flydsl.schedule.plans.dot.few_rows import Lanes
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import upper_bound


def expand(module: Module) -> str:
    parts, target = Parts(module), module.target
    lanes = Lanes.of(parts.problem, target, cast(MmaTile, module.kernel.plan))
    # AMD's atoms are printed with B first, for the engine that swaps their operands.
    atom = replace(lanes.atom, types=lanes.atom.types[::-1]) if target.vendor == "amd" else lanes.atom
    module.reach(parts.problem.k + (parts.fields["stages"] + 1) * parts.tile[2])

    tiling = parts.tiling(skips=False)
    a, *bs = (parts.operand(x, lanes.width(x), lanes.along(x)) for x in parts.problem.operands)
    epilogue, operation = parts.epilogue(lanes.epilogue_width), module.assign("operation", operation_text(atom))
    options = f"operation={operation}, warps={lanes.warps}, stages={parts.fields['stages']}, run={lanes.run}"
    module.line(f"{MATMUL}.few_rows({tiling}, {a}, [{', '.join(bs)}], {epilogue}, {options})")
    # Left to itself, ptxas saves registers by putting loads off until they are needed.
    per_unit = min(lanes.blocks_per_unit, ceil_div(upper_bound(parts.blocks), target.units))
    return module.text(parts.blocks, lanes.threads, blocks_per_unit=per_unit if target.vendor == "nvidia" else None)
