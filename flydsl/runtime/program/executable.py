"""What a compiled program and a loaded one have in common: being called, read and saved."""

from __future__ import annotations

import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from flydsl.abi import TensorSpec
from flydsl.errors import ArgumentError
from flydsl.graph.tracing.interception import may_be_watched
from flydsl.runtime import placement
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.arrays.description import Array
from flydsl.runtime.arrays.recognition import Recognise
from flydsl.runtime.launch.launcher import LaunchedKernel
from flydsl.runtime.program import workers
from flydsl.runtime.program.execution import BufferPlan, Execution
from flydsl.sizes import at, domain_of
from flydsl.sizes.signature import Signature
from flydsl.targets import Target

Bind = Callable[[tuple[Any, ...], dict[str, Any]], Sequence[Any]]  # a call's arguments to the flat arrays
Pack = Callable[[list[Any]], Any]  # the flat outputs to what the call returns
MAX_PREPARED = 512  # layouts of arguments that stay ready to launch; dynamic sizes can bring any number


class OutputSlot(NamedTuple):
    """Stands for an output in `Executable.result_shape`."""

    position: int


def single_or_tuple(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def check_type(array: Array, spec: TensorSpec) -> None:
    if array.shape != spec.shape:
        raise ArgumentError(f"{array.name}: has the shape {array.shape}, but the program takes {spec.shape}")
    if array.dtype != spec.dtype:
        raise ArgumentError(f"{array.name}: has the dtype {array.dtype}, but the program takes {spec.dtype}")


def layout_problem(array: Array, spec: TensorSpec) -> str | None:
    """Why kernels that assume `spec` cannot take `array`."""
    actual = array.spec
    if actual.strides != spec.strides:
        return f"{array.name}: has the strides {actual.strides}, but the kernels assume {spec.strides}; pass a copy"
    if actual.alignment < spec.alignment:
        return f"{array.name}: is aligned to {actual.alignment} B, but the kernels assume {spec.alignment}; pass a copy"
    return None


class Executable(ABC):
    """Kernels for one target, fixed dtypes, and shapes that are fixed or in the ranges of `signature`.

    Threads and streams may share it.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        target: Target,
        buffers: BufferPlan,
        bind: Bind | None,
        pack: Pack | None,
    ) -> None:
        self.name, self.target, self.buffers = name, target, buffers
        self._names = tuple(inputs)
        specs = [arrays.canonical_spec(item.dtype, item.shape, item.strides, item.alignment) for item in buffers.inputs]
        self.inputs = dict(zip(inputs, specs, strict=True))
        domain = domain_of(extent for spec in specs for extent in spec.shape)
        self.signature = Signature(domain, self.inputs) if domain else None
        self._bind = bind or self._bind_by_name
        self.pack = pack or single_or_tuple
        self._executions: dict[Hashable, Execution] = {}
        self._latest: list[tuple[Recognise, Execution] | None] = [None, None]  # without `follows`, and with it
        workers.afterwards(lambda: self.kernels)  # which checks every launch

    @functools.cached_property
    def _kernels_of_steps(self) -> list[list[LaunchedKernel]]:
        example = self.signature.example if self.signature else {}
        return [
            [
                LaunchedKernel(kernel, shape, step.name, step.plan, step.source, step.lines)
                for kernel, shape in launcher.rehearse(
                    [*at(step.sizes, example), *[0] * len((*step.reads, *step.writes)), 0]
                )
            ]
            for step, launcher in zip(self.buffers.steps, self.buffers.launchers, strict=True)
        ]

    @functools.cached_property
    def kernels(self) -> tuple[LaunchedKernel, ...]:
        return tuple(kernel for group in self._kernels_of_steps for kernel in group)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} for {self.target}: {[kernel.name for kernel in self.kernels]}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if may_be_watched():
            from flydsl.torch.native.calls import run_program

            return run_program(self, args, kwargs)
        return self.pack(self.run(self._bind(args, kwargs)))

    def run(self, values: Sequence[Any], like: Any = None, follows: bool = False) -> list[Any]:
        """Flat arrays in and out. `like`, a `torch.device`, says where the outputs go when there are no inputs.

        With `follows`, the caller promises that the stream's latest work is a program's, and that nothing since the
        last call without `follows` has written this program's `early_inputs`. Its first kernel then starts early too.
        """
        if (latest := self._latest[follows]) and (found := latest[0](values)):
            return latest[1](values, found, ())
        key, addresses, owners = arrays.scan(values, self._names)
        execution = self.execution_for(key, values, like, follows)
        results = execution(values, addresses, owners)
        self._latest[follows] = execution.recogniser(values), execution
        return results

    @property
    def early_inputs(self) -> set[int]:
        """The positions of the inputs that a kernel reads before it waits for the kernels ahead of it."""
        slots = (self.buffers.slots[buffer] for step in self.buffers.steps for buffer in step.early)
        return {slot for slot in slots if slot < len(self._names)}

    def execution_for(self, key: Hashable, values: Sequence[Any], like: Any = None, follows: bool = False) -> Execution:
        """`key` is from scanning `values`."""
        execution = self._executions.get((key, like, follows))
        if execution is None:
            if len(self._executions) >= MAX_PREPARED:
                self._executions = {}
            execution = self._executions[key, like, follows] = self.prepare(values, like, follows)
        return execution

    @abstractmethod
    def explain(self) -> str:
        """The kernels, what fused and why not, each plan's fields, bytes moved and registers."""

    def source(self) -> str:
        """An editable Python module of `@flyc.kernel` code whose `run(*inputs)` does the same."""
        from flydsl.runtime.export.source import module_text

        return module_text(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the binaries and plans to one file, which `flydsl.load` reads."""
        from flydsl.runtime.export.saved import save

        save(self, path)

    def result_shape(self) -> Any:
        """What a call returns, with an `OutputSlot` for each array."""
        return self.pack([OutputSlot(position) for position in range(len(self.buffers.outputs))])

    def check_arguments(self, values: Sequence[Any], like: Any) -> tuple[list[Array], list[Array]]:
        """The arguments as arrays, and the arrays that decide where a call with them runs."""
        if len(values) != len(self._names):
            expected = f"{len(self._names)} arrays ({', '.join(self._names)})"
            raise ArgumentError(f"{self.name} takes {expected}, not {len(values)}")
        given = [arrays.view(value, name) for value, name in zip(values, self._names, strict=True)]
        for array, spec in zip(given, self._specs_at(self.sizes_for(given)), strict=True):
            check_type(array, spec)
        if not given and like is not None:
            return given, [arrays.view(sys.modules["torch"].empty(0, device=like), "like")]
        return given, given

    def sizes_for(self, given: Sequence[Array]) -> dict[str, int]:
        """The values that these arguments give the symbols of the dynamic sizes."""
        sizes = self.signature.solve([array.spec for array in given]) if self.signature else {}
        if isinstance(sizes, str):
            raise ArgumentError(sizes)
        return sizes

    def _specs_at(self, sizes: Mapping[str, int]) -> list[TensorSpec]:
        return [
            arrays.canonical_spec(spec.dtype, at(spec.shape, sizes), at(spec.strides, sizes), spec.alignment)
            for spec in self.inputs.values()
        ]

    def layout_problem(self, given: Sequence[Array]) -> str | None:
        return next(filter(None, map(layout_problem, given, self._specs_at(self.sizes_for(given)))), None)

    def is_meant_for(self, specs: Sequence[TensorSpec]) -> bool:
        """Whether it is the program that tracing on these arguments would give."""
        if self.signature is None:
            return list(self.inputs.values()) == list(specs)
        if isinstance(sizes := self.signature.solve(specs), str):
            return False
        return self._specs_at(sizes) == list(specs) and not self.signature.is_outdone(sizes)

    def prepare(self, values: Sequence[Any], like: Any = None, follows: bool = False) -> Execution:
        """Checks the arguments, and returns what runs any others of the same layout, kind and device."""
        given, witnesses = self.check_arguments(values, like)
        place = placement.place(witnesses, self.target)
        kind = arrays.result_kind(witnesses)
        example = values[[array.kind for array in given].index("dlpack")] if kind == "dlpack" else None
        program = self.for_layouts(given)
        if place.gpu is not None:  # ahead of the first launch, which may update an argument
            for launched in program.kernels:
                place.gpu.require_room(launched.kernel.ir, launched.launch.dynamic_shared_bytes)
        follows &= program.early_inputs <= self.early_inputs
        return Execution(program.buffers.at(program.sizes_for(given)), place, kind, self._names, example, follows)

    def for_layouts(self, given: Sequence[Array]) -> Executable:
        """What runs arrays with these strides and alignments."""
        if problem := self.layout_problem(given):
            raise ArgumentError(problem)
        return self

    def _bind_by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        if not kwargs:
            return args
        rest = self._names[len(args) :]
        if set(kwargs) != set(rest):
            wanted = ", ".join(rest) or "nothing"
            raise ArgumentError(f"{self.name} takes {wanted} by keyword here, not {', '.join(kwargs)}")
        return (*args, *(kwargs[name] for name in rest))
