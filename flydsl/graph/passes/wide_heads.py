"""Fits attention whose heads are wider than 256 to a target.

Hopper's forward engine takes it whole, and CDNA's a slice of the values at a time. Elsewhere, and in the backward pass,
the queries and the sums would not fit in registers together, so the scores are stored.
"""

from __future__ import annotations

from flydsl.graph.ir.attention_nodes import USUAL_FEATURES
from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ops.attention_stored import stored
from flydsl.graph.ops.manipulation import concat
from flydsl.graph.passes.cleanup import finished, with_rules_applied
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.targets import Target


def _is_wide(node: Node) -> bool:
    return (
        node.op in ("attention", "attention_backward") and max(x.shape[3] for x in node.operands[:3]) > USUAL_FEATURES
    )


def _in_slices(node: Node, operands: list[Tensor]) -> list[Tensor]:
    q, k, v, *captured = operands
    parts = []
    for start in range(0, v.shape[3], USUAL_FEATURES):
        some = v[..., start : start + USUAL_FEATURES]
        types = [((*q.shape[:3], some.shape[3])[: len(x.shape)], x.dtype) for x in node.results]
        part = q.graph.emit_node(node.op, [q, k, some, *captured], types, dict(node.attrs))
        parts.append([Tensor(q.graph, result) for result in part.results])
    return [concat([part[0] for part in parts], -1), *parts[0][1:]]


def fit_wide_heads(function: Function, target: Target) -> Function:
    if not any(map(_is_wide, function.nodes)):
        return function
    rewriter = Rewriter(function, {})

    def fitted(node: Node) -> list[Value] | None:
        is_fused = node.op == "attention" and node.operands[0].dtype.bits == 16
        if not _is_wide(node) or (is_fused and target.matrix == "wgmma"):
            return None
        with Graph() as graph:
            graph.location = node.location
            operands = [Tensor(graph, rewriter.new[x]) for x in node.operands]
            results = (_in_slices if is_fused and target.matrix == "mfma" else stored)(node, operands)
        rewriter.function.nodes += graph.nodes_since(0)
        return [x.value for x in results]

    return finished(with_rules_applied(rewriter.run(fitted)))
