"""Exponentials, hyperbolic functions and the error function, for float32 and float64."""

from __future__ import annotations

import math

from flydsl.dsl.math import coefficients
from flydsl.dsl.math.division import plain_reciprocal
from flydsl.dsl.math.pairs import LN2, scale, split
from flydsl.dsl.math.raw import Raw, copysign, fma, odd_polynomial, polynomial, power_of_two, where

LOG2_E = 1 / math.log(2)
# Below log2(e) by more than a float32 rounding, so that a product with it always falls short.
_SHORT_LOG2_E = float.fromhex("0x1.715474p0")


def nearest_integer(x: Raw, factor: float) -> tuple[Raw, Raw]:
    """The integer nearest to a small `x * factor`, as a float and as an integer."""
    magic = x.like(1.5 * 2.0**x.format.mantissa)
    shifted = fma(x, factor, magic)
    return shifted - magic, shifted.bits - magic.bits


def _exponent_limit(x: Raw) -> int:
    """2 to this power overflows and its reciprocal underflows, each by a margin."""
    return x.format.bias + x.format.mantissa + 8


def _reduce(x: Raw, low: Raw | float = 0.0) -> tuple[Raw, Raw]:
    """An integer k and a small p with exp(x + low) = 2^k (1 + p)."""
    limit = _exponent_limit(x) / LOG2_E
    x = x.clamp(-limit, limit)
    count, k = nearest_integer(x, LOG2_E)
    first, second = split(LN2, x.format)
    high, low = fma(count, -first, x), fma(count, -second, low)
    rest = high + low
    return k, high + fma(rest * rest, polynomial(rest, coefficients.EXP), low)


def _times_power_of_two(x: Raw, k: Raw) -> Raw:
    """In two steps, as 2^k itself may be out of range."""
    half = k.shift_signed(1)
    return x * power_of_two(half) * power_of_two(k - half)


def exp_of_sum(x: Raw, low: Raw | float = 0.0, doublings: int = 0) -> Raw:
    """exp(x + low) 2^doublings by a polynomial: slower than `exp`, but within an ULP and with subnormal results."""
    k, p = _reduce(x, low)
    return _times_power_of_two(1 + p, k + doublings)


def exp(x: Raw) -> Raw:
    if x.width == 64:
        return exp_of_sum(x)
    t = x * _SHORT_LOG2_E
    first, second = split(LN2, x.format)
    # What t lacks has the sign of x, so an infinite power is never subtracted from itself. It is NaN if t is infinite.
    lack = fma(t, -second, fma(t, -first, x)).at_most(1)
    power = t.hardware("exp2")
    return fma(power, lack, power)


def exp2(x: Raw) -> Raw:
    if x.width == 32:
        return x.hardware("exp2")
    x = x.clamp(-_exponent_limit(x), _exponent_limit(x))
    count, k = nearest_integer(x, 1)
    high, low = scale(x - count, LN2)
    return _times_power_of_two(1 + (high + fma(high * high, polynomial(high, coefficients.EXP), low)), k)


def expm1(x: Raw) -> Raw:
    format = x.format
    k, p = _reduce(x.clamp(-format.mantissa, (format.bias + 1.25) / LOG2_E))
    half_power = power_of_two(k - 1)  # the whole power may overflow when the result does not
    return copysign(where(k.equals(0), p, 2 * fma(half_power, p, half_power - 0.5)), x)


def cosh(x: Raw) -> Raw:
    half = exp_of_sum(abs(x), doublings=-1)
    return fma(plain_reciprocal(half), 0.25, half)


def sinh(x: Raw) -> Raw:
    size = abs(x)
    half = exp_of_sum(size, doublings=-1)
    large = fma(plain_reciprocal(half), -0.25, half)
    return copysign(where(size < 1, odd_polynomial(size, coefficients.SINH), large), x)


def tanh(x: Raw) -> Raw:
    size = abs(x)
    large = fma(plain_reciprocal(exp2(size * (2 * LOG2_E)) + 1), -2, 1)
    return copysign(where(size < 0.7, odd_polynomial(size, coefficients.TANH), large), x)


def erf(x: Raw) -> Raw:
    size = abs(x)
    small = fma(polynomial(size * size, coefficients.ERF), size, size)
    large = 1 - exp2(polynomial((size - 1).at_most(3 if x.width == 32 else 5), coefficients.ERF_TAIL))
    return copysign(where(size > 1, large, small), x)


def erfc(x: Raw) -> Raw:
    end = 11 if x.width == 32 else 28
    size = abs(x)
    size = where(size > end, end, size)
    inverse = plain_reciprocal(size + 3)
    t = (size - 3) * inverse
    t = fma(fma(-t, size, fma(t + 1, -3, size)), inverse, t)  # one Newton step on t (size + 3) = size - 3
    numerator = polynomial(t, coefficients.ERFC)
    inverse = plain_reciprocal(fma(size, 2, 1))
    ratio = fma(numerator, inverse, inverse)
    ratio = fma(fma(ratio, -2 * size, 1) - ratio + numerator, inverse, ratio)
    square = size * size
    k, p = _reduce(-square, fma(-size, size, square))
    tail = _times_power_of_two(fma(ratio, p, ratio), k)
    return where(x < 0, 2 - tail, tail)
