"""Circular functions and their inverses, for float32 and float64, accurate for arguments of any size."""

from __future__ import annotations

import math

from flydsl.dsl.math import coefficients, pairs
from flydsl.dsl.math.division import plain_reciprocal
from flydsl.dsl.math.exponential import nearest_integer
from flydsl.dsl.math.pairs import HALF_PI, Pair
from flydsl.dsl.math.raw import Raw, copysign, fma, odd_polynomial, patch, polynomial, where


def _high_product(a: Raw, b: Raw) -> Raw:
    """The upper word of an unsigned product."""
    if a.width == 32:
        return (a.resize(64) * b.resize(64) >> 32).resize(32)
    mask = 0xFFFF_FFFF
    a_low, a_high, b_low, b_high = a & mask, a >> 32, b & mask, b >> 32
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & mask) >> 32)


def _window_of_two_over_pi(start: Raw, last_start: int) -> list[Raw]:
    """Three words of 2/pi from bit `start`, counting from one word before the binary point."""
    width = start.width
    index, shift = start >> width.bit_length() - 1, start & width - 1
    table = [coefficients.TWO_OVER_PI >> 1280 - width * position for position in range(last_start // width + 4)]
    words = [start.like(word) for word in table[:4]]
    for position in range(1, len(table) - 3):
        found = index.equals(position)
        words = [where(found, table[position + offset], word) for offset, word in enumerate(words)]
    return [words[i] << shift | words[i + 1] >> 1 >> (width - 1 - shift) for i in range(3)]


def _reduce_huge(size: Raw) -> tuple[Raw, Raw]:
    """Payne and Hanek's method: multiply in fixed point by only those bits of 2/pi that matter modulo 4."""
    format, width = size.format, size.width
    offset = width - 2 - format.bias - format.mantissa
    start = ((size.bits >> format.mantissa) + offset).at_least(0)
    first, second, third = _window_of_two_over_pi(start, 2 * format.bias + offset)
    significand = size.bits & format.mantissa_mask | 1 << format.mantissa
    carried = _high_product(significand, third)
    lower = significand * second + carried
    carry = (lower ^ format.sign_mask) < (carried ^ format.sign_mask)
    upper = significand * first + _high_product(significand, second) + carry.resize(width)
    quadrant = upper + (1 << width - 3) >> width - 2
    upper = upper - (quadrant << width - 2)

    # The signed fraction of a quadrant, in four pieces that each convert exactly.
    half = width // 2
    pieces = [upper.shift_signed(half), upper & (1 << half) - 1, lower >> half, lower & (1 << half) - 1]
    terms = [piece.cast("sitofp", size.element) * 2.0 ** (2 - half * (k + 1)) for k, piece in enumerate(pieces)]
    fraction = pairs.ordered_sum(terms[0], terms[1])
    for term in terms[2:]:
        fraction = pairs.add(fraction, Pair(term, term.like(0)))
    high, low = pairs.multiply(fraction, Pair(*map(size.like, pairs.split(HALF_PI, format))))
    return quadrant, high + low


def _reduce(size: Raw) -> list[Raw]:
    """The quadrant q (modulo 4) and the angle r, at most about pi/4, with size = q pi/2 + r."""
    count, quadrant = nearest_integer(size, 2 / math.pi)
    first, second, third = pairs.split(HALF_PI, size.format, 3)
    rest = fma(count, -third, fma(count, -second, fma(count, -first, size)))  # exact for as long as it cancels
    huge = (size > (2.0**15 if size.width == 32 else 2.0**40)) & (size < math.inf)
    return patch(huge, (quadrant, rest), lambda: _reduce_huge(size))


def _negate_if(condition: Raw, x: Raw) -> Raw:
    return where(condition, -x, x)


def sincos(x: Raw) -> tuple[Raw, Raw]:
    quadrant, rest = _reduce(abs(x))
    square = rest * rest
    sine, cosine = odd_polynomial(rest, coefficients.SIN), fma(polynomial(square, coefficients.COS), square, 1)
    swapped = (quadrant & 1).differs(0)
    return (
        _negate_if((quadrant & 2).differs(0) ^ x.is_negative, where(swapped, cosine, sine)),
        _negate_if((quadrant + 1 & 2).differs(0), where(swapped, sine, cosine)),
    )


def tan(x: Raw) -> Raw:
    quadrant, rest = _reduce(abs(x))
    tangent = odd_polynomial(rest, coefficients.TAN)
    inverse = plain_reciprocal(tangent)
    inverse = fma(fma(-tangent, inverse, 1), inverse, inverse)
    return _negate_if(x.is_negative, where((quadrant & 1).differs(0), -inverse, tangent))


def _quarter_turns_minus(turns: int, angle: Raw) -> Raw:
    first, second = pairs.split(turns * HALF_PI, angle.format)
    return first - (angle - second)


def _small_asin(size: Raw) -> tuple[Raw, Raw]:
    """Whether `size` is over a half; and then acos(size) / 2, or else asin(size)."""
    large = size > 0.5
    return large, odd_polynomial(where(large, fma(size, -0.5, 0.5).intrinsic("sqrt"), size), coefficients.ASIN)


def asin(x: Raw) -> Raw:
    large, angle = _small_asin(abs(x))
    return copysign(where(large, _quarter_turns_minus(1, 2 * angle), angle), x)


def acos(x: Raw) -> Raw:
    large, angle = _small_asin(abs(x))
    outer = where(x < 0, _quarter_turns_minus(2, 2 * angle), 2 * angle)
    return where(large, outer, _quarter_turns_minus(1, copysign(angle, x)))


def atan(x: Raw) -> Raw:
    size = abs(x)
    steep = size > 1
    angle = odd_polynomial(where(steep, plain_reciprocal(size), size), coefficients.ATAN)
    return copysign(where(steep, _quarter_turns_minus(1, angle), angle), x)


def atan2(y: Raw, x: Raw) -> Raw:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    slope = where(rise.equals(run), rise.differs(0).cast("uitofp", x.element), slope)  # 0/0 and inf/inf
    angle = odd_polynomial(slope, coefficients.ATAN)
    angle = where(steep, _quarter_turns_minus(1, angle), angle)
    return copysign(where(x.is_negative, _quarter_turns_minus(2, angle), angle), y)
