"""Attention and its gradients: flash kernels where those apply, and else products around a softmax."""

from __future__ import annotations

import itertools
import math
from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.autodiff.attention_gradient import Backward
from flydsl.graph.autodiff.custom_gradients import alias
from flydsl.graph.ir.attention_nodes import DTYPES, MAX_FEATURES
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops.attention import attend
from flydsl.graph.ops.attention_dropout import draws, survives
from flydsl.torch.aten.products import product
from flydsl.torch.aten.table import lowers, shape_of

# The axes are batch, key head, query head within its group, query, key, and feature: b h g q k f.


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    batch, heads, *rest = x.shape
    return fg.reshape(x, (batch, *((1, 1) if heads == 1 else (key_heads, heads // key_heads)), *rest))


def _probabilities(out: Any, q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = product(out, "bhgqf,bhkf->bhgqk", q, k) * scale
    if causal:
        shape = scores.shape[-2:]
        scores = fg.where(fg.iota(shape, 0, dtype=fg.int32) >= fg.iota(shape, 1, dtype=fg.int32), scores, -math.inf)
    if mask is None:
        return fg.softmax(scores)
    mask = _grouped(mask, k.shape[1])
    scores = fg.where(mask, scores, -math.inf) if mask.dtype == fg.bool else scores + mask.to(scores.dtype)
    return fg.where(fg.max(scores, -1, keepdims=True) == -math.inf, 0, fg.softmax(scores))


def as_seed(floats: Tensor | None) -> Tensor | None:
    """From `draw_seed`."""
    return None if floats is None else (floats[0] * 2**24).to(fg.int64) << 24 | (floats[1] * 2**24).to(fg.int64)


@lowers("dropout", namespace="flydsl")
def dropout(out: Any, x: Tensor, seed: Tensor | None, p: float) -> Tensor:
    """With the bits that a flash kernel would draw."""
    if not p:
        return x
    return fg.where(survives(*draws(as_seed(seed), x.shape), p), x.to(widened(x.dtype)), 0) * (1 / (1 - p))


def _is_flash(q: Tensor, v: Tensor) -> bool:
    return q.dtype in DTYPES and max(q.shape[-1], v.shape[-1]) <= MAX_FEATURES


def _flash(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> list[Tensor]:
    mask, seed, causal, scale, p, atomics = settings
    return attend(q, k, v, causal, scale, mask=mask, dropout=p, seed=as_seed(seed), deterministic=not atomics)


@lowers("attention", namespace="flydsl")
def attention(outs: Any, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> list[Tensor]:
    if _is_flash(q, v):
        return _flash(q, k, v, *settings)
    (mask, seed, causal, scale, p, _), out, unused = settings, outs[0], fg.zeros(q.shape[:-1])
    weights = dropout(out, _probabilities(out, _grouped(q, k.shape[1]), k, mask, causal, scale), seed, p)
    return [fg.reshape(product(out, "bhgqk,bhkf->bhgqf", weights.to(v.dtype), v), shape_of(out)), unused, unused]


@lowers("attention_backward", namespace="flydsl")
def attention_backward(
    outs: Any, grad: Tensor, results: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> list[Tensor]:
    *settings, for_mask = rest
    if _is_flash(q, v):
        # The forward node only describes the scores. Nothing reads it, so it is dropped.
        mask = alias(settings[0]) if for_mask else settings[0]  # which is captured, even if it is a constant
        backward = Backward(_flash(q, k, v, mask, *settings[1:])[0].value.node, q.graph, results, grad)
        wanted = [x.value is mask.value for x in backward.captured] if for_mask else []
        return [
            *backward.of_operands(),
            *(itertools.compress(backward.of_captured(wanted), wanted) if for_mask else ()),
        ]
    mask, seed, causal, scale, p, _ = settings
    out = outs[0]
    q, grad = (_grouped(x, k.shape[1]) for x in (q, grad))
    probabilities = _probabilities(out, q, k, mask, causal, scale)
    grad_probabilities = dropout(out, product(out, "bhgqf,bhkf->bhgqk", grad, v), seed, p)
    mean = fg.sum(probabilities * grad_probabilities, -1, keepdims=True)
    grad_scores = probabilities * (grad_probabilities - mean)
    rounded = grad_scores.to(q.dtype)
    gradients = [
        fg.reshape(product(out, "bhgqk,bhkf->bhgqf", rounded, k) * scale, shape_of(out)),
        product(out, "bhgqk,bhgqf->bhkf", rounded, q) * scale,
        product(out, "bhgqk,bhgqf->bhkf", dropout(out, probabilities, seed, p).to(v.dtype), grad),
    ]
    if for_mask:
        whole = fg.reshape(grad_scores, (*shape_of(out)[:-1], k.shape[-2])).to(widened(mask.dtype))
        gradients.append(fg.sum(whole, [axis for axis in range(4) if mask.shape[axis] == 1], keepdims=True))
    return gradients
