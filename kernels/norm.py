"""Norms, softmax and cross-entropy over the last axis. Each is a graph, so it fuses with what surrounds it."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.kernels._checks import FLOATS, FP8, INDICES, dtype_of, expect, multiple, one_of, optional

_SMALLEST_SCALE = 2.0**-100  # a row of zeros still divides, and the reciprocal is finite


def _check(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> None:
    expect("x", x, FLOATS, ..., "features")
    optional("weight", weight, FLOATS, x.shape[-1])
    optional("bias", bias, FLOATS, x.shape[-1])


def _added(x: Tensor, residual: Tensor) -> Tensor:
    expect("x", x, FLOATS, ..., "features")
    expect("residual", residual, FLOATS, *x.shape)
    return (x.to(fg.float32) + residual).to(residual.dtype).named("h")


@fg.jit
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    _check(x, weight)
    return fg.rms_norm(x, weight, eps=eps).named("out")


@fg.jit
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    _check(x, weight, bias)
    return fg.layer_norm(x, weight, bias, eps=eps).named("out")


@fg.jit
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual` in x's dtype, and that sum in the residual's."""
    h = _added(x, residual)
    return rms_norm(h, weight, eps).to(x.dtype), h


@fg.jit
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual` in x's dtype, and that sum in the residual's."""
    h = _added(x, residual)
    return layer_norm(h, weight, bias, eps).to(x.dtype), h


def _quantized(x: Tensor, factor: Tensor | float, dtype: Any) -> tuple[Tensor, Tensor]:
    """Of `x` times a positive `factor` for each row. The search for the largest value does not wait for that."""
    dtype = dtype_of("dtype", dtype, FP8)
    multiple("x", "the length of a row", x.shape[-1], 1)
    peak = fg.max(abs(x), axis=-1, keepdims=True) * factor
    scale = fg.maximum(peak / float(ml_dtypes.finfo(dtype.numpy).max), _SMALLEST_SCALE).named("scale")
    return (x * (factor * fg.reciprocal(scale))).to(dtype).named("quantized"), scale


@fg.jit
def quantize_fp8(x: Tensor, dtype: Any = fg.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """Values of `dtype` and a float32 scale for each row, with the last axis kept. Their product is about `x`."""
    expect("x", x, FLOATS, ..., "features")
    return _quantized(x.to(fg.float32), 1.0, dtype)


@fg.jit
def rms_norm_fp8(
    x: Tensor,
    weight: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    dtype: Any = fg.float8_e4m3fn,
) -> tuple[Tensor, ...]:
    """`quantize_fp8` of the unrounded norm. With a `residual`, of the norm of the sum, which is the third result."""
    _check(x, weight)
    h = x if residual is None else _added(x, residual)
    wide = h.to(fg.float32)
    factor = fg.rsqrt(fg.mean(wide * wide, axis=-1, keepdims=True) + eps)
    results = _quantized(wide if weight is None else wide * weight, factor, dtype)
    return results if residual is None else (*results, h)


@fg.jit
def layer_norm_fp8(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    dtype: Any = fg.float8_e4m3fn,
) -> tuple[Tensor, ...]:
    """As `rms_norm_fp8`."""
    _check(x, weight, bias)
    h = x if residual is None else _added(x, residual)
    results = quantize_fp8(layer_norm(h.to(fg.float32), weight, bias, eps), dtype)
    return results if residual is None else (*results, h)


@fg.jit
def softmax(x: Tensor) -> Tensor:
    _check(x, None)
    return fg.softmax(x).named("out")


def _is_bad(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    return ((labels < 0) | (labels >= classes)) & (labels != ignore_index)


@fg.jit
def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """The float32 loss. The mean is over the rows whose label is not `ignore_index`.

    Any other label that is no class gives NaN, and leaves the GPU usable.
    """
    expect("logits", logits, FLOATS, ..., "classes")
    expect("labels", labels, INDICES, *logits.shape[:-1])
    one_of("reduction", reduction, ("mean", "sum", "none"))
    is_bad = _is_bad(labels, logits.shape[-1], ignore_index)
    classes = fg.clip(labels, 0, logits.shape[-1] - 1)
    losses = fg.where(labels == ignore_index, 0, fg.cross_entropy(logits.to(fg.float32), classes, ignore_index=None))
    losses = (losses * fg.where(is_bad, math.nan, 1.0)).named("losses")
    if reduction == "none":
        return losses
    return fg.sum(losses) if reduction == "sum" else fg.sum(losses) / fg.count_nonzero(labels != ignore_index)


@fg.jit
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, ...]:
    """The gradients by `x` and `weight`. The statistics are computed again, since the row is read anyway."""
    expect("x", x, FLOATS, ..., "features")
    expect("weight", weight, FLOATS, x.shape[-1])
    expect("grad", grad, (x.dtype,), *x.shape)
    return tuple(fg.vjp(lambda *primals: rms_norm(*primals, eps), x, weight)[1](grad))


@fg.jit
def layer_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> tuple[Tensor, ...]:
    """The gradients by `x`, `weight` and `bias`. They are written out, so that three sums of a row are made at once."""
    expect("x", x, FLOATS, ..., "features")
    expect("weight", weight, FLOATS, x.shape[-1])
    expect("bias", bias, FLOATS, x.shape[-1])
    expect("grad", grad, (x.dtype,), *x.shape)
    wide, grad, rows = x.to(fg.float32), grad.to(fg.float32), tuple(range(x.ndim - 1))
    rough, scaled = wide - fg.mean(wide, axis=-1, keepdims=True), grad * weight
    variance, drift, slope = (fg.mean(t, axis=-1, keepdims=True) for t in (rough * rough, scaled, scaled * rough))
    centred = rough
    if x.dtype == fg.float32:  # the mean's rounding error, which is all that a constant row has, is taken out
        error = fg.mean(rough, axis=-1, keepdims=True)
        centred, variance, slope = rough - error, fg.maximum(variance - error * error, 0), slope - error * drift
    factor = fg.rsqrt(variance + eps)
    normed = centred * factor
    by_x = (scaled - drift - normed * (slope * factor)) * factor
    return by_x.to(x.dtype), fg.sum(grad * normed, axis=rows).to(weight.dtype), fg.sum(grad, axis=rows).to(bias.dtype)


@fg.jit
def softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    """The gradient by the input, from the softmax's result `y`."""
    expect("y", y, FLOATS, ..., "features")
    expect("grad", grad, FLOATS, *y.shape)
    wide = y.to(fg.float32)
    return (wide * (grad - fg.sum(wide * grad, axis=-1, keepdims=True))).to(y.dtype).named("out")


@fg.jit
def cross_entropy_backward(
    grad: Tensor, logits: Tensor, labels: Tensor, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The gradient by `logits`. It is written out, because a comparison is cheaper than the rule's scatter."""
    expect("grad", grad, FLOATS, *cross_entropy(logits, labels, ignore_index, reduction).shape)
    counted, grad = labels != ignore_index, grad.to(fg.float32)
    if reduction == "mean":
        grad = grad / fg.count_nonzero(counted)
    chances, is_label = fg.softmax(logits.to(fg.float32)), fg.arange(logits.shape[-1]) == labels[..., None]
    slopes = fg.where(is_label, chances - 1, chances)
    grad = fg.where(_is_bad(labels, logits.shape[-1], ignore_index), math.nan, fg.where(counted, grad, 0))
    return (slopes * grad[..., None]).to(logits.dtype).named("out")
