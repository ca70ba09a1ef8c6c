"""Logarithms, the inverse hyperbolic functions and powers, for float32 and float64.

They use a polynomial: NVIDIA's hardware logarithm has a fixed absolute error near 1, where the result is tiny.
"""

from __future__ import annotations

import math
from fractions import Fraction

from flydsl.dsl.math import coefficients, pairs
from flydsl.dsl.math.division import plain_reciprocal
from flydsl.dsl.math.exponential import exp2, exp_of_sum
from flydsl.dsl.math.pairs import LN2, LN10, Pair
from flydsl.dsl.math.raw import Raw, copysign, fma, polynomial, power_of_two, where


def _reduce_normal(x: Raw) -> tuple[Raw, Raw]:
    """An integer k, and m between sqrt(1/2) and sqrt(2), with x = 2^k m."""
    mantissa = x.format.mantissa
    k = (x.bits - x.like(math.sqrt(0.5)).bits).shift_signed(mantissa)
    return k, (x.bits - (k << mantissa)).as_float


def _normalize(x: Raw) -> tuple[Raw, Raw]:
    """Whether x is too small to be normal, and x scaled up if it is."""
    tiny = x < x.format.smallest_normal
    return tiny, where(tiny, x * 2.0**x.format.mantissa, x)


def _reduce(x: Raw) -> tuple[Raw, Raw]:
    """As `_reduce_normal` for any positive x, with k as a float."""
    tiny, normal = _normalize(x)
    k, m = _reduce_normal(normal)
    count = k.resize(32).cast("sitofp", x.element)
    return where(tiny, count - x.format.mantissa, count), m


def _curve(f: Raw) -> Raw:
    """(log(1 + f) - f) / f."""
    return polynomial(f, coefficients.LOG) * f


def _with_special_values(x: Raw, result: Raw) -> Raw:
    if x.width == 32:
        rough = _normalize(x)[1].hardware("log2")  # the hardware knows the special values
        return where(abs(rough) < 256, result, rough)
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log(x: Raw) -> Raw:
    count, m = _reduce(x)
    f = m - 1
    return _with_special_values(x, fma(count, float(LN2), fma(_curve(f), f, f)))


def _in_base(x: Raw, log_of_base: Fraction) -> Raw:
    count, m = _reduce(x)
    f = m - 1
    first, second = pairs.split(1 / log_of_base, x.format)
    fraction = fma(f, first, f * fma(_curve(f), first, second))
    if log_of_base == LN2:
        return _with_special_values(x, count + fraction)
    first, second = pairs.split(LN2 / log_of_base, x.format)
    return _with_special_values(x, fma(count, first, fma(count, second, fraction)))


def log2(x: Raw) -> Raw:
    return _in_base(x, LN2)


def log10(x: Raw) -> Raw:
    return _in_base(x, LN10)


def log1p(x: Raw) -> Raw:
    total = 1 + x
    k, m = _reduce_normal(total)
    lost = x - (total - 1)  # zero for a huge x, for which 2^-k would be out of range
    f = fma(lost, power_of_two(-k.at_most(64)), m - 1)
    result = fma(k.resize(32).cast("sitofp", x.element), float(LN2), fma(_curve(f), f, f))
    return _with_special_values(total, copysign(result, x))


def _log_of_double_if(huge: Raw, x: Raw, otherwise_log1p_of: Raw) -> Raw:
    result = log1p(where(huge, x, otherwise_log1p_of))
    return where(huge, result + float(LN2), result)


def asinh(x: Raw) -> Raw:
    size = abs(x)
    excess = fma(size, size / (1 + fma(size, size, 1).intrinsic("sqrt")), size)
    return copysign(_log_of_double_if(size > 2.0**x.format.mantissa, size, excess), x)


def acosh(x: Raw) -> Raw:
    t = x - 1
    excess = t + fma(t, t, t + t).intrinsic("sqrt")
    return where(x < 1, math.nan, _log_of_double_if(x > 2.0**x.format.mantissa, x, excess))


def atanh(x: Raw) -> Raw:
    size = abs(x)
    return where(size > 1, math.nan, copysign(0.5 * log1p((size + size) / (1 - size)), x))


def cbrt(x: Raw) -> Raw:
    size = abs(x)
    root = exp2(log2(size) * (1 / 3))
    root = fma(size / (root * root) - root, 1 / 3, root)  # a Newton step
    return where((size > 0) & (size < math.inf), copysign(root, x), x)


def _precise_log(x: Raw) -> Pair:
    """log(x) for a positive finite x, with a dozen bits to spare: log(m) = 2 atanh((m - 1) / (m + 1))."""
    count, m = _reduce(x)
    f, total = m - 1, pairs.ordered_sum(x.like(1), m)
    inverse = plain_reciprocal(total.high)
    high = f * inverse
    s = pairs.ordered_sum(high, fma(-high, total.low, fma(-high, total.high, f)) * inverse)
    square = pairs.multiply(s, s)
    first, second = pairs.split(Fraction(2, 3), x.format)
    series = pairs.ordered_sum(x.like(first), fma(polynomial(square.high, coefficients.ATANH), square.high, second))
    result = pairs.add(Pair(2 * s.high, 2 * s.low), pairs.multiply(pairs.multiply(square, s), series))
    return pairs.ordered_sum(*pairs.add(pairs.scale(count, LN2), result))


def powf(x: Raw, y: Raw) -> Raw:
    size = abs(x)
    high, low = _precise_log(size)
    high = _with_special_values(size, high)
    product = high * y
    low = fma(low, y, fma(high, y, -product))
    result = exp_of_sum(product, where(abs(product) < 1024, low, 0))
    whole = y.equals(y.intrinsic("trunc"))
    half = y * 0.5
    odd = whole & half.differs(half.intrinsic("trunc"))
    result = where(y.equals(0) | x.equals(1) | x.equals(-1) & whole, 1, result)
    result = where(odd, copysign(result, x), result)
    return where((x < 0) & (size < math.inf) & ~whole, math.nan, result)
