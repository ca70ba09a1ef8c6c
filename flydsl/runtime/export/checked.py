"""`flyc.checked`: a launcher that declares the arrays its kernels were made for, and refuses all others."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

import flydsl.expr as fx
import flydsl.graph as fg
from flydsl.abi import TensorSpec
from flydsl.dsl import trace
from flydsl.dsl.kernel import kernel
from flydsl.dsl.launcher import JitFunction
from flydsl.dsl.numeric import as_numeric_type
from flydsl.dtypes import DType
from flydsl.errors import ArgumentError, TargetError
from flydsl.graph.ops.handwritten import emit_call
from flydsl.runtime.launch.adapters import dtype_of
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, dense, row_major, slowest_first
from flydsl.targets import get_target

Formula = int | str  # a string is Python arithmetic on the launcher's sizes
_THREADS = 256


class _Layout(NamedTuple):
    """Of an argument. Its numbers are ints, a graph's dynamic sizes or a trace's run-time integers."""

    dtype: DType
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


@functools.cache
def _code(formula: str) -> Any:
    return compile(formula, "<formula>", "eval")


def _names(formula: Formula) -> set[str]:
    return set(_code(str(formula)).co_names)


def _value(formula: Formula, sizes: Mapping[str, Any]) -> Any:
    return eval(_code(str(formula)), {"__builtins__": {}}, sizes)


@dataclass(frozen=True, eq=False)
class _Declared:
    shape: tuple[Formula, ...]
    dtype: Any
    _: KW_ONLY
    strides: tuple[Formula, ...] | None = None  # row-major by default
    alignment: int = ALLOCATION_ALIGNMENT

    @property
    def steps(self) -> tuple[Formula, ...]:
        after = (self.shape[axis + 1 :] for axis in range(len(self.shape)))
        return self.strides or tuple(" * ".join(f"({extent})" for extent in (1, *rest)) for rest in after)


@dataclass(frozen=True, eq=False, kw_only=True)
class Input(_Declared):
    """Annotates an array that a checked launcher reads. `fg.kernel_call` supplies one that has `values`."""

    values: Sequence[Any] | bytes | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Output(_Declared):
    """Annotates an array that a checked launcher writes. `fg.kernel_call` supplies one that is `scratch`.

    Where the kernels update it, the launcher first sets it to `start`: a number, or the input of that name.
    """

    start: bool | int | float | str | None = None
    scratch: bool = False


def solvable(formula: Formula) -> tuple[str, int, int] | None:
    """The size, the factor and the offset of a formula that is `factor * size + offset`."""
    if len(names := _names(formula)) != 1 or "//" in str(formula):
        return None
    (name,) = names
    offset, one, two = (_value(formula, {name: k}) for k in range(3))
    return (name, one - offset, offset) if two - one == one - offset != 0 else None


@kernel
def _set_elements(dest: Any, source: Any, count: fx.Int64) -> None:
    at = fx.Int64(fx.block_idx.x) * _THREADS + fx.Int64(fx.thread_idx.x)
    if at < count:
        dest[at] = source[at] if fx.const_expr(isinstance(source, fx.Pointer)) else source


@JitFunction
def _start(dest: Any, source: Any, count: Any, stream: Any) -> None:
    launch = _set_elements(dest, source, count)
    blocks = (count + (_THREADS - 1)) // _THREADS
    if fx.ptrtoint(dest) != fx.ptrtoint(source) if fx.const_expr(isinstance(source, fx.Pointer)) else True:
        launch.launch(grid=blocks, block=_THREADS, stream=stream)


def _require(condition: Any, message: str) -> None:
    """Raises now, or in each call where the condition is only known then."""
    if isinstance(condition, fx.Boolean) and not condition.is_static():
        trace.current().state["launcher"].require(condition.ir_value(), message)
    elif not condition:
        raise ArgumentError(message)


def _traced_layout(name: str, tensor: Any) -> _Layout:
    if not isinstance(tensor, fx.Tensor):
        raise ArgumentError(f"{name}: expected a tensor, got {tensor!r}")
    unpacked = (modes.unpack() for modes in (tensor.shape, tensor.stride))
    shape, strides = (
        tuple(n if isinstance(n, int) else fx.Int64(n) for n in (each if isinstance(each, tuple) else (each,)))
        for each in unpacked
    )
    return _Layout(dtype_of(tensor.dtype, name), shape, strides)


class CheckedLauncher(JitFunction):
    """Its function gets the sizes that follow from the arrays by keyword. Callers do not see those parameters."""

    def __init__(
        self, function: Any, target: str | None, sizes: Mapping[str, tuple[int, int]], assumes: Sequence[str]
    ) -> None:
        super().__init__(function)
        self._target, self._ranges, self._assumes = target and get_target(target), sizes, assumes
        self._arrays = {name: each for name, each in self.annotations.items() if isinstance(each, _Declared)}
        parameters = self.signature.parameters.values()
        self._found = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY and each.name in sizes]
        self._passed = [each.name for each in parameters if each.name in sizes and each.name not in self._found]
        self.signature = self.signature.replace(parameters=[p for p in parameters if p.name not in self._found])
        self.__signature__ = self.signature
        self.annotations = {
            name: fx.Tensor if name in self._arrays else each
            for name, each in self.annotations.items()
            if name not in self._found
        }

    def run(self, bound: inspect.BoundArguments) -> Any:
        target = trace.current().target
        if self._target and self._target.name not in target.lineage:
            raise TargetError(f"{self.__name__} was made for {self._target}, and cannot run on {target}")
        given = bound.arguments
        layouts = {name: _traced_layout(name, given[name]) for name in self._arrays}
        sizes = self._check(layouts, {name: given[name] for name in self._passed})
        for name, declared in self._arrays.items():
            if (pointer := fx.get_iter(given[name])).alignment < declared.alignment:
                aligned = fx.ptrtoint(pointer) % declared.alignment == 0
                _require(aligned, f"{name}: {self.__name__} assumes that it is aligned to {declared.alignment} B")
        for name, declared in self._arrays.items():
            if isinstance(declared, Output) and declared.start is not None:
                self._start(name, declared.start, given, layouts[name])
        whole = inspect.signature(self.function).bind(**given, **{name: fx.Int64(sizes[name]) for name in self._found})
        return super().run(whole)

    def _start(self, name: str, start: Any, given: Mapping[str, Any], layout: _Layout) -> None:
        dest, count = fx.get_iter(given[name]), math.prod(layout.shape)
        source = fx.get_iter(given[start]) if isinstance(start, str) else as_numeric_type(layout.dtype)(start)
        reach = sum((extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True))
        in_place = isinstance(start, str) and fx.ptrtoint(dest) == fx.ptrtoint(source)
        _require(in_place | (reach == count - 1), f"{name}: has gaps, so {self.__name__} cannot set it to {start}")
        _start(dest, source, fx.Int64(count), given.get("stream"))

    def _sizes(self, layouts: Mapping[str, _Layout], passed: Mapping[str, Any]) -> dict[str, Any]:
        sizes = dict(passed)
        for name, layout in layouts.items():
            declared = self._arrays[name]
            if layout.dtype != (dtype := dtype_of(declared.dtype, name)):
                raise ArgumentError(f"{name}: has the dtype {layout.dtype}, but {self.__name__} takes {dtype}")
            if len(layout.shape) != len(declared.shape):
                raise ArgumentError(self._mismatch(name, "shape", layout.shape, declared.shape))
            for formula, actual in zip(declared.shape, layout.shape, strict=True):
                if (linear := solvable(formula)) and linear[0] not in sizes:
                    sizes[linear[0]] = (actual - linear[2]) // linear[1]
        return sizes

    def _check(self, layouts: Mapping[str, _Layout], passed: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values of the sizes."""
        sizes = self._sizes(layouts, passed)
        for name, (low, high) in self._ranges.items():
            claim = f"{self.__name__} assumes that the size {name} is from {low:,} to {high:,}"
            _require((sizes[name] >= low) & (sizes[name] <= high), claim)
        for assumption in self._assumes:
            _require(_value(assumption, sizes), f"{self.__name__} assumes that {assumption}")
        for name, declared in self._arrays.items():
            _, shape, strides = layouts[name]
            extents, steps = ([_value(each, sizes) for each in side] for side in (declared.shape, declared.steps))
            same = functools.reduce(operator.and_, map(operator.eq, shape, extents), True)
            _require(same, self._mismatch(name, "shape", shape, declared.shape))
            alike = ((a == b) | (n == 1) for a, b, n in zip(strides, steps, shape, strict=True))
            same = functools.reduce(operator.and_, alike, True)
            _require(same, self._mismatch(name, "strides", strides, declared.strides or "row-major strides"))
        return sizes

    def _mismatch(self, name: str, what: str, actual: tuple[Any, ...], wanted: Any) -> str:
        if any(isinstance(number, fx.Int64) for number in actual):
            return f"{name}: does not have the {what} that {self.__name__} takes, {wanted}"
        return f"{name}: has the {what} {actual}, but {self.__name__} takes {wanted}"

    def in_graph(self, inputs: Sequence[Any], out: Sequence[TensorSpec]) -> list[fg.Tensor]:
        """`fg.kernel_call`. It supplies constants and scratch space, and stores each array in the declared order."""
        reads = {name: each for name, each in self._arrays.items() if isinstance(each, Input)}
        writes = {name: each for name, each in self._arrays.items() if isinstance(each, Output)}
        passed = dict(zip(self._passed, inputs, strict=False))
        constants = [name for name, each in reads.items() if each.values is not None]
        given = self._match("inputs", inputs[len(passed) :], list(reads), constants)
        specs = self._match("outputs", out, list(writes), [name for name, each in writes.items() if each.scratch])
        tensors = {name: fg.asarray(given[name] if name in given else _constant(each)) for name, each in reads.items()}
        orders = {name: self._order(each) for name, each in self._arrays.items()}

        def layout(name: str, dtype: DType, shape: tuple[Any, ...]) -> _Layout:
            fits = len(shape) == len(orders[name])
            return _Layout(dtype, shape, dense(shape, orders[name]) if fits else row_major(shape))

        layouts = {name: layout(name, each.dtype, each.shape) for name, each in (tensors | specs).items()}
        sizes = self._sizes(layouts, passed)
        for name, each in writes.items():
            shape = tuple(_value(extent, sizes) for extent in each.shape)
            layouts.setdefault(name, layout(name, dtype_of(each.dtype, name), shape))
        self._check(layouts, passed)

        stored = [fg.permute_dims(tensors[name], orders[name]) for name in reads]
        types = [(tuple(layouts[name].shape[axis] for axis in orders[name]), layouts[name].dtype) for name in writes]
        launcher = self if all(order == tuple(sorted(order)) for order in orders.values()) else self._on_stored
        results = dict(zip(writes, emit_call(launcher, [*passed.values(), *stored], types), strict=True))
        return [fg.permute_dims(results[name], _inverse(orders[name])) for name in specs]

    def _match(self, what: str, values: Sequence[Any], names: list[str], supplied: list[str]) -> dict[str, Any]:
        wanted = [name for name in names if name not in supplied]
        if len(values) not in (len(wanted), len(names)):
            raise ArgumentError(f"{self.__name__} takes the {what} ({', '.join(wanted)}), and got {len(values)}")
        return dict(zip(wanted if len(values) == len(wanted) else names, values, strict=True))

    def _order(self, declared: _Declared) -> tuple[int, ...]:
        """The axes, from the slowest in memory to the fastest."""
        largest = {name: high for name, (_, high) in self._ranges.items()}
        moving = (
            0 if n == 1 else _value(step, largest) for n, step in zip(declared.shape, declared.steps, strict=True)
        )
        return slowest_first(list(moving))

    @functools.cached_property
    def _on_stored(self) -> JitFunction:
        """Takes each array with its axes in the order of memory, which makes it row-major."""

        def view(name: str, tensor: Any) -> Any:
            back = _inverse(self._order(self._arrays[name]))
            _, *modes = _traced_layout(name, tensor)
            return fx.make_view(fx.get_iter(tensor), fx.make_layout(*(tuple(m[axis] for axis in back) for m in modes)))

        def launch(*arguments: Any, stream: Any = None) -> None:
            named = zip(self.signature.parameters, arguments, strict=False)
            self(*[view(name, each) if name in self._arrays else each for name, each in named], stream=stream)

        launch.__name__ = self.__name__
        return JitFunction(launch)


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _constant(declared: Input) -> Any:
    values, dtype = declared.values, dtype_of(declared.dtype, "dtype").numpy
    array = np.frombuffer(values, dtype) if isinstance(values, bytes) else np.array(values, dtype)
    return array.reshape([int(extent) for extent in declared.shape])


def checked(
    *, target: str | None = None, sizes: Mapping[str, tuple[int, int]] | None = None, assumes: Sequence[str] = ()
) -> Callable[[Any], CheckedLauncher]:
    """Like `@flyc.jit`, for a launcher whose arrays are annotated with `flyc.Input` and `flyc.Output`.

    It refuses arrays of another dtype, shape, strides or alignment, and any target but `target`. An extent or a stride
    may be a formula in `sizes`, which gives each size its least and largest value. `assumes` has conditions on them.
    """
    return lambda function: CheckedLauncher(function, target, sizes or {}, assumes)
