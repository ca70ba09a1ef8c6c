"""MLIR's scalar arithmetic on Python numbers.

An integer is held as its signed value (so a true `i1` is -1), and a float as a Python float rounded to its type.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flydsl import dtypes

FLOATS = {"f16": dtypes.float16, "bf16": dtypes.bfloat16, "f32": dtypes.float32, "f64": dtypes.float64}
TYPES = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64} | {name: dtype.bits for name, dtype in FLOATS.items()}
INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_RELATIONS = ("eq", "gt", "ge", "lt", "le", "ne")
FLOAT_PREDICATES = (
    "false",
    *(f"o{name}" for name in _RELATIONS),
    "ord",
    *(f"u{name}" for name in _RELATIONS),
    "uno",
    "true",
)


def rounder(type_: str) -> Callable[[Any], Any]:
    """The function that brings an exact result into `type_`."""
    if type_ not in FLOATS:
        half = 1 << TYPES[type_] - 1
        return lambda value: (int(value) + half) % (2 * half) - half
    scalar, narrow = FLOATS[type_].numpy.type, type_ != "f64"

    def round_float(value: Any) -> float:
        with np.errstate(all="ignore"):
            return float(scalar(_to_odd(value, 53 if type_ != "bf16" else 24) if narrow else float(value)))

    return round_float


def _to_odd(value: Any, precision: int) -> float:
    """Rounds to odd, after which a second rounding to a narrower type gives what a single one would."""
    if not math.isfinite(value):
        return value
    numerator, denominator = value.as_integer_ratio()
    excess = abs(numerator).bit_length() - precision
    if excess <= 0:
        return float(value)
    kept, lost = divmod(abs(numerator), 1 << excess)
    return math.copysign(((kept | bool(lost)) << excess) / denominator, numerator)


def bitcast(value: Any, source: str, dest: str) -> Any:
    def native(type_: str) -> Any:
        return FLOATS[type_].numpy if type_ in FLOATS else np.dtype(f"int{TYPES[type_]}")

    result = np.array(value, native(source)).view(native(dest))
    return float(result) if dest in FLOATS else int(result)


def _quotient(a: int, b: int) -> int:
    """Rounds towards zero. Division by zero is undefined in MLIR, and must not raise."""
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _to_integer(value: float) -> int:
    return int(value) if math.isfinite(value) else 0


def _quietly(function: Callable[..., Any]) -> Callable[..., float]:
    def call(*values: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*map(np.float64, values)))

    return call


def _extreme(pick: Callable[..., float]) -> Callable[[float, float], float]:
    def choose(a: float, b: float) -> float:
        if math.isnan(a) or math.isnan(b):
            return math.nan
        return pick(a, b, key=lambda value: (value, math.copysign(1, value)))

    return choose


def _float_comparison(relation: Callable[[float, float], bool], unordered: bool) -> Callable[[float, float], bool]:
    return lambda a, b: unordered if math.isnan(a) or math.isnan(b) else relation(a, b)


_SIGNED: dict[str, Callable[..., Any]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "divsi": _quotient,
    "remsi": lambda a, b: a - _quotient(a, b) * b,
    "floordivsi": lambda a, b: a // b if b else 0,
    "ceildivsi": lambda a, b: -(-a // b) if b else 0,
    "shli": lambda a, b: a << (b & 127),
    "shrsi": lambda a, b: a >> (b & 127),
    "maxsi": max,
    "minsi": min,
    "abs": abs,
    "extsi": int,
    "trunci": int,
    "sitofp": int,
    "select": lambda condition, a, b: a if condition else b,
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "negf": operator.neg,
    "divf": _quietly(np.divide),
    "remf": _quietly(np.fmod),
    "maximumf": _extreme(max),
    "minimumf": _extreme(min),
    "maxnumf": _quietly(np.fmax),
    "minnumf": _quietly(np.fmin),
    "extf": float,
    "truncf": float,
    "fptosi": _to_integer,
    "fptoui": _to_integer,
    "roundeven": _quietly(np.rint),
    **{name: _quietly(getattr(np, name)) for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "copysign")},
    **{f"cmpi.{name}": getattr(operator, name[-2:]) for name in INTEGER_PREDICATES if name[0] != "u"},
    **{f"cmpf.o{name}": _float_comparison(getattr(operator, name), False) for name in _RELATIONS},
    **{f"cmpf.u{name}": _float_comparison(getattr(operator, name), True) for name in _RELATIONS},
    "cmpf.ord": _float_comparison(lambda a, b: True, False),
    "cmpf.uno": _float_comparison(lambda a, b: False, True),
}
_UNSIGNED: dict[str, Callable[..., Any]] = {
    "divui": _quotient,
    "remui": _SIGNED["remsi"],
    "ceildivui": _SIGNED["ceildivsi"],
    "shrui": _SIGNED["shrsi"],
    "maxui": max,
    "minui": min,
    "extui": int,
    "uitofp": int,
    "ctpop": int.bit_count,
    **{f"cmpi.{name}": getattr(operator, name[-2:]) for name in INTEGER_PREDICATES if name[0] == "u"},
}
OPERATIONS = frozenset((*_SIGNED, *_UNSIGNED, "bitcast"))


def operation(name: str, types: Sequence[str]) -> Callable[..., Any]:
    """`types` are the operands', and last the result's."""
    if name == "bitcast":
        return lambda value: bitcast(value, *types)
    finish = rounder(types[-1])
    if name in _SIGNED:
        signed = _SIGNED[name]
        return lambda *values: finish(signed(*values))
    unsigned, mask = _UNSIGNED[name], (1 << TYPES[types[0]]) - 1
    return lambda *values: finish(unsigned(*[value & mask for value in values]))
