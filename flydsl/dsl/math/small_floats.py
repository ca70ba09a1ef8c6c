"""Float32 to and from the formats of 8 bits and fewer, which registers hold as integers."""

from __future__ import annotations

import math

from flydsl.dsl import trace
from flydsl.dsl.math.formats import FLOAT32, Format
from flydsl.dsl.math.raw import Raw, from_elements, has, where


def _padded(elements: list[Raw]) -> list[Raw]:
    return elements + [elements[0].like(0)] * (-len(elements) % 4)


def _first(x: Raw, like: Raw) -> Raw:
    return x if x.count == like.count else like.gather(x.elements())


def encode(x: Raw, format: Format) -> Raw:
    if not has(f"pack_{format.name}"):
        code = _encode_power(x) if format.specials == "power" else _encode(x, format)
        return code.resize(format.bits)
    values = [element.value for element in _padded(x.elements())]
    words = [Raw.of(trace.instruction(f"pack_{format.name}", *values[i : i + 4])[0]) for i in range(0, len(values), 4)]
    return _first(from_elements(words).reshape("i8", len(values)), x)


def _encode_power(x: Raw) -> Raw:
    """Ties go up, as the significand is always odd."""
    code = where(x < 1.5 * 2.0**-127, 0, x.bits + (1 << 22) >> 23)
    return where(x > 0, code.at_most(0xFF), 0xFF)


def _encode(x: Raw, format: Format) -> Raw:
    size, dropped = abs(x), FLOAT32.mantissa - format.mantissa
    rebias = (FLOAT32.bias - format.bias) << FLOAT32.mantissa
    normal = size.bits + ((1 << dropped - 1) - 1 - rebias) + (size.bits >> dropped & 1) >> dropped
    # Adding a number whose last place is the format's smallest step leaves the rounded count of steps in the low bits.
    magic = size.like(format.smallest_normal * 2.0**dropped)
    code = where(size < format.smallest_normal, (size + magic).bits - magic.bits, normal)
    code = code.at_most(format.largest_code + (format.specials != "finite"))
    sign = x.bits >> 32 - format.bits & format.sign_mask
    if format.specials == "ieee":
        code = where(x.is_nan, format.exponent_mask | 1 << format.mantissa - 1, code)
    if format.specials == "finite":
        return where(x.is_nan, sign ^ format.sign_mask, code | sign)
    return where(code.equals(0), 0, code | sign) if format.specials == "fnuz" else code | sign


def decode(x: Raw, format: Format) -> Raw:
    if not has(f"unpack_{format.name}"):
        return _decode(x.resize(32), format)
    count = x.count or 1
    whole = from_elements(_padded(x.elements())) if count % 4 else x
    words = whole.reshape("i32", math.ceil(count / 4)).elements()
    values = [value for word in words for value in trace.instruction(f"unpack_{format.name}", word.value)]
    return x.gather([Raw(value, "f32", None) for value in values])


def _decode(code: Raw, format: Format) -> Raw:
    if format.specials == "power":
        return where(code.equals(0xFF), math.nan, (code << 23).at_least(1 << 22).as_float)
    if format.name == "float8_e5m2":  # the upper half of a float16
        return (code << 8).resize(16).as_float.cast("extf", "f32")
    # With the fields in float32's places, only the bias is wrong, for subnormals too.
    fields = (code << 32 - format.bits).shift_signed(FLOAT32.exponent - format.exponent)
    fields = fields & (FLOAT32.sign_mask | (1 << FLOAT32.mantissa + format.exponent) - 1)
    value = fields.as_float * 2.0 ** (FLOAT32.bias - format.bias)
    if format.specials == "ieee":
        special = where((code & format.mantissa_mask).equals(0), value * math.inf, math.nan)
        return where(abs(value) > format.largest, special, value)
    if format.specials == "fn":
        return where(abs(value) > format.largest, math.nan, value)
    return where(code.equals(format.sign_mask), math.nan, value) if format.specials == "fnuz" else value
