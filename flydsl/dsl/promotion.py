"""The type in which mixed operands meet. Scalars and vectors share these rules."""

from __future__ import annotations

import functools

from flydsl.dsl.numeric import Boolean, Float32, Float64, Int32, Numeric
from flydsl.errors import TraceError


def arithmetic_type(dtype: type[Numeric]) -> type[Numeric]:
    """The type as which `dtype` takes part in arithmetic."""
    if dtype.is_storage_only:
        raise TraceError(f"{dtype} is a storage type with no arithmetic; convert it first, as in x.to(fx.Float32)")
    return Int32 if dtype is Boolean else dtype


@functools.cache
def promote(a: type[Numeric], b: type[Numeric]) -> type[Numeric]:
    """Equal types stay as they are, Boolean and the storage types included."""
    if a is b:
        return a
    a, b = arithmetic_type(a), arithmetic_type(b)
    if a.is_float and b.is_float:
        return Float32 if a.width == b.width else max(a, b, key=lambda dtype: dtype.width)
    if a.is_float or b.is_float:
        floating, integer = (a, b) if a.is_float else (b, a)
        return floating if integer.width <= floating.width else quotient_type(integer)
    return max(a, b, key=lambda dtype: (dtype.width, not dtype.signed))


def quotient_type(dtype: type[Numeric]) -> type[Numeric]:
    """The type of `/`."""
    if dtype.is_float:
        return dtype
    return Float32 if dtype.width <= 32 else Float64
