"""Arithmetic that has no operator. Each function takes any mix of numbers, scalars and vectors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from flydsl.dsl import arithmetic, float_ops, integer_ops
from flydsl.dsl.fastmath import fastmath as fastmath_context
from flydsl.dsl.numeric import Boolean, Index, as_numeric_type, integer_type
from flydsl.dsl.operand import Operand
from flydsl.dsl.promotion import arithmetic_type
from flydsl.dsl.typing import VectorAlias
from flydsl.dsl.vector import Vector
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


def _require(function: str, is_float: bool, *operands: Any) -> Any:
    dtype = arithmetic_type(arithmetic.common_type(*operands))
    if dtype.is_float != is_float:
        raise ArgumentError(f"{function} takes {'floats' if is_float else 'integers'}, not {dtype}")
    return dtype


def _float_binary(function: str, name: str, a: Any, b: Any, fastmath: Any) -> Any:
    _require(function, True, a, b)
    with fastmath_context(fastmath):
        return arithmetic.binary(name, a, b)


def maximumf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return _float_binary("maximumf", "max", a, b, fastmath)


def minimumf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return _float_binary("minimumf", "min", a, b, fastmath)


def maxnumf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    """The larger operand, ignoring one that is NaN."""
    return _float_binary("maxnumf", "maxnum", a, b, fastmath)


def minnumf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    """The smaller operand, ignoring one that is NaN."""
    return _float_binary("minnumf", "minnum", a, b, fastmath)


def addf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return _float_binary("addf", "add", a, b, fastmath)


def subf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return _float_binary("subf", "sub", a, b, fastmath)


def mulf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return _float_binary("mulf", "mul", a, b, fastmath)


def divf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return _float_binary("divf", "truediv", a, b, fastmath)


def truncdiv(lhs: Any, rhs: Any) -> Any:
    """The quotient rounded toward zero, as in C."""
    return arithmetic.binary("truncdiv", lhs, rhs)


def truncrem(lhs: Any, rhs: Any) -> Any:
    """The remainder with the dividend's sign, as in C."""
    return arithmetic.binary("truncrem", lhs, rhs)


def ceildiv(lhs: Any, rhs: Any) -> Any:
    """The quotient rounded up. Unlike (lhs + rhs - 1) // rhs, it cannot overflow."""
    dtype = _require("ceildiv", False, lhs, rhs)
    lhs, rhs = arithmetic.cast(lhs, dtype), arithmetic.cast(rhs, dtype)
    return lhs // rhs + (lhs % rhs != dtype(0)).to(dtype)


def _reinterpreted(value: Any, dtype: Any, signed: bool) -> Any:
    return arithmetic.cast(value, dtype).to(integer_type(dtype.width, signed))


def shrui(value: Any, amount: Any, *, is_exact: bool | None = None) -> Any:
    """Shifts zeros in from the left, whatever the sign of `value`, and keeps its type. `is_exact` changes nothing."""
    _require("shrui", False, value, amount)
    dtype = arithmetic_type(arithmetic.type_of(value))
    bits = _reinterpreted(value, dtype, False)
    return (bits >> _reinterpreted(amount, arithmetic_type(arithmetic.type_of(amount)), False)).to(dtype)


def _predicate(predicate: Any, names: tuple[str, ...]) -> str:
    """Accepts a name, MLIR's number for it, or a member of MLIR's enumeration."""
    if isinstance(predicate, int) and 0 <= predicate < len(names):
        return names[predicate]
    if str(predicate).lower() not in names:
        raise ArgumentError(f"predicate: {predicate!r} is not one of {', '.join(names)}")
    return str(predicate).lower()


def cmpi(predicate: Any, lhs: Any, rhs: Any) -> Any:
    """Compares integers with the signedness that `predicate` names, such as "slt" or "uge"."""
    name, dtype = _predicate(predicate, integer_ops.PREDICATES), _require("cmpi", False, lhs, rhs)
    signed = not name.startswith("u")
    return arithmetic.binary(name[-2:], _reinterpreted(lhs, dtype, signed), _reinterpreted(rhs, dtype, signed))


def cmpf(predicate: Any, lhs: Any, rhs: Any) -> Any:
    """Compares floats. On NaN an ordered predicate such as "olt" is false, and an unordered one such as "ult" true."""
    name = _predicate(predicate, float_ops.PREDICATES)
    a, b = arithmetic.unify(lhs, rhs, dtype=_require("cmpf", True, lhs, rhs))
    if not (a.is_static() and b.is_static()):
        return float_ops.compare_as(name, a, b)
    unordered = bool((a != a) | (b != b))
    special = {"false": False, "true": True, "ord": not unordered, "uno": unordered}
    if name in special or unordered:
        return Boolean(special.get(name, name.startswith("u")))
    return arithmetic.binary(name[1:], a, b)


def index_cast(target_type: Any, value: Any) -> Any:
    """Deprecated: use `value.to(target_type)`."""
    dtype = Index if isinstance(target_type, str) and target_type == "index" else as_numeric_type(target_type)
    _require("index_cast", False, value, dtype(0))
    return arithmetic.cast(value, dtype)


def constant_vector(element_value: Any, vector_type: Any) -> Vector:
    """Deprecated: use `Vector.filled`."""
    if isinstance(vector_type, VectorAlias):
        return vector_type(element_value)
    if not hasattr(vector_type, "element_type"):
        raise ArgumentError(f"vector_type: expected a type such as fx.T.f32x4, got {vector_type!r}")
    return Vector.filled(vector_type.shape, element_value, vector_type.element_type)


class _ArithValueMeta(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Operand)

    def __call__(cls, value: Any, signed: bool | None = None) -> Any:
        operand = arithmetic.as_operand(value, "value")
        if signed is None or operand.dtype.is_float:
            return operand
        return operand.to(integer_type(operand.dtype.width, signed))


class ArithValue(metaclass=_ArithValueMeta):
    """An older name for a value with operators. `ArithValue(x)` is an ordinary scalar or vector."""
