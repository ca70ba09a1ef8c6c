"""Graphs as text, one node a line."""

from __future__ import annotations

from typing import Any

import numpy as np

from flydsl.graph.ir.core import Combiner, Function, Node, Output
from flydsl.graph.ir.nodes import operation


def format_function(function: Function) -> str:
    lines = [f"def {function.name}({', '.join(map(repr, function.inputs))}):"]
    lines += [f"    {format_node(node)}" for node in function.nodes if node.op != "input"]
    lines.append(f"    return {', '.join(map(_format_output, function.outputs))}".rstrip())
    return "\n".join(lines)


def format_node(node: Node) -> str:
    arguments = [operand.name for operand in node.operands]
    attrs = {} if node.op == "elementwise" else node.attrs
    arguments += [f"{key}={_format_attribute(value)}" for key, value in attrs.items()]
    return f"{', '.join(map(repr, node.results))} = {operation(node)}({', '.join(arguments)})"


def _format_attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<{value.size} elements>"
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    if isinstance(value, Function):
        steps = [format_node(node) for node in value.nodes if node.op != "input"]
        steps.append(f"return {', '.join(output.value.name for output in value.outputs)}")
        return f"{{{'; '.join(steps)}}}"
    if not isinstance(value, Combiner):
        return repr(value)
    return (
        value.builtin or f"{_format_attribute(value.body)}, identity={value.identity}, commutative={value.commutative}"
    )


def _format_output(output: Output) -> str:
    if output.into is not None:
        return f"{output.value.name} into {output.into.name}"
    return output.value.name if output.strides is None else f"{output.value.name} with strides {output.strides}"
