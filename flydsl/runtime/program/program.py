"""A compiled graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from textwrap import indent
from typing import TYPE_CHECKING, Any

from flydsl.abi import TensorSpec
from flydsl.backend.codegen import llvm
from flydsl.errors import FlyError
from flydsl.graph.ir.core import Function, Value
from flydsl.graph.tracing.dynamic import with_shape
from flydsl.runtime import environment, placement
from flydsl.runtime.arrays.description import Array
from flydsl.runtime.program import steps, workers
from flydsl.runtime.program.executable import Bind, Executable, Pack
from flydsl.runtime.program.execution import BufferPlan
from flydsl.runtime.tracebacks import hide_own_frames
from flydsl.schedule.plans.memo import sharing_plans
from flydsl.targets import Target, get_target

if TYPE_CHECKING:
    from flydsl.runtime.tuning.results import Report
    from flydsl.schedule.language.recorded import RecordedSchedule

__all__ = ["Bind", "Pack", "Program", "compile_function"]


def compile_function(
    function: Function,
    target: str | Target | None = None,
    schedule: Any = None,
    *,
    lazy: bool = False,
    bind: Bind | None = None,
    pack: Pack | None = None,
) -> Program:
    """With `lazy`, a binary is made only when a GPU or a reader asks for it."""
    chosen = placement.default_target() if target is None else get_target(target)
    if not lazy or placement.matching_gpu(chosen):
        llvm.warm_up()
    try:
        with workers.batch(binaries=not lazy):
            program = Program(function, chosen, schedule, bind, pack)
    except FlyError as error:
        hide_own_frames(error)
        raise
    if not lazy:
        for launcher in program.buffers.launchers:
            launcher.compile()
    return program


def lines_in_names() -> bool:
    return environment.flag("FLYDSL_LINES_IN_NAMES")


class Program(Executable):
    """Arguments with other strides, or less alignment, than it was compiled for get kernels of their own."""

    def __init__(self, function: Function, target: Target, schedule: Any, bind: Bind | None, pack: Pack | None) -> None:
        from flydsl.lower import lower, with_lines_in_names

        self.function = function
        with sharing_plans():
            self.lowered = lowered = lower(function, target, schedule)
        self.tuning: Report | None = None  # set on what `tune` returns, if anything was timed
        self._schedule = self._own_schedule = schedule
        self._variants: list[Program] = []
        named = with_lines_in_names(lowered) if lines_in_names() else lowered.steps
        buffers = BufferPlan(lowered.inputs, lowered.outputs, named, [steps.launcher_for(x, target) for x in named])
        super().__init__(function.name, [value.name for value in function.inputs], target, buffers, bind, pack)

    def explain(self) -> str:
        from flydsl.schedule.report.explain import explain

        used = ["; ".join(dict.fromkeys(str(k.resources) for k in group)) for group in self._kernels_of_steps]
        heading = "dynamic sizes; the bytes and reasons above are for the largest\n"
        dynamic = self.signature and heading + indent(str(self.signature), "  ")
        return "\n\n".join(map(str, filter(None, (explain(self.lowered.scheduled, used), dynamic, self.tuning))))

    @property
    def schedule(self) -> RecordedSchedule:
        """A schedule that gives the same kernels and plans again. It prints as Python, and saves as JSON."""
        from flydsl.schedule.language.recorded import record

        return record(self.lowered.scheduled)

    def svg(self) -> str:
        """The graph, coloured by kernel."""
        from flydsl.schedule.report.picture import picture

        return picture(self.lowered.scheduled)

    _repr_svg_ = svg

    def tune(self, /, *args: Any, seconds: float | None = None, **kwargs: Any) -> Program:
        """The fastest program that a search of about `seconds` finds on the GPU, for arguments like these."""
        from flydsl.runtime.tuning.tuner import tune

        return tune(self, self._bind(args, kwargs), seconds)

    def rescheduled(self, schedule: Any) -> Program:
        """A program that is called in the same way, under `schedule` or, for None, the present one."""
        program = Program(self.function, self.target, schedule or self._own_schedule, self._bind, self.pack)
        program._schedule = self._schedule  # other layouts may need other plans
        return program

    def for_layouts(self, given: Sequence[Array]) -> Program:
        for program in (self, *self._variants):
            if not program.layout_problem(given):
                return program
        specs = [with_shape(array.spec, self.inputs[array.name].shape) for array in given]
        program = Program(_with_layouts(self.function, specs), self.target, self._schedule, self._bind, self.pack)
        self._variants.append(program)
        return program


def _with_layouts(function: Function, specs: Sequence[TensorSpec]) -> Function:
    """A copy whose inputs have these strides and alignments."""
    layouts = dict(zip(function.inputs, specs, strict=True))
    copies: dict[Value, Value] = {}
    nodes = []
    for node in function.nodes:
        copy = dataclasses.replace(
            node, operands=tuple(copies[value] for value in node.operands), attrs=dict(node.attrs)
        )
        copy.results = tuple(dataclasses.replace(value, node=copy) for value in node.results)
        copies.update(zip(node.results, copy.results, strict=True))
        if node.op == "input":
            spec = layouts[node.results[0]]
            copy.attrs.update(strides=spec.strides, alignment=spec.alignment)
        nodes.append(copy)
    outputs = [
        dataclasses.replace(output, value=copies[output.value], into=output.into and copies[output.into])
        for output in function.outputs
    ]
    inputs = [copies[value] for value in function.inputs]
    return dataclasses.replace(function, nodes=nodes, inputs=inputs, outputs=outputs, rewrites=list(function.rewrites))
