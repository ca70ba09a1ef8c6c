"""The pure operations of `arith` and `llvm`, and LLVM's target-neutral intrinsics, as NumPy functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flydsl.backend.simulator import rounding
from flydsl.isa.meaning import Array, unsigned

Function = Callable[..., Array]


def _as_unsigned(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _bits(value: Array) -> Array:
    return value.view(f"i{value.dtype.itemsize}")


def _extremum(function: Function, of_zeros: Function) -> Function:
    """LLVM orders -0 below +0, which NumPy leaves open."""

    def extremum(a: Array, b: Array) -> Array:
        result = function(a, b)
        if not (result == 0).any():
            return result
        return np.where(a == b, of_zeros(_bits(a), _bits(b)).view(a.dtype), result)

    return extremum


def _round_half_away(value: Array) -> Array:
    whole = np.trunc(value)
    return np.where(np.abs(value - whole) >= 0.5, whole + np.sign(value), whole)


def _leading_zeros(value: Array, *_: Array) -> Array:
    bits, width = unsigned(value), 8 * value.dtype.itemsize
    for step in range(width.bit_length() - 1):
        bits = bits | bits >> (1 << step)
    return (width - np.bitwise_count(bits)).astype(value.dtype)


def _trailing_zeros(value: Array, *_: Array) -> Array:
    return np.bitwise_count(unsigned(~value & (value - 1))).astype(value.dtype)


def _reverse(group: int) -> Function:
    """Reverses the order of the groups of so many bits."""

    def reverse(value: Array) -> Array:
        bits, width = unsigned(value), 8 * value.dtype.itemsize
        parts = ((bits >> low & (1 << group) - 1) << (width - group - low) for low in range(0, width, group))
        return sum(parts, bits & 0).view(value.dtype)

    return reverse


def _funnel(left: bool) -> Function:
    def funnel(high: Array, low: Array, amount: Array) -> Array:
        width = 8 * high.dtype.itemsize
        amount = unsigned(amount) % width
        up = amount if left else width - amount
        return (unsigned(high) << up | unsigned(low) >> (width - up)).view(high.dtype)

    return funnel


def _saturating(subtract: bool) -> Function:
    def saturating(a: Array, b: Array) -> Array:
        result = a - b if subtract else a + b
        overflow = (a ^ result) & (a ^ b if subtract else b ^ result) < 0
        return np.where(overflow, a >> (8 * a.dtype.itemsize - 1) ^ np.iinfo(a.dtype).max, result)

    return saturating


def _high_unsigned(a: Array, b: Array) -> Array:
    half = 4 * a.dtype.itemsize
    low = (1 << half) - 1
    middle = (a >> half) * (b & low) + ((a & low) * (b & low) >> half)
    return (a >> half) * (b >> half) + (middle >> half) + ((a & low) * (b >> half) + (middle & low) >> half)


def _high_signed(a: Array, b: Array) -> Array:
    sign = 8 * a.dtype.itemsize - 1
    return _as_unsigned(_high_unsigned)(a, b) - (a >> sign & b) - (b >> sign & a)


def _ldexp(value: Array, exponent: Array) -> Array:
    return rounding.narrow(np.ldexp(value.astype(np.float64), np.clip(exponent, -9999, 9999)), value.dtype)


def _table(functions: dict[str, Function]) -> dict[str, Function]:
    return {name: function for names, function in functions.items() for name in names.split()}


# Keyed by the name without its dialect, so `arith.addi`, `llvm.add`, `llvm.intr.smax` and "llvm.smax" are all here.
FUNCTIONS = _table(
    {
        "addi add addf fadd": operator.add,
        "subi sub subf fsub": operator.sub,
        "muli mul mulf fmul": operator.mul,
        "divf fdiv": operator.truediv,
        "negf fneg": operator.neg,
        "divsi sdiv": _divide,
        "divui udiv": _as_unsigned(operator.floordiv),
        "floordivsi": operator.floordiv,
        "ceildivsi": lambda a, b: a // b + (a % b != 0),
        "ceildivui": _as_unsigned(lambda a, b: a // b + (a % b != 0)),
        "remsi srem remf frem": np.fmod,
        "remui urem": _as_unsigned(operator.mod),
        "andi and": operator.and_,
        "ori or": operator.or_,
        "xori xor": operator.xor,
        "shli shl": operator.lshift,
        "shrsi ashr": operator.rshift,
        "shrui lshr": _as_unsigned(operator.rshift),
        "maxsi smax": np.maximum,
        "minsi smin": np.minimum,
        "maxui umax": _as_unsigned(np.maximum),
        "minui umin": _as_unsigned(np.minimum),
        "maximumf maximum": _extremum(np.maximum, operator.and_),
        "minimumf minimum": _extremum(np.minimum, operator.or_),
        "maxnumf maxnum maximumnum": _extremum(np.fmax, operator.and_),
        "minnumf minnum minimumnum": _extremum(np.fmin, operator.or_),
        "abs fabs": lambda value, *_: np.abs(value),
        "fma": rounding.fma,
        "sqrt": np.sqrt,
        "copysign": np.copysign,
        "floor": np.floor,
        "ceil": np.ceil,
        "intr.trunc": np.trunc,
        "rint nearbyint roundeven": np.rint,
        "round": _round_half_away,
        "ldexp": _ldexp,
        "ctpop": lambda value: np.bitwise_count(unsigned(value)).astype(value.dtype),
        "ctlz": _leading_zeros,
        "cttz": _trailing_zeros,
        "bitreverse": _reverse(1),
        "bswap": _reverse(8),
        "fshl": _funnel(left=True),
        "fshr": _funnel(left=False),
        "sadd.sat": _saturating(subtract=False),
        "ssub.sat": _saturating(subtract=True),
        "uadd.sat": _as_unsigned(lambda a, b: a + np.minimum(b, ~a)),
        "usub.sat": _as_unsigned(lambda a, b: a - np.minimum(a, b)),
        "freeze canonicalize expect": lambda value, *_: value,
    }
)

# Operations with two results, each a function of the operands.
PAIRS: dict[str, tuple[Function, Function]] = {
    "mului_extended": (operator.mul, _as_unsigned(_high_unsigned)),
    "mulsi_extended": (operator.mul, _high_signed),
    "addui_extended": (operator.add, lambda a, b: unsigned(a + b) < unsigned(a)),
}


def _signed(value: Array) -> Array:
    """A true i1 is -1."""
    return -value.astype(np.int8) if value.dtype == np.bool_ else value


def _truncate(value: Array, dtype: np.dtype[Any]) -> Array:
    return (value & 1 if dtype == np.bool_ else value).astype(dtype)


def _to_integer(kind: str) -> Function:
    def convert(value: Array, dtype: np.dtype[Any]) -> Array:
        return _truncate(rounding.float_to_integer(value, np.dtype(f"{kind}{dtype.itemsize}")), dtype)

    return convert


# Each takes the value and the result's dtype.
CASTS = _table(
    {
        "extsi sext": lambda value, dtype: _signed(value).astype(dtype),
        "extui zext inttoptr": lambda value, dtype: unsigned(value).astype(dtype),
        "trunci trunc ptrtoint": _truncate,
        "extf fpext truncf fptrunc": rounding.narrow,
        "sitofp": lambda value, dtype: rounding.integer_to_float(_signed(value), dtype),
        "uitofp": lambda value, dtype: rounding.integer_to_float(unsigned(value), dtype),
        "fptosi fptosi.sat": _to_integer("i"),
        "fptoui fptoui.sat": _to_integer("u"),
    }
)

_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)


def _compare_as(view: Function, order: Function) -> Function:
    return lambda a, b: order(view(a), view(b))


# Indexed by the predicate's number, on which the two dialects agree.
INTEGER_COMPARISONS: tuple[Function, ...] = (
    operator.eq,
    operator.ne,
    *(_compare_as(_signed, order) for order in _ORDERS),
    *(_compare_as(unsigned, order) for order in _ORDERS),
)
FLOAT_COMPARISONS: tuple[Function, ...] = (
    lambda a, b: (a < b) & (a > b),
    operator.eq,
    operator.gt,
    operator.ge,
    operator.lt,
    operator.le,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    lambda a, b: ~((a < b) | (a > b)),
    lambda a, b: ~(a <= b),
    lambda a, b: ~(a < b),
    lambda a, b: ~(a >= b),
    lambda a, b: ~(a > b),
    operator.ne,
    lambda a, b: np.isnan(a) | np.isnan(b),
    lambda a, b: ~((a < b) & (a > b)),
)


def on_booleans(function: Function) -> Function:
    """NumPy's arithmetic on bools is not modulo two."""
    if function in (operator.and_, operator.or_, operator.xor):
        return function
    return lambda *operands: _truncate(function(*map(_signed, operands)), np.dtype(bool))


def select(condition: Array, first: Array, second: Array) -> Array:
    if condition.ndim == 0:
        return first if condition else second
    return np.where(condition, first, second)
