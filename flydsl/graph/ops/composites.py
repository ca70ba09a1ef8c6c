"""Neural-network functions, written over the primitives. Each computes in float32 and rounds once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.autodiff.custom_gradients import custom_vjp, stop_gradient
from flydsl.graph.ir.ranges import range_of
from flydsl.graph.ir.rounding import integer_range
from flydsl.graph.ops import reductions
from flydsl.graph.ops.assertions import require
from flydsl.graph.ops.checks import Axes, as_axes, as_axis, replaced
from flydsl.graph.ops.elementwise import (
    exp,
    exp2,
    in_float32,
    isinf,
    log,
    math_for,
    maximum,
    reciprocal,
    rsqrt,
    where,
)
from flydsl.graph.ops.indexing import take_along_axis
from flydsl.graph.ops.manipulation import expand_dims, squeeze
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.ops.revisions import revised
from flydsl.graph.tracing.tensor import Tensor


def relu(x: Any) -> Tensor:
    result: Tensor = custom_vjp(lambda y: maximum(y, 0), lambda _, y, g: where(y <= 0, 0, g))(as_tensor(x))
    return result


def _inverse_of_one_plus(power: Callable[[Tensor], Tensor], log_base: float, x: Tensor) -> Tensor:
    """Its gradient is given, because the chain rule would multiply an overflowed power by zero."""
    function = custom_vjp(lambda t: reciprocal(1 + power(t)), lambda _, y, g: g * y * (y - 1) * log_base)
    result: Tensor = function(x)
    return result


def sigmoid(x: Any) -> Tensor:
    return in_float32(lambda wide: _inverse_of_one_plus(math_for(x).exp, 1, -wide), x)


def silu(x: Any) -> Tensor:
    return in_float32(lambda wide: wide * _inverse_of_one_plus(math_for(x).exp, 1, -wide), x)


@revised("softplus")
def softplus(x: Any) -> Tensor:
    # Each branch is the whole function, so that all derivatives are right at 0. Those of `maximum` and `abs` are not.
    m = math_for(x)
    return in_float32(lambda wide: where(wide > 0, wide, 0) + m.log1p(m.exp(where(wide > 0, -wide, wide))), x)


def _tanh_gelu(x: Tensor) -> Tensor:
    # (1 + tanh(u)) / 2 is 1 / (1 + 2**(-2u log2(e))), and the constants fold into u's two coefficients.
    linear = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return x * _inverse_of_one_plus(exp2, math.log(2), x * (x * x * (linear * 0.044715) + linear))


def gelu(x: Any, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return in_float32(_tanh_gelu, x)
    if approximate != "none":
        raise ArgumentError(f"approximate: expected 'none' or 'tanh', got {approximate!r}")
    return in_float32(lambda wide: wide * (math_for(x).erf(wide * math.sqrt(0.5)) * 0.5 + 0.5), x)


def _row_max(x: Tensor, axis: Axes) -> Tensor:
    """The maximum, kept as an axis; 0 where there are no elements. It cancels, so it needs no gradient."""
    reduction = reductions.max if reductions.count(x, axis) else reductions.sum
    return stop_gradient(reduction(x, axis, keepdims=True))


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    def body(wide: Tensor) -> Tensor:
        powers = exp(wide - _row_max(wide, axis))
        return powers / reductions.sum(powers, axis, keepdims=True)

    return in_float32(body, x)


def _log_of_sum(shifted: Tensor, axis: Axes) -> Tensor:
    return log(reductions.sum(exp(shifted), axis, keepdims=True))


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    def body(wide: Tensor) -> Tensor:
        shifted = wide - _row_max(wide, axis)
        return shifted - _log_of_sum(shifted, axis)

    return in_float32(body, x)


def logsumexp(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    def body(wide: Tensor) -> Tensor:
        row_max = _row_max(wide, axis)
        row_max = where(isinf(row_max), 0, row_max)
        result = _log_of_sum(wide - row_max, axis) + row_max
        return result if keepdims else squeeze(result, as_axes(axis, wide.ndim))

    return in_float32(body, x)


@revised("cross_entropy")
def cross_entropy(logits: Any, target: Any, axis: int = -1, *, ignore_index: int | None = -100) -> Tensor:
    """The loss of each row, not reduced. `target` holds class indices; rows with `ignore_index` give 0.

    Any other target that is not a class is an error, also a negative one.
    """
    logits = as_tensor(logits, argument="logits")
    target, axis = as_tensor(target, logits.graph, "target"), as_axis(axis, logits.ndim)
    expected = replaced(logits.shape, axis)
    if target.shape != expected or not target.dtype.is_integer:
        raise ArgumentError(f"target: expected integers of shape {expected}, got {target.dtype} of {target.shape}")
    low, high = integer_range(target.dtype)
    ignored = target == ignore_index if ignore_index is not None and low <= ignore_index <= high else None
    classes = target if ignored is None else where(ignored, 0, target)
    if range_of(classes.value).low < 0:
        classes = require(classes >= 0, classes, "a negative class is out of range, unless it is ignore_index")

    def body(wide: Tensor) -> Tensor:
        row_max = _row_max(wide, axis)
        picked = astype(take_along_axis(logits, expand_dims(classes, axis), axis), wide.dtype)
        return squeeze(_log_of_sum(wide - row_max, axis) - (picked - row_max), axis)

    loss = in_float32(body, logits)
    return loss if ignored is None else where(ignored, 0, loss)


def _affine(x: Tensor, weight: Any, bias: Any) -> Tensor:
    if weight is not None:
        x = x * astype(as_tensor(weight, x.graph, "weight"), x.dtype)
    return x if bias is None else x + astype(as_tensor(bias, x.graph, "bias"), x.dtype)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, axis: Axes = -1, eps: float = 1e-5) -> Tensor:
    def body(wide: Tensor) -> Tensor:
        _, deviation, squares = reductions.moments(wide, axis)
        return _affine(deviation * rsqrt(squares / reductions.count(wide, axis) + eps), weight, bias)

    return in_float32(body, x)


def rms_norm(x: Any, weight: Any = None, *, axis: Axes = -1, eps: float = 1e-6) -> Tensor:
    def body(wide: Tensor) -> Tensor:
        return _affine(wide * rsqrt(reductions.mean(wide * wide, axis, keepdims=True) + eps), weight, None)

    return in_float32(body, x)
