"""Evaluates a graph with NumPy, node by node. It defines what a graph means, and shares nothing with the plans.

Hand-written code has no other definition than itself, so a launcher is launched and a scalar function is called.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError, BoundsError, TraceError
from flydsl.graph.ir import attention_nodes, convolution_nodes, grouped_nodes, loop_nodes, scaled_nodes, sort_nodes
from flydsl.graph.ir.core import Combiner, Function, Node, Operand, Value
from flydsl.graph.ir.functions import apply_function
from flydsl.graph.ir.rounding import Array
from flydsl.graph.ops.alternatives import for_target


def to_numpy(array: Any) -> Array:
    """A NumPy array, a PyTorch tensor on any device, or a DLPack array on the host."""
    if isinstance(array, np.ndarray | np.generic) or not hasattr(array, "__dlpack__"):
        return np.asarray(array)
    if not hasattr(array, "detach"):
        return np.from_dlpack(array)
    import torch

    # NumPy cannot take bfloat16 or 8-bit floats from PyTorch, so they cross as integers.
    dtype = as_dtype(array.dtype)
    bits: Array = array.detach().cpu().resolve_neg().view(getattr(torch, f"int{dtype.bits}")).numpy()
    return bits.view(dtype.numpy)


def evaluate(function: Function, *arrays: Any) -> list[Array]:
    """A new row-major array for each output. The inputs are left as they are, even where an output goes into one."""
    if len(arrays) != len(function.inputs):
        raise ArgumentError(f"{function.name} takes {len(function.inputs)} arrays, but got {len(arrays)}")
    inputs = [np.asarray(array) for array in arrays]
    for value, array in zip(function.inputs, inputs, strict=True):
        if array.shape != value.shape or array.dtype != value.dtype.numpy:
            raise ArgumentError(
                f"{value.name}: expected {value.dtype}{list(value.shape)}, got {array.dtype}{list(array.shape)}"
            )
    return [np.array(output, order="C") for output in _run(for_target(function, ()), inputs)]


def _run(function: Function, inputs: Sequence[Array]) -> list[Array]:
    """A combiner's body runs here too, on whole arrays in place of its rank-0 inputs."""
    known: dict[Value, Array] = dict(zip(function.inputs, inputs, strict=True))
    last_user = {operand: node for node in function.nodes for operand in node.operands}
    outputs = {output.value for output in function.outputs}
    for node in function.nodes:
        operands = [known[operand] for operand in node.operands]
        if node.op in _WITH_MANY_RESULTS:
            known.update(zip(node.results, _WITH_MANY_RESULTS[node.op](node, operands), strict=True))
        elif node.op != "input":
            known[node.results[0]] = np.asarray(_MEANINGS[node.op](node, node.results[0], *operands))
        for operand in node.operands:
            if last_user[operand] is node and operand not in outputs:
                known.pop(operand, None)
    return [known[output.value] for output in function.outputs]


def _constant(node: Node, result: Value) -> Array:
    return np.broadcast_to(np.asarray(node.attrs["value"], result.dtype.numpy), result.shape)


def _iota(node: Node, result: Value) -> Array:
    indices = np.indices(result.shape, result.dtype.numpy, sparse=True)
    return np.broadcast_to(indices[node.attrs["axis"]], result.shape)


def _elementwise(node: Node, result: Value, *operands: Array) -> Array:
    return apply_function(node.attrs["function"], operands, node.operands[-1].dtype, result.dtype)


def _slice(node: Node, result: Value, x: Array) -> Array:
    walks = zip(node.attrs["starts"], node.attrs["steps"], result.shape, strict=True)
    return x[np.ix_(*(start + step * np.arange(extent) for start, step, extent in walks))]


def _pad(node: Node, result: Value, x: Array) -> Array:
    padded = np.array(_constant(node, result))
    inside = zip(node.attrs["before"], x.shape, strict=True)
    padded[tuple(slice(before, before + extent) for before, extent in inside)] = x
    return padded


def _check_indices(node: Node, x: Array, indices: Sequence[Array]) -> None:
    for axis, (index, extent) in enumerate(zip(indices, x.shape, strict=True)):
        outside = index[(index < -extent) | (index >= extent)]
        if outside.size:
            message = f"index {outside[0]} is out of range for axis {axis}, which has {extent} elements"
            raise BoundsError(node.attrs.get("message", message), location=node.location)


def _gather(node: Node, result: Value, x: Array, *indices: Array) -> Array:
    _check_indices(node, x, indices)
    return np.broadcast_to(x[indices], result.shape)


def _scatter(node: Node, result: Value, base: Array, updates: Array, *indices: Array) -> Array:
    if node.attrs["drops"]:
        inside = np.ones(updates.shape, bool)
        for index, extent in zip(indices, base.shape, strict=True):
            inside &= (index >= -extent) & (index < extent)
        updates, indices = updates[inside], tuple(index[inside] for index in indices)
    _check_indices(node, base, indices)
    # A leading axis, so that a base of rank 0 can be indexed too.
    updated, places = np.array(base)[None], (np.zeros(updates.shape, int), *indices)
    if node.attrs["combine"] is None:
        updated[places] = updates
    else:
        with np.errstate(all="ignore"):
            getattr(np, node.attrs["combine"]).at(updated, places, updates)
    return np.asarray(updated[0])


def _dot(node: Node, result: Value, a: Array, b: Array) -> Array:
    exact = np.float64 if result.dtype.is_float else np.int64
    with np.errstate(all="ignore"):
        return np.asarray(a.astype(exact) @ b.astype(exact).swapaxes(1, 2)).astype(result.dtype.numpy)


def _custom(node: Node, result: Value, *operands: Array) -> Array:
    from flydsl.dsl.numeric import as_numeric_type

    # A `@flyc.jit` function would launch if it were called here; the Python function under it just computes.
    function = node.attrs["function"]
    function = function.function if hasattr(function, "hints") else function
    types, result_type = [as_numeric_type(x.dtype) for x in node.operands], as_numeric_type(result.dtype)
    numbers = []
    for elements in zip(*(array.ravel().tolist() for array in operands), strict=True):
        try:
            numbers.append(result_type(function(*(kind(x) for kind, x in zip(types, elements, strict=True)))).value)
        except Exception as error:
            message = f"the reference evaluator cannot run this function on the static scalars {elements}: {error}"
            raise TraceError(message, location=node.location) from error
    return np.array(numbers, result.dtype.numpy).reshape(result.shape)


def _kernel_call(node: Node, operands: Sequence[Array]) -> list[Array]:
    from flydsl.runtime.launch.adapters import from_dlpack

    def static(array: Array) -> Any:
        """As a program passes it: with its layout and its alignment known."""
        return from_dlpack(array, assumed_align=16)

    launcher = node.attrs["function"]
    copies = [static(np.array(operand, order="C")) for operand in operands]
    inputs = [copies[each.position] if isinstance(each, Operand) else each for each in node.attrs["arguments"]]
    # All bits set is NaN, so that an element which the launcher leaves unwritten shows.
    outputs = [
        np.full(value.shape, 1 if value.dtype.kind == "bool" else -1, f"int{value.dtype.bits}").view(value.dtype.numpy)
        for value in node.results
    ]
    launcher(*inputs, *map(static, outputs), **({"stream": None} if "stream" in launcher.signature.parameters else {}))
    return outputs


_MEANINGS: dict[str, Callable[..., Any]] = {
    "literal": lambda node, result: node.attrs["array"],
    "constant": _constant,
    "iota": _iota,
    "elementwise": _elementwise,
    "reshape": lambda node, result, x: x.reshape(result.shape),
    "transpose": lambda node, result, x: x.transpose(node.attrs["axes"]),
    "broadcast": lambda node, result, x: np.broadcast_to(x, result.shape),
    "slice": _slice,
    "concat": lambda node, result, *parts: np.concatenate(parts, node.attrs["axis"]),
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "dot": _dot,
    "scaled_dot": scaled_nodes.evaluate,
    **dict.fromkeys(("sorted", "smallest"), sort_nodes.evaluate_on_words),
    "grouped_dot": grouped_nodes.evaluate,
    "convolution": convolution_nodes.convolution,
    "im2col": convolution_nodes.im2col,
    "custom": _custom,
}


def _reduce(node: Node, operands: Sequence[Array]) -> list[Array]:
    """Combines neighbours in a tree, which keeps both the order and the rounding error small."""
    combiner: Combiner = node.attrs["combiner"]
    axes, kept = node.attrs["axes"], node.results[0].shape
    length = math.prod(operands[0].shape[axis] for axis in axes)
    state = [np.moveaxis(x, axes, range(len(axes))).reshape(length, *kept) for x in operands]
    identity = [np.full((1, *kept), number, x.dtype) for number, x in zip(combiner.identity, operands, strict=True)]
    state = _joined(identity, state)
    while (length := len(state[0])) > 1:
        even = length - length % 2
        pairs = _run(combiner.body, [x[0:even:2] for x in state] + [x[1:even:2] for x in state])
        state = _joined([np.broadcast_to(x, (even // 2, *kept)) for x in pairs], [x[even:] for x in state])
    return [x.reshape(kept) for x in state]


def _scan(node: Node, operands: Sequence[Array]) -> list[Array]:
    """In each round, every element takes in what lies twice as far back as before."""
    combiner: Combiner = node.attrs["combiner"]
    state = [np.moveaxis(x, node.attrs["axis"], 0) for x in operands]
    identity = [np.full((1, *x.shape[1:]), number, x.dtype) for number, x in zip(combiner.identity, state, strict=True)]
    state, distance = _joined(identity, state), 1
    while distance < len(state[0]):
        merged = _run(combiner.body, [x[:-distance] for x in state] + [x[distance:] for x in state])
        shape = state[0][distance:].shape
        state = _joined([x[:distance] for x in state], [np.broadcast_to(x, shape) for x in merged])
        distance *= 2
    return [np.moveaxis(x[:-1] if node.attrs["exclusive"] else x[1:], 0, node.attrs["axis"]) for x in state]


def _iterate(node: Node, operands: Sequence[Array]) -> list[Array]:
    state, fixed = list(operands[: len(node.results)]), list(operands[len(node.results) :])
    running = np.ones(node.results[0].shape, bool)
    for _ in range(node.attrs["max_steps"]):
        if node.attrs["until"] is not None:
            running &= ~_run(node.attrs["until"], state + fixed)[0]
        if not running.any():
            break
        state = [np.where(running, *pair) for pair in zip(_run(node.attrs["step"], state + fixed), state, strict=True)]
    return state


def _joined(firsts: Sequence[Array], seconds: Sequence[Array]) -> list[Array]:
    return [np.concatenate(pair) for pair in zip(firsts, seconds, strict=True)]


_WITH_MANY_RESULTS: dict[str, Callable[[Node, Sequence[Array]], list[Array]]] = {
    "reduce": _reduce,
    "scan": _scan,
    "sort": sort_nodes.evaluate,
    "iterate": _iterate,
    "loop": lambda node, operands: loop_nodes.evaluate(lambda body, xs: _run(for_target(body, ()), xs), node, operands),
    "kernel_call": _kernel_call,
    "attention": lambda node, operands: attention_nodes.attention(_run, node, operands),
    "attention_backward": lambda node, operands: attention_nodes.attention_backward(_run, node, operands),
}
