"""What scalars and vectors have in common: the operators, and a few methods."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flydsl.dsl import operations
from flydsl.dsl.trace import parse_type

if TYPE_CHECKING:
    from mlir import ir

    from flydsl.dsl.numeric import Numeric

Operator = Callable[[Any, Any], Any]


def _forward(name: str) -> Operator:
    def method(self: Operand, other: Any) -> Any:
        return operations.binary(name, self, other) if operations.is_operand(other) else NotImplemented

    return method


def _reflected(name: str) -> Operator:
    def method(self: Operand, other: Any) -> Any:
        return operations.binary(name, other, self) if operations.is_operand(other) else NotImplemented

    return method


class Operand:
    """A scalar or a vector."""

    __slots__ = ()
    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to the reflected operator

    @property
    def dtype(self) -> builtins.type[Numeric]:
        raise NotImplementedError

    def is_static(self) -> bool:
        raise NotImplementedError

    def ir_value(self) -> ir.Value:
        raise NotImplementedError

    def type_text(self, dtype: builtins.type[Numeric] | None = None) -> str:
        """MLIR's spelling of this value's type, or of the same shape with elements of `dtype`."""
        raise NotImplementedError

    @property
    def type(self) -> ir.Type:
        return parse_type(self.type_text())

    def with_value(self, value: ir.Value, dtype: builtins.type[Numeric] | None = None) -> Any:
        """Wraps `value` as a run-time operand of this shape, and of this dtype unless another is given."""
        raise NotImplementedError

    def to(self, dtype: Any, *, rounding_mode: Any = None) -> Any:
        """Converts by value. Float to integer truncates toward zero."""
        return operations.cast(self, dtype, rounding_mode)

    def select(self, true_value: Any, false_value: Any) -> Any:
        """`true_value` where this is non-zero, else `false_value`."""
        return operations.where(self, true_value, false_value)

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("truediv"), _reflected("truediv")
    __floordiv__, __rfloordiv__ = _forward("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __and__, __rand__ = _forward("and"), _reflected("and")
    __or__, __ror__ = _forward("or"), _reflected("or")
    __xor__, __rxor__ = _forward("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _forward("lshift"), _reflected("lshift")
    __rshift__, __rrshift__ = _forward("rshift"), _reflected("rshift")
    __lt__, __le__ = _forward("lt"), _forward("le")
    __gt__, __ge__ = _forward("gt"), _forward("ge")
    __eq__, __ne__ = _forward("eq"), _forward("ne")

    def __hash__(self) -> int:
        return id(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return operations.negate(self)

    def __invert__(self) -> Any:
        return operations.invert(self)

    def __abs__(self) -> Any:
        return operations.absolute(self)

    # Deprecated spellings of free functions.

    def shuffle_xor(self, offset: Any, width: Any) -> Any:
        return operations.shuffle_xor(self, offset, width)

    def addf(self, other: Any, *, fastmath: Any = None) -> Any:
        return operations.addf(self, other, fastmath=fastmath)

    def exp2(self, *, fastmath: Any = None) -> Any:
        return operations.exp2(self, fastmath=fastmath)

    def maximumf(self, other: Any) -> Any:
        return operations.maximumf(self, other)

    def minimumf(self, other: Any) -> Any:
        return operations.minimumf(self, other)

    def shrui(self, amount: Any) -> Any:
        return operations.shrui(self, amount)

    def rsqrt(self, *, fastmath: Any = None) -> Any:
        return operations.rsqrt(self, fastmath=fastmath)

    # Casts under MLIR's names. Each takes a scalar or a vector type.

    def with_signedness(self, signed: bool | None) -> Any:
        return self if signed is None else operations.with_sign(self, signed)

    def extf(self, target_type: Any, *, fastmath: Any = None) -> Any:
        return self.to(getattr(target_type, "element_type", target_type))

    def extui(self, target_type: Any) -> Any:
        return self.with_signedness(False).extf(target_type)

    def extsi(self, target_type: Any) -> Any:
        return (-self if self.dtype.width == 1 else self.with_signedness(True)).extf(target_type)

    def trunci(self, target_type: Any) -> Any:
        is_one_bit = str(getattr(target_type, "element_type", target_type)) in ("i1", "Boolean")
        return (self & 1 if is_one_bit else self).extf(target_type)

    truncf, index_cast = extf, extsi
