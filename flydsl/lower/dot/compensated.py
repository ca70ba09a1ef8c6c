"""`MmaTile` in full float32 on Hopper, with each operand split into bfloat16 parts."""

from __future__ import annotations

from collections.abc import Callable

from flydsl.lower.dot.parts import MATMUL, Parts
from flydsl.lower.module import Module
from flydsl.schedule.plans.dot.compensated import exchanges_sums, load_width, teams_for
from flydsl.schedule.plans.dot.problem import Operand


def expand(module: Module) -> str:
    parts = Parts(module)
    problem, fields = parts.problem, parts.fields
    tiling, epilogue = (
        parts.tiling(skips=False),
        parts.epilogue(1 if exchanges_sums(problem, parts.tile[1], fields["splits"]) else 2),
    )

    def operands(width: Callable[[Operand], int]) -> str:
        a, *bs = (parts.operand(operand, width(operand)) for operand in problem.operands)
        return f"{a}, [{', '.join(bs)}]"

    shape = module.extent(*problem.extents[1:])
    terms = module.assign("terms", f"{MATMUL}.Terms({operands(lambda _: 1)}, {shape}, fx.Float32)")
    options = f"terms={terms}, stages={fields['stages']}, teams={teams_for(problem, parts.tile, fields['stages'])}"
    module.line(f"{MATMUL}.compensated_product({tiling}, {operands(load_width)}, {epilogue}, {options})")
    threads = (fields["producer_warps"] + fields["warps_m"]) * module.target.wave
    return module.text(parts.blocks, threads, blocks_per_unit=1)
