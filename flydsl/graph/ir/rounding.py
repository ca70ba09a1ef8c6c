"""What a cast means, on NumPy arrays and on Python numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.graph.ir.core import Number

Array = np.ndarray[Any, Any]

# The significand bits of each float, the hidden one included.
PRECISION = {
    dtypes.float8_e4m3fn: 4,
    dtypes.float8_e4m3fnuz: 4,
    dtypes.float8_e5m2: 3,
    dtypes.float8_e5m2fnuz: 3,
    dtypes.bfloat16: 8,
    dtypes.float16: 11,
    dtypes.float32: 24,
    dtypes.float64: 53,
}


def is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def is_float8(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits == 8


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is carried out."""
    return dtypes.float32 if is_narrow(dtype) else dtype


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype or of bool."""
    if dtype.kind == "bool":
        return 0, 1
    if dtype.kind == "uint":
        return 0, (1 << dtype.bits) - 1
    return -(1 << (dtype.bits - 1)), (1 << (dtype.bits - 1)) - 1


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if narrow.is_float:
        return wide == narrow or (wide.is_float and wide.bits > narrow.bits)
    low, high = integer_range(narrow)
    if wide.is_float:
        return max(-low, high) <= 1 << PRECISION[wide]
    wide_low, wide_high = integer_range(wide)
    return wide_low <= low and high <= wide_high


def cast_array(array: Array, source: DType, dest: DType) -> Array:
    """Floats round to nearest even. Integers wrap. A float saturates as an integer, and NaN gives 0."""
    if source == dest:
        return array
    with np.errstate(all="ignore"):
        if is_narrow(source):
            array = array.astype(np.float32)
        if source.is_float and dest.is_integer:
            return _saturate(array.astype(np.float64), dest)
        if is_narrow(dest) and not source.is_float:
            array = _rounded_to_odd(array)
        if is_narrow(dest) and array.dtype == np.float64:
            array = _float32_rounded_to_odd(array)  # ml_dtypes 0.5 would go through the nearest float32
        return array.astype(dest.numpy)


def _rounded_to_odd(integers: Array) -> Array:
    """As float64, in such a way that rounding further gives what rounding once would."""
    nearest = integers.astype(np.float64)
    if integers.itemsize < 8:
        return nearest
    sticky = ((integers >> 11) | ((integers & 0x7FF) != 0)).astype(np.float64) * 2048
    return np.where(np.abs(nearest) < 2.0**53, nearest, sticky)


def _float32_rounded_to_odd(array: Array) -> Array:
    nearest = array.astype(np.float32)
    bits = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(array))
    inexact = (nearest != array) & ~np.isnan(array)
    return np.asarray(bits | inexact, np.uint32).view(np.float32)


def _saturate(array: Array, dest: DType) -> Array:
    low, high = integer_range(dest)
    above, below = array >= float(high), array <= float(low)
    inside = np.where(above | below | np.isnan(array), 0.0, array).astype(dest.numpy)
    return np.where(above, dest.numpy.type(high), np.where(below, dest.numpy.type(low), inside))


def to_number(array: Array, dtype: DType) -> Number:
    """The only element of `array`."""
    element: Number = cast_array(array, dtype, widened(dtype)).item()
    return element


def round_number(number: Number, dtype: DType) -> Number:
    """`number` as `dtype` holds it."""
    if dtype.kind == "bool":
        return bool(number)
    if dtype.is_integer and isinstance(number, int):
        low, _ = integer_range(dtype)
        return (number - low) % (1 << dtype.bits) + low
    return to_number(cast_array(np.asarray(float(number)), dtypes.float64, dtype), dtype)
