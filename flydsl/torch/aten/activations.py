"""Activations and their gradients, in fewer instructions than PyTorch's decompositions take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops.elementwise import in_float32, math_for
from flydsl.graph.ops.revisions import revised
from flydsl.torch.aten.table import lowers

_MISH_IS_LINEAR = 20  # from here on, in float64 too


def _lowers(name: str) -> Callable[[Callable[..., Tensor]], Any]:
    """The function takes `math_for` the result, and then the operator's arguments with their tensors widened."""

    def register(function: Callable[..., Tensor]) -> Any:
        def lowering(out: Any, *args: Any, **kwargs: Any) -> Tensor:
            tensors = [x for x in args if isinstance(x, Tensor)]

            def body(*wide: Tensor) -> Tensor:
                each = iter(wide)
                return function(
                    math_for(*tensors), *(next(each) if isinstance(x, Tensor) else x for x in args), **kwargs
                )

            return in_float32(body, *tensors)

        return lowers(name)(revised(name)(lowering))

    return register


@_lowers("elu")
def elu(m: Any, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return fg.where(x > 0, x * scale, m.expm1(x * input_scale) * (alpha * scale))


@_lowers("softplus")
def softplus(m: Any, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return fg.where(x * beta > threshold, x, m.log1p(m.exp(x * beta)) / beta)


@lowers("log_sigmoid_forward")
def log_sigmoid(out: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Only PyTorch's own gradient on a CPU reads the second result."""
    power = math_for(x).exp(-fg.abs(x.to(widened(x.dtype))))
    return _log_sigmoid(x, power), power if out[1].shape == out[0].shape else fg.zeros(0, dtype=x.dtype)


@revised("log_sigmoid")
def _log_sigmoid(x: Tensor, power: Tensor) -> Tensor:
    return fg.minimum(x.to(power.dtype), 0) - math_for(x).log1p(power)


def _mish_parts(m: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """e = exp(x), n = e (e + 2) and 1 / (n + 2). tanh(softplus(x)) is n / (n + 2)."""
    power = m.exp(fg.minimum(x, _MISH_IS_LINEAR))
    numerator = power * (power + 2)
    return power, numerator, fg.reciprocal(numerator + 2)


@_lowers("mish")
def mish(m: Any, x: Tensor) -> Tensor:
    _, numerator, inverse = _mish_parts(m, x)
    return fg.where(x < _MISH_IS_LINEAR, x * (numerator * inverse), x)


@_lowers("mish_backward")
def mish_backward(m: Any, grad: Tensor, x: Tensor) -> Tensor:
    power, numerator, inverse = _mish_parts(m, x)
    slope = numerator * inverse + x * (4 * power * inverse) * ((power + 1) * inverse)
    return grad * fg.where(x < _MISH_IS_LINEAR, slope, x * 0 + 1)  # PyTorch's is NaN at infinity


@_lowers("gelu_backward")
def gelu_backward(m: Any, grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        density = m.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return grad * (x * density + (m.erf(x * math.sqrt(0.5)) * 0.5 + 0.5))
    # With s = sigmoid(2u), the function is x s, and its slope s + 2 x u' s (1 - s).
    linear, square = 2 * math.sqrt(2 / math.pi), x * x
    share = fg.reciprocal(1 + m.exp(x * (square * (-linear * 0.044715) - linear)))
    return grad * (x * (share * (1 - share)) * (square * (3 * linear * 0.044715) + linear) + share)
