"""Norms, softmax and cross-entropy over the last axis. Each is a graph, so it fuses with what surrounds it."""

from __future__ import annotations

from typing import Any

import ml_dtypes

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.kernels._checks import FLOATS, FP8, INDICES, dtype_of, expect, one_of, optional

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


@fg.jit
def quantize_fp8(x: Tensor, dtype: Any = fg.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """Values of `dtype` and a float32 scale for each row, with the last axis kept. Their product is about `x`."""
    expect("x", x, FLOATS, ..., "features")
    dtype = dtype_of("dtype", dtype, FP8)
    wide, largest = x.to(fg.float32), float(ml_dtypes.finfo(dtype.numpy).max)
    scale = fg.maximum(fg.max(abs(wide), axis=-1, keepdims=True) / largest, _SMALLEST_SCALE).named("scale")
    return (wide * fg.reciprocal(scale)).to(dtype).named("quantized"), scale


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
    results = quantize_fp8(rms_norm(h.to(fg.float32), weight, eps), dtype)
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


@fg.jit
def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """The float32 loss. The mean is over the rows whose label is not `ignore_index`."""
    expect("logits", logits, FLOATS, ..., "classes")
    expect("labels", labels, INDICES, *logits.shape[:-1])
    one_of("reduction", reduction, ("mean", "sum", "none"))
    losses = fg.cross_entropy(logits.to(fg.float32), labels, ignore_index=ignore_index).named("losses")
    if reduction == "none":
        return losses
    return fg.sum(losses) if reduction == "sum" else fg.sum(losses) / fg.count_nonzero(labels != ignore_index)


def _pulled_back(function: Any, grad: Tensor, *primals: Tensor) -> tuple[Tensor, ...]:
    result, pull_back = fg.vjp(function, *primals)
    expect("grad", grad, (result.dtype,), *result.shape)
    return tuple(pull_back(grad))


@fg.jit
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, ...]:
    """The gradients by `x` and `weight`. The statistics are computed again, since the row is read anyway."""
    _check(x, weight)
    return _pulled_back(lambda *primals: rms_norm(*primals, eps), grad, x, weight)


@fg.jit
def layer_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> tuple[Tensor, ...]:
    """The gradients by `x`, `weight` and `bias`."""
    _check(x, weight, bias)
    return _pulled_back(lambda *primals: layer_norm(*primals, eps), grad, x, weight, bias)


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
    return (slopes * fg.where(counted, grad, 0)[..., None]).to(logits.dtype).named("out")
