"""Functions for results that go straight into 16 bits. They err by about 2^-17, in a third of the instructions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value

_LOG2_E = math.log2(math.e)
_SMALL = 1 / 16  # below this the hardware's absolute error would show, and a short series is enough
# log2(erfc(x)) / x up to 4, from which erf is 1. The fit keeps erfc within 2^-19 of itself, or 2^-26.
_LOG_ERFC = (-1.6279714, -0.9177521, -0.15084812, 0.032239515, -0.0043539116, 0.00026964807)


def _in_float32(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return functools.wraps(function)(lambda x: function(x.to(fx.Float32)).to(x.dtype))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(lambda total, c: fx.fma(total, x, c), coefficients[-2::-1], coefficients[-1])


@_in_float32
def exp(x: Value) -> Value:
    return fx.exp2(x * _LOG2_E)


@_in_float32
def expm1(x: Value) -> Value:
    return fx.where(abs(x) < _SMALL, x * _polynomial(x, (1, 1 / 2, 1 / 6, 1 / 24)), exp(x) - 1)


@_in_float32
def log1p(x: Value) -> Value:
    return fx.where(abs(x) < _SMALL, x * _polynomial(x, (1, -1 / 2, 1 / 3, -1 / 4)), fx.log(1 + x, fastmath="afn"))


@_in_float32
def tanh(x: Value) -> Value:
    large = fx.fma(fx.reciprocal(fx.exp2(x * (2 * _LOG2_E)) + 1, fastmath="afn"), -2.0, 1.0)
    return fx.where(abs(x) < _SMALL, x * fx.fma(x * x, -1 / 3, 1.0), large)


@_in_float32
def erf(x: Value) -> Value:
    """For 1 + erf(x), which is what has the small relative error. A NaN gives 1 or -1."""
    size = fx.minnumf(abs(x), 4.0)
    return fx.copysign(1 - fx.exp2(size * _polynomial(size, _LOG_ERFC)), x)
