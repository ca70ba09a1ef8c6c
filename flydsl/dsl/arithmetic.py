"""Brings any mix of numbers, scalars and vectors to one type and shape, then folds or emits the operation."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flydsl.dsl import convert, float_ops, folding, integer_ops, trace
from flydsl.dsl.fastmath import flag_attributes
from flydsl.dsl.numeric import Boolean, Numeric, as_numeric, as_numeric_type, integer_type, literal_type
from flydsl.dsl.operand import Operand
from flydsl.dsl.operations import provide
from flydsl.dsl.promotion import arithmetic_type, promote, quotient_type
from flydsl.dsl.vector import Vector, broadcast, broadcast_together
from flydsl.errors import ArgumentError, TraceError

_LITERALS = (int, float, bool)
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_INTEGER_ONLY = {**_BITWISE, "lshift": "<<", "rshift": ">>"}


@provide
def is_operand(value: Any) -> bool:
    if type(value) in _LITERALS or isinstance(value, Operand):
        return True
    return isinstance(value, numbers.Real | np.generic) or trace.is_ir_value(value) or hasattr(value, "__fly_scalar__")


def as_operand(value: Any, argument: str = "operand") -> Any:
    """A scalar or a vector."""
    if isinstance(value, Operand):
        return value
    if trace.is_ir_value(value) and isinstance(value.type, trace.ir.VectorType):
        return Vector(value)
    return as_numeric(value, argument)


def type_of(value: Any) -> type[Numeric]:
    return literal_type(value) if type(value) in _LITERALS else as_operand(value).dtype


def common_type(*operands: Any) -> type[Numeric]:
    return functools.reduce(promote, map(type_of, operands))


@provide
def cast(value: Any, dtype: Any, rounding_mode: Any = None) -> Any:
    """Converts by value. A Python number goes straight to `dtype`, so Float64 sees all of its digits."""
    dest = as_numeric_type(dtype)
    if type(value) in _LITERALS:
        return dest(value)
    value = as_operand(value)
    source = value.dtype
    if rounding_mode is not None and not (source.is_float and dest.is_float):
        raise ArgumentError(f"rounding_mode: applies from one float type to another, not from {source} to {dest}")
    if source is dest:
        return value
    if value.is_static() and rounding_mode is None:
        return dest(value.value)
    return value.with_value(convert.convert(value.ir_value(), source, dest, rounding_mode), dest)


@provide
def with_sign(value: Any, signed: bool) -> Any:
    """An integer's bits as a signed or an unsigned one. A float stays as it is."""
    return value if value.dtype.is_float else cast(value, integer_type(value.dtype.width, signed))


def unify(*operands: Any, dtype: type[Numeric] | None = None) -> list[Any]:
    """Gives numbers, scalars and vectors one shape and one dtype: `dtype`, or else the promoted one."""
    dtype = dtype or common_type(*operands)
    return broadcast(*(cast(operand, dtype) for operand in operands))


def map_lanes(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function of scalars to each lane. With no vector among the operands it is just called."""
    shaped: Sequence[Any] = broadcast_together(operands)
    like = next((operand for operand in shaped if isinstance(operand, Vector)), None)
    if like is None:
        return function(*shaped)
    lanes = [function(*(x[i] if isinstance(x, Vector) else x for x in shaped)) for i in range(like.numel)]
    result = Vector.from_elements(lanes)
    return like.with_value(result.ir_value(), result.dtype)


@functools.cache
def _operating_type(name: str, a: type[Numeric], b: type[Numeric]) -> type[Numeric]:
    dtype = promote(a, b)
    if dtype.is_float and name in _INTEGER_ONLY:
        raise TraceError(f"{_INTEGER_ONLY[name]} takes integers, not {a} and {b}; bitcast a float to reach its bits")
    if dtype is Boolean and (name in _BITWISE or name in folding.COMPARISONS):
        return dtype
    dtype = arithmetic_type(dtype)
    return quotient_type(dtype) if name == "truediv" else dtype


@provide
def binary(name: str, a: Any, b: Any) -> Any:
    dtype = _operating_type(name, type_of(a), type_of(b))
    a, b = cast(a, dtype), cast(b, dtype)
    comparison = folding.COMPARISONS.get(name)
    if a.is_static() and b.is_static():
        if comparison:
            return Boolean(comparison(a.value, b.value))
        return dtype(folding.fold(name, dtype, a.value, b.value))
    if isinstance(a, Vector) or isinstance(b, Vector):
        # Static scalars stay as they are, for the shortcuts that depend on their values.
        a, b = broadcast_together((a, b)) if a.is_static() or b.is_static() else broadcast(a, b)
    family = float_ops if dtype.is_float else integer_ops
    return family.compare(name, a, b) if comparison else family.OPERATORS[name](a, b)


def truth(value: Any) -> Any:
    """Boolean: whether `value` is non-zero."""
    value = as_operand(value, "condition")
    return value if value.dtype is Boolean else value != value.dtype(0)


@provide
def where(condition: Any, true_value: Any, false_value: Any) -> Any:
    """`true_value` where `condition` is non-zero, else `false_value`. The two are promoted together."""
    condition = truth(condition)
    if isinstance(condition, Vector):
        dtype = common_type(true_value, false_value)
        condition, a, b = broadcast(condition, cast(true_value, dtype), cast(false_value, dtype))
    else:
        a, b = unify(true_value, false_value)
    if condition.is_static():
        return a if condition.value else b
    value = a.ir_value()
    return a.with_value(trace.op("arith.select", value.type, condition.ir_value(), value, b.ir_value()))


@provide
def negate(x: Any) -> Any:
    dtype = arithmetic_type(x.dtype)
    if not dtype.is_float:
        return dtype(0) - x
    if x.is_static():
        return dtype(-x.value)
    value = x.ir_value()
    return x.with_value(trace.op("arith.negf", value.type, value, **flag_attributes()))


@provide
def invert(x: Any) -> Any:
    if x.dtype.is_float:
        raise TraceError(f"~ takes an integer, not {x.dtype}; bitcast a float to reach its bits")
    return x ^ x.dtype(-1)


@provide
def absolute(x: Any) -> Any:
    dtype = arithmetic_type(x.dtype)
    if x.is_static():
        return dtype(abs(x.value))
    if dtype.is_float:
        value = x.ir_value()
        return x.with_value(trace.op("llvm.intr.fabs", value.type, value))
    return binary("max", x, -x) if dtype.signed else x
