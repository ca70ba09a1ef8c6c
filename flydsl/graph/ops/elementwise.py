"""Elementwise functions: promotion, broadcasting and guards around the table of scalar functions."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.errors import ArgumentError
from flydsl.graph.ir.functions import FUNCTIONS, PRECISE
from flydsl.graph.ir.rounding import is_narrow, widened
from flydsl.graph.ops.checks import broadcast_shapes
from flydsl.graph.ops.manipulation import broadcast_to
from flydsl.graph.ops.promotion import Operand, as_operand, as_tensor, astype, fitting, floating, result_type
from flydsl.graph.ops.revisions import revised
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor

# With these, an integer that is out of range for the dtype gives the right result modulo 2**bits.
_WRAPPING = frozenset({"add", "sub", "mul", "and", "or", "xor"})
# With these, a number beside a narrow float is not rounded to it first.
_KEEPING_PRECISION = frozenset({"add", "sub", "mul", "div", "pow", "fmod", "atan2", "fma"})
_COARSE_WHEN_NARROW = frozenset({"expm1", "log1p", "tanh"})


def _operands(*values: Any) -> list[Operand]:
    graph = graph_of(*values)
    return [as_operand(value, graph, f"operand {position}") for position, value in enumerate(values, 1)]


def _converted(operands: list[Operand], dtype: DType, *, wrap: bool = False) -> list[Tensor]:
    graph = graph_of(*operands)
    return [
        astype(operand, dtype)
        if isinstance(operand, Tensor)
        else graph.constant(operand if wrap else fitting(operand, dtype, f"operand {position}"), (), dtype)
        for position, operand in enumerate(operands, 1)
    ]


def _widened(operands: list[Operand], dtype: DType) -> list[Tensor]:
    """Tensors with axes are first rounded to `dtype`; numbers and tensors of rank 0 keep their precision."""
    rounded = [astype(x, dtype) if isinstance(x, Tensor) and x.ndim else x for x in operands]
    return _converted(rounded, widened(dtype))


def _emit(name: str, *tensors: Tensor) -> Tensor:
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    dtype = FUNCTIONS[name].result_dtype(tensors[-1].dtype)
    stretched = [broadcast_to(tensor, shape) for tensor in tensors]
    return tensors[0].graph.emit("elementwise", stretched, shape, dtype, function=name)


def apply(name: str, *values: Any) -> Tensor:
    """One function of the table, on operands that are promoted and broadcast."""
    function, operands = FUNCTIONS[name], _operands(*values)
    dtype = result_type(*operands)
    if "int" not in function.kinds:
        dtype = floating(dtype)
    if dtype.is_float and "float" not in function.kinds:
        raise ArgumentError(f"the bitwise operation {name!r} takes integers or bools, not {dtype}")
    if dtype == dtypes.bool_ and name in ("neg", "sub"):
        raise ArgumentError("bools cannot be negated or subtracted; use ~ or ^, or convert them with .to(dtype)")
    mixed = any(not isinstance(operand, Tensor) or operand.dtype != dtype for operand in operands)
    if dtype.is_float and mixed and name in _KEEPING_PRECISION:
        tensors = _widened(operands, dtype)
    else:
        tensors = _converted(operands, dtype, wrap=name in _WRAPPING)
    if not function.supports(tensors[0].dtype):
        tensors = [astype(tensor, dtypes.float32 if dtype.is_float else dtypes.uint8) for tensor in tensors]
    if name in _COARSE_WHEN_NARROW and is_narrow(tensors[0].dtype):
        name = f"coarse_{name}"
    return astype(_emit(name, *tensors), function.result_dtype(dtype))


def _unary(name: str) -> Callable[[Any], Tensor]:
    return lambda x: apply(name, x)


def _binary(name: str) -> Callable[[Any, Any], Tensor]:
    return lambda x1, x2: apply(name, x1, x2)


def _rounding(name: str) -> Callable[[Any], Tensor]:
    def function(x: Any) -> Tensor:
        x = as_tensor(x)
        return apply(name, x) if x.dtype.is_float else x

    return function


def _logical(name: str) -> Callable[..., Tensor]:
    return lambda *values: apply(name, *_converted(_operands(*values), dtypes.bool_))


negative, abs, bitwise_invert = map(_unary, ("neg", "abs", "not"))
exp, exp2, expm1 = map(_unary, ("exp", "exp2", "expm1"))
log, log2, log10, log1p = map(_unary, ("log", "log2", "log10", "log1p"))
sqrt, rsqrt, reciprocal = map(_unary, ("sqrt", "rsqrt", "reciprocal"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
erf, erfc, isnan, isinf, signbit = map(_unary, ("erf", "erfc", "isnan", "isinf", "signbit"))
floor, ceil, trunc, round = map(_rounding, ("floor", "ceil", "trunc", "roundeven"))
add, subtract, multiply, divide = map(_binary, ("add", "sub", "mul", "div"))
atan2, copysign, maximum, minimum = map(_binary, ("atan2", "copysign", "maximum", "minimum"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("and", "or", "xor"))
equal, not_equal, less, less_equal, greater, greater_equal = map(_binary, ("eq", "ne", "lt", "le", "gt", "ge"))
logical_not, logical_and, logical_or, logical_xor = map(_logical, ("not", "and", "or", "xor"))


def in_float32(body: Callable[..., Tensor], *values: Any) -> Tensor:
    """Runs `body` on the promoted operands in float32 (or float64, if they are), and rounds once."""
    operands = _operands(*values)
    dtype = floating(result_type(*operands))
    return astype(body(*_widened(operands, dtype)), dtype)


def math_for(*values: Any) -> SimpleNamespace:
    """`exp`, `expm1`, `log1p`, `tanh` and `erf` for an `in_float32` of these values: coarse, if those are narrow."""
    coarse = is_narrow(floating(result_type(*_operands(*values))))
    return SimpleNamespace(**{precise: _unary(name if coarse else precise) for name, precise in PRECISE.items()})


def positive(x: Any) -> Tensor:
    return as_tensor(x)


def square(x: Any) -> Tensor:
    x = as_tensor(x)
    return x * x


def fma(x1: Any, x2: Any, x3: Any) -> Tensor:
    """`x1 * x2 + x3` with one rounding."""
    return apply("fma", x1, x2, x3)


def where(condition: Any, x1: Any, x2: Any) -> Tensor:
    graph = graph_of(condition, x1, x2)
    condition = as_tensor(condition, graph, "condition")
    if condition.dtype != dtypes.bool_:
        raise ArgumentError(f"condition: expected bool, got {condition.dtype}; compare it, as in `x != 0`")
    with graph:
        choices = _operands(x1, x2)
        return _emit("where", condition, *_converted(choices, result_type(*choices)))


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    x = as_tensor(x, graph_of(x, min, max))
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def isfinite(x: Any) -> Tensor:
    x = as_tensor(x)
    if not x.dtype.is_float:
        return x.graph.constant(True, x.shape, dtypes.bool_)
    return abs(astype(x, widened(x.dtype))) < math.inf


def sign(x: Any) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    x = as_tensor(x)
    if x.dtype.kind in ("bool", "uint"):
        return astype(x != 0, x.dtype)
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def pow(x1: Any, x2: Any) -> Tensor:
    """An integer to a negative power is 0, unless it is 1 or -1. The powers ±0.5 are square roots."""
    if isinstance(x2, float) and builtins.abs(x2) == 0.5:
        return sqrt(x1) if x2 > 0 else rsqrt(x1)
    operands = _operands(x1, x2)
    dtype = result_type(*operands)
    if dtype.kind != "int":
        return apply("pow", *operands)
    base, exponent = _converted(operands, dtype)
    negative = exponent < 0
    power = apply("pow", base, where(negative, exponent & 1, exponent))
    return where(negative, where(abs(base) == 1, power, 0), power)


def _division(integer_function: str, float_body: Callable[[Tensor, Tensor], Tensor], x1: Any, x2: Any) -> Tensor:
    operands = _operands(x1, x2)
    dtype = result_type(*operands)
    if dtype.is_float:
        return in_float32(float_body, *operands)
    dividend, divisor = _converted(operands, dtype)
    by_zero = divisor == 0
    return astype(where(by_zero, 0, apply(integer_function, dividend, where(by_zero, True, divisor))), dtype)


def _crosses_zero(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _float_remainder(dividend: Tensor, divisor: Tensor) -> Tensor:
    rest = apply("fmod", dividend, divisor)
    return where(_crosses_zero(rest, divisor), rest + divisor, rest)


def _float_floor_divide(dividend: Tensor, divisor: Tensor) -> Tensor:
    # floor(a / b) is one too high where the quotient rounds up to an integer, so divide an exact multiple.
    rest = apply("fmod", dividend, divisor)
    quotient = round((dividend - rest) / divisor)
    quotient = where(_crosses_zero(rest, divisor), quotient - 1, quotient)
    plain = dividend / divisor
    return where(divisor == 0, plain, where(quotient == 0, copysign(0.0, plain), quotient))


def floor_divide(x1: Any, x2: Any) -> Tensor:
    """As Python's `//`. An integer divided by zero is 0."""
    return _division("floordiv", _float_floor_divide, x1, x2)


def remainder(x1: Any, x2: Any) -> Tensor:
    """As Python's `%`: it has the divisor's sign. For integers, a zero divisor gives 0."""
    return _division("mod", _float_remainder, x1, x2)


def trunc_divide(x1: Any, x2: Any) -> Tensor:
    """The quotient rounded towards zero. An integer divided by zero is 0."""
    return _division("truncdiv", lambda a, b: trunc(a / b), x1, x2)


def fmod(x1: Any, x2: Any) -> Tensor:
    """As C's `%`: it has the dividend's sign. For integers, a zero divisor gives 0."""
    return _division("truncrem", _binary("fmod"), x1, x2)


def _shift(name: str, x1: Any, x2: Any) -> Tensor:
    operands = _operands(x1, x2)
    dtype = result_type(*operands)
    if not dtype.is_integer:
        raise ArgumentError(f"only integers can be shifted, not {dtype}")
    value, count = _converted(operands, dtype)
    inside = (count >= 0) & (count < dtype.bits)
    shifted = apply(name, value, where(inside, count, dtype.bits - 1))
    return shifted if name == "shr" and dtype.kind == "int" else where(inside, shifted, 0)


def bitwise_left_shift(x1: Any, x2: Any) -> Tensor:
    """A count that is negative or past the width shifts every bit out."""
    return _shift("shl", x1, x2)


def bitwise_right_shift(x1: Any, x2: Any) -> Tensor:
    """Signed integers shift their sign in. A count that is negative or past the width shifts every bit out."""
    return _shift("shr", x1, x2)


def _ordered(first: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """(a, b) where `first` holds, else (b, a). Unlike `maximum`, it leaves a smooth function smooth at a tie."""
    return where(first, a, b), where(first, b, a)


@revised("logaddexp")
def logaddexp(x1: Any, x2: Any) -> Tensor:
    def body(a: Tensor, b: Tensor) -> Tensor:
        large, small = _ordered(a >= b, a, b)
        # Equal infinities have no difference.
        return large + log1p(exp(where((a == b) & isinf(a), 0, small - large)))

    return in_float32(body, x1, x2)


@revised("hypot")
def hypot(x1: Any, x2: Any) -> Tensor:
    def body(a: Tensor, b: Tensor) -> Tensor:
        large, small = _ordered(abs(a) >= abs(b), a, b)
        ratio = small / where(large == 0, 1, large)
        return where(isinf(a) | isinf(b), math.inf, abs(large) * sqrt(ratio * ratio + 1))

    return in_float32(body, x1, x2)
