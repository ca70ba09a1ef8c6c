"""The local rules and the removal of dead code, which nested functions go through as well as whole graphs."""

from __future__ import annotations

from flydsl.graph.ir.core import Function
from flydsl.graph.ir.nodes import number_values
from flydsl.graph.ir.verify import verify
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.graph.passes.rules import RULES


def simplify_nested(function: Function) -> Function:
    """For a combiner, a loop's step or a function of scores. It moves no rounding between operations."""
    return finished(with_rules_applied(function))


def with_rules_applied(function: Function) -> Function:
    return without_dead_code(Rewriter(function, RULES).run())


def finished(function: Function) -> Function:
    number_values(function)
    verify(function)
    return function


def without_dead_code(function: Function) -> Function:
    live = {output.value.node for output in function.outputs} | {value.node for value in function.inputs}
    for node in reversed(function.nodes):
        if node in live:
            live.update(operand.node for operand in node.operands)
    function.nodes = [node for node in function.nodes if node in live]
    return function
