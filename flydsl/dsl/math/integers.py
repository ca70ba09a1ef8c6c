"""The integer functions of `fx.math`. Results have the operand's type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl.dsl import arithmetic
from flydsl.dsl.math.raw import Raw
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
    return _integer(base, "base") ** _integer(exp, "exp")
