"""A compiled graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from flydsl.abi import TensorSpec
from flydsl.backend import llvm
from flydsl.graph.ir import Function, Value
from flydsl.runtime import placement, steps
from flydsl.runtime.arrays import Array
from flydsl.runtime.executable import Bind, Executable, Pack
from flydsl.runtime.execution import BufferPlan
from flydsl.targets import Target, get_target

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
    program = Program(function, chosen, schedule, bind, pack)
    if not lazy:
        for launcher in program.buffers.launchers:
            launcher.compile()
    return program


class Program(Executable):
    """Arguments with other strides, or less alignment, than it was compiled for get kernels of their own."""

    def __init__(self, function: Function, target: Target, schedule: Any, bind: Bind | None, pack: Pack | None) -> None:
        from flydsl.lower import lower

        self.function = function
        self.lowered = lowered = lower(function, target, schedule)
        self._schedule = schedule
        self._variants: dict[tuple[TensorSpec, ...], Program] = {}
        launchers = [steps.launcher_for(step, target) for step in lowered.steps]
        buffers = BufferPlan(lowered.inputs, lowered.outputs, lowered.steps, launchers)
        super().__init__(function.name, [value.name for value in function.inputs], target, buffers, bind, pack)

    def explain(self) -> str:
        from flydsl.schedule.explain import explain

        used = ["; ".join(str(kernel.resources) for kernel in group) for group in self._kernels_of_steps]
        return explain(self.lowered.scheduled, used)

    def _for_other_layouts(self, given: Sequence[Array]) -> BufferPlan:
        specs = tuple(array.spec for array in given)
        if specs not in self._variants:
            function = _with_layouts(self.function, specs)
            self._variants[specs] = Program(function, self.target, self._schedule, None, None)
        return self._variants[specs].buffers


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
