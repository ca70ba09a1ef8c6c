"""The operators on Python numbers. Each gives what its run-time form gives; the caller wraps or rounds the result."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flydsl.dsl.numeric import Number, Numeric

COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


def _truncdiv(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _integer_power(base: int, exponent: int) -> int:
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 1 << 128)


_INTEGER: dict[str, Callable[[Any, Any], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "truncdiv": _truncdiv,
    "truncrem": lambda a, b: a - _truncdiv(a, b) * b if b else 0,
    "pow": _integer_power,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshift": lambda a, b: a << b if 0 <= b < 128 else 0,
    "rshift": lambda a, b: a >> (b if 0 <= b < 128 else 128),
    "max": max,
    "min": min,
}


def _signed_order(x: float) -> tuple[float, float]:
    return x, math.copysign(1, x)


def _extreme(choose: Callable[..., float], skip_nan: bool) -> Callable[[float, float], float]:
    def function(a: float, b: float) -> float:
        if math.isnan(a) or math.isnan(b):
            return (b if math.isnan(a) else a) if skip_nan else math.nan
        return choose(a, b, key=_signed_order)

    return function


_FLOAT: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "truncdiv": lambda a, b: np.trunc(a / b),
    "truncrem": np.fmod,
    "pow": np.power,
    "max": _extreme(max, skip_nan=False),
    "min": _extreme(min, skip_nan=False),
    "maxnum": _extreme(max, skip_nan=True),
    "minnum": _extreme(min, skip_nan=True),
}


def fold(name: str, dtype: type[Numeric], a: Number, b: Number) -> Number:
    if not dtype.is_float:
        return _INTEGER[name](a, b)
    # The 16-bit types compute in float32, which is wide enough for the second rounding to be harmless.
    working = np.float64 if dtype.width == 64 else np.float32
    with np.errstate(all="ignore"):
        return float(_FLOAT[name](working(a), working(b)))
