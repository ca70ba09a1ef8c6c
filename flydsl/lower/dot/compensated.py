"""`MmaTile` in full float32 on Hopper, with each operand split into bfloat16 parts."""

from __future__ import annotations

from flydsl.lower.dot.parts import MATMUL, Parts
from flydsl.lower.module import Module
from flydsl.schedule.plans.dot.compensated import WIDTH, teams_for


def expand(module: Module) -> str:
    parts = Parts(module)
    problem, fields = parts.problem, parts.fields
    tiling, epilogue = (
        parts.tiling(skips=False),
        parts.epilogue(2),
    )

    def operands(width: int) -> str:
        a, *bs = (parts.operand(operand, width) for operand in problem.operands)
        return f"{a}, [{', '.join(bs)}]"

    shape = module.extent(*problem.extents[1:])
    terms = module.assign("terms", f"{MATMUL}.Terms({operands(1)}, {shape}, fx.Float32)")
    options = f"terms={terms}, stages={fields['stages']}, teams={teams_for(problem, parts.tile, fields['stages'])}"
    module.line(f"{MATMUL}.compensated_product({tiling}, {operands(WIDTH)}, {epilogue}, {options})")
    threads = (fields["producer_warps"] + fields["warps_m"]) * module.target.wave
    return module.text(parts.blocks, threads, blocks_per_unit=1)
