"""`fg.loop`: steps of whole tensors, which hand a state from each to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flydsl.errors import ArgumentError, TraceError
from flydsl.graph.autodiff.recording import Recording, Replay
from flydsl.graph.ir.loop_nodes import result_types, without_axis
from flydsl.graph.ops.checks import as_axis, as_extent
from flydsl.graph.ops.creation import asarray
from flydsl.graph.ops.promotion import as_tensor
from flydsl.graph.tracing.builder import Graph, graph_of
from flydsl.graph.tracing.jit import is_array
from flydsl.graph.tracing.tensor import Tensor
from flydsl.graph.tracing.trees import Tree, flatten, unflatten
from flydsl.sizes import Extent

FlatStep = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def loop(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: Extent | None = None,
    axis: int = 0,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `state, y = step(state, x)` for each `x` along `axis` of `xs`. Returns the last state, and the `y`s stacked.

    The state, `xs` and `y` are tensors, None, or tuples, lists and dicts of those. `step` is traced once, and may use
    any other tensor. `length` is needed only without `xs`. With `reverse`, the steps go from the end to the start.
    """
    if not callable(step):
        raise ArgumentError(f"step: expected a function of the state and one x, got {step!r}")
    (state_tree, state), (x_tree, sequences) = _leaves(init, "init"), _leaves(xs, "xs")
    graph = graph_of(*(leaf for _, leaf in (*state, *sequences)))
    first, whole = ([as_tensor(leaf, graph, name) for name, leaf in side] for side in (state, sequences))
    axes = [as_axis(axis, x.ndim) for x in whole]
    lengths = {f"{name} has": x.shape[k] for (name, _), x, k in zip(sequences, whole, axes, strict=True)}
    y_tree: list[Tree] = []

    def flat_step(parts: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        returned = step(unflatten(state_tree, iter(parts)), unflatten(x_tree, iter(slices)))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TraceError(f"step must return the next state and a y, which may be None; it returned {returned!r}")
        (next_tree, following), (tree, ys) = _leaves(returned[0], "the state"), _leaves(returned[1], "y")
        if _nesting(next_tree) != _nesting(state_tree):
            raise TraceError(f"step returned the state {returned[0]!r}, which is not nested like init")
        y_tree.append(tree)
        by_name = {name.removeprefix("the state"): leaf for name, leaf in following}
        pairs = zip(state, parts, strict=True)
        checked = [_like(part, by_name[name.removeprefix("init")], name) for (name, _), part in pairs]
        return checked, [as_tensor(leaf, graph, name) for name, leaf in ys]

    count = _length(lengths | ({} if length is None else {"length is": as_extent(length, "length")}))
    last, ys = emit_loop(graph, flat_step, first, whole, axes, axis, count, bool(reverse))
    return unflatten(state_tree, iter(last)), unflatten(y_tree[0], iter(ys))


def _leaves(tree: Any, name: str) -> tuple[Tree, list[tuple[str, Any]]]:
    found: list[tuple[str, Any]] = []
    return flatten(tree, name, lambda x: is_array(x) or isinstance(x, bool | int | float), found), found


def _nesting(tree: Tree) -> Any:
    """A list is as good as a tuple, and the order of a dict's keys does not matter."""
    children = list(map(_nesting, tree.children))
    if tree.kind is dict:
        return dict(zip(tree.detail, children, strict=True))
    return tree if tree.kind in ("array", "static") else children


def _length(lengths: dict[str, Extent]) -> Extent:
    if not lengths:
        raise ArgumentError("fg.loop needs xs or a length")
    (name, length), *others = lengths.items()
    for other, count in others:
        if count - length:
            raise ArgumentError(f"the numbers of steps differ: {name} {length}, and {other} {count}")
    if length < 0:
        raise ArgumentError(f"length: {length} is negative")
    return length


def _like(before: Tensor, returned: Any, name: str) -> Tensor:
    after = asarray(returned, dtype=None if is_array(returned) else before.dtype)
    if after.dtype != before.dtype or after.ndim != before.ndim or any(map(_differ, after.shape, before.shape)):
        raise TraceError(
            f"step turns {name} from {before.dtype}{list(before.shape)} into {after.dtype}{list(after.shape)}; "
            "the state must keep its shape and dtype"
        )
    return after


def _differ(a: Extent, b: Extent) -> bool:
    return bool(a - b)


def emit_loop(
    graph: Graph,
    step: FlatStep,
    first: Sequence[Tensor],
    sequences: Sequence[Tensor],
    axes: Sequence[int],
    stacked: int | Sequence[int],
    length: Extent,
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """`fg.loop` on lists. `stacked` is the axis of the steps in each sequence that it makes, or in all of them."""
    # The step is traced into the graph itself, so that it can use any tensor, and is then cut out.
    mark = graph.mark()
    try:
        state = [graph.emit("input", (), x.shape, x.dtype) for x in first]
        pairs = zip(sequences, axes, strict=True)
        slices = [graph.emit("input", (), without_axis(x.shape, axis), x.dtype) for x, axis in pairs]
        with graph:
            following, ys = step(state, slices)
            for tensor in (*following, *ys):
                graph.check_owned(tensor)
            recording = Recording(graph, [*state, *slices], [*following, *ys], mark)
    finally:
        graph.in_loops.update(graph.nodes_since(mark))
        graph.discard(mark, graph.nodes_since(mark))
    replay = Replay(recording, tuple(graph.domain.symbols.items()) if graph.domain else ())

    with Graph("step") as body:
        inputs = [body.input(f"value{k}", x.shape, x.dtype) for k, x in enumerate(recording.inputs)]
        for tensor in replay(body, inputs):
            body.output(tensor)
    ends = stacked if isinstance(stacked, Sequence) else [as_axis(stacked, y.ndim + 1) for y in ys]
    attrs = {"body": body.function, "carried": len(first), "axes": tuple(axes), "stacked": tuple(ends)}
    attrs |= {"length": length, "reverse": reverse, "replay": replay}
    types = result_types(attrs)
    if not length or not types:
        return list(first), [graph.constant(0, shape, dtype) for shape, dtype in types[len(first) :]]
    captured = [Tensor(graph, value) for value in recording.inputs[len(first) + len(sequences) :]]
    node = graph.emit_node("loop", [*first, *sequences, *captured], types, attrs)
    results = [Tensor(graph, value) for value in node.results]
    return results[: len(first)], results[len(first) :]
