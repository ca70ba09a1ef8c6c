"""Host code: `@flyc.jit`, and tracing it together with the kernels that it launches."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flydsl import abi
from flydsl.dsl import compile_hints
from flydsl.dsl import trace as tracing
from flydsl.dsl.attributes import quoted
from flydsl.dsl.function import TracedFunction, module_text, open_entry
from flydsl.dsl.numeric import Int64, as_numeric_type
from flydsl.dsl.typing import Stream
from flydsl.errors import ArgumentError, Location, TraceError
from flydsl.isa.nvidia_tensor_map import IR_TYPE
from flydsl.targets import Target, get_target

if TYPE_CHECKING:
    from mlir import ir

    from flydsl.dsl.kernel import PendingLaunch


class JitFunction(TracedFunction):
    """Called from Python, it compiles and launches. Called during a trace, it is inlined."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self.hints: dict[str, Any] = {}

    @property
    def compile_hints(self) -> dict[str, Any]:
        """The hints of every call. Changing them makes the next call compile again."""
        return self.hints

    @compile_hints.setter
    def compile_hints(self, hints: Mapping[str, Any]) -> None:
        compile_hints.check(hints)
        self.hints = dict(hints)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.active() is not None:
            with compile_hints.applied(self.hints) if self.hints else contextlib.nullcontext():
                return self.run(self.bind(args, kwargs))
        from flydsl.runtime.launch import jit_call

        return jit_call.call(self, args, kwargs)


def jit(function: Any = None) -> Any:
    """Declares host code, or a helper whose control flow is traced, as `@jit` or `@jit()`."""
    return jit if function is None else JitFunction(function)


class Launcher:
    """What the trace of a jit function gathers besides its own code."""

    def __init__(self) -> None:
        self.kernels: list[abi.KernelIR] = []
        self.unlaunched: dict[PendingLaunch, Location | None] = {}
        self._prints = self._tensor_maps = self._requirements = 0

    def launch(self, kernel: abi.KernelIR, operands: Sequence[ir.Value], dependent: bool = False) -> None:
        self._call(f"{'dependent_' * dependent}launch_{len(self.kernels)}", operands, "")
        self.kernels.append(kernel)

    def printf(self, format: str, operands: Sequence[ir.Value]) -> None:
        self._call(f"printf_{self._prints}", operands, f"attributes {{format = {quoted(format)}}}")
        self._prints += 1

    def require(self, condition: ir.Value, message: str) -> None:
        """Has a call raise `ArgumentError` where the condition is false."""
        self._call(f"require_{self._requirements}", [condition], f"attributes {{format = {quoted(message)}}}")
        self._requirements += 1

    def tensor_map(self, numbers: Sequence[ir.Value]) -> ir.Value:
        """A TMA descriptor, from the arguments of `TensorMap.of`."""
        self._tensor_maps += 1
        return self._call(f"tensor_map_{self._tensor_maps}", numbers, f"-> {IR_TYPE}", IR_TYPE)[0]

    def _call(self, name: str, operands: Sequence[ir.Value], attributes: str, *results: str) -> Sequence[ir.Value]:
        types = ", ".join(str(operand.type) for operand in operands)
        declaration = tracing.ir.Module.parse(f"func.func private @{name}({types}) {attributes}")
        tracing.current().module.append(declaration.body.operations[0])
        callee = {"callee": tracing.parse_attribute(f"@{name}")}
        return list(tracing.create("func.call", list(map(tracing.parse_type, results)), operands, callee).results)


def _parameter_types(spec: abi.ArgumentSpec) -> list[str]:
    if isinstance(spec, abi.GroupSpec):
        return [text for part in spec.parts for text in _parameter_types(part)]
    if isinstance(spec, abi.TensorSpec):
        return ["i64", *(f"i{n.bits}" for n in (*spec.shape, *spec.strides) if isinstance(n, abi.Dynamic))]
    if isinstance(spec, abi.ScalarSpec):
        return [as_numeric_type(spec.dtype).ir_name]
    return [] if isinstance(spec, abi.ConstantSpec) else ["i64"]


def _argument(spec: abi.ArgumentSpec, parameters: Iterator[ir.Value]) -> Any:
    if isinstance(spec, abi.GroupSpec):
        return spec.build(*[_argument(part, parameters) for part in spec.parts])
    own = [next(parameters) for _ in _parameter_types(spec)]
    if isinstance(spec, abi.TensorSpec):
        from flydsl.dsl.tensor import tensor_from_spec

        return tensor_from_spec(spec, own)
    if isinstance(spec, abi.PointerSpec):
        from flydsl.dsl.pointer import pointer_from_spec

        return pointer_from_spec(spec, own[0])
    if isinstance(spec, abi.ScalarSpec):
        return as_numeric_type(spec.dtype).wrap(own[0])
    return spec.value if isinstance(spec, abi.ConstantSpec) else Stream(Int64.wrap(own[0]))


def _bind(function: JitFunction, arguments: list[Any]) -> inspect.BoundArguments:
    """The arguments come in the signature's order, with those of `*args` in its place."""
    parameters = function.signature.parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    split = len(arguments) - len(named)
    if split < 0:
        raise ArgumentError(f"specs: {function.__name__} needs one for each of its parameters, got {len(arguments)}")
    return function.bind(tuple(arguments[:split]), dict(zip(named, arguments[split:], strict=True)))


def trace(jit_function: JitFunction, specs: Sequence[abi.ArgumentSpec], target: Target | str) -> abi.LauncherIR:
    """Traces `jit_function` for arguments like `specs`, with every kernel that it launches."""
    target, launcher = get_target(target), Launcher()
    types = [text for spec in specs for text in _parameter_types(spec)]
    parameters = ", ".join(f"%a{number}: {text}" for number, text in enumerate(types))
    with jit_function.building(f"func.func @host({parameters}) {{ return }}") as module:
        entry = open_entry(module.body.operations[0].operation)
        host = tracing.Trace(target, module, module.body, entry, is_kernel=False)
        host.state["launcher"] = launcher
        with host.activate(), compile_hints.applied(jit_function.hints, alone=True):
            remaining = iter(entry.arguments)
            result = jit_function.run(_bind(jit_function, [_argument(spec, remaining) for spec in specs]))
            if result is not None:
                message = f"{jit_function.__name__} returns {result!r}, but called from Python it can return nothing"
                raise TraceError(message, location=jit_function.location())
            tracing.create("func.return")
    for pending, place in launcher.unlaunched.items():
        message = f"the kernel {pending.kernel.__name__} is called but never launched; add .launch(grid=..., block=...)"
        warnings.warn_explicit(message, UserWarning, *(place or jit_function.location()))
    return abi.LauncherIR(jit_function.__name__, target, module_text(module), tuple(launcher.kernels))
