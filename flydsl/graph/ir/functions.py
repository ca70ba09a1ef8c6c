"""The closed table of scalar functions that `elementwise` nodes apply.

Operands share one dtype, except the condition of `where`. On float16 and bfloat16 a function computes in float32
and rounds once. Integer functions wrap. The builder adds guards, so that `floordiv`, `mod`, `truncdiv` and `truncrem`
never see a zero divisor, `shl` and `shr` never a count outside the width, and `pow` never a negative integer exponent.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.graph.ir.rounding import Array, cast_array, is_float8, widened

BOOL = frozenset({"bool"})
INTEGERS = frozenset({"int", "uint"})
FLOATS = frozenset({"float"})
NUMBERS = INTEGERS | FLOATS
ANY = BOOL | NUMBERS | {"float8"}


@dataclass(frozen=True)
class ScalarFunction:
    name: str
    arity: int
    kinds: frozenset[str]  # of `DType.kind`, with the 8-bit floats apart as "float8"
    meaning: Callable[..., Any] | None  # on NumPy arrays; None where it depends on the result's dtype
    cost: int = 1  # roughly the instructions for one float32 element
    result: Literal["same", "bool", "given"] = "same"
    commutative: bool = False

    def supports(self, dtype: DType) -> bool:
        return ("float8" if is_float8(dtype) else dtype.kind) in self.kinds

    def result_dtype(self, operand: DType) -> DType:
        """For every function but `cast` and `bitcast`, whose node says what they give."""
        return dtypes.bool_ if self.result == "bool" else operand


def _each(function: Callable[..., float], arity: int = 1) -> Callable[..., Array]:
    ufunc = np.frompyfunc(function, arity, 1)
    return lambda *arrays: np.asarray(ufunc(*arrays), dtype=np.float64)


def _truncdiv(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b)


def _maximum(a: Array, b: Array) -> Array:
    """0.0 counts as greater than -0.0, so that the order of the operands never shows."""
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


def _minimum(a: Array, b: Array) -> Array:
    return np.where((a == 0) & (b == 0), -(-a - b), np.minimum(a, b))


def _exact_fma(a: float, b: float, c: float) -> float:
    from fractions import Fraction

    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma_of_float32(a: Array, b: Array, c: Array) -> Array:
    """The float64 sum rounded to odd, which then rounds to float32 as the exact one would."""
    product = a * b
    total = np.asarray(product + c)
    virtual = total - product
    error = (product - (total - virtual)) + (c - virtual)
    inexact_and_even = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)


_F = ScalarFunction
FUNCTIONS: dict[str, ScalarFunction] = {
    function.name: function
    for function in (
        _F("neg", 1, NUMBERS, np.negative),
        _F("abs", 1, NUMBERS, np.abs),
        _F("not", 1, BOOL | INTEGERS, np.invert),
        _F("exp", 1, FLOATS, np.exp, 5),
        _F("exp2", 1, FLOATS, np.exp2, 2),
        _F("expm1", 1, FLOATS, np.expm1, 24),
        _F("log", 1, FLOATS, np.log, 22),
        _F("log2", 1, FLOATS, np.log2, 24),
        _F("log10", 1, FLOATS, np.log10, 24),
        _F("log1p", 1, FLOATS, np.log1p, 28),
        _F("sqrt", 1, FLOATS, np.sqrt, 4),
        _F("rsqrt", 1, FLOATS, lambda x: 1 / np.sqrt(x), 3),
        _F("reciprocal", 1, FLOATS, lambda x: 1 / x, 3),
        _F("sin", 1, FLOATS, np.sin, 24),
        _F("cos", 1, FLOATS, np.cos, 24),
        _F("tan", 1, FLOATS, np.tan, 32),
        _F("asin", 1, FLOATS, np.arcsin, 24),
        _F("acos", 1, FLOATS, np.arccos, 24),
        _F("atan", 1, FLOATS, np.arctan, 20),
        _F("sinh", 1, FLOATS, np.sinh, 20),
        _F("cosh", 1, FLOATS, np.cosh, 10),
        _F("tanh", 1, FLOATS, np.tanh, 14),
        _F("asinh", 1, FLOATS, np.arcsinh, 30),
        _F("acosh", 1, FLOATS, np.arccosh, 30),
        _F("atanh", 1, FLOATS, np.arctanh, 24),
        _F("erf", 1, FLOATS, _each(math.erf), 20),
        _F("erfc", 1, FLOATS, _each(math.erfc), 32),
        _F("floor", 1, FLOATS, np.floor),
        _F("ceil", 1, FLOATS, np.ceil),
        _F("trunc", 1, FLOATS, np.trunc),
        _F("roundeven", 1, FLOATS, np.rint),
        _F("isnan", 1, FLOATS, np.isnan, result="bool"),
        _F("isinf", 1, FLOATS, np.isinf, result="bool"),
        _F("signbit", 1, FLOATS, np.signbit, result="bool"),
        _F("add", 2, NUMBERS, np.add, commutative=True),
        _F("sub", 2, NUMBERS, np.subtract),
        _F("mul", 2, NUMBERS, np.multiply, commutative=True),
        _F("div", 2, FLOATS, np.divide, 6),
        _F("floordiv", 2, INTEGERS, np.floor_divide, 24),
        _F("mod", 2, INTEGERS, np.mod, 24),
        _F("truncdiv", 2, INTEGERS, _truncdiv, 20),
        _F("truncrem", 2, INTEGERS, np.fmod, 20),
        _F("fmod", 2, FLOATS, np.fmod, 40),
        _F("pow", 2, NUMBERS, np.power, 48),
        _F("atan2", 2, FLOATS, np.arctan2, 32),
        _F("copysign", 2, FLOATS, np.copysign),
        _F("maximum", 2, NUMBERS, _maximum, commutative=True),
        _F("minimum", 2, NUMBERS, _minimum, commutative=True),
        _F("and", 2, BOOL | INTEGERS, np.bitwise_and, commutative=True),
        _F("or", 2, BOOL | INTEGERS, np.bitwise_or, commutative=True),
        _F("xor", 2, BOOL | INTEGERS, np.bitwise_xor, commutative=True),
        _F("shl", 2, INTEGERS, np.left_shift),
        _F("shr", 2, INTEGERS, np.right_shift),
        _F("eq", 2, BOOL | NUMBERS, np.equal, result="bool", commutative=True),
        _F("ne", 2, BOOL | NUMBERS, np.not_equal, result="bool", commutative=True),
        _F("lt", 2, NUMBERS, np.less, result="bool"),
        _F("le", 2, NUMBERS, np.less_equal, result="bool"),
        _F("gt", 2, NUMBERS, np.greater, result="bool"),
        _F("ge", 2, NUMBERS, np.greater_equal, result="bool"),
        _F("where", 3, ANY, np.where),
        _F("fma", 3, FLOATS, _each(_exact_fma, 3)),
        _F("cast", 1, ANY, None, result="given"),
        _F("bitcast", 1, ANY - BOOL, None, 0, result="given"),
    )
}

# The forms in `blocks.coarse`, for results that go straight into 16 bits, and the function that each stands for.
_COARSE_COSTS = {"exp": 2, "expm1": 9, "log1p": 9, "tanh": 10, "erf": 10}
PRECISE = {f"coarse_{name}": name for name in _COARSE_COSTS}
FUNCTIONS |= {name: replace(FUNCTIONS[of], name=name, cost=_COARSE_COSTS[of]) for name, of in PRECISE.items()}


def apply_function(name: str, arrays: Sequence[Array], operand: DType, result: DType) -> Array:
    """The function's value on arrays of dtype `operand`. Floats are computed in float64 and then rounded."""
    meaning = FUNCTIONS[name].meaning
    if meaning is None:
        return cast_array(arrays[0], operand, result) if name == "cast" else arrays[0].view(result.numpy)
    if name == "fma" and operand != dtypes.float64:
        meaning = _fma_of_float32
    with np.errstate(all="ignore"):
        if not operand.is_float or name == "where":
            return np.asarray(meaning(*arrays))
        exact = np.asarray(meaning(*(cast_array(array, operand, dtypes.float64) for array in arrays)))
    if not result.is_float:
        return exact
    return cast_array(cast_array(exact, dtypes.float64, widened(result)), widened(result), result)
