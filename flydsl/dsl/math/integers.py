"""The integer functions of `fx.math`. Results have the operand's type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl.dsl import arithmetic
from flydsl.dsl.math.raw import Raw, repeat, where
from flydsl.dsl.promotion import arithmetic_type
from flydsl.errors import ArgumentError


def _integer(x: Any, argument: str) -> Any:
    x = arithmetic.as_operand(x, argument)
    if x.dtype.is_float:
        raise ArgumentError(f"{argument}: expected an integer, got {x.dtype}")
    return x.to(arithmetic_type(x.dtype))


def _count(x: Any, at_run_time: Callable[[Raw], Raw], folded: Callable[[int, int], int]) -> Any:
    x = _integer(x, "x")
    if x.is_static():
        return x.dtype(folded(x.to_bits(x.value), x.width))
    return x.with_value(at_run_time(Raw.of(x.ir_value())).value)


def absi(x: Any) -> Any:
    """|x|. The most negative number wraps to itself."""
    return abs(_integer(x, "x"))


def ctlz(x: Any) -> Any:
    """The number of leading zero bits: the type's width for 0."""
    return _count(x, lambda x: x.flagged_intrinsic("ctlz"), lambda bits, width: width - bits.bit_length())


def cttz(x: Any) -> Any:
    """The number of trailing zero bits: the type's width for 0."""
    return _count(
        x, lambda x: x.flagged_intrinsic("cttz"), lambda bits, width: (bits & -bits).bit_length() - 1 if bits else width
    )


def ctpop(x: Any) -> Any:
    """The number of one bits."""
    return _count(x, lambda x: x.intrinsic("ctpop"), lambda bits, width: bits.bit_count())


def ipowi(base: Any, exp: Any) -> Any:
    """`base` to the power `exp`, wrapping. A negative power truncates: it is 0 unless `base` is 1 or -1."""
    base, exp = _integer(base, "base"), _integer(exp, "exp")
    dtype = arithmetic.common_type(base, exp)
    base, exp = base.to(dtype), exp.to(dtype)
    if exp.is_static():
        result = _static_power(base, exp.value % (1 << dtype.width))
    else:
        base, exp = arithmetic.broadcast(base, exp)
        square, rest = Raw.of(base.ir_value()), Raw.of(exp.ir_value())
        power, _, _ = repeat(
            (square.like(1), square, rest),
            lambda power, square, rest: rest.differs(0),
            lambda power, square, rest: (
                where((rest & 1).differs(0), power * square, power),
                square * square,
                rest >> 1,
            ),
        )
        result = base.with_value(power.value)
    if not dtype.signed or (exp.is_static() and exp.value >= 0):
        return result
    return arithmetic.where((exp < 0) & (abs(base) != 1), dtype(0), result)


def _static_power(base: Any, exp: int) -> Any:
    if exp == 0:
        return base * base.dtype(0) + base.dtype(1)
    if exp == 1:
        return base
    root = _static_power(base, exp // 2)
    return root * root * base if exp % 2 else root * root
