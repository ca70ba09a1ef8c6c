"""Reciprocals, roots, quotients and remainders of float32 and float64 values.

The hardware's float32 approximations flush subnormals, so these scale by a power of two around them.
"""

from __future__ import annotations

import math
from fractions import Fraction

from flydsl.dsl import trace
from flydsl.dsl.math.formats import FLOAT32
from flydsl.dsl.math.raw import Raw, copysign, fma, repeat, where

# Shrinks a reciprocal by more than the hardware's error, so that what it lacks is never zero or of the other sign.
_SHRINK = 1 - 2.0**-21


def _is_fast(x: Raw) -> bool:
    """Float64, and a jit function's own code on the host, use the correctly rounded operations."""
    return x.width == 32 and trace.current().is_kernel


def plain_reciprocal(x: Raw) -> Raw:
    """For an operand and a result that are not subnormal."""
    return x.hardware("rcp") if _is_fast(x) else 1 / x


def reciprocal(x: Raw) -> Raw:
    if not _is_fast(x):
        return 1 / x
    # 2^64 below 2 and 2^-64 from there on, which is one logic instruction on the exponent's top bit.
    scale = ((x.bits & 0x4000_0000) ^ 0x5F80_0000).as_float
    return (x * scale).hardware("rcp") * scale


def _root(x: Raw, instruction: str, undo: float) -> Raw:
    tiny = x < FLOAT32.smallest_normal
    root = where(tiny, x * 2.0**24, x).hardware(instruction)
    return where(tiny, root * undo, root)


def sqrt(x: Raw) -> Raw:
    return _root(x, "sqrt", 2.0**-12) if _is_fast(x) else x.intrinsic("sqrt")


def rsqrt(x: Raw) -> Raw:
    return _root(x, "rsqrt", 2.0**12) if _is_fast(x) else 1 / x.intrinsic("sqrt")


def quotient(a: Raw, b: Raw, is_short: bool = False) -> Raw:
    """Multiplies by 1/b held in two floats of the same sign, so that infinities and zeros need no special case.

    `b` may be a scalar when `a` is a vector; each element then costs two multiplications and an FMA.
    A quotient of two bfloat16 values, which `is_short`, is too far from any tie for the first float to misround it.
    """
    if not _is_fast(b):
        return a / b
    # About b^(-1/4): enough to keep both parts normal, and too little to push `a` out of range when a/b is in it.
    scale = (0x4F00_0000 - (b.bits >> 2 & 0x1F80_0000)).as_float
    divisor = b * scale
    estimate = divisor.hardware("rcp")
    if is_short:
        return a * scale * estimate
    high = estimate * _SHRINK
    low = fma(-divisor, high, 1).at_most(1) * estimate  # the FMA is NaN for a zero or infinite divisor
    dividend = a * scale
    return fma(dividend, high, dividend * low)


def quotient_by_constant(a: Raw, b: float) -> Raw:
    if not _is_fast(a) or not 2.0**-100 < abs(b) < 2.0**100:
        return a / b
    if abs(math.frexp(b)[0]) == 0.5:
        return a * (1 / b)
    high = FLOAT32.round(_SHRINK / b)
    return fma(a, high, a * float(1 / Fraction(b) - Fraction(high)))


def fmod(a: Raw, b: Raw) -> Raw:
    """Long division, a mantissa's worth of bits a step. Every step is exact."""
    format = a.format
    size, divisor = abs(a), abs(b)
    valid = (size < math.inf) & (divisor > 0)
    reducible = valid & (size >= divisor)
    divisor = where(reducible, divisor, 1)
    normal = where(divisor < format.smallest_normal, divisor * 2.0**format.mantissa, divisor)
    fraction = (normal.bits & format.mantissa_mask | (format.bias - format.mantissa + 2) << format.mantissa).as_float

    def step(rest: Raw) -> list[Raw]:
        multiple = (fraction * (rest.bits & format.exponent_mask).as_float).at_least(divisor)
        rest = fma(-(rest / multiple).intrinsic("trunc"), multiple, rest)
        return [where(rest < 0, rest + multiple, rest)]  # the division may have rounded up to an integer

    (rest,) = repeat([where(reducible, size, 0)], lambda rest: rest >= divisor, step)
    return where(valid, copysign(where(reducible, rest, size), a), math.nan)
