"""The family's entry in the registry of plans."""

from __future__ import annotations

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.recurrence import Recurrence
from flydsl.schedule.ir.tiles import TileProgram
from flydsl.schedule.plans.families import Family
from flydsl.schedule.plans.loop.planning import loop_cost, pin_loop, plan_loop, program_of
from flydsl.schedule.plans.loop.records import StateLoop
from flydsl.targets import Target


def _reasons(kernel: Kernel, target: Target) -> dict[str, str]:
    fastest = "the fastest by estimate of those that fit"
    return {
        "threads": fastest,
        "tile": fastest,
        "prefetch": "on if there are steps to wait for, and registers to spare",
    }


def _program(kernel: Kernel, target: Target) -> TileProgram:
    assert isinstance(kernel.region, Recurrence) and isinstance(kernel.plan, StateLoop)
    return program_of(kernel.region, kernel.plan, target)


FAMILY = Family(
    records=(StateLoop,),
    needs="an fg.loop",
    constrain=pin_loop,
    complete=plan_loop,
    cost=loop_cost,
    explain=_reasons,
    program=_program,
)
