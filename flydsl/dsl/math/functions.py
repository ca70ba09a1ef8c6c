"""The functions of `fx.math`. Each promotes its operands, folds static ones, and otherwise emits its algorithm."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from flydsl.dsl import arithmetic, float_ops, trace
from flydsl.dsl.fastmath import FastMathFlags, resolve_flags
from flydsl.dsl.fastmath import fastmath as fastmath_context
from flydsl.dsl.float_ops import as_raw, from_raw
from flydsl.dsl.math import division, exponential, logarithm, raw, trigonometry
from flydsl.dsl.math.formats import FORMATS
from flydsl.dsl.math.raw import Raw
from flydsl.dsl.numeric import BFloat16, Boolean, Float32, Float64, Numeric
from flydsl.dsl.operations import provide
from flydsl.dsl.promotion import arithmetic_type, quotient_type
from flydsl.dsl.vector import broadcast_together
from flydsl.errors import ArgumentError

Algorithm = Callable[..., Raw]


def _floats(**operands: Any) -> list[Any]:
    """The operands in their common float type. Vectors get one shape, and scalars stay scalars."""
    checked = [x if type(x) in (int, float) else arithmetic.as_operand(x, name) for name, x in operands.items()]
    dtype = quotient_type(arithmetic_type(arithmetic.common_type(*checked)))
    return broadcast_together([arithmetic.cast(x, dtype) for x in checked])


def _fold(reference: Callable[..., Any], *operands: Numeric) -> Any:
    with np.errstate(all="ignore"):
        result = reference(*(x.value for x in operands))
    return Boolean(bool(result)) if isinstance(result, bool | np.bool_) else operands[0].dtype(float(result))


def _apply(algorithm: Algorithm, reference: Callable[..., Any], *operands: Any) -> Any:
    if all(x.is_static() for x in operands):
        return _fold(reference, *operands)
    return float_ops.compute(algorithm, *operands)


def _is_approximate(x: Any, fastmath: Any) -> bool:
    in_kernel = getattr(trace.active(), "is_kernel", False)
    return FastMathFlags.afn in resolve_flags(fastmath) and x.dtype is not Float64 and in_kernel


def _unary(name: str, algorithm: Algorithm, reference: Callable[..., Any], bare: Algorithm | None = None) -> Any:
    """`bare` is the hardware's own float32 form, which the "afn" flag allows."""

    def function(x: Any, *, fastmath: Any = None) -> Any:
        (x,) = _floats(x=x)
        return _apply(bare if _is_approximate(x, fastmath) and bare else algorithm, reference, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{name}(x) of a scalar, or of each element of a vector."
    return function


def _intrinsic(name: str) -> Algorithm:
    return lambda x: x.intrinsic(name)


def _hardware(name: str, factor: float = 1.0) -> Algorithm:
    return lambda x: x.hardware(name) if factor == 1 else x.hardware(name) * factor


def _rough_tanh(x: Raw) -> Raw:
    return x.hardware("tanh") if trace.isa.has("tanh", trace.current_target()) else exponential.tanh(x)


def _extended(function: np.ufunc) -> Callable[[float], Any]:
    """C libraries lose several bits of a float64 near large multiples of pi/2."""
    return lambda x: function(np.longdouble(x))


def _round_away(x: float) -> float:
    return np.copysign(np.trunc(x) + np.copysign(abs(np.modf(x)[0]) >= 0.5, x), x)


ceil = _unary("ceil", _intrinsic("ceil"), np.ceil)
floor = _unary("floor", _intrinsic("floor"), np.floor)
trunc = _unary("trunc", _intrinsic("trunc"), np.trunc)
round = _unary("round", raw.round_away, _round_away)
roundeven = _unary("roundeven", _intrinsic("roundeven"), np.rint)

exp = _unary("exp", exponential.exp, np.exp, lambda x: (x * exponential.LOG2_E).hardware("exp2"))
exp2 = provide(_unary("exp2", exponential.exp2, np.exp2))
expm1 = _unary("expm1", exponential.expm1, np.expm1)
log = _unary("log", logarithm.log, np.log, _hardware("log2", math.log(2)))
log2 = _unary("log2", logarithm.log2, np.log2, _hardware("log2"))
log10 = _unary("log10", logarithm.log10, np.log10, _hardware("log2", math.log10(2)))
log1p = _unary("log1p", logarithm.log1p, np.log1p)
sqrt = _unary("sqrt", division.sqrt, np.sqrt, _hardware("sqrt"))
rsqrt = provide(_unary("rsqrt", division.rsqrt, lambda x: 1 / np.sqrt(x), _hardware("rsqrt")))
cbrt = _unary("cbrt", logarithm.cbrt, np.cbrt)
reciprocal = _unary("reciprocal", division.reciprocal, np.reciprocal, _hardware("rcp"))

sin = _unary("sin", lambda x: trigonometry.sincos(x)[0], _extended(np.sin))
cos = _unary("cos", lambda x: trigonometry.sincos(x)[1], _extended(np.cos))
tan = _unary("tan", trigonometry.tan, _extended(np.tan))
asin = _unary("asin", trigonometry.asin, np.arcsin)
acos = _unary("acos", trigonometry.acos, np.arccos)
atan = _unary("atan", trigonometry.atan, np.arctan)
sinh = _unary("sinh", exponential.sinh, np.sinh)
cosh = _unary("cosh", exponential.cosh, np.cosh)
tanh = _unary("tanh", exponential.tanh, np.tanh, _rough_tanh)
asinh = _unary("asinh", logarithm.asinh, np.arcsinh)
acosh = _unary("acosh", logarithm.acosh, np.arccosh)
atanh = _unary("atanh", logarithm.atanh, np.arctanh)
erf = _unary("erf", exponential.erf, math.erf)
erfc = _unary("erfc", exponential.erfc, math.erfc)

isnan = _unary("isnan", lambda x: x.is_nan, np.isnan)
isinf = _unary("isinf", lambda x: abs(x).equals(math.inf), np.isinf)
isfinite = _unary("isfinite", lambda x: abs(x) < math.inf, np.isfinite)


def isnormal(x: Any, *, fastmath: Any = None) -> Any:
    """Whether x is finite, and neither zero nor subnormal in its own type."""
    (x,) = _floats(x=x)
    least = FORMATS[x.dtype.numpy_name].smallest_normal
    return _apply(lambda x: (abs(x) >= least) & (abs(x) < math.inf), lambda x: least <= abs(x) < math.inf, x)


def signbit(x: Any, *, fastmath: Any = None) -> Any:
    """Whether the sign bit is set, as it is in -0.0."""
    (x,) = _floats(x=x)
    return _fold(np.signbit, x) if x.is_static() else from_raw(Raw.of(x.ir_value()).is_negative, x)


def absf(x: Any, *, fastmath: Any = None) -> Any:
    """|x| as a float."""
    return abs(*_floats(x=x))


def copysign(mag: Any, sign: Any, *, fastmath: Any = None) -> Any:
    """The size of `mag` with the sign bit of `sign`."""
    mag, sign = _floats(mag=mag, sign=sign)
    if mag.is_static() and sign.is_static():
        return _fold(math.copysign, mag, sign)
    return float_ops.copysign(mag, sign)


def sincos(x: Any, *, fastmath: Any = None) -> tuple[Any, Any]:
    """(sin(x), cos(x)), for the price of one."""
    (x,) = _floats(x=x)
    if x.is_static():
        return sin(x), cos(x)
    sine, cosine = trigonometry.sincos(as_raw(x))
    return from_raw(sine, x), from_raw(cosine, x)


def atan2(y: Any, x: Any, *, fastmath: Any = None) -> Any:
    """The angle of the point (x, y), from -pi to pi."""
    return _apply(trigonometry.atan2, np.arctan2, *_floats(y=y, x=x))


def powf(base: Any, exp: Any, *, fastmath: Any = None) -> Any:
    """`base` to the power `exp`, with the special cases of C's pow."""
    return _apply(logarithm.powf, np.float_power, *_floats(base=base, exp=exp))


def fpowi(base: Any, exp: Any, *, fastmath: Any = None) -> Any:
    """A float to an integer power. The result has the type of `base`."""
    (base,), exp = _floats(base=base), arithmetic.as_operand(exp, "exp")
    if exp.dtype.is_float:
        raise ArgumentError(f"exp: fpowi takes an integer exponent, not {exp.dtype}; use fx.powf")
    if exp.is_static() and exp.value in (1, 2):
        return base if exp.value == 1 else base * base
    # Only float64 holds the large exponents to which a base near 1 can be raised.
    small = abs(exp.value) <= 1 << 24 if exp.is_static() else exp.dtype.width <= 16
    wide = base.to(Float32 if small and base.dtype is not Float64 else Float64)
    size = powf(abs(wide), exp.to(wide.dtype))
    return arithmetic.where(exp & 1, copysign(size, wide), size).to(base.dtype)


def fma(a: Any, b: Any, c: Any, *, fastmath: Any = None) -> Any:
    """a * b + c with one rounding; 16-bit floats round to float32 first."""
    a, b, c = _floats(a=a, b=b, c=c)

    def exactly(*numbers: float) -> float:
        x, y, z = numbers
        if not (math.isfinite(x) and math.isfinite(y)):
            return x * y + z
        if not math.isfinite(z):
            return z
        total = Fraction(x) * Fraction(y) + Fraction(z)
        return FORMATS["float64" if a.dtype is Float64 else "float32"].round(total) if total else x * y + z

    return _apply(raw.fma, exactly, a, b, c)


def clampf(x: Any, lo: Any, hi: Any, *, fastmath: Any = None) -> Any:
    """min(max(x, lo), hi). A NaN in any operand gives NaN."""
    x, lo, hi = _floats(x=x, lo=lo, hi=hi)
    with fastmath_context(fastmath):
        return arithmetic.binary("min", arithmetic.binary("max", x, lo), hi)


def fmod(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    """C's remainder, which has the sign of `a`. It is exact."""
    return _apply(division.fmod, np.fmod, *_floats(a=a, b=b))


def quotient(a: Any, b: Any, *, fastmath: Any = None) -> Any:
    """A fast a / b, right for zeros and infinities, and exact when the true quotient is a float of 2^-124 or more.

    When `b` is a scalar, its share of the work is done once and each element of `a` costs three instructions.
    """
    a, b = _floats(a=a, b=b)
    if b.is_static():
        return _apply(lambda a: division.quotient_by_constant(a, b.value), lambda a: np.divide(a, b.value), a)
    if a.is_static() and a.value == 1:
        return reciprocal(b, fastmath=fastmath)
    dividend, divisor = as_raw(a).broadcast(getattr(b, "numel", None)), as_raw(b)
    if _is_approximate(a, fastmath):
        return from_raw(dividend * divisor.hardware("rcp"), a, b)
    return from_raw(division.quotient(dividend, divisor, is_short=a.dtype is BFloat16), a, b)
