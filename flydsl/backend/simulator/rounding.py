"""Floating-point operations that NumPy would round twice.

The tool is rounding to odd: a wide result whose last bit is set when it is inexact rounds to any format at least two
bits narrower just as the exact result would.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from flydsl.backend.simulator.values import BFLOAT16
from flydsl.isa.meaning import Array

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_DROPPED_BITS = np.finfo(np.float64).nmant - np.finfo(np.float32).nmant


def _to_odd(nearest: Array, error: Array) -> Array:
    """`error` has the sign of the exact result minus `nearest`."""
    bits = nearest.view(f"i{nearest.dtype.itemsize}")
    inexact = (error > 0) | (error < 0)
    rounded_away = inexact & (np.signbit(error) != np.signbit(nearest))
    return ((bits - rounded_away) | inexact).view(nearest.dtype)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def narrow(value: Array, dtype: np.dtype[Any]) -> Array:
    """Converts a float, rounding once."""
    if dtype == BFLOAT16 and value.dtype == np.float64:
        single = value.astype(np.float32)
        value = _to_odd(single, value - single)
    elif BFLOAT16 in (dtype, value.dtype):
        value = value.astype(np.float32, copy=False)
    return value.astype(dtype)


def integer_to_float(value: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.itemsize >= 4:
        return value.astype(dtype)
    if value.dtype.itemsize == 8:
        low = value & 0x7FF
        sticky = (value - low) | (low != 0).astype(value.dtype) << 11
        value = np.where(np.abs(value.astype(np.float64)) >= 2.0**53, sticky, value)
    return narrow(value.astype(np.float64), dtype)


def float_to_integer(value: Array, dtype: np.dtype[Any]) -> Array:
    """Truncates and saturates, with NaN giving zero, as both vendors' instructions do."""
    limits = np.iinfo(dtype)
    wide = value.astype(np.float64)
    inside = np.where(wide > limits.min, wide, np.where(np.isnan(wide), 0, float(limits.min))).astype(dtype)
    return np.where(wide >= float(limits.max), dtype.type(limits.max), inside)


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return _fma_double(a, b, c)
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)  # the product is exact
    total = product + addend
    if a.dtype != np.float32 or total.ndim == 0:
        return narrow(_to_odd(*_two_sum(product, addend)), a.dtype)
    # Rounding twice is harmless unless the first lands on a tie of the second, or the result is subnormal.
    result = total.astype(np.float32, order="C")
    doubtful = total.view(np.uint64).astype(np.uint32) << (32 - _DROPPED_BITS) == 1 << 31
    if (small := np.abs(result) <= _SMALLEST_NORMAL).any():
        doubtful |= small & (total != 0)
    if len(places := np.flatnonzero(doubtful)):
        terms = (x if x.shape == total.shape else np.broadcast_to(x, total.shape) for x in (product, addend))
        result.flat[places] = _to_odd(*_two_sum(*(term.flat[places] for term in terms)))
    return result


def _halves(value: Array) -> tuple[Array, Array]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _fma_double(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation, with exact fractions where its steps could overflow or underflow."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = _two_sum(c, product)
    result = total + _to_odd(*_two_sum(total_error, product_error))

    finite_factors = np.isfinite(a) & np.isfinite(b)
    ordinary = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.where(ordinary, result, np.where(finite_factors & np.isinf(c), c, product + c))
    extreme = ordinary & ~(np.isfinite(result) & (np.abs(product) > 2.0**-900))
    for index in map(tuple, np.argwhere(extreme)):
        exact = Fraction(float(a[index])) * Fraction(float(b[index])) + Fraction(float(c[index]))
        try:
            result[index] = float(exact)
        except OverflowError:
            result[index] = math.inf if exact > 0 else -math.inf
    return result
