"""What the attention nodes compute, as dots whose scores are in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flydsl import dtypes
from flydsl.graph.ir.core import Node
from flydsl.graph.ops import reductions
from flydsl.graph.ops.attention_scores import replay
from flydsl.graph.ops.elementwise import exp, isnan, where
from flydsl.graph.ops.manipulation import expand_dims, reshape
from flydsl.graph.ops.products import dot_general
from flydsl.graph.ops.promotion import astype
from flydsl.graph.tracing.tensor import Tensor

_LAYERS = ((0, 1), (0, 1))


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    """With the rows of a group's heads one after another."""
    return reshape(x, (x.shape[0], key_heads, -1, x.shape[3]))


def all_products(a: Tensor, b: Tensor) -> Tensor:
    products = dot_general(_grouped(a, b.shape[1]), b, ((3,), (3,)), _LAYERS, out_dtype=dtypes.float32)
    return reshape(products, (*a.shape[:3], b.shape[2]))


def with_factors(weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
    for factor in factors:
        weights = weights * factor if factor.dtype.is_float else where(factor, weights, 0)
    return weights


def _over_keys(weights: Tensor, x: Tensor) -> Tensor:
    grouped = _grouped(astype(weights, x.dtype), x.shape[1])
    sums = dot_general(grouped, x, ((3,), (2,)), _LAYERS, out_dtype=dtypes.float32)
    return reshape(sums, (*weights.shape[:3], x.shape[3]))


def _over_queries(weights: Tensor, x: Tensor, key_heads: int) -> Tensor:
    a, b = (_grouped(astype(each, x.dtype), key_heads) for each in (weights, x))
    return dot_general(a, b, ((2,), (2,)), _LAYERS, out_dtype=dtypes.float32)


def stored(node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    """The node's results. Unlike in the node, a NaN in a hidden value reaches them."""
    if node.op == "attention_backward":
        q, k, v, g, *captured = operands
        keep, *weights = replay(node.attrs["weigh"], [all_products(q, k), all_products(g, v), *captured])
        if node.attrs["of"] == "s":
            batches, heads, *rest = node.results[0].shape
            parts = reshape(where(keep, weights[0], 0), (batches, -1, heads, q.shape[1] // heads, *rest))
            return [reductions.sum(parts, (1, 3))]
        return [
            _over_keys(x, k) if letter == "q" else _over_queries(x, q if letter == "k" else g, k.shape[1])
            for letter, x in zip(node.attrs["of"], (where(keep, weight, 0) for weight in weights), strict=True)
        ]
    q, k, v, *captured = operands
    score, keep, _, *factors = replay(node.attrs["modify"], [all_products(q, k), *captured])
    if node.attrs["gain"] is None:
        return [_over_keys(where(keep, score, 0), v)]
    score = where(keep, score, -math.inf)
    row_max = reductions.max(where(isnan(score), -math.inf, score), -1)
    powers = exp((score - expand_dims(where(row_max == -math.inf, 0, row_max), -1)) * node.attrs["gain"])
    total = reductions.sum(powers, -1)
    inverse = expand_dims(where(total == 0, 0, node.attrs.get("scale", 1) / total), -1)
    return [_over_keys(with_factors(powers, factors), v) * inverse, row_max, total]
