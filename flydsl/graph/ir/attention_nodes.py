"""What the two attention nodes mean, and what makes one valid.

`attention` takes q of (B, H, M, D), k of (B, Hk, N, D), v of (B, Hk, N, E), and then captured tensors. Its `modify` is
a function over (B, H, M, N), from q·k and the captured tensors to (score, keep, slope). The weights are
exp(`gain` * (score - peak)) where `keep` holds, and the results, all float32, are the weighted mean of v, each row's
peak score, and the sum of its weights. `slope` is the derivative of `gain` * score, which only gradients read.
A fourth output is a factor, of floats or bools. It multiplies the weights in the mean, as does the number `scale`, but
not those in their sum. With a `gain` of None the scores themselves are the weights, and the one result is the weighted
sum. The peak may be a little low unless the node has `exact_max`. With `atomics` the gradients' bits need not repeat.

`attention_backward` takes q, k, v, the result's cotangent g, and then captured tensors. Its `weigh` is a function
from q·k, g·v and the captured tensors to `keep` and a weight for each letter of `of`. The result for "q" is the
weighted sum of k over the keys; those for "k" and "v" are the weighted sums of q and of g over the queries. That
for "s" is the sum of the weights themselves, over as many neighbouring batch entries and heads as its shape asks.

Weights are rounded to the operands' dtype before they multiply, and what a mask hides takes no part in any sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from flydsl import dtypes
from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ir.rounding import Array

DTYPES = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
USUAL_FEATURES, MAX_FEATURES = 256, 576  # of a head that every engine takes, and of any

Run = Callable[[Function, Sequence[Array]], list[Array]]


def _for_each_head(x: Array, heads: int) -> Array:
    return np.repeat(x.astype(np.float64), heads // x.shape[1], axis=1)


def _products(a: Array, b: Array) -> Array:
    return np.asarray(a.astype(np.float64) @ _for_each_head(b, a.shape[1]).swapaxes(2, 3)).astype(np.float32)


def _weighted_sums(weights: Array, keep: Array, x: Array) -> Array:
    keep, finite = np.broadcast_to(keep, weights.shape), np.isfinite(x)
    weights = np.where(keep, weights, 0).astype(np.float64)
    sums: Array = weights @ np.where(finite, x, 0)
    for b, h, j, f in np.argwhere(~finite):
        sums[b, h, :, f] += np.where(keep[b, h, :, j], weights[b, h, :, j] * x[b, h, j, f], 0)
    return sums


def attention(run: Run, node: Node, operands: Sequence[Array]) -> list[Array]:
    q, k, v, *captured = operands
    with np.errstate(all="ignore"):
        score, keep, _, *factors = run(node.attrs["modify"], [_products(q, k), *captured])
        if node.attrs["gain"] is None:
            return [_weighted_sums(score.astype(v.dtype), keep, _for_each_head(v, q.shape[1])).astype(np.float32)]
        score = np.where(keep, score, -np.inf).astype(np.float64)
        row_max = np.fmax.reduce(score, -1, initial=-np.inf)
        weights = np.exp((score - np.where(row_max == -np.inf, 0, row_max)[..., None]) * node.attrs["gain"])
        total = weights.sum(-1)
        sums = _weighted_sums(math.prod(factors, start=weights).astype(v.dtype), keep, _for_each_head(v, q.shape[1]))
        mean = np.where(total[..., None] == 0, 0, sums * node.attrs.get("scale", 1) / total[..., None])
        return [x.astype(np.float32) for x in (mean, row_max, total)]


def attention_backward(run: Run, node: Node, operands: Sequence[Array]) -> list[Array]:
    q, k, v, g, *captured = operands
    results = []
    with np.errstate(all="ignore"):
        keep, *weights = run(node.attrs["weigh"], [_products(q, k), _products(g, v), *captured])
        for letter, weight in zip(node.attrs["of"], weights, strict=True):
            if letter == "s":
                batches, heads, *rest = node.results[0].shape
                kept = np.where(keep, weight, 0).astype(np.float64)
                sums = kept.reshape(batches, -1, heads, q.shape[1] // heads, *rest).sum((1, 3))
            elif letter == "q":
                sums = _weighted_sums(weight.astype(q.dtype), keep, _for_each_head(k, q.shape[1]))
            else:
                x = (q if letter == "k" else g).astype(np.float64)
                sums = _weighted_sums(weight.astype(q.dtype).swapaxes(2, 3), keep.swapaxes(2, 3), x)
                sums = sums.reshape(*k.shape[:2], -1, *sums.shape[2:]).sum(2)
            results.append(sums.astype(np.float32))
    return results


def is_valid(node: Node, result: Value, q: Value, k: Value, v: Value, *rest: Value) -> bool:
    (batch, heads, queries, depth), (_, key_heads, keys, features) = q.shape, v.shape
    rows, scores = (batch, heads, queries), ((batch, heads, queries, keys), dtypes.float32)
    if node.op == "attention":
        function, given, shapes = node.attrs["modify"], [scores], [(*rows, features), rows, rows]
        shapes = shapes[:1] if node.attrs["gain"] is None else shapes
    else:
        function, given, rest = node.attrs["weigh"], [scores, scores], rest[1:]
        shapes = [{"q": q, "k": k, "v": v, "s": result}[letter].shape for letter in node.attrs["of"]]
    return (
        k.shape == (v.shape[0], key_heads, keys, depth)
        and (v.shape[0], heads % key_heads) == (batch, 0)
        and q.dtype == k.dtype == v.dtype
        and q.dtype in DTYPES
        and [(x.shape, x.dtype) for x in function.inputs] == given + [(x.shape, x.dtype) for x in rest]
        and all(output.value.shape == scores[0] for output in function.outputs)
        and [(x.shape, x.dtype) for x in node.results] == [(shape, dtypes.float32) for shape in shapes]
    )
