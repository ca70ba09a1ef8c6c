"""FLIR's classes of kernels and host functions, and `flydsl.compile`."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

from mlir import ir

import flydsl.expr as fx
from flydsl import abi, dtypes
from flydsl.compat.flir import listing
from flydsl.dsl import launcher
from flydsl.dsl.kernel import KernelFunction
from flydsl.dsl.numeric import as_numeric, as_numeric_type
from flydsl.dsl.trace import context, location
from flydsl.errors import ArgumentError, TraceError
from flydsl.isa import build
from flydsl.runtime.arrays import description
from flydsl.runtime.placement import default_target
from flydsl.targets import Target, get_target

_owner: ContextVar[MlirModule] = ContextVar("the FLIR module being traced")


def kernel(function: Callable[..., Any]) -> KernelFunction:
    return KernelFunction(function, function.__name__)


jit = launcher.jit


def LaunchFuncOp(
    kernel: Sequence[str],
    grid_size: Any,
    block_size: Any,
    kernel_operands: Sequence[Any] = (),
    dynamic_shared_memory_size: Any = None,
) -> None:
    """Launches the kernel named `[module, method]`."""
    owner = _owner.get(None)
    if owner is None:
        raise TraceError("a kernel can be launched by name only in a @flir.jit method")
    if kernel[0] != owner.GPU_MODULE_NAME or kernel[-1] not in _methods(owner, KernelFunction):
        raise ArgumentError(f"kernel: {kernel!r} names no kernel of the module {owner.GPU_MODULE_NAME!r}")
    pending = getattr(owner, kernel[-1])(*kernel_operands)
    pending.launch(grid=grid_size, block=block_size, smem=dynamic_shared_memory_size)


def _methods(owner: MlirModule, kind: type) -> dict[str, Any]:
    return dict(inspect.getmembers(type(owner), lambda member: isinstance(member, kind)))


def _declared_types(method: Any) -> dict[str, Any]:
    """Each parameter after `self`, with its scalar class or its MLIR memref type."""
    types = {}
    for name in list(method.signature.parameters)[1:]:
        annotation = method.annotations.get(name)
        with context(), location():
            declared = annotation() if inspect.isfunction(annotation) else annotation
        types[name] = declared if isinstance(declared, ir.MemRefType) else as_numeric_type(declared, name)
    return types


def _spec(declared: Any) -> abi.ArgumentSpec:
    if not isinstance(declared, ir.MemRefType):
        return abi.ScalarSpec(dtypes.as_dtype(declared.numpy_name))
    dtype = dtypes.as_dtype(as_numeric_type(declared.element_type).numpy_name)
    shape = tuple(abi.Dynamic(32) if extent < 0 else extent for extent in declared.shape)
    strides = tuple(1 if axis == len(shape) - 1 else abi.Dynamic(64) for axis in range(len(shape)))
    return abi.TensorSpec(dtype, shape, strides, dtype.itemsize)


def _checked(name: str, value: Any, declared: Any) -> Any:
    if not isinstance(declared, ir.MemRefType):
        if not isinstance(value, float if declared.is_float else int | bool) and not hasattr(value, "__index__"):
            raise ArgumentError(f"{name}: expected a number of type {declared}, not {value!r}")
        return declared(value)
    array, element = description.view(value, name), as_numeric_type(declared.element_type)
    fits = len(array.shape) == declared.rank and all(
        n < 0 or n == m for n, m in zip(declared.shape, array.shape, strict=True)
    )
    if not fits or as_numeric_type(array.dtype).ir_name != element.ir_name:
        raise ArgumentError(f"{name}: expected a {declared}, but found {array.dtype} of the shape {array.shape}")
    if array.span[1] != math.prod(array.shape) * array.dtype.itemsize or sorted(array.strides, reverse=True) != [
        *array.strides
    ]:
        raise ArgumentError(f"{name}: a memref is contiguous and row-major, but this has the strides {array.strides}")
    return value


def _scalars(result: Any) -> list[Any]:
    result = result.unpack() if isinstance(result, fx.IntTuple) else result
    if isinstance(result, tuple | list):
        return [scalar for item in result for scalar in _scalars(item)]
    return [] if result is None else [as_numeric(result, "the returned value")]


class _HostFunction:
    """A jit method, as a function of its arguments."""

    def __init__(self, owner: MlirModule, method: launcher.JitFunction) -> None:
        self.owner, self.method, self.types = owner, method, _declared_types(method)
        self._returns = False

        def launch(owner: MlirModule, method: Any, *args: Any) -> None:
            with _tracing(owner):
                self._returns = method(owner, *args) is not None

        launch.__annotations__ = {"owner": fx.Constexpr, "method": fx.Constexpr}
        self._launch = launcher.JitFunction(launch)

    def trace(self, specs: Sequence[abi.ArgumentSpec], target: Target) -> tuple[abi.LauncherIR, list[Any]]:
        """With what it returns, which `listing` finds as the operands of the last call."""
        results = []

        def host(*args: Any) -> None:
            with _tracing(self.owner):
                results.extend(_scalars(self.method(self.owner, *args)))
            build.call_intrinsic("llvm.fake.use", [], fx.as_ir_value(results))

        return launcher.trace(launcher.JitFunction(host), specs, target), results

    def __call__(self, *args: Any) -> Any:
        if len(args) != len(self.types):
            raise ArgumentError(f"{self.method.__name__}({', '.join(self.types)}) cannot take {len(args)} arguments")
        given = [
            _checked(name, value, declared) for (name, declared), value in zip(self.types.items(), args, strict=True)
        ]
        self._launch(self.owner, self.method, *given)
        return self._evaluate(given) if self._returns else None

    def _evaluate(self, given: Sequence[Any]) -> Any:
        """A returned value is folded, in a trace that sees the scalar arguments as constants."""
        pairs = zip(given, self.types.values(), strict=True)
        specs = [
            abi.ConstantSpec(value) if isinstance(value, fx.Numeric) else _spec(declared) for value, declared in pairs
        ]
        _, results = self.trace(specs, default_target())
        if not all(result.is_static() for result in results):
            raise TraceError(f"{self.method.__name__} can return only what its scalar arguments decide without a loop")
        return results[0].value if len(results) == 1 else tuple(result.value for result in results)


@contextlib.contextmanager
def _tracing(owner: MlirModule) -> Iterator[None]:
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


class Module:
    """The traced form of an `MlirModule`. `str` gives its MLIR."""

    def __init__(self, owner: MlirModule) -> None:
        self.functions = {
            name: _HostFunction(owner, method) for name, method in _methods(owner, launcher.JitFunction).items()
        }
        chips = re.findall(r'chip\s*=\s*"(\w+)"', " ".join(owner.GPU_MODULE_TARGETS))
        self.target = get_target(chips[0], "GPU_MODULE_TARGETS") if chips else default_target()
        hosts = {
            name: each.trace([*map(_spec, each.types.values())], self.target)[0]
            for name, each in self.functions.items()
        }
        self.kernels = [traced for host in hosts.values() for traced in host.kernels]
        for name, method in _methods(owner, KernelFunction).items():
            if all(traced.name != name for traced in self.kernels):
                self.kernels += _trace_alone(owner, method, self.target)
        self.text = listing.combined(owner.GPU_MODULE_NAME, owner.GPU_MODULE_TARGETS, hosts, self.kernels)

    def __str__(self) -> str:
        return self.text

    def __fly_run_pipeline__(self, pipeline: Any, observer: Any) -> Module:
        result = copy.copy(self)
        result.text = listing.after(pipeline, self.text, self.kernels, observer)
        return result


def _trace_alone(owner: MlirModule, method: KernelFunction, target: Target) -> Sequence[abi.KernelIR]:
    def host(threads: Any, *args: Any) -> None:
        method(owner, *args).launch(block=threads)

    specs = [abi.ScalarSpec(dtypes.int32), *map(_spec, _declared_types(method).values())]
    return launcher.trace(launcher.JitFunction(host), specs, target).kernels


class MlirModule:
    """Subclass it with `@flir.kernel` and `@flir.jit` methods. Their `self` is the instance, and no argument."""

    GPU_MODULE_NAME: ClassVar[str] = "kernels"
    GPU_MODULE_TARGETS: ClassVar[Sequence[str]] = ()

    @functools.cached_property
    def module(self) -> Module:
        return Module(self)


class Executor:
    """Has each host function as a method. Calling it calls `__call__`, or else the only one."""

    def __init__(self, module: Any) -> None:
        module = module.module if isinstance(module, MlirModule) else module
        if not isinstance(module, Module):
            raise ArgumentError(f"module: expected the .module of a flir.MlirModule, not {module!r}; see flyc.compile")
        self._functions = module.functions
        vars(self).update(module.functions)

    def __call__(self, *args: Any) -> Any:
        functions = self._functions
        if "__call__" not in functions and len(functions) != 1:
            raise ArgumentError(
                f"the module needs a @flir.jit method __call__; it has {', '.join(functions) or 'none'}"
            )
        return (functions.get("__call__") or next(iter(functions.values())))(*args)
