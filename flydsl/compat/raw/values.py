"""MLIR values with operators. Once this module is loaded, every number or vector made in a trace is one."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from mlir import ir

from flydsl.dsl import arith, arithmetic, trace
from flydsl.dsl.numeric import Boolean, Numeric, as_numeric_type
from flydsl.dsl.operand import Operand
from flydsl.dsl.pointer import loaded_type
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError


def literal_like(value: Any, other: Any) -> Any:
    """A Python number takes the type of the value that it meets, as it must in MLIR, unless that drops a fraction."""
    if type(value) not in (int, float) or not arithmetic.is_operand(other) or type(other) in (int, float):
        return value
    dtype = as_operand(other).dtype
    return dtype(value) if dtype.is_float or (type(value) is int and dtype is not Boolean) else value


def _operator(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: RawValue, other: Any) -> Any:
        if not arithmetic.is_operand(other):
            return NotImplemented
        pair = self.operand, as_operand(literal_like(other, self))
        result = raw(function(*(pair[::-1] if reflected else pair)))
        result._is_known_signed = self._is_known_signed or (isinstance(other, Operand) and other.dtype.signed)
        return result

    return method


class RawValue(ir.Value):
    """It computes as the scalar or vector `operand` does, and has that one's methods too. Integers start as signed."""

    _operand: Any = None
    _is_known_signed = False
    __array_ufunc__ = None
    __hash__ = ir.Value.__hash__

    @property
    def operand(self) -> Any:
        if self._operand is not None:
            return self._operand
        return Vector(self) if isinstance(self.type, ir.VectorType) else as_numeric_type(self.type).wrap(self)

    def __fly_scalar__(self) -> Numeric:
        if not isinstance(scalar := self.operand, Numeric):
            raise ArgumentError(f"expected a scalar, got {scalar!r}")
        return scalar

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self.operand, name)
        return (lambda *args, **kwargs: raw(member(*args, **kwargs))) if inspect.ismethod(member) else member

    def __bool__(self) -> bool:
        return bool(self.operand)

    def __repr__(self) -> str:
        return f"Value<{self.type}>"

    def ir_value(self) -> ir.Value:
        return self

    # Builders that are classes give an operation, so a value that stands in for one answers as it would.
    result = res = property(lambda self: self)
    results = property(lambda self: [self])

    def with_signedness(self, signed: bool | None) -> RawValue:
        result = raw(self.operand.with_signedness(signed))
        result._is_known_signed = bool(signed)
        return result

    def bitcast(self, target_type: Any) -> RawValue:
        (dtype, count), value = loaded_type(target_type), self.operand
        return raw((Vector.from_elements([value]) if count and isinstance(value, Numeric) else value).bitcast(dtype))

    def select(self, true_value: Any, false_value: Any) -> Any:
        return select(self, true_value, false_value)

    def __rshift__(self, amount: Any) -> RawValue:
        """As in ROCm/FlyDSL, zeros come in unless the value was declared signed."""
        return raw(self.operand >> amount if self._is_known_signed else arith.shrui(self.operand, amount))

    def __neg__(self) -> RawValue:
        return raw(-self.operand)

    def __invert__(self) -> RawValue:
        return raw(~self.operand)

    def __abs__(self) -> RawValue:
        return raw(abs(self.operand))

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, reflected=True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, reflected=True)
    __xor__, __rxor__ = _operator(operator.xor), _operator(operator.xor, reflected=True)
    __lshift__, __rlshift__ = _operator(operator.lshift), _operator(operator.lshift, reflected=True)
    __rrshift__ = _operator(arith.shrui, reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)


class RawVector(RawValue):
    """It is indexed and shifted as a `Vector` is."""

    def __len__(self) -> int:
        return len(self.operand)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.operand)

    def __getitem__(self, index: Any) -> Any:
        return self.operand[index]

    def __rshift__(self, amount: Any) -> RawValue:
        return raw(self.operand >> literal_like(amount, self))


def as_operand(value: Any) -> Any:
    return value.operand if isinstance(value, RawValue) else arithmetic.as_operand(value)


def raw(value: Any) -> Any:
    """A scalar or a vector as an MLIR value that remembers its dtype. Anything else passes through."""
    if not isinstance(value, Operand):
        return value
    result = (RawVector if isinstance(value, Vector) else RawValue)(value.ir_value())
    result._operand = value
    return result


def select(condition: Any, true_value: Any, false_value: Any) -> Any:
    if trace.is_ir_value(true_value) and str(true_value.type).startswith("!"):  # a pointer, which has no dtype
        return trace.op(
            "arith.select", true_value.type, arithmetic.truth(condition).ir_value(), true_value, false_value
        )
    sides = literal_like(true_value, false_value), literal_like(false_value, true_value)
    return raw(arithmetic.where(condition, *(x.operand if isinstance(x, RawValue) else x for x in sides)))


def _caster(kind: type[RawValue]) -> Callable[[ir.Value], ir.Value]:
    """The simulator and the code generators read MLIR outside any trace, and compare its values by identity."""
    return lambda value: value if trace.active() is None else kind(value)


for _type in ir.IntegerType, ir.F16Type, ir.BF16Type, ir.F32Type, ir.F64Type, ir.VectorType:
    ir.register_value_caster(_type.static_typeid)(_caster(RawVector if _type is ir.VectorType else RawValue))
