"""Scans. Narrow floats accumulate in float32, and each result is rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from flydsl import dtypes
from flydsl.errors import ArgumentError
from flydsl.graph.autodiff.custom_gradients import custom_vjp
from flydsl.graph.ir.core import Combiner, Number
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops.checks import as_axis
from flydsl.graph.ops.combiners import State, builtin_combiner, known_identity, on_tuples, trace_combiner, worst
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import in_float32, isnan, logaddexp, maximum, minimum, where
from flydsl.graph.ops.manipulation import broadcast_arrays, expand_dims, flip, pad_axis, sliced
from flydsl.graph.ops.promotion import NUMBERS, as_tensor, astype, result_type
from flydsl.graph.ops.reductions import accumulated
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor


def emit_scan(operands: Sequence[Tensor], combiner: Combiner, axis: int, exclusive: bool = False) -> list[Tensor]:
    graph, attrs = operands[0].graph, {"axis": axis, "combiner": combiner, "exclusive": bool(exclusive)}
    node = graph.emit_node("scan", operands, [(x.shape, x.dtype) for x in operands], attrs)
    return [Tensor(graph, value) for value in node.results]


def shifted(x: Tensor, axis: int, fill: Number, *, backwards: bool = False) -> Tensor:
    """Each element moves one place along the axis, and `fill` takes the place that is left."""
    if backwards:
        return sliced(pad_axis(x, axis, 0, 1, fill), {axis: slice(1, None)})
    return sliced(pad_axis(x, axis, 1, 0, fill), {axis: slice(-1)})


def scan(
    xs: Any,
    combine: Callable[[Any, Any], Any],
    axis: int,
    reverse: bool = False,
    *,
    init: Any = None,
    exclusive: bool = False,
) -> Any:
    """The running results of an associative `combine(earlier, later)`, over a tensor or a tuple of them.

    `init` is the identity of `combine`. It saves a flag for each element, and an exclusive scan starts with it.
    """
    tensors, on_states, identity = on_tuples(xs, combine, init)
    axis = as_axis(axis, tensors[0].ndim)
    operands = [astype(flip(x, axis) if reverse else x, widened(x.dtype)) for x in tensors]
    state = [operand.dtype for operand in operands]
    identity = known_identity(on_states, state) if identity is None else identity
    if identity is not None:
        combiner = trace_combiner(on_states, state, identity)
    elif exclusive:
        raise ArgumentError("init: an exclusive scan starts with the identity of combine, so it needs init=")
    else:

        def where_valid(left: State, right: State) -> State:
            parts = zip(left[:-1], right[:-1], on_states(left[:-1], right[:-1]), strict=True)
            return *(where(left[-1], where(right[-1], both, a), b) for a, b, both in parts), left[-1] | right[-1]

        operands.append(tensors[0].graph.constant(True, tensors[0].shape, dtypes.bool_))
        combiner = trace_combiner(where_valid, [*state, dtypes.bool_], [0] * len(operands))
    wide = emit_scan(operands, combiner, axis, exclusive)
    results = tuple(astype(flip(y, axis) if reverse else y, x.dtype) for x, y in zip(tensors, wide, strict=False))
    return results if isinstance(xs, tuple | list) else results[0]


def _only_axis(x: Tensor, axis: int | None) -> int:
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"axis: say along which axis of {x.shape} to accumulate")
    return as_axis(axis or 0, x.ndim)


def _cumulative(name: str, identity: Number, x: Tensor, axis: int | None, include_initial: bool) -> Tensor:
    axis, wide = _only_axis(x, axis), astype(x, widened(x.dtype))
    result = astype(emit_scan([wide], builtin_combiner(name, wide.dtype, identity), axis)[0], x.dtype)
    return pad_axis(result, axis, 1, 0, identity) if include_initial else result


def cumulative_sum(x: Any, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False) -> Tensor:
    return _cumulative("add", 0, accumulated(x, dtype), axis, include_initial)


def cumulative_prod(x: Any, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False) -> Tensor:
    return _cumulative("mul", 1, accumulated(x, dtype), axis, include_initial)


def _running_extreme(x: Tensor, axis: int | None, return_indices: bool, largest: bool) -> Any:
    axis, identity = _only_axis(x, axis), worst(x.dtype, largest)
    if not return_indices:
        return scan(x, maximum if largest else minimum, axis, init=identity)

    def combine(left: State, right: State) -> State:
        (a, i), (b, j) = left, right
        later_wins = b >= a if largest else b <= a
        later_wins = (later_wins | isnan(b) if b.dtype.is_float else later_wins) & (j >= 0)
        return where(later_wins, b, a), where(later_wins, j, i)

    values, indices = scan((x, positions(x.graph, x.shape, axis)), combine, axis, init=(identity, -1))
    return values, astype(indices, dtypes.int64)


def cummax(x: Any, axis: int | None = None, *, return_indices: bool = False) -> Any:
    """The greatest element so far, and on request its index: as in PyTorch, the last of equals."""
    return _running_extreme(as_tensor(x), axis, return_indices, largest=True)


def cummin(x: Any, axis: int | None = None, *, return_indices: bool = False) -> Any:
    return _running_extreme(as_tensor(x), axis, return_indices, largest=False)


def logcumsumexp(x: Any, axis: int | None = None) -> Tensor:
    return in_float32(lambda wide: scan(wide, logaddexp, _only_axis(wide, axis), init=-math.inf), x)


def segmented_scan(
    xs: Any, starts: Any, combine: Callable[[Any, Any], Any], axis: int, reverse: bool = False, *, init: Any = None
) -> Any:
    """A scan that begins again at each element where `starts` is true."""
    tensors, on_states, identity = on_tuples(xs, combine, init)
    starts = as_tensor(starts, tensors[0].graph, "starts")
    if starts.dtype != dtypes.bool_:
        raise ArgumentError(f"starts: expected bool, got {starts.dtype}")
    if identity is None:
        identity = known_identity(on_states, [widened(x.dtype) for x in tensors])

    def restarting(left: State, right: State) -> State:
        parts = zip(right[1:], on_states(left[1:], right[1:]), strict=True)
        return left[0] | right[0], *(where(right[0], fresh, both) for fresh, both in parts)

    _, *results = scan((starts, *tensors), restarting, axis, reverse, init=identity and (False, *identity))
    return tuple(results) if isinstance(xs, tuple | list) else results[0]


def _then(first: State, second: State) -> State:
    return first[0] * second[0], first[1] * second[0] + second[1]


def _recurrence(decay: Tensor, drive: Tensor, axis: int, reverse: bool) -> Tensor:
    def forward(a: Tensor, b: Tensor) -> Tensor:
        state: Tensor = scan((a, b), _then, axis, reverse, init=(1, 0))[1]
        return state

    def backward(inputs: State, state: Tensor, cotangent: Tensor) -> State:
        total = _recurrence(shifted(inputs[0], axis, 0, backwards=not reverse), cotangent, axis, not reverse)
        return total * shifted(state, axis, 0, backwards=reverse), total

    result: Tensor = custom_vjp(forward, backward)(decay, drive)
    return result


def linear_recurrence(decay: Any, drive: Any, axis: int, *, initial: Any = None, reverse: bool = False) -> Tensor:
    """Each state of `h = decay * h + drive` along an axis. `h` starts at 0, or at `initial`, which lacks that axis."""
    graph = graph_of(decay, drive, initial)
    dtype = result_type(*(x if isinstance(x, NUMBERS) else as_tensor(x, graph) for x in (decay, drive)))
    wide = widened(dtype)
    parts = [graph.constant(x, (), wide) if isinstance(x, NUMBERS) else as_tensor(x, graph) for x in (decay, drive)]
    a, b = broadcast_arrays(*(astype(part, wide) for part in parts))
    axis = as_axis(axis, a.ndim)
    if initial is not None:
        start = astype(as_tensor(initial, graph, "initial"), wide)
        if start.ndim and start.ndim != a.ndim - 1:
            raise ArgumentError(f"initial: shape {start.shape} is not {a.shape} without axis {axis}")
        first = positions(graph, a.shape, axis) == (a.shape[axis] - 1 if reverse else 0)
        b = where(first, a * (expand_dims(start, axis) if start.ndim else start) + b, b)
    return astype(_recurrence(a, b, axis, reverse), dtype)
