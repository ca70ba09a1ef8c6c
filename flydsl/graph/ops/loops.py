"""`fg.iterate`: a bounded loop for each element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flydsl import dtypes
from flydsl.errors import ArgumentError, TraceError
from flydsl.graph.autodiff.custom_gradients import alias
from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ops.checks import as_int, broadcast_shapes
from flydsl.graph.ops.creation import asarray
from flydsl.graph.ops.manipulation import broadcast_to
from flydsl.graph.ops.promotion import as_tensor
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.tracing.builder import Graph, graph_of
from flydsl.graph.tracing.tensor import Tensor


def iterate(step: Callable[[Any], Any], init: Any, *, max_steps: int, until: Callable[[Any], Any] | None = None) -> Any:
    """Repeats `state = step(state)` for each element, at most `max_steps` times, and stops where `until(state)`.

    The state is a tensor or a tuple of them. Both functions are elementwise in it, and may use any other tensor.
    """
    many = isinstance(init, tuple | list)
    if not 0 <= as_int(max_steps, "max_steps") < 1 << 31:
        raise ArgumentError(f"max_steps: {max_steps} is not between 0 and 2**31")
    if not callable(step) or not (until is None or callable(until)) or (many and not init):
        raise ArgumentError("fg.iterate takes a function `step`, a state that is not empty, and a function `until`")
    graph = graph_of(*(init if many else (init,)))
    first = [as_tensor(part, graph, "init") for part in (init if many else (init,))]

    # The functions are traced into the graph itself. What depends on the state is then cut out as the loop's body.
    mark = graph.mark()
    carried = [alias(part) for part in first]
    state = tuple(carried) if many else carried[0]
    with graph:
        following = _checked(step(state), first, many)
        stops = [] if until is None else [as_tensor(until(state), graph, "until")]
    if stops and stops[0].dtype != dtypes.bool_:
        raise TraceError(f"until must return bools, not {stops[0].dtype}")
    inside = {tensor.value for tensor in carried}
    body = []
    for node in graph.nodes_since(mark):
        if inside.intersection(node.operands):
            inside.update(node.results)
            body.append(_elementwise(node))
    graph.discard(mark, [*body, *(tensor.value.node for tensor in carried)])

    used = [*(operand for node in body for operand in node.operands), *(x.value for x in (*following, *stops))]
    read = [value for value in dict.fromkeys(used) if value not in inside and value.node.op != "constant"]
    shape = broadcast_shapes(*(value.shape for value in (*inside, *used)))
    inputs = [*(tensor.value for tensor in carried), *read]
    attrs = {
        "step": _scalar_function("step", inputs, body, following),
        "until": _scalar_function("until", inputs, body, stops) if stops else None,
        "max_steps": int(max_steps),
    }
    operands = [broadcast_to(x, shape) for x in (*first, *(Tensor(graph, value) for value in read))]
    node = graph.emit_node("iterate", operands, [(shape, part.dtype) for part in first], attrs)
    results = tuple(Tensor(graph, value) for value in node.results)
    return results if many else results[0]


def _checked(returned: Any, first: Sequence[Tensor], many: bool) -> list[Tensor]:
    parts = returned if many else (returned,)
    if not isinstance(parts, tuple | list) or len(parts) != len(first):
        raise TraceError(f"step must return {len(first)} values, as it takes; it returned {returned!r}")
    tensors = [asarray(y, dtype=None if isinstance(y, Tensor) else x.dtype) for x, y in zip(first, parts, strict=True)]
    for position, (before, after) in enumerate(zip(first, tensors, strict=True)):
        if before.dtype != after.dtype:
            raise TraceError(
                f"step turns value {position} from {before.dtype} into {after.dtype}; give init that dtype"
            )
        before.graph.check_owned(after)
    return tensors


def _elementwise(node: Node) -> Node:
    """Broadcasting is allowed too: it only says that the loop has more elements than its first state."""
    old, new = node.operands[0].shape, node.results[0].shape
    adds_axes = node.op == "reshape" and new == (1,) * (len(new) - len(old)) + old
    if node.op not in ("elementwise", "broadcast") and not adds_axes:
        raise TraceError(
            f"the state of fg.iterate allows only elementwise functions, not {node.op}", location=node.location
        )
    return node


def _scalar_function(name: str, inputs: Sequence[Value], body: Sequence[Node], results: Sequence[Tensor]) -> Function:
    graph = Graph(name)
    scalars = {value: graph.input(f"value{k}", (), value.dtype) for k, value in enumerate(inputs)}

    def scalar(value: Value) -> Tensor:
        return scalars[value] if value in scalars else graph.constant(value.node.attrs["value"], (), value.dtype)

    for node in body:
        operands, (result,) = list(map(scalar, node.operands)), node.results
        graph.location = node.location
        computes = node.op == "elementwise"
        scalars[result] = graph.emit(node.op, operands, (), result.dtype, **node.attrs) if computes else operands[0]
    for tensor in results:
        graph.output(scalar(tensor.value))
    return simplify_nested(graph.function)


def inline(body: Function, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Applies a combiner's or a loop's function of scalars to tensors of one shape."""
    graph, shape = operands[0].graph, operands[0].shape
    known = dict(zip(body.inputs, operands, strict=True))
    for node in body.nodes:
        if node.op != "input":
            (result,) = node.results
            known[result] = graph.emit(node.op, [known[x] for x in node.operands], shape, result.dtype, **node.attrs)
    return tuple(known[output.value] for output in body.outputs)
