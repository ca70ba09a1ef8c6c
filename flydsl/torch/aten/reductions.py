"""Reductions and normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import flydsl.graph as fg
from flydsl.dtypes import as_dtype
from flydsl.graph import Tensor
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops.reductions import extremum, moments
from flydsl.torch.aten.pointwise import convert
from flydsl.torch.aten.table import Lowering, axes_of, lowers


def _plain(reduction: Callable[..., Tensor]) -> Lowering:
    return lambda out, x, dim=None, keepdim=False: reduction(x, axes_of(x, dim), keepdims=keepdim)


lowers("amax", "max.default")(_plain(fg.max))
lowers("amin", "min.default")(_plain(fg.min))
lowers("argmax")(_plain(fg.argmax))
lowers("argmin")(_plain(fg.argmin))
lowers("logsumexp.default")(_plain(fg.logsumexp))


def _logical(reduction: Callable[..., Tensor]) -> Lowering:
    # Unlike the other reductions, these take an empty list of dims literally.
    return lambda out, x, dim=None, keepdim=False: reduction(x, dim if x.ndim else None, keepdims=keepdim)


lowers("any")(_logical(fg.any))
lowers("all")(_logical(fg.all))


@lowers("sum")
@lowers("sum", namespace="prims")
def sum_(out: Any, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return fg.sum(convert(x, out.dtype), axes_of(x, dim), dtype=out.dtype, keepdims=keepdim)


@lowers("prod")
def prod(out: Any, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return fg.prod(convert(x, out.dtype), axes_of(x, dim), dtype=out.dtype, keepdims=keepdim)


@lowers("mean")
def mean(out: Any, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return fg.mean(x.to(widened(as_dtype(out.dtype))), axes_of(x, dim), keepdims=keepdim)


def _spread(statistic: Callable[..., Tensor], *, with_mean: bool) -> Lowering:
    def lowering(out: Any, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        axes = axes_of(x, dim)
        spread = statistic(x, axes, correction=1 if correction is None else correction, keepdims=keepdim)
        return (spread, fg.reshape(moments(x.to(widened(x.dtype)), axes).mean, spread.shape)) if with_mean else spread

    return lowering


lowers("var.correction")(_spread(fg.var, with_mean=False))
lowers("std.correction")(_spread(fg.std, with_mean=False))
lowers("var_mean.correction")(_spread(fg.var, with_mean=True))
lowers("std_mean.correction")(_spread(fg.std, with_mean=True))


@lowers("max.dim")
def max_dim(out: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return extremum(x, axes_of(x, dim), keepdim, largest=True)


@lowers("min.dim")
def min_dim(out: Any, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return extremum(x, axes_of(x, dim), keepdim, largest=False)


@lowers("_softmax")
def softmax(out: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return fg.softmax(x.to(out.dtype), axes_of(x, dim))


@lowers("native_layer_norm")
def layer_norm(
    out: Any, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    wide = x.to(widened(x.dtype))
    # The statistics are the very nodes that `layer_norm` makes, and simplification merges them.
    scale = fg.rsqrt(fg.var(wide, axes, keepdims=True) + eps)
    return fg.layer_norm(wide, weight, bias, axis=axes, eps=eps), moments(wide, axes).mean, scale


def vector_norm(x: Tensor, order: float) -> Tensor:
    """Of the last axis."""
    if order == 0:
        return fg.sum(x != 0, -1).to(x.dtype)
    if math.isinf(order) and x.shape[-1]:
        return (fg.max if order > 0 else fg.min)(fg.abs(x), -1)
    return fg.sum(fg.abs(x) ** order, -1) ** (1 / order) if x.shape[-1] else fg.sum(x, -1)


@lowers("_cdist_forward")
def cdist(out: Any, first: Tensor, second: Tensor, p: float, compute_mode: int | None) -> Tensor:
    wide = widened(first.dtype)
    return vector_norm(fg.expand_dims(first.to(wide), -2) - fg.expand_dims(second.to(wide), -3), p)
