"""Arithmetic that has no operator. Each function takes any mix of numbers, scalars and vectors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from flydsl.dsl import arithmetic
from flydsl.dsl.fastmath import fastmath as fastmath_context
from flydsl.dsl.numeric import integer_type
from flydsl.dsl.operations import provide
from flydsl.dsl.promotion import arithmetic_type
from flydsl.errors import ArgumentError


def _flat(operands: Any) -> Iterator[Any]:
    for operand in operands:
        if isinstance(operand, list | tuple):
            yield from _flat(operand)
        else:
            yield operand


def _extreme(name: str, operands: Any, fastmath: Any) -> Any:
    flat = list(_flat(operands))
    if not flat:
        raise ArgumentError(f"operands: {name} needs at least one")
    dtype = arithmetic.common_type(*flat)
    with fastmath_context(fastmath):
        return functools.reduce(functools.partial(arithmetic.binary, name), (arithmetic.cast(x, dtype) for x in flat))


def max(*operands: Any, fastmath: Any = None) -> Any:
    """The largest operand, or NaN if any is NaN. Operands may be nested in lists."""
    return _extreme("max", operands, fastmath)


def min(*operands: Any, fastmath: Any = None) -> Any:
    """The smallest operand, or NaN if any is NaN. Operands may be nested in lists."""
    return _extreme("min", operands, fastmath)


def require_kind(function: str, is_float: bool, *operands: Any) -> Any:
    dtype = arithmetic_type(arithmetic.common_type(*operands))
    if dtype.is_float != is_float:
        raise ArgumentError(f"{function} takes {'floats' if is_float else 'integers'}, not {dtype}")
    return dtype


def float_binary(function: str, name: str, a: Any, b: Any, fastmath: Any) -> Any:
    require_kind(function, True, a, b)
    with fastmath_context(fastmath):
        return arithmetic.binary(name, a, b)


@provide
def maximumf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return float_binary("maximumf", "max", a, b, fastmath)


@provide
def minimumf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return float_binary("minimumf", "min", a, b, fastmath)


def maxnumf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    """The larger operand, ignoring one that is NaN."""
    return float_binary("maxnumf", "maxnum", a, b, fastmath)


def minnumf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    """The smaller operand, ignoring one that is NaN."""
    return float_binary("minnumf", "minnum", a, b, fastmath)


@provide
def addf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return float_binary("addf", "add", a, b, fastmath)


def truncdiv(lhs: Any, rhs: Any) -> Any:
    """The quotient rounded toward zero, as in C."""
    return arithmetic.binary("truncdiv", lhs, rhs)


def truncrem(lhs: Any, rhs: Any) -> Any:
    """The remainder with the dividend's sign, as in C."""
    return arithmetic.binary("truncrem", lhs, rhs)


def ceildiv(lhs: Any, rhs: Any) -> Any:
    """The quotient rounded up. Unlike (lhs + rhs - 1) // rhs, it cannot overflow."""
    dtype = require_kind("ceildiv", False, lhs, rhs)
    lhs, rhs = arithmetic.cast(lhs, dtype), arithmetic.cast(rhs, dtype)
    return lhs // rhs + (lhs % rhs != dtype(0)).to(dtype)


def reinterpreted(value: Any, dtype: Any, signed: bool) -> Any:
    return arithmetic.cast(value, dtype).to(integer_type(dtype.width, signed))


@provide
def shrui(value: Any, amount: Any, *, is_exact: bool | None = None) -> Any:
    """Shifts zeros in from the left, whatever the sign of `value`, and keeps its type. `is_exact` changes nothing."""
    require_kind("shrui", False, value, amount)
    dtype = arithmetic_type(arithmetic.type_of(value))
    bits = reinterpreted(value, dtype, False)
    return (bits >> reinterpreted(amount, arithmetic_type(arithmetic.type_of(amount)), False)).to(dtype)
