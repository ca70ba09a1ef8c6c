"""Conversions between every pair of scalar types, on scalars, vectors and Python numbers.

Each rounds at most once. Where the way leads through another float, that step rounds to odd: it truncates, and sets
the last bit if anything was lost, which leaves the final rounding everything that it needs.
"""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

from flydsl.dsl import trace
from flydsl.dsl.fastmath import RoundingMode
from flydsl.dsl.math import small_floats
from flydsl.dsl.math.formats import BFLOAT16, FLOAT32, FLOAT64, FORMATS, Format
from flydsl.dsl.math.raw import NATIVE, Raw, from_elements, has, power_of_two, round_away, where
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir

    from flydsl.dsl.numeric import Number, Numeric

_FLOAT32 = struct.Struct("f")
_ELEMENTS = {format: element for element, format in NATIVE.items()}
_TO_INTEGRAL = {
    RoundingMode.downward: "floor",
    RoundingMode.upward: "ceil",
    RoundingMode.toward_zero: "trunc",
}


def convert(value: ir.Value, source: type[Numeric], dest: type[Numeric], rounding_mode: Any = None) -> ir.Value:
    """`value` is a scalar or a vector of `source`. `rounding_mode` applies from float to float."""
    mode, x = _as_rounding_mode(rounding_mode), Raw.of(value)
    if source.is_float:
        x = widen(x, FORMATS[source.numpy_name])
    if dest.width == 1:
        return x.differs(0).value
    if not dest.is_float:
        return (_saturate(x, dest) if source.is_float else x.resize(dest.width, source.signed)).value
    format = FORMATS[dest.numpy_name]
    if not source.is_float and source.width == 8 and format.bits == 16:
        return _from_bytes(x, source.signed, format).value
    if not source.is_float:
        x = _from_integer(x, source.signed, format)
    elif mode is not RoundingMode.to_nearest_even and format.mantissa < x.format.mantissa:
        x = _round_to_grid(x, format, mode)
    return narrow(x, format).value


def convert_static(number: Number, dest: type[Numeric]) -> Number:
    """What `convert` gives for a Python number."""
    if dest.is_float:
        format = FORMATS[dest.numpy_name]
        if type(number) is float:
            if format is FLOAT64:
                return number
            if format is FLOAT32 and abs(number) <= FLOAT32.largest:
                return _FLOAT32.unpack(_FLOAT32.pack(number))[0]
        return format.round(number)
    if dest.width == 1:
        return bool(number)
    low, high = _limits(dest)
    if isinstance(number, float):
        return 0 if math.isnan(number) else int(min(max(number, low), high))
    return (number - low) % (1 << dest.width) + low


def _as_rounding_mode(mode: Any) -> RoundingMode:
    if mode is None or isinstance(mode, RoundingMode):
        return mode or RoundingMode.to_nearest_even
    if isinstance(mode, str) and mode in RoundingMode.__members__:
        return RoundingMode[mode]
    raise ArgumentError(f"rounding_mode: {mode!r} is not a RoundingMode: {', '.join(RoundingMode.__members__)}")


def _limits(dtype: type[Numeric]) -> tuple[int, int]:
    low = -(1 << dtype.width - 1) if dtype.signed else 0
    return low, low + (1 << dtype.width) - 1


def widen(x: Raw, format: Format) -> Raw:
    """Any float as a float32, exactly; a float64 stays one."""
    if format not in _ELEMENTS:
        return small_floats.decode(x, format)
    if format is BFLOAT16 and x.count is not None and x.count % 2 == 0:
        # One instruction an element, where unpacking the halves first would take two.
        words = x.reshape("i32", x.count // 2)
        pairs = zip((words << 16).as_float.elements(), (words & 0xFFFF_0000).as_float.elements(), strict=True)
        return from_elements([element for pair in pairs for element in pair])
    return x if format is FLOAT64 else x.cast("extf", "f32")


def narrow(x: Raw, format: Format) -> Raw:
    """A float32 or float64 as any float, rounded to nearest even."""
    if format is FLOAT64:
        return x.cast("extf", "f64")
    if x.width == 64 and format is not FLOAT32:
        nearest = x.cast("truncf", "f32")
        back = nearest.cast("extf", "f64")
        x = (nearest.bits - (abs(back) > abs(x)).resize(32) | back.differs(x).resize(32)).as_float
    if format.bits == 16 and has("fence"):
        x = x.hardware("fence")
    return x.cast("truncf", _ELEMENTS[format]) if format in _ELEMENTS else small_floats.encode(x, format)


def _round_to_grid(x: Raw, format: Format, mode: RoundingMode) -> Raw:
    """Rounds to a multiple of the format's step, so that narrowing has nothing left to round."""
    binade = (x.bits & x.format.exponent_mask).as_float.at_least(format.smallest_normal)
    step = binade * 2.0**-format.mantissa
    steps = x / step
    steps = round_away(steps) if mode is RoundingMode.to_nearest_away else steps.intrinsic(_TO_INTEGRAL[mode])
    rounded = steps * step
    if mode in (RoundingMode.downward, RoundingMode.toward_zero):
        rounded = rounded.at_most(format.largest)
    if mode in (RoundingMode.upward, RoundingMode.toward_zero):
        rounded = rounded.at_least(-format.largest)
    if format.specials == "power":  # there is no zero to round down to
        rounded = where(x > 0, rounded.at_least(format.smallest_normal), x)
    return where(abs(x) < math.inf, rounded, x)


def _fold_low_bits(x: Raw, signed: bool, precision: int) -> Raw:
    """Rounds an integer that has more than `precision` bits to odd, so that it has no more."""
    mask = (1 << x.width - precision) - 1
    outside = (x + (1 << precision) >> precision + 1) if signed else x >> precision
    return where(outside.equals(0), x, (x | (x & mask) + mask) & ~mask)


def _from_integer(x: Raw, signed: bool, format: Format) -> Raw:
    """A float32 or float64 that narrows to `format` as the integer itself would."""
    operation = "sitofp" if signed else "uitofp"
    if x.width > 64:
        return _from_wide_integer(x, signed, format)
    x = x.resize(max(x.width, 32), signed)
    if format is FLOAT64:
        return x.cast(operation, "f64")
    # Float32 rounds only from 2^24 on, where most narrower formats have overflowed.
    if format is FLOAT32 or format.largest < 2**24:
        return x.cast(operation, "f32")
    wide = FLOAT32 if x.width == 32 else FLOAT64
    return _fold_low_bits(x, signed, wide.mantissa + 1).cast(operation, _ELEMENTS[wide])


def _from_bytes(x: Raw, signed: bool, format: Format) -> Raw:
    """Every byte is a 16-bit float exactly, so there is nothing to round. Quantised weights pass through here."""
    element = _ELEMENTS[format]
    if x.count is None or x.count % 4 or not has("permute_bytes"):
        wide = _from_integer(x, signed, format)
        return (wide.bits >> 16).resize(16).cast("bitcast", element) if format is BFLOAT16 else narrow(wide, format)

    # NVIDIA converts integers slowly. Instead, two bytes at a time become the last bits of a float's mantissa.
    def floats(pairs: Raw) -> Raw:
        return pairs.reshape(element, 2 * (pairs.count or 1))

    def spread(words: Raw) -> Raw:
        filler = words.elements()[0].like(0x64 if format.mantissa > 8 else 0x43).value  # the top of 1024, or of 128
        calls = ((w.value, filler, w.like(picks).value) for w in words.elements() for picks in (0x4140, 0x4342))
        return from_elements([Raw.of(trace.instruction("permute_bytes", *call)[0]) for call in calls])

    words = x.reshape("i32", x.count // 4)
    if format is not BFLOAT16:
        return floats(spread(words ^ 0x8080_8080 if signed else words)) - (1152 if signed else 1024)
    # Only seven bits fit. The eighth falls on the exponent, where it turns 128 into 256.
    pairs = spread(words if signed else words ^ 0x8080_8080)
    difference = floats(pairs & 0xFF7F_FF7F) - floats(pairs & 0xFF80_FF80)
    return difference if signed else difference + 128


def _from_wide_integer(x: Raw, signed: bool, format: Format) -> Raw:
    """The leading 64 bits, rounded to odd, and then scaled: no target converts 128 bits."""
    size = where(x < 0, -x, x) if signed else x
    shift = 64 - (size >> 64).resize(64).flagged_intrinsic("ctlz")
    leading = size >> shift.resize(128)
    leading = leading.resize(64) | (leading << shift.resize(128)).differs(size).resize(64)
    value = _from_integer(leading, False, format)
    value = value * power_of_two(shift.resize(value.width))
    return where(x < 0, -value, value) if signed else value


def _saturate(x: Raw, dest: type[Numeric]) -> Raw:
    """Truncates toward zero. What is out of range gives the nearest limit, and NaN gives 0."""
    if x.width == 32 and has(f"saturate_{dest.numpy_name}"):
        return x.hardware(f"saturate_{dest.numpy_name}").resize(dest.width)
    low, high = _limits(dest)
    inside = x.at_least(low)  # which also replaces NaN
    if dest.width < 32:
        result = inside.at_most(high).cast("fptosi", "i32")
    else:
        if dest.width > 64:
            result = _to_wide_integer(inside)
        else:
            result = inside.cast("fptosi" if dest.signed else "fptoui", f"i{dest.width}")
        result = where(x >= x.format.round(high + 1), high, result)
    return (where(x.is_nan, 0, result) if dest.signed else result).resize(dest.width)


def _to_wide_integer(x: Raw) -> Raw:
    size = abs(x)
    upper = (size * 2.0**-64).intrinsic("trunc")
    halves = [half.cast("fptoui", "i64").resize(128) for half in (upper, size - upper * 2.0**64)]
    whole = halves[0] << 64 | halves[1]
    return where(x < 0, -whole, whole)
