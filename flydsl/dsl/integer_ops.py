"""Run-time integer operators. None has undefined behaviour: a zero divisor gives 0 and a long shift shifts all out.

Both operands have the same dtype, and either may be a static scalar. Vectors have the same shape.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl.dsl import trace
from flydsl.dsl.math.raw import Raw, repeat, where
from flydsl.dsl.numeric import Boolean
from flydsl.dsl.vector import Vector, broadcast

PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")  # in MLIR's numbering


def emit(name: str, a: Any, b: Any, dtype: Any = None, **attributes: Any) -> Any:
    """One `arith` operation on two operands of one type, of which one may be a scalar beside a vector."""
    like = b if isinstance(b, Vector) and not isinstance(a, Vector) else a
    if isinstance(like, Vector):
        a, b = like.splat(a), like.splat(b)
    result = trace.op(name, trace.parse_type(like.type_text(dtype)), a.ir_value(), b.ir_value(), **attributes)
    return like.with_value(result, dtype)


def compare_as(predicate: str, a: Any, b: Any) -> Any:
    return emit("arith.cmpi", a, b, Boolean, predicate=trace.parse_attribute(str(PREDICATES.index(predicate))))


def compare(name: str, a: Any, b: Any) -> Any:
    return compare_as(name if name in ("eq", "ne") else _sign(a) + name, a, b)


def _sign(x: Any) -> str:
    return "s" if x.dtype.signed else "u"


def _known(x: Any) -> int | None:
    return x.value if x.is_static() else None


def _constant(like: Any, number: int) -> Any:
    scalar = like.dtype(number)
    return like.splat(scalar) if isinstance(like, Vector) else scalar


def _log2(number: int | None) -> int | None:
    """The exponent, if `number` is a power of two."""
    return number.bit_length() - 1 if number is not None and number > 0 and number & (number - 1) == 0 else None


def _commutative(name: str, identity: int, absorbing: int | None = None) -> Callable[[Any, Any], Any]:
    def function(a: Any, b: Any) -> Any:
        if a.is_static():
            a, b = b, a
        if b.is_static():
            if b.value == b.represent(identity):
                return a
            if absorbing is not None and b.value == b.represent(absorbing):
                return _constant(a, absorbing)
        return emit(name, a, b)

    return function


def _subtract(a: Any, b: Any) -> Any:
    return a if _known(b) == 0 else emit("arith.subi", a, b)


def _truncated_divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """C's quotient and remainder."""
    divide, remainder, dtype = f"arith.div{_sign(a)}i", f"arith.rem{_sign(a)}i", a.dtype
    if _known(b) in (0, 1, -1):
        return a * b, _constant(a, 0)
    if b.is_static():
        return emit(divide, a, b), emit(remainder, a, b)
    # LLVM leaves x / 0 and MIN / -1 undefined. For both of those divisors the quotient wanted is a * b.
    special = compare_as("ule", b + dtype(1), dtype(1)) if dtype.signed else b == dtype(0)
    safe = special.select(dtype(1), b)
    return special.select(a * b, emit(divide, a, safe)), emit(remainder, a, safe)


def _rounds_up(remainder: Any, b: Any) -> Any:
    """Whether truncation went the other way from the floor."""
    zero = b.dtype(0)
    return (remainder != zero) & ((remainder ^ b) < zero)


def _floordiv(a: Any, b: Any) -> Any:
    dtype = a.dtype
    if (shift := _log2(_known(b))) is not None:
        return a >> dtype(shift)
    if dtype.signed and b.is_static() and b.value > 0:
        sign = a >> dtype(dtype.width - 1)  # LLVM drops this where it knows that a is not negative
        return emit("arith.divui", a ^ sign, b) ^ sign
    quotient, remainder = _truncated_divmod(a, b)
    return quotient - _rounds_up(remainder, b).to(dtype) if dtype.signed else quotient


def _mod(a: Any, b: Any) -> Any:
    dtype = a.dtype
    if _log2(_known(b)) is not None:
        return a & dtype(b.value - 1)
    if b.is_static() and b.value > 0:
        return a - _floordiv(a, b) * b
    _, remainder = _truncated_divmod(a, b)
    return _rounds_up(remainder, b).select(remainder + b, remainder) if dtype.signed else remainder


def _shift(name: str, a: Any, b: Any) -> Any:
    dtype, amount = a.dtype, _known(b)
    last = dtype(dtype.width - 1)
    if amount == 0:
        return a
    if amount is not None and 0 < amount < dtype.width:
        return emit(name, a, b)
    if name == "arith.shrsi":
        return emit(name, a, last if amount is not None else emit("arith.minui", b, last))
    if amount is not None:
        return _constant(a, 0)
    return compare_as("ule", b, last).select(emit(name, a, b & last), dtype(0))


def _power_by_loop(a: Any, b: Any) -> Any:
    a, b = broadcast(a, b)
    square, rest = Raw.of(a.ir_value()), Raw.of(b.ir_value())
    power, _, _ = repeat(
        (square.like(1), square, rest),
        lambda power, square, rest: rest.differs(0),
        lambda power, square, rest: (where((rest & 1).differs(0), power * square, power), square * square, rest >> 1),
    )
    return a.with_value(power.value)


def _power(a: Any, b: Any) -> Any:
    """A negative power truncates: it is 0 unless `a` is 1 or -1."""
    dtype, exponent = a.dtype, _known(b)
    if exponent is None:
        result = _power_by_loop(a, b)
    else:
        result = _constant(a, 1)
        for bit in bin(dtype.to_bits(exponent))[2:]:
            result = result * result * a if bit == "1" else result * result
    if not dtype.signed or (exponent is not None and exponent >= 0):
        return result
    return ((b < 0) & (abs(a) != 1)).select(dtype(0), result)


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": _commutative("arith.addi", 0),
    "sub": _subtract,
    "mul": _commutative("arith.muli", 1, absorbing=0),
    "floordiv": _floordiv,
    "mod": _mod,
    "truncdiv": lambda a, b: _truncated_divmod(a, b)[0],
    "truncrem": lambda a, b: _truncated_divmod(a, b)[1],
    "pow": _power,
    "and": _commutative("arith.andi", -1, absorbing=0),
    "or": _commutative("arith.ori", 0, absorbing=-1),
    "xor": _commutative("arith.xori", 0),
    "lshift": lambda a, b: _shift("arith.shli", a, b),
    "rshift": lambda a, b: _shift(f"arith.shr{_sign(a)}i", a, b),
    "max": lambda a, b: emit(f"arith.max{_sign(a)}i", a, b),
    "min": lambda a, b: emit(f"arith.min{_sign(a)}i", a, b),
}
