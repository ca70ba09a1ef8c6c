"""Arithmetic under the names of MLIR's operations, and the older name for a value with operators."""

from __future__ import annotations

from typing import Any

from flydsl.dsl import arithmetic, float_ops, integer_ops, trace
from flydsl.dsl.arith import float_binary, reinterpreted, require_kind
from flydsl.dsl.math.raw import FLOAT_PREDICATES
from flydsl.dsl.numeric import Boolean, Index, as_numeric_type
from flydsl.dsl.operand import Operand
from flydsl.dsl.typing import VectorAlias
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError


def subf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return float_binary("subf", "sub", a, b, fastmath)


def mulf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return float_binary("mulf", "mul", a, b, fastmath)


def divf(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    return float_binary("divf", "truediv", a, b, fastmath)


def _predicate(predicate: Any, names: tuple[str, ...]) -> str:
    """Accepts a name, MLIR's number for it, or a member of MLIR's enumeration."""
    if isinstance(predicate, int) and 0 <= predicate < len(names):
        return names[predicate]
    if str(predicate).lower() not in names:
        raise ArgumentError(f"predicate: {predicate!r} is not one of {', '.join(names)}")
    return str(predicate).lower()


def cmpi(predicate: Any, lhs: Any, rhs: Any) -> Any:
    """Compares integers with the signedness that `predicate` names, such as "slt" or "uge"."""
    name, dtype = _predicate(predicate, integer_ops.PREDICATES), require_kind("cmpi", False, lhs, rhs)
    signed = not name.startswith("u")
    return arithmetic.binary(name[-2:], reinterpreted(lhs, dtype, signed), reinterpreted(rhs, dtype, signed))


def cmpf(predicate: Any, lhs: Any, rhs: Any) -> Any:
    """Compares floats. On NaN an ordered predicate such as "olt" is false, and an unordered one such as "ult" true."""
    name = _predicate(predicate, FLOAT_PREDICATES)
    a, b = arithmetic.unify(lhs, rhs, dtype=require_kind("cmpf", True, lhs, rhs))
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
    require_kind("index_cast", False, value, dtype(0))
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
        return isinstance(value, Operand) or (trace.is_ir_value(value) and hasattr(value, "__fly_scalar__"))

    def __call__(cls, value: Any, signed: bool | None = None) -> Any:
        operand = arithmetic.as_operand(value, "value")
        if not trace.is_ir_value(value):
            return operand.with_signedness(signed)
        from flydsl.compat.raw.values import raw

        return raw(operand).with_signedness(signed)


class ArithValue(metaclass=_ArithValueMeta):
    """`ArithValue(x)` has operators and casts such as `extui`. A scalar or a vector keeps its dtype and its rules."""
