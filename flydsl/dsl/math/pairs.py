"""Numbers held as the sum of two floats, for the few steps that need twice the precision."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from flydsl.dsl.math.coefficients import TWO_OVER_PI
from flydsl.dsl.math.formats import Format
from flydsl.dsl.math.raw import Raw, fma

HALF_PI = Fraction(1 << 1280, TWO_OVER_PI)
LN2 = sum((Fraction(2, k * 3**k) for k in range(1, 81, 2)), Fraction())  # 2 atanh(1/3)
LN10 = 3 * LN2 + sum((Fraction(2, k * 9**k) for k in range(1, 41, 2)), Fraction())  # 10 = 8 (1 + 1/9) / (1 - 1/9)


def split(constant: Fraction, format: Format, parts: int = 2) -> list[float]:
    """Floats, largest first, whose sum is as close to `constant` as it can be."""
    result = []
    for _ in range(parts):
        result.append(format.round(float(constant)))
        constant -= Fraction(result[-1])
    return result


class Pair(NamedTuple):
    high: Raw
    low: Raw


def ordered_sum(large: Raw, small: Raw) -> Pair:
    """Exact, when `large` is zero or has the larger exponent."""
    high = large + small
    return Pair(high, small - (high - large))


def add(large: Pair, small: Pair) -> Pair:
    high, low = ordered_sum(large.high, small.high)
    return Pair(high, low + (large.low + small.low))


def multiply(a: Pair, b: Pair) -> Pair:
    high = a.high * b.high
    return Pair(high, fma(a.high, b.low, fma(a.low, b.high, fma(a.high, b.high, -high))))


def scale(a: Raw, constant: Fraction) -> Pair:
    first, second = split(constant, a.format)
    high = a * first
    return Pair(high, fma(a, second, fma(a, first, -high)))
