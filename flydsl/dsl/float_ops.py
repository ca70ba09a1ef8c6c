"""Run-time float operators. Both operands have the same dtype, and either may be a static scalar."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl.dsl import convert, trace
from flydsl.dsl.fastmath import flag_attributes
from flydsl.dsl.integer_ops import emit
from flydsl.dsl.math import division, logarithm, raw
from flydsl.dsl.math.formats import FORMATS
from flydsl.dsl.math.raw import Raw
from flydsl.dsl.numeric import Boolean, Float32
from flydsl.dsl.vector import Vector, broadcast

Operator = Callable[[Any, Any], Any]


def as_raw(x: Any) -> Raw:
    return convert.widen(Raw.of(x.ir_value()), FORMATS[x.dtype.numpy_name])


def from_raw(result: Raw, *operands: Any) -> Any:
    like = next((x for x in operands if isinstance(x, Vector)), operands[0])
    if result.element == "i1":
        return like.with_value(result.value, Boolean)
    return like.with_value(convert.narrow(result, FORMATS[like.dtype.numpy_name]).value)


def compute(algorithm: Callable[..., Raw], *operands: Any) -> Any:
    """An algorithm of `math`, in float32 or float64, rounded once to the operands' type."""
    return from_raw(algorithm(*map(as_raw, broadcast(*operands))), *operands)


def copysign(size: Any, sign: Any) -> Any:
    size, sign = broadcast(size, sign)
    return size.with_value(raw.copysign(Raw.of(size.ir_value()), Raw.of(sign.ir_value())).value)


def _rounded(direction: str, x: Any) -> Any:
    return compute(lambda x: x.intrinsic(direction), x)


def compare_as(predicate: str, a: Any, b: Any) -> Any:
    number = trace.parse_attribute(str(raw.FLOAT_PREDICATES.index(predicate)))
    return emit("arith.cmpf", a, b, Boolean, predicate=number, **flag_attributes())


def compare(name: str, a: Any, b: Any) -> Any:
    return compare_as("une" if name == "ne" else f"o{name}", a, b)


def _direct(name: str) -> Operator:
    return lambda a, b: emit(name, a, b, **flag_attributes())


def _widened(function: Operator) -> Operator:
    """No target has these for the 16-bit types, which compute in float32 and round once."""
    return lambda a, b: function(a, b) if a.dtype.width > 16 else function(a.to(Float32), b.to(Float32)).to(a.dtype)


def _wraps(remainder: Any, b: Any) -> Any:
    """Whether C's remainder has the wrong sign for Python's."""
    return (remainder != 0.0) & ((remainder < 0.0) != (b < 0.0))


def _mod(a: Any, b: Any) -> Any:
    remainder = compute(division.fmod, a, b)
    return _wraps(remainder, b).select(remainder + b, copysign(remainder, b))


def _floordiv(a: Any, b: Any) -> Any:
    """Python's: floor(a / b) alone would be one too high when the quotient rounds up to an integer."""
    remainder, plain = compute(division.fmod, a, b), a / b
    near = (a - remainder) / b
    near = _wraps(remainder, b).select(near - 1.0, near)
    floor = _rounded("floor", near)
    floor = (near - floor > 0.5).select(floor + 1.0, floor)
    return (b == 0.0).select(plain, copysign(floor, plain))


def _power(a: Any, b: Any) -> Any:
    if b.is_static() and b.value in (1, 2):
        return a if b.value == 1 else a * a
    return compute(logarithm.powf, a, b)


OPERATORS: dict[str, Operator] = {
    "add": _direct("arith.addf"),
    "sub": _direct("arith.subf"),
    "mul": _direct("arith.mulf"),
    "truediv": _widened(_direct("arith.divf")),
    "floordiv": _widened(_floordiv),
    "mod": _widened(_mod),
    "truncdiv": _widened(lambda a, b: _rounded("trunc", a / b)),
    "truncrem": lambda a, b: compute(division.fmod, a, b),
    "pow": _power,
    "max": _direct("arith.maximumf"),
    "min": _direct("arith.minimumf"),
    "maxnum": _direct("arith.maxnumf"),
    "minnum": _direct("arith.minnumf"),
}
