"""Gradient rules that stand in for the gradient of the nodes inside a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.ops.promotion import as_tensor
from flydsl.graph.tracing.builder import Backward, CustomCall, graph_of
from flydsl.graph.tracing.tensor import Tensor


def alias(x: Tensor) -> Tensor:
    """A new value with the same elements. Simplification removes it."""
    return x.graph.emit("reshape", (x,), x.shape, x.dtype)


def custom_vjp(function: Callable[..., Any], backward: Backward) -> Callable[..., Any]:
    """`function`, with `backward(inputs, result, cotangent)` as its gradient.

    `inputs` is the tuple of arguments. `result` and `cotangent` are tensors, or tuples if the function returns one.
    `backward` returns a cotangent or None for each argument.
    """
    if not callable(function) or not callable(backward):
        raise ArgumentError(f"fg.custom_vjp takes two functions, not {function!r} and {backward!r}")

    def call(*inputs: Any) -> Any:
        graph = graph_of(*inputs)
        mark = graph.mark()
        returned = function(*inputs)
        many = isinstance(returned, tuple | list)
        results = tuple([alias(as_tensor(x, graph, "result")) for x in (returned if many else (returned,))])
        nodes = graph.nodes_since(mark)
        own = {value for node in nodes for value in node.results} | {x.value for x in inputs if isinstance(x, Tensor)}
        captured = frozenset(operand for node in nodes for operand in node.operands) - own
        record = CustomCall(inputs, results, many, backward, captured)
        graph.custom_calls.update((result.value.node, record) for result in results)
        return results if many else results[0]

    return call


def stop_gradient(x: Any) -> Tensor:
    """`x`, treated as a constant by `fg.grad` and `fg.vjp`."""
    result: Tensor = custom_vjp(lambda y: y, lambda *_: (None,))(as_tensor(x))
    return result
