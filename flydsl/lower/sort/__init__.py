"""Turns each `sort` node into nodes that fuse, and into calls of launchers where a row is too long for a block."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ir.nodes import make_node
from flydsl.graph.ir.ranges import range_of
from flydsl.graph.passes.cleanup import simplify_nested, without_dead_code
from flydsl.graph.passes.rewriter import Rewriter, producer
from flydsl.graph.tracing.builder import Graph
from flydsl.sizes import domain_of
from flydsl.targets import Target


def expand_sorts(function: Function, target: Target) -> Function:
    """A result that nothing reads is not computed."""
    if not any(node.op == "sort" for node in function.nodes):
        return function
    from flydsl.lower.sort.methods import Request

    used = {*(x for node in function.nodes for x in node.operands), *(output.value for output in function.outputs)}
    rewriter = Rewriter(function, {})

    def expand(node: Node) -> Sequence[Value] | None:
        if node.op != "sort":
            return None
        (source,), wanted = node.operands, [value in used or value.named for value in node.results]
        request = Request(target, range_of(source), node.attrs["descending"], *wanted)
        with Graph() as graph:
            graph.location, graph.domain = node.location, domain_of([*source.shape, *node.results[0].shape])
            x = graph.input("rows", source.shape, source.dtype)
            place = node.attrs["place"]
            results = request.first(x, node.results[0].shape[1]) if place is None else request.at(x, place)
        new = {x.value: rewriter.new[source]}
        for step in graph.nodes_since(1):
            types = [(value.shape, value.dtype) for value in step.results]
            copy = make_node(step.op, [new[each] for each in step.operands], step.attrs, types, node.location, node)
            copy.prefix += "sort_"
            rewriter.function.nodes.append(copy)
            new |= zip(step.results, copy.results, strict=True)
        return [old if result is None else new[result.value] for old, result in zip(node.results, results, strict=True)]

    expanded = simplify_nested(rewriter.run(expand))
    for node in (node for node in expanded.nodes if node.attrs.get("flat")):
        node.operands = tuple(view.operands[0] if (view := producer(x, "reshape")) else x for x in node.operands)
    return without_dead_code(expanded)
