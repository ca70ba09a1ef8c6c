"""Special functions of float32 and narrower floats, as elementwise arithmetic around a polynomial or two.

Each polynomial is fitted when it is first needed, to PyTorch's own function in float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.torch import private
from flydsl.torch.aten.table import lowers

FIT_DEGREE, TOLERANCE = 40, 2.0**-25  # of a first fit, from which the terms that matter less are dropped
Unary = Callable[[Tensor], Tensor]


def _fitted(low: float, high: float) -> Callable[[Callable[[Any], Any]], Unary]:
    """Decorates a smooth function of float64 tensors that has no zero from `low` to `high`. Gives its polynomial."""

    def decorate(exact: Callable[[Any], Any]) -> Unary:
        @functools.cache
        def coefficients() -> list[float]:
            with private.unset_fake_temporarily():
                fit = Chebyshev.interpolate(lambda x: exact(torch.from_numpy(x)).numpy(), FIT_DEGREE, (low, high))
            negligible = np.abs(fit.coef) < TOLERANCE * np.abs(fit.linspace()[1]).min()
            count = next(k for k in range(FIT_DEGREE) if negligible[k : k + 2].all())
            return [float(c) for c in Chebyshev(fit.coef[:count]).convert(kind=Polynomial).coef]

        def polynomial(x: Tensor) -> Tensor:
            centred, (*others, last) = fg.fma(x, 2 / (high - low), (low + high) / (low - high)), coefficients()
            return functools.reduce(lambda total, c: fg.fma(total, centred, c), others[::-1], fg.full_like(x, last))

        return polynomial

    return decorate


def _in_float32(*names: str) -> Callable[[Unary], Unary]:
    def against(read: set[int], x: Any) -> str | None:
        is_wide = x.dtype == torch.float64 or (not x.is_floating_point() and torch.get_default_dtype() == torch.float64)
        return "flydsl has this function only to the precision of float32" if is_wide else None

    def register(function: Unary) -> Unary:
        lowers(*names, unless=against)(lambda out, x: function(x.to(fg.float32)))
        return function

    return register


@_fitted(0, 0.25)
def _sine_over_angle(square: Any) -> Any:
    return torch.sinc(square.sqrt()) * math.pi


def _sin_pi(x: Tensor) -> Tensor:
    """For `x` from -1/2 to 1/2."""
    return x * _sine_over_angle(x * x)


def _near_zero(x: Tensor) -> Tensor:
    return x - fg.round(x)


@_fitted(0, 3)
def _log_factorial_without_zeros(x: Any) -> Any:
    return torch.lgamma(x + 1) / (x * (x - 1))


@_fitted(0, 1 / 4)
def _rest_of_stirling(inverse: Any) -> Any:
    x = 1 / inverse
    return torch.lgamma(x) - (x - 0.5) * (x.log() - 1)


@_in_float32("lgamma")
def lgamma(x: Tensor) -> Tensor:
    size = fg.abs(x)
    is_small, is_large = size < 1, size >= 4
    below, log = fg.where(is_small, size, size - 1), fg.log(size)
    middle = below * (below - 1) * _log_factorial_without_zeros(below)
    large = fg.fma(size - 0.5, log - 1, _rest_of_stirling(1 / size))
    positive = fg.where(is_large, large, fg.where(is_small, middle - log, middle))
    reflected = math.log(math.pi) - fg.log(fg.abs(_sin_pi(_near_zero(x)))) - (positive + log)
    return fg.where((x == math.inf) | ((x <= 0) & (x == fg.round(x))), math.inf, fg.where(x < 0, reflected, positive))


@_fitted(0, 1)
def _rest_of_digamma(inverse: Any) -> Any:
    return (torch.digamma(1 / inverse) + inverse.log()) / inverse


@_in_float32("digamma")
def digamma(x: Tensor) -> Tensor:
    """From its value at 1 + |x|, by the recurrence or by the reflection."""
    inverse, rest = 1 / (1 + fg.abs(x)), _near_zero(x)
    shifted = fg.fma(inverse, _rest_of_digamma(inverse), fg.log1p(fg.abs(x)))
    above = fg.where(x < 0, fg.where(rest == 0, math.nan, math.pi * _sin_pi(0.5 - fg.abs(rest))), 1)
    return shifted - above / fg.where(x < 0, _sin_pi(rest), x)


@_fitted(0, 1)
def _rest_of_trigamma(inverse: Any) -> Any:
    return torch.special.zeta(2, 1 / inverse) / inverse


def _against_polygamma(read: set[int], order: int, x: Any) -> str | None:
    is_known = order in (0, 1) and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return None if is_known else "flydsl has only the first two orders, to the precision of float32"


@lowers("polygamma", unless=_against_polygamma)
def polygamma(out: Any, order: int, x: Tensor) -> Tensor:
    x = x.to(fg.float32)
    if order == 0:
        return digamma(x)
    inverse, pole = 1 / (1 + fg.abs(x)), 1 / fg.where(x < 0, _sin_pi(_near_zero(x)) / math.pi, x)
    return fg.fma(pole, pole, fg.where(x < 0, -inverse, inverse) * _rest_of_trigamma(inverse))


def _folded(x: Tensor, knee: float) -> Tensor:
    """From 1 at 0, to 0 at infinity."""
    return knee / (x + knee)


@_fitted(0, 1)
def _rest_of_erfcx(folded: Any) -> Any:
    return torch.special.erfcx(2 / folded - 2) / folded


@_in_float32("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    folded, square = _folded(fg.abs(x), 2), x * x
    positive, power = folded * _rest_of_erfcx(folded), 2 * fg.exp(square)
    negative = fg.fma(power, fg.fma(x, x, -square), power) - positive  # with what the square's rounding lost
    return fg.where(x < 0, fg.where(fg.isinf(power), power, negative), positive)


def _quantile_over_mass(depth: Any) -> Any:
    """erfinv(x) / x, where `depth` is -log(1 - x²)."""
    x = torch.sqrt(-torch.expm1(-depth))
    return -torch.special.ndtri(torch.exp(-depth) / (2 + 2 * x)) / (x * math.sqrt(2))


def _erfinv_to(deepest: float) -> Callable[[Tensor, Tensor], Tensor]:
    """As a function of x and of 1 - x²."""
    knee = 8
    rest = _fitted((deepest + knee) ** -0.5, knee**-0.5)(lambda root: _quantile_over_mass(root**-2 - knee) * root)

    def erfinv(x: Tensor, complement: Tensor) -> Tensor:
        shifted = fg.fma(fg.log2(complement), -math.log(2), knee)
        root = fg.rsqrt(shifted)
        return x * fg.where(complement == 0, math.inf, rest(root) * (shifted * root))

    return erfinv


_erfinv, _erfinv_of_any_tail = _erfinv_to(16), _erfinv_to(103)  # as deep as 1 - eps is, and the least float32


@_in_float32("erfinv")
def erfinv(x: Tensor) -> Tensor:
    return _erfinv(x, fg.fma(x, -x, 1))


@_in_float32("special_ndtri")
def ndtri(p: Tensor) -> Tensor:
    return _erfinv_of_any_tail(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


@_fitted(0, 1)
def _rest_of_i0(folded: Any) -> Any:
    return torch.special.i0e(4 / folded - 4) / folded.sqrt()


@_fitted(0, 1)
def _rest_of_i1(folded: Any) -> Any:
    return torch.special.i1e(4 / folded - 4) / (folded.sqrt() * (1 - folded))


@_in_float32("special_i0e")
def i0e(x: Tensor) -> Tensor:
    folded = _folded(fg.abs(x), 4)
    return fg.sqrt(folded) * _rest_of_i0(folded)


@_in_float32("special_i1e")
def i1e(x: Tensor) -> Tensor:
    folded = _folded(fg.abs(x), 4)
    return fg.where(fg.isinf(x), 0, x * folded / 4) * fg.sqrt(folded) * _rest_of_i1(folded)


_in_float32("i0", "special_modified_bessel_i0")(lambda x: fg.exp(fg.abs(x)) * i0e(x))
_in_float32("special_i1", "special_modified_bessel_i1")(lambda x: fg.exp(fg.abs(x)) * i1e(x))


@lowers("frexp.Tensor")
def frexp(out: Any, x: Tensor) -> list[Tensor]:
    if not x.dtype.is_float:
        raise ArgumentError("it takes floats")
    wide, integer, fraction = (fg.float64, fg.int64, 52) if x.dtype == fg.float64 else (fg.float32, fg.int32, 23)
    x, field = x.to(wide), (1 << wide.bits - 1 - fraction) - 1
    is_tiny = fg.abs(x) < 2.0 ** (1 - field // 2)
    bits = fg.bitcast(fg.where(is_tiny, x * 2.0**fraction, x), integer)
    exponent = (bits >> fraction & field) - (field // 2 - 1) - fg.where(is_tiny, fraction, 0)
    mantissa = fg.bitcast(bits & ~(field << fraction) | (field // 2 - 1) << fraction, wide)
    is_plain = fg.isfinite(x) & (x != 0)
    return [fg.where(is_plain, mantissa, x), fg.where(is_plain, exponent, 0)]
