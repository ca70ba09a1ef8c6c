"""Puts new nodes among those of a graph, in the place of some of its values."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from flydsl.graph.ir.core import Node, Value
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor


def behind(values: Iterable[Value], within: Container[Value]) -> set[Value]:
    """The values, and all that they are made from `within` some others."""
    found, stack = set[Value](), list(values)
    while stack:
        if (value := stack.pop()) not in found and value in within:
            found.add(value)
            stack += value.node.operands
    return found


def splice(
    graph: Graph, nodes: Sequence[Node], new: Sequence[Node], replacements: Mapping[Value, Value]
) -> list[Node] | None:
    """Returns all the nodes in a valid order, in which the old ones keep theirs where they can.

    A replaced value that is its node's only result becomes a view of the new one. Of any other, the old nodes read the
    new one. If no order is valid, nothing changes and the result is None.
    """
    operands = {
        node: tuple(replacements.get(x, x) if x.node.results[1:] else x for x in node.operands) for node in nodes
    }
    views = {value.node: (x,) for value, x in replacements.items() if not value.node.results[1:]}
    operands |= views

    def needs(node: Node) -> list[Value]:
        """A custom gradient's result comes after its inputs."""
        inputs = call.inputs if (call := graph.custom_calls.get(node)) else ()
        return [*operands.get(node, node.operands), *(x.value for x in inputs if isinstance(x, Tensor))]

    waiting, unfinished, order = {*nodes, *new}, set[Node](), []
    stack = [(node, False) for node in reversed((*nodes, *new))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            unfinished.remove(node)
            order.append(node)
        elif node in unfinished:
            return None
        elif node in waiting:
            waiting.remove(node)
            unfinished.add(node)
            stack += [(node, True), *((x.node, False) for x in reversed(needs(node)))]
    for node, values in operands.items():
        node.operands = values
    for node in views:
        node.op, node.attrs = "reshape", {}
    return order
