"""From a graph to the Python text of its kernels."""

from __future__ import annotations

from collections.abc import Callable

from flydsl.graph.ir import Function
from flydsl.graph.simplify import simplify
from flydsl.lower import elementwise_rank2, elementwise_vector, generic, rows
from flydsl.lower.module import Module
from flydsl.lower.steps import Lowered, Step
from flydsl.schedule import plans
from flydsl.schedule.kernels import Kernel
from flydsl.schedule.scheduled import ScheduleFunction, schedule_function
from flydsl.schedule.validate import validate
from flydsl.targets import Target

_EXPANDERS: dict[type[plans.Plan], Callable[[Module], str]] = {
    plans.Generic: generic.expand,
    plans.ElementwiseVector: elementwise_vector.expand,
    plans.ElementwiseRank2: elementwise_rank2.expand,
    plans.ReductionSingleBlock: rows.expand,
    plans.ReductionWarpRows: rows.expand,
    plans.ReductionTree: rows.expand,
    plans.ReductionAtomic: rows.expand,
    plans.RowPipeline: rows.expand,
}


def lower(function: Function, target: Target, schedule: ScheduleFunction | None = None) -> Lowered:
    """Simplifies, fuses and plans the graph, checks the result, and prints each kernel."""
    scheduled = schedule_function(simplify(function), target, schedule)
    validate(scheduled)
    steps = tuple(_expand(kernel, target) for kernel in scheduled.kernels)
    return Lowered(scheduled, scheduled.inputs, scheduled.outputs, steps)


def _expand(kernel: Kernel, target: Target) -> Step:
    module = Module(kernel, target)
    source = _EXPANDERS[type(kernel.plan)](module)
    return Step(module.name, kernel.plan, source, kernel.reads, kernel.writes, kernel.fills)
