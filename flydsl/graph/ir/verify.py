"""Checks the invariants of the IR. A failure is a bug in a pass or a front end, not in the user's function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.graph.ir import attention_nodes, convolution_nodes, grouped_nodes, loop_nodes, scaled_nodes, sort_nodes
from flydsl.graph.ir.core import Combiner, Function, Node, Operand, Shape, Value
from flydsl.graph.ir.functions import FUNCTIONS
from flydsl.graph.ir.rounding import is_float8, is_narrow, round_number, widened
from flydsl.graph.ops.checks import replaced, stretches
from flydsl.graph.printer import format_node
from flydsl.sizes import Size

_WITH_MANY_RESULTS = ("reduce", "scan", "sort", "iterate", "loop", "kernel_call", "attention", "attention_backward")


def verify(function: Function) -> None:
    def require(condition: bool, problem: str, node: Node | None = None) -> None:
        if not condition:
            place, location = (f" at `{format_node(node)}`", node.location) if node else ("", None)
            raise CompileError(f"invalid graph {function.name}{place}: {problem}", location=location)

    defined: set[Value] = set()
    names: set[str] = set()
    for node in function.nodes:
        require(node.op in _RULES, "unknown op", node)
        require(defined.issuperset(node.operands), "an operand is not defined before it", node)
        many = node.op in _WITH_MANY_RESULTS
        require(len(node.results) == 1 or (many and len(node.results) > 1), "wrong result count", node)
        for position, value in enumerate(node.results):
            require(value.node is node and value.position == position, "a result belongs to another node", node)
            require(bool(value.name) and value.name not in names, "its name is missing or taken", node)
            defined.add(value)
            names.add(value.name)
        try:
            fits = _RULES[node.op](node, node.results[0], *node.operands)
        except (KeyError, IndexError, TypeError, ValueError):
            fits = False  # an attribute or operand is missing, or has the wrong length
        require(fits, "its operands, attributes and result do not fit", node)

    inputs = [node.results[0] for node in function.nodes if node.op == "input"]
    positions = [value.node.attrs["position"] for value in function.inputs]
    require(set(inputs) == set(function.inputs) and positions == list(range(len(inputs))), "wrong list of inputs")
    for output in function.outputs:
        value, into = output.value, output.into
        require(value in defined, f"the output {value.name} is not defined")
        require(output.strides is None or len(output.strides) == len(value.shape), f"wrong strides for {value.name}")
        if into is not None:
            fits = into in defined and into.node.op == "input" and _alike(into, value)
            require(fits, f"{value.name} cannot be written into {into.name}")


def _alike(first: Value, second: Value) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _constant(node: Node, result: Value) -> bool:
    return repr(node.attrs["value"]) == repr(round_number(node.attrs["value"], result.dtype))


def _literal(node: Node, result: Value) -> bool:
    return bool(node.attrs["array"].shape == result.shape and node.attrs["array"].dtype == result.dtype.numpy)


def _elementwise(node: Node, result: Value, *operands: Value) -> bool:
    function, dtype = FUNCTIONS[node.attrs["function"]], operands[-1].dtype
    expected = [dtypes.bool_, dtype, dtype] if function.name == "where" else [dtype] * function.arity
    if [x.dtype for x in operands] != expected or any(x.shape != result.shape for x in operands):
        return False
    if function.name == "bitcast":
        return function.supports(dtype) and function.supports(result.dtype) and dtype.bits == result.dtype.bits
    return function.name == "cast" or (function.supports(dtype) and result.dtype == function.result_dtype(dtype))


def _reshape(node: Node, result: Value, x: Value) -> bool:
    return x.dtype == result.dtype and math.prod(x.shape) == math.prod(result.shape)


def _transpose(node: Node, result: Value, x: Value) -> bool:
    axes = node.attrs["axes"]
    permuted = tuple(x.shape[axis] for axis in axes)
    return x.dtype == result.dtype and sorted(axes) == list(range(len(x.shape))) and permuted == result.shape


def _broadcast(node: Node, result: Value, x: Value) -> bool:
    return x.dtype == result.dtype and len(x.shape) == len(result.shape) and all(map(stretches, x.shape, result.shape))


def _slice(node: Node, result: Value, x: Value) -> bool:
    walks = zip(node.attrs["starts"], node.attrs["steps"], result.shape, x.shape, strict=True)
    return x.dtype == result.dtype and all(
        count == 0 or (0 <= start < extent and 0 <= start + (count - 1) * step < extent)
        for start, step, count, extent in walks
    )


def _concat(node: Node, result: Value, *parts: Value) -> bool:
    axis = node.attrs["axis"]
    fit = all(x.dtype == result.dtype and replaced(x.shape, axis) == replaced(result.shape, axis) for x in parts)
    return fit and len(parts) > 1 and sum(x.shape[axis] for x in parts) == result.shape[axis]


def _pad(node: Node, result: Value, x: Value) -> bool:
    axes = zip(node.attrs["before"], x.shape, result.shape, strict=True)
    inside = all(0 <= before <= new - old for before, old, new in axes)
    return x.dtype == result.dtype and inside and _constant(node, result)


def _index(x: Value, indices: Sequence[Value], shape: Shape) -> bool:
    fit = all(index.shape == shape and index.dtype in (dtypes.int32, dtypes.int64) for index in indices)
    return fit and len(indices) == len(x.shape)


def _gather(node: Node, result: Value, x: Value, *indices: Value) -> bool:
    return x.dtype == result.dtype and _index(x, indices, result.shape)


def _scatter(node: Node, result: Value, base: Value, updates: Value, *indices: Value) -> bool:
    combines = ("add",) if base.dtype.is_float else ("add", "maximum", "minimum")
    possible = node.attrs["combine"] is None or (node.attrs["combine"] in combines and base.dtype.bits >= 32)
    return possible and _alike(base, result) and updates.dtype == base.dtype and _index(base, indices, updates.shape)


def _dot(node: Node, result: Value, a: Value, b: Value) -> bool:
    (batch, rows, depth), (_, columns, _) = a.shape, b.shape
    accumulators = (widened(a.dtype),) if a.dtype.is_float else (dtypes.int32, dtypes.int64)
    return (
        (b.shape, result.shape) == ((batch, columns, depth), (batch, rows, columns))
        and (a.dtype == b.dtype != dtypes.bool_ or (is_float8(a.dtype) and is_float8(b.dtype)))
        and result.dtype in accumulators
        and result.dtype.bits >= a.dtype.bits
        and (not node.attrs["tf32"] or a.dtype == dtypes.float32)
    )


def _maps(body: Function, inputs: Sequence[Value], outputs: Sequence[DType]) -> bool:
    verify(body)
    return (
        [value.dtype for value in body.inputs] == [value.dtype for value in inputs]
        and [output.value.dtype for output in body.outputs] == list(outputs)
        and all(node.op in ("input", "constant", "elementwise") for node in body.nodes)
    )


def _combines(node: Node) -> bool:
    combiner: Combiner = node.attrs["combiner"]
    state = [x.dtype for x in node.operands]
    return (
        all(x.shape == node.operands[0].shape and not is_narrow(x.dtype) for x in node.operands)
        and [value.dtype for value in node.results] == state
        and _maps(combiner.body, node.operands * 2, state)
        and len(combiner.identity) == len(state)
    )


def _reduce(node: Node, result: Value, x: Value, *others: Value) -> bool:
    axes = node.attrs["axes"]
    kept = tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
    return (
        list(axes) == [axis for axis in range(len(x.shape)) if axis in axes]
        and result.shape == kept
        and _combines(node)
    )


def _scan(node: Node, result: Value, x: Value, *others: Value) -> bool:
    along = 0 <= node.attrs["axis"] < len(x.shape) and isinstance(node.attrs["exclusive"], bool)
    return along and result.shape == x.shape and _combines(node)


def _iterate(node: Node, result: Value, *operands: Value) -> bool:
    until = node.attrs["until"]
    return (
        all(x.shape == result.shape for x in operands)
        and all(_alike(*pair) for pair in zip(operands[: len(node.results)], node.results, strict=True))
        and _maps(node.attrs["step"], operands, [value.dtype for value in node.results])
        and (until is None or _maps(until, operands, [dtypes.bool_]))
        and node.attrs["max_steps"] >= 0
    )


def _custom(node: Node, result: Value, *operands: Value) -> bool:
    return callable(node.attrs["function"]) and {x.shape for x in operands} == {result.shape}


def _kernel_call(node: Node, result: Value, *operands: Value) -> bool:
    positions = [argument.position for argument in node.attrs["arguments"] if isinstance(argument, Operand)]
    return callable(node.attrs["function"]) and positions == list(range(len(operands)))


_RULES: dict[str, Callable[..., bool]] = {
    "input": lambda node, result: len(node.attrs["strides"]) == len(result.shape) and node.attrs["alignment"] > 0,
    "literal": _literal,
    "constant": _constant,
    "size": lambda node, result: isinstance(node.attrs["value"], Size) and result.dtype.is_integer,
    "iota": lambda node, result: 0 <= node.attrs["axis"] < len(result.shape) and result.dtype.is_integer,
    "elementwise": _elementwise,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "concat": _concat,
    "pad": _pad,
    "gather": _gather,
    "reduce": _reduce,
    "scan": _scan,
    "sort": sort_nodes.is_valid,
    **dict.fromkeys(("sorted", "smallest"), sort_nodes.is_valid_on_words),
    "scaled_dot": scaled_nodes.is_valid,
    "grouped_dot": grouped_nodes.is_valid,
    "dot": _dot,
    "convolution": convolution_nodes.is_convolution,
    "im2col": convolution_nodes.is_im2col,
    "attention": attention_nodes.is_valid,
    "attention_backward": attention_nodes.is_valid,
    "scatter": _scatter,
    "iterate": _iterate,
    "loop": loop_nodes.is_valid,
    "custom": _custom,
    "kernel_call": _kernel_call,
}
