"""`fg.jit(dynamic=...)`: gives some axes symbolic extents, each over a range of sizes that one set of plans suits."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from flydsl import sizes
from flydsl.abi import TensorSpec
from flydsl.errors import ArgumentError, FlyError
from flydsl.graph.ir.core import Function
from flydsl.graph.ir.nodes import row_major_strides
from flydsl.graph.ops.checks import as_axis
from flydsl.sizes import Extent, Size
from flydsl.sizes.signature import ALIGNED, ALIGNED_FROM, is_aligned

if TYPE_CHECKING:
    from flydsl.sizes.domain import Domain

# The upper ends of the ranges, after which they double. 0 and 1 are compiled statically. An axis that is some value's
# last decides alignment, so from ALIGNED_FROM on its multiples of ALIGNED get programs of their own.
OUTER_RANGES = (16, 64, 256, 1024, 2048)
INNER_RANGES = (64, 512, 2048)

Place = tuple[int, int]  # an input's position, and one of its axes
T = TypeVar("T")


@dataclass(frozen=True)
class Dim:
    """A dynamic axis. With `max`, one program takes all its sizes."""

    min: int = 1
    max: int | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        numbers = (self.min, self.multiple_of, self.min if self.max is None else self.max)
        if not all(type(number) is int and 0 < number < 1 << 48 for number in numbers) or numbers[2] < self.min:
            raise ArgumentError(f"{self}: expected positive integers, with max at least min")


Dynamic = Mapping[str, int | Sequence[int] | Mapping[int, Dim]]


def parse_dynamic(dynamic: Any, parameters: Collection[str]) -> dict[str, dict[int, Dim]]:
    usage = f"dynamic: expected a dict such as {{'x': [0]}} or {{'x': {{0: fg.Dim(max=4096)}}}}, got {dynamic!r}"
    if not isinstance(dynamic, Mapping) or not all(isinstance(name, str) for name in dynamic):
        raise ArgumentError(usage)
    parsed = {}
    for name, axes in dynamic.items():
        if name.partition("[")[0] not in parameters:
            raise ArgumentError(f"dynamic: {name!r} is not one of the parameters {', '.join(parameters)}")
        listed = axes if isinstance(axes, tuple | list | range | Mapping) else [axes]
        if not all(type(axis) is int for axis in listed):
            raise ArgumentError(usage)
        parsed[name] = dict(axes) if isinstance(axes, Mapping) else dict.fromkeys(listed, Dim())
        if not all(isinstance(dim, Dim) for dim in parsed[name].values()):
            raise ArgumentError(usage)
    return parsed


def dynamic_places(
    dynamic: Mapping[str, Mapping[int, Dim]], names: Sequence[str], specs: Sequence[TensorSpec]
) -> dict[Place, Dim]:
    """A parameter's axes hold for every array in it; `"cache[0]"` names one."""
    places = {}
    for key, axes in dynamic.items():
        for position, (name, spec) in enumerate(zip(names, specs, strict=True)):
            for axis, dim in axes.items() if name == key or name.startswith(f"{key}[") else ():
                axis = as_axis(axis, len(spec.shape), f"dynamic[{key!r}]")
                extent = spec.shape[axis]
                low = 0 if dim.min == 1 else dim.min
                if not low <= extent <= (dim.max or extent) or extent % dim.multiple_of:  # type: ignore[operator]
                    raise ArgumentError(f"{name}: axis {axis} has {extent} elements, which {dim} does not allow")
                places[position, axis] = dim
        if "[" in key and not any(name == key or name.startswith(f"{key}[") for name in names):
            raise ArgumentError(f"dynamic: {key!r} is not one of the arrays {', '.join(names)}")
    return places


def trace_dynamic(
    trace: Callable[[Sequence[TensorSpec]], tuple[Function, T]], specs: Sequence[TensorSpec], dims: Mapping[Place, Dim]
) -> tuple[Function, T]:
    """Traces until the symbols are settled: axes that have to be equal become one, and that takes another trace."""
    shapes: list[Any] = [spec.shape for spec in specs]
    places = [
        (k, axis) for (k, axis), dim in dims.items() if shapes[k][axis] > (dim.max is None) and 0 not in shapes[k]
    ]
    if not places:
        return trace(specs)
    from flydsl.sizes.domain import Domain
    from flydsl.sizes.unification import unify

    start = Domain()
    extents = {
        (k, axis): start.symbol(shapes[k][axis] // dims[k, axis].multiple_of, 0, 1 << 48) * dims[k, axis].multiple_of
        for k, axis in sorted(places, key=lambda place: dims[place].max is None)
    }
    inner: set[Place] = set()
    while True:
        domain = Domain()
        extents, owners = _in_ranges(domain, extents, dims, inner)
        if not owners:
            return trace(specs)
        symbolic = [
            with_shape(spec, [extents.get((k, axis), extent) for axis, extent in enumerate(spec.shape)])
            for k, spec in enumerate(specs)
        ]
        domain.tracing = True
        try:
            function, result = trace(symbolic)
        except FlyError:
            trace(specs)  # if the mistake is the user's, this tells it in numbers
            raise
        finally:
            domain.tracing = False
        strides = [name for name in domain.symbols if name not in owners]
        values = unify(domain, [*owners, *strides])
        last = _in_last_axes(function)
        found = {place for place, extent in extents.items() if sizes.symbols_in([extent]) & last}
        if found <= inner and all(guard.relation != "==" for guard in domain.guards.values()):
            return function, result
        if any(not sizes.same(values[name], domain.symbols[name]) for name in strides):
            return trace(specs)  # a stride has been tied down
        extents, inner = dict(zip(extents, sizes.at(extents.values(), values), strict=True)), inner | found


def _in_last_axes(function: Function) -> frozenset[str]:
    """The symbols that decide where the rows of some large value start."""
    counts = {value: sizes.upper_bound(math.prod(value.shape)) for node in function.nodes for value in node.results}
    lasts, largest = [], max(counts.values())
    for value in (value for value, count in counts.items() if count * ALIGNED >= largest):
        strides = value.node.attrs["strides"] if value.node.op == "input" else row_major_strides(value.shape)
        moving = [stride for n, stride in zip(value.shape, strides, strict=True) if not sizes.same(n, 1)]
        lasts += [stride for stride in moving if sizes.is_dynamic(stride) and _is_bare(stride, value.shape)]
    # The gradient of keys reads each query's statistics once for each score, so those count as large too.
    lasts += [node.operands[0].shape[2] for node in function.nodes if node.op == "attention_backward"]
    return sizes.symbols_in(lasts)


def _is_bare(stride: Extent, shape: Sequence[Extent]) -> bool:
    """Whether no static axis makes the stride aligned."""
    dynamic = math.prod(sizes.gcd(extent) for extent in shape if sizes.is_dynamic(extent))
    return bool(stride.multiple // math.gcd(stride.multiple, dynamic) % (ALIGNED // 2))


def _in_ranges(
    domain: Domain, extents: Mapping[Place, Extent], dims: Mapping[Place, Dim], inner: Collection[Place]
) -> tuple[dict[Place, Extent], list[str]]:
    """The extents in symbols of a new domain, and those symbols. Each takes its range from an axis that gives it."""
    values: dict[str, Extent] = {}
    for place, extent in extents.items():
        if not isinstance(extent, Size) or len(extent.names) > 1 or extent.names <= values.keys():
            continue
        (name,) = extent.names
        old, offset, dim = extent.domain.symbols[name], extent.at({name: 0}), dims[place]
        step = extent.at({name: 1}) - offset
        if step <= 0 or not sizes.same(extent, old * step + offset):
            continue
        may_align = place in inner and dim.max is None and not offset and step % ALIGNED != 0
        factor = ALIGNED // math.gcd(step, ALIGNED) if may_align and is_aligned(extent.example) else 1
        low, high = (dim.min, dim.max) if dim.max else _range(extent.example, place in inner, step * factor)
        first, last = -((offset - max(low, dim.min)) // (step * factor)), (high - offset) // (step * factor)
        values[name] = factor * (first if first == last else domain.symbol(old.example // factor, first, last))
        if may_align and factor == 1 and first < last:
            domain.unaligned.append(values[name] * step)
    return dict(zip(extents, sizes.at(extents.values(), values), strict=True)), list(domain.symbols)


def _range(extent: int, inner: bool, multiple: int) -> tuple[int, int]:
    low = 2
    for high in (*(INNER_RANGES if inner else OUTER_RANGES), *(1 << k for k in range(12, 63))):
        if extent <= high:
            break
        low = high + 1
    return max(low, ALIGNED_FROM) if inner and multiple % ALIGNED == 0 and is_aligned(extent) else low, high


def with_shape(spec: TensorSpec, shape: Sequence[Extent]) -> TensorSpec:
    """The layout of `spec` for a symbolic shape. A stride that follows from no faster axis gets a symbol of its own."""
    if (domain := sizes.domain_of(shape)) is None:
        return spec
    given: Any = spec
    strides = list(row_major_strides(tuple(shape)))
    below, actual = 1, 1  # what the axis before spans, in symbols and in the example
    moving = [axis for axis, extent in enumerate(shape) if not sizes.same(extent, 1)]
    for axis in sorted(moving, key=lambda axis: (abs(given.strides[axis]), given.shape[axis] > 1, -axis)):
        stride = abs(given.strides[axis])
        if stride and sizes.is_dynamic(below) and stride >= actual:
            multiple = sizes.gcd(stride, below, ALIGNED)
            high = 1 << max(stride - 1, 2 * sizes.upper_bound(below) - 1).bit_length()
            stride = below if stride == actual else domain.symbol(stride // multiple, 1, high // multiple) * multiple
        strides[axis] = -stride if given.strides[axis] < 0 else stride
        if given.strides[axis]:
            below, actual = stride * shape[axis], abs(given.strides[axis]) * given.shape[axis]
    return replace(spec, shape=tuple(shape), strides=tuple(strides))
