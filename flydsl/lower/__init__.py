"""From a graph to the Python text of its kernels."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from flydsl.errors import Location, ScheduleError
from flydsl.graph.ir.core import Function
from flydsl.graph.ops.alternatives import for_target
from flydsl.graph.passes.convolutions import expand_convolutions
from flydsl.graph.passes.pooled_convolutions import with_pooling_in_epilogues
from flydsl.graph.passes.simplify import simplify
from flydsl.graph.passes.wide_heads import fit_wide_heads
from flydsl.lower.loops import with_tidy_loops
from flydsl.lower.module import Module
from flydsl.lower.phases import launches
from flydsl.lower.rewriting import schedule_rewritten, schedule_with_loops
from flydsl.lower.sort import expand_sorts
from flydsl.lower.steps import Lowered, Step
from flydsl.lower.tiles import printer_named
from flydsl.schedule.fusion.directions import with_directions
from flydsl.schedule.fusion.in_place import write_in_place
from flydsl.schedule.fusion.joining import join
from flydsl.schedule.fusion.packing import pack
from flydsl.schedule.fusion.phases import with_equal_blocks
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.language.recorded import RecordedSchedule
from flydsl.schedule.pipeline import Scheduled, ScheduleFunction
from flydsl.schedule.plans.attention.joining import join_gradients
from flydsl.schedule.report.lines import as_suffix, lines_of
from flydsl.schedule.validate import validate
from flydsl.targets import Target


def lower(
    function: Function, target: Target, schedule: ScheduleFunction | None = None, is_step: bool = False
) -> Lowered:
    """Simplifies, fuses and plans the graph, checks the result, and prints each kernel.

    `is_step` is for the body of a loop whose kernels the host launches.
    """
    function = with_tidy_loops(for_target(function, target.lineage), target)
    scheduled = replace(join_gradients(_with_convolutions(function, target, schedule)), is_step=is_step)
    validate(scheduled)
    scheduled = with_directions(pack(join(write_in_place(with_equal_blocks(scheduled)))))
    steps = tuple(replace(expand(kernel, scheduled), lines=lines) for kernel, lines in _with_lines(scheduled))
    return Lowered(scheduled, scheduled.inputs, scheduled.outputs, steps)


def _with_lines(scheduled: Scheduled) -> list[tuple[Kernel, tuple[Location, ...]]]:
    if scheduled.persistent:
        lines = tuple(dict.fromkeys(line for group in scheduled.groups for line in lines_of(group)))
        return [(kernel, lines) for kernel in launches(scheduled)]
    return [(kernel, lines) for group in scheduled.groups for lines in [lines_of(group)] for kernel in group.kernels]


def with_lines_in_names(lowered: Lowered) -> tuple[Step, ...]:
    """Its steps, each printed again under a name that has its lines. Equal kernels then differ."""
    pairs = zip(launches(lowered.scheduled), lowered.steps, strict=True)
    named = ((step, expand(kernel, lowered.scheduled, as_suffix(step.lines))) for kernel, step in pairs)
    return tuple(replace(step, name=new.name, source=new.source) for step, new in named)


def _with_convolutions(function: Function, target: Target, schedule: ScheduleFunction | None) -> Scheduled:
    """A schedule may be for a convolution and a pooling that would by default share a kernel."""

    def attempt(graph: Function) -> Scheduled:
        expanded = expand_convolutions(graph, target)
        return schedule_with_loops(expanded, target, schedule, lambda each: _fitted(each, target, schedule))

    is_older = isinstance(schedule, RecordedSchedule) and schedule.version == 1
    if not is_older and (pooled := with_pooling_in_epilogues(function, target)) is not function:
        with contextlib.suppress(*[ScheduleError] * (schedule is not None)):
            return attempt(pooled)
    return attempt(function)


def _fitted(function: Function, target: Target, schedule: ScheduleFunction | None) -> Scheduled:
    """A schedule may be for the separate dots of a chain that would by default become attention."""

    def attempt(simplified: Function) -> Scheduled:
        expanded = expand_sorts(fit_wide_heads(simplified, target), target)
        return schedule_rewritten(expanded, target, schedule, lambda body: lower(body, target, is_step=True))

    fused = simplify(function)
    try:
        return attempt(fused)
    except ScheduleError:
        if schedule is not None and "attention" in fused.rewrites:
            with contextlib.suppress(ScheduleError):
                return attempt(simplify(function, only_softmax=True))
        raise


def expand(kernel: Kernel, scheduled: Scheduled, suffix: str = "") -> Step:
    module = Module(kernel, scheduled.target, scheduled.domain.symbols if scheduled.domain else None)
    module.name += suffix
    module.settled, module.backwards = scheduled.settled, kernel in scheduled.backwards
    source = printer_named(kernel.plan.PRINTER)(module)
    reads, writes = (tuple(map(scheduled.memory, side)) for side in (kernel.reads, kernel.writes))
    fills = tuple((scheduled.memory(buffer), value) for buffer, value in kernel.fills)
    filled = {scheduled.memory(store.buffer) for store in kernel.stores if not store.scatters}  # by an earlier phase
    scattered = (scheduled.memory(store.buffer) for store in kernel.stores if store.scatters)
    updates = tuple(buffer for buffer in dict.fromkeys(scattered) if buffer not in filled)
    return Step(
        module.name,
        kernel.plan,
        source,
        reads,
        writes,
        fills,
        module.captured,
        module.origins,
        module.sizes,
        updates,
        early=module.early,
    )
