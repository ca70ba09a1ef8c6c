"""Reductions. Narrow floats accumulate in float32, and the result is rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flydsl import dtypes
from flydsl.dtypes import DType, as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.autodiff.custom_gradients import custom_vjp, stop_gradient
from flydsl.graph.ir.core import Combiner, Number
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.ir.rounding import PRECISION, holds, integer_range, widened
from flydsl.graph.ops.checks import Axes, as_axes, as_axis
from flydsl.graph.ops.combiners import State, builtin_combiner, on_tuples, trace_combiner, worst
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import in_float32, isfinite, isinf, isnan, minimum, sqrt, where
from flydsl.graph.ops.manipulation import expand_dims, reshape, squeeze
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, upper_bound


def _emit(operands: Sequence[Tensor], combiner: Combiner, axis: Axes, keepdims: bool) -> list[Tensor]:
    first = operands[0]
    axes = tuple(sorted(as_axes(axis, first.ndim)))
    shape = tuple(extent for kept, extent in enumerate(first.shape) if kept not in axes)
    types = [(shape, operand.dtype) for operand in operands]
    node = first.graph.emit_node("reduce", operands, types, {"axes": axes, "combiner": combiner})
    results = [Tensor(first.graph, value) for value in node.results]
    return [expand_dims(result, axes) for result in results] if keepdims else results


def reduce(
    xs: Any,
    combine: Callable[[Any, Any], Any],
    init: Any,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    commutative: bool | None = None,
) -> Any:
    """Reduces a tensor, or a tuple of tensors that broadcast together, with an associative `combine(left, right)`.

    `init` is the identity of `combine`: a number, or a tuple of them. Elements are combined in row-major order
    unless `combine` commutes, which is detected when it is written symmetrically; `commutative=True` promises it.
    """
    tensors, on_states, identity = on_tuples(xs, combine, init)
    if identity is None:
        raise ArgumentError("init: expected the identity of combine, got None")
    operands = [astype(tensor, widened(tensor.dtype)) for tensor in tensors]
    combiner = trace_combiner(on_states, [operand.dtype for operand in operands], identity, commutative)
    wide = _emit(operands, combiner, axis, keepdims)
    results = tuple(astype(result, tensor.dtype) for result, tensor in zip(wide, tensors, strict=True))
    return results if isinstance(xs, tuple | list) else results[0]


def _fold(name: str, x: Tensor, identity: Number, axis: Axes, keepdims: bool) -> Tensor:
    state = widened(x.dtype)
    combiner = builtin_combiner(name, state, identity)
    return astype(_emit([astype(x, state)], combiner, axis, keepdims)[0], x.dtype)


def accumulated(x: Any, dtype: Any) -> Tensor:
    x = as_tensor(x)
    if dtype is not None:
        return astype(x, as_dtype(dtype))
    return astype(x, x.dtype if x.dtype.is_float or x.dtype == dtypes.uint64 else dtypes.int64)


def sum(x: Any, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Integers and bools are summed as int64 unless `dtype` says otherwise."""
    return _fold("add", accumulated(x, dtype), 0, axis, keepdims)


def prod(x: Any, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return _fold("mul", accumulated(x, dtype), 1, axis, keepdims)


def count(x: Tensor, axis: Axes) -> Extent:
    """The elements that go into each result."""
    return math.prod(x.shape[each] for each in as_axes(axis, x.ndim))


def _not_empty(x: Any, axis: Axes) -> Tensor:
    tensor = as_tensor(x)
    if count(tensor, axis) == 0:
        raise ArgumentError(f"axis: {axis} of shape {tensor.shape} is empty, so it has no greatest or least element")
    return tensor


def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """NaN if any element is."""
    x = _not_empty(x, axis)
    return _fold("maximum", x, worst(x.dtype, largest=True), axis, keepdims)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """NaN if any element is."""
    x = _not_empty(x, axis)
    return _fold("minimum", x, worst(x.dtype, largest=False), axis, keepdims)


def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _fold("maximum", astype(x, dtypes.bool_), False, axis, keepdims)


def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _fold("minimum", astype(x, dtypes.bool_), True, axis, keepdims)


def count_nonzero(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum(astype(x, dtypes.bool_), axis, keepdims=keepdims)


def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return in_float32(lambda wide: sum(wide, axis, keepdims=keepdims) / count(wide, axis), x)


class Moments(NamedTuple):
    """`mean` and `squares` keep the reduced axes."""

    mean: Tensor
    deviation: Tensor
    squares: Tensor  # the sum of the squared deviations


def _sums_exactly(x: Tensor, terms: Extent) -> bool:
    """Whether equal elements add up without rounding, because they were widened from so few bits."""
    source = x.value
    while operation(source.node) in ("cast", *VIEWS) and holds(source.dtype, source.node.operands[0].dtype):
        (source,) = source.node.operands
    return PRECISION.get(source.dtype, source.dtype.bits) + (upper_bound(terms) - 1).bit_length() <= PRECISION[x.dtype]


def moments(x: Tensor, axis: Axes) -> Moments:
    """By the corrected two-pass algorithm: the second pass also finds, and takes out, the mean's rounding error.

    Where the spread is as small as that error, as in a constant row, a norm would otherwise scale the error up to 1.
    """
    centre = mean(x, axis, keepdims=True)
    deviation = x - centre
    squares = sum(deviation * deviation, axis, keepdims=True)
    if _sums_exactly(x, count(x, axis)):
        return Moments(centre, deviation, squares)
    mark = x.graph.mark()
    drift = sum(deviation, axis, keepdims=True)
    # Both corrections are zero in exact arithmetic, so they have no gradient.
    error = stop_gradient(where(isfinite(drift), drift / count(x, axis), 0))
    excess = stop_gradient(where(isinf(squares), 0, minimum(drift * error, squares)))
    # The error is known only to a rounding of the spread, which would spoil a mean that is smaller than that.
    is_offset = centre * centre * count(x, axis) >= squares
    corrected = Moments(centre + where(is_offset, error, 0), deviation - error, squares - excess)
    x.graph.set_prefix(mark, "correction_")
    x.graph.set_revised(mark, "variance")
    return corrected


def var(x: Any, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The squared deviations from the mean, summed and divided by the count less `correction`."""

    def body(wide: Tensor) -> Tensor:
        freedom = count(wide, axis) - correction if count(wide, axis) >= correction else 0
        squares = moments(wide, axis).squares
        return (squares if keepdims else squeeze(squares, as_axes(axis, wide.ndim))) / freedom

    return in_float32(body, x)


def std(x: Any, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    return in_float32(lambda wide: sqrt(var(wide, axis, correction=correction, keepdims=keepdims)), x)


@functools.cache
def extremum_combiner(dtype: DType, index: DType, largest: bool) -> Combiner:
    def at_least_as_good(a: Tensor, b: Tensor) -> Tensor:
        ordered = a >= b if largest else a <= b
        return ordered | isnan(a) if dtype.is_float else ordered

    def combine(left: State, right: State) -> State:
        (a, i), (b, j) = left, right
        keep_left = where(i < j, at_least_as_good(a, b), ~at_least_as_good(b, a))
        return where(keep_left, a, b), where(keep_left, i, j)

    return trace_combiner(combine, (dtype, index), (worst(dtype, largest), integer_range(index)[1]), True)


def extremum(x: Any, axis: int | None, keepdims: bool, *, largest: bool) -> tuple[Tensor, Tensor]:
    """The greatest or least element and its index. NaN wins, and then the lowest index."""
    x = _not_empty(x, axis)
    if axis is None:
        value, index = extremum(reshape(x, x.size), 0, False, largest=largest)
        shape = (1,) * x.ndim if keepdims else ()
        return reshape(value, shape), reshape(index, shape)
    wide = astype(x, dtypes.uint8 if x.dtype == dtypes.bool_ else widened(x.dtype))
    indices = positions(x.graph, x.shape, as_axis(axis, x.ndim))
    combiner = extremum_combiner(wide.dtype, indices.dtype, largest)

    def backward(inputs: State, results: State, cotangents: State) -> Tensor:
        found, g = (y if keepdims else expand_dims(y, axis) for y in (results[1], cotangents[0]))
        return where(indices == found, g, 0)

    value, index = custom_vjp(lambda y: _emit([y, indices], combiner, axis, keepdims), backward)(wide)
    return astype(value, x.dtype), astype(index, dtypes.int64)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first NaN, else of the first greatest element, as int64."""
    return extremum(x, axis, keepdims, largest=True)[1]


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first NaN, else of the first least element, as int64."""
    return extremum(x, axis, keepdims, largest=False)[1]
