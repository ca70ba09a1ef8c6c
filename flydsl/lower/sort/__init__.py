"""Turns each `sort` node into calls of launchers, whose geometry suits the rows and the target."""

from __future__ import annotations

from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ir.nodes import number_values
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.targets import Target


def expand_sorts(function: Function, target: Target) -> Function:
    """A result that nothing reads is not written."""
    if not any(node.op == "sort" for node in function.nodes):
        return function
    from flydsl.lower.sort.calls import emit_sort

    used = {*(x for node in function.nodes for x in node.operands), *(output.value for output in function.outputs)}
    rewriter = Rewriter(function, {})

    def expand(node: Node) -> list[Value] | None:
        if node.op != "sort":
            return None
        wanted = [value for value in node.results if value in used or value.named]
        results = emit_sort(rewriter, node, wanted, target)
        return [results[wanted.index(value)] if value in wanted else value for value in node.results]

    expanded = rewriter.run(expand)
    number_values(expanded)
    return expanded
