"""Lets a pass write a node's replacement with tensors and their operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from flydsl.graph.ir.core import Value
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor


def emitted(rewriter: Rewriter, build: Callable[..., Tensor], operands: Sequence[Value]) -> Value:
    """Emits what `build` makes of a tensor for each of the source's `operands`. Its nodes have one result each."""
    graph = Graph()
    graph.location = rewriter.location
    inputs = [graph.input("operand", value.shape, value.dtype) for value in operands]
    result = build(*inputs)
    new = {tensor.value: rewriter.new[value] for tensor, value in zip(inputs, operands, strict=True)}
    for step in graph.nodes_since(len(inputs)):
        (value,) = step.results
        new[value] = rewriter.emit(step.op, [new[x] for x in step.operands], value.shape, value.dtype, **step.attrs)
    return new[result.value]
