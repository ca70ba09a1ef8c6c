"""A compiled graph."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from flydsl.abi import TensorSpec
from flydsl.backend import llvm
from flydsl.errors import ArgumentError
from flydsl.graph.ir import Function, Value
from flydsl.runtime import arrays, placement, steps
from flydsl.runtime.arrays import Array
from flydsl.runtime.execution import BufferPlan, Execution
from flydsl.runtime.launcher import LaunchedKernel
from flydsl.targets import Target, get_target

Bind = Callable[[tuple[Any, ...], dict[str, Any]], Sequence[Any]]  # a call's arguments to the flat arrays
Pack = Callable[[list[Any]], Any]  # the flat outputs to what the call returns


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


def single_or_tuple(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Program:
    """Kernels for one target, and fixed shapes and dtypes. Threads and streams may share it.

    Arguments with other strides, or less alignment, than it was compiled for get kernels of their own.
    """

    def __init__(self, function: Function, target: Target, schedule: Any, bind: Bind | None, pack: Pack | None) -> None:
        from flydsl.lower import lower

        self.function, self.target = function, target
        self._schedule = schedule
        self._bind = bind or self._bind_by_name
        self._pack = pack or single_or_tuple
        self._names = tuple(value.name for value in function.inputs)
        self.lowered = lower(function, target, schedule)
        self.buffers = BufferPlan(self.lowered, [steps.launcher_for(step, target) for step in self.lowered.steps])
        self._specs = tuple(
            arrays.canonical_spec(buffer.dtype, buffer.shape, buffer.strides, buffer.alignment)
            for buffer in self.lowered.inputs
        )
        self._kernels_of_steps = [
            [
                LaunchedKernel(kernel, shape, step.name, step.plan, step.source)
                for kernel, shape in launcher.rehearse([0] * (len(step.reads) + len(step.writes) + 1))
            ]
            for step, launcher in zip(self.lowered.steps, self.buffers.launchers, strict=True)
        ]
        self.kernels = tuple(kernel for group in self._kernels_of_steps for kernel in group)
        self._variants: dict[tuple[TensorSpec, ...], Program] = {}
        self._executions: dict[Hashable, Execution] = {}

    def __repr__(self) -> str:
        return f"<Program {self.function.name} for {self.target}: {[kernel.name for kernel in self.kernels]}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pack(self.run(self._bind(args, kwargs)))

    def run(self, values: Sequence[Any], like: Any = None) -> list[Any]:
        """Flat arrays in and out. `like`, a `torch.device`, says where the outputs go when there are no inputs."""
        key, addresses, _held = arrays.scan(values, self._names)
        execution = self._executions.get((key, like))
        if execution is None:
            execution = self._executions[key, like] = self.prepare(values, like)
        return execution(values, addresses)

    def explain(self) -> str:
        """The kernels, what fused and why not, each plan's fields, bytes moved and registers."""
        from flydsl.schedule.explain import explain

        used = ["; ".join(str(kernel.resources) for kernel in group) for group in self._kernels_of_steps]
        return explain(self.lowered.scheduled, used)

    def prepare(self, values: Sequence[Any], like: Any = None) -> Execution:
        """Checks the arguments, and returns what runs any others of the same layout, kind and device."""
        if len(values) != len(self._names):
            expected = f"{len(self._names)} arrays ({', '.join(self._names)})"
            raise ArgumentError(f"{self.function.name} takes {expected}, not {len(values)}")
        given = [arrays.view(value, name) for value, name in zip(values, self._names, strict=True)]
        for array, spec in zip(given, self._specs, strict=True):
            if array.shape != spec.shape:
                raise ArgumentError(f"{array.name}: has the shape {array.shape}, but the program takes {spec.shape}")
            if array.dtype != spec.dtype:
                raise ArgumentError(f"{array.name}: has the dtype {array.dtype}, but the program takes {spec.dtype}")
        witnesses = given
        if not given and like is not None:
            witnesses = [arrays.view(sys.modules["torch"].empty(0, device=like), "like")]
        place = placement.place(witnesses, self.target)
        kinds: list[str] = [array.kind for array in witnesses]
        kind = next((kind for kind in ("torch", "dlpack") if kind in kinds), "numpy")
        example = values[kinds.index(kind)] if kind == "dlpack" else None
        return Execution(self._for_layouts(given).buffers, place, kind, self._names, example)

    def _for_layouts(self, given: Sequence[Array]) -> Program:
        specs = tuple(array.spec for array in given)
        pairs = zip(specs, self._specs, strict=True)
        if all(spec.strides == assumed.strides and spec.alignment >= assumed.alignment for spec, assumed in pairs):
            return self
        if specs not in self._variants:
            self._variants[specs] = Program(
                _with_layouts(self.function, specs), self.target, self._schedule, None, None
            )
        return self._variants[specs]

    def _bind_by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        if not kwargs:
            return args
        rest = self._names[len(args) :]
        if set(kwargs) != set(rest):
            wanted = ", ".join(rest) or "nothing"
            raise ArgumentError(f"{self.function.name} takes {wanted} by keyword here, not {', '.join(kwargs)}")
        return (*args, *(kwargs[name] for name in rest))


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
