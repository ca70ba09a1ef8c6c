"""Puts values that new nodes compute in the place of some of a graph's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flydsl.graph.ir.core import Function, Node, Output, Value
from flydsl.graph.passes.loops import copy_node


def with_stand_ins(function: Function, stand_ins: Mapping[Value, Value], together: Sequence[Value] = ()) -> Function:
    """A copy without dead nodes, in the old order where it can be. A stand-in's nodes read the function's values.

    The values in `together` are computed in their order, as soon as one stand-in is needed.
    """
    new, copies = Function(function.name, rewrites=list(function.rewrites)), dict[Value, Value]()

    def operands(node: Node) -> list[Value]:
        return [stand_ins.get(x, x) for x in node.operands]

    results = [stand_ins.get(output.value, output.value) for output in function.outputs]
    live, stack = set[Node](), [*function.inputs, *results]
    while stack:
        if (node := stack.pop().node) not in live:
            live.add(node)
            stack += operands(node)
    old = [node.results[0] for node in function.nodes]
    first = next(k for k, node in enumerate(function.nodes) if any(x in stand_ins for x in node.results))
    stack = [x for x in (*function.inputs, *old[:first], *together, *old[first:], *results) if x.node in live][::-1]
    while stack:
        if waiting := [x for x in operands(stack[-1].node) if x not in copies]:
            stack += reversed(waiting)
        elif (node := stack.pop().node).results[0] not in copies:
            copies |= {x: copies[stand_ins[x]] for x in node.operands if x in stand_ins}
            copy_node(new, node, copies)
            for x in node.results:
                copies[x].name, copies[x].named = x.name, x.named
    new.inputs = [copies[x] for x in function.inputs]
    pairs = zip(function.outputs, results, strict=True)
    new.outputs = [Output(copies[x], output.strides, output.into and copies[output.into]) for output, x in pairs]
    return new
