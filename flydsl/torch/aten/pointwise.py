"""Elementwise operators and conversions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

import flydsl.graph as fg
from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.graph.ir.rounding import is_narrow, round_number, widened
from flydsl.graph.ops.assertions import require
from flydsl.graph.ops.elementwise import in_float32
from flydsl.torch import private
from flydsl.torch.aten.table import Lowering, lowers, shape_of

_SAME_NAME = """
    abs acos acosh asin asinh atan atanh bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil
    copysign cos cosh erf erfc exp exp2 expm1 floor isinf isnan log log10 log1p log2 logical_and logical_not logical_or
    logical_xor maximum minimum reciprocal relu rsqrt sigmoid signbit silu sin sinh sqrt square tan tanh trunc
"""
# Beside a narrow float, `fg` keeps a scalar's precision in these. PyTorch does so only in the four basic operations.
_ROUNDING_SCALARS = "atan2 fmod hypot logaddexp pow remainder"
_OTHER_NAME = {
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "bitwise_not": "bitwise_invert",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "max.other": "maximum",
    "min.other": "minimum",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "round.default": "round",
    "where.self": "where",
}
_E4M3_MAX = 448.0


def _promoted(out: Any, *operands: Any) -> list[Any]:
    """Integers that give a float take PyTorch's default dtype, which need not be float32."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not out.dtype.is_floating_point or any(x.dtype.is_float for x in tensors):
        return list(operands)
    return [x.to(out.dtype) if isinstance(x, Tensor) else x for x in operands]


def _direct(function: Callable[..., Tensor]) -> Lowering:
    return lambda out, *operands: function(*_promoted(out, *operands))


for _name, _function in {**{name: name for name in _SAME_NAME.split()}, **_OTHER_NAME}.items():
    lowers(_name)(_direct(getattr(fg, _function)))


def _rounded(out: Any, x: Any) -> Any:
    """A scalar as an element of a narrow float result."""
    dtype = as_dtype(out.dtype)
    if not is_narrow(dtype):
        return x
    if isinstance(x, int | float):
        return round_number(x, dtype)
    return x.to(dtype) if isinstance(x, Tensor) else fg.asarray(x, dtype=dtype)


def _rounding_scalars(function: Callable[..., Tensor]) -> Lowering:
    return lambda out, *operands: function(*(_rounded(out, x) for x in _promoted(out, *operands)))


for _name in _ROUNDING_SCALARS.split():
    lowers(_name)(_rounding_scalars(getattr(fg, _name)))


def _scaled(out: Any, function: Callable[[Any, Any], Tensor], x: Any, other: Any, alpha: Any) -> Tensor:
    x, other = _promoted(out, x, other)
    if alpha == 1:
        return function(x, other)
    if out.dtype.is_floating_point:
        return in_float32(lambda a, b: function(a, b * alpha), x, other)
    return function(x, (other.to(out.dtype) if isinstance(other, Tensor) else other) * alpha)


@lowers("add")
def add(out: Any, x: Any, other: Any, alpha: Any = 1) -> Tensor:
    return _scaled(out, fg.add, x, other, alpha)


@lowers("sub")
def sub(out: Any, x: Any, other: Any, alpha: Any = 1) -> Tensor:
    return _scaled(out, fg.subtract, x, other, alpha)


@lowers("div", "true_divide")
def div(out: Any, x: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    """Only a divisor that is a scalar keeps its precision."""
    x, other = _promoted(out, x, other)
    x = _rounded(out, x)
    if (
        rounding_mode == "trunc"
        and out.dtype.is_floating_point
        and getattr(other, "dtype", None) == as_dtype(out.dtype)
    ):
        return fg.trunc(fg.divide(x, other))  # PyTorch rounds the quotient of two tensors to a narrow float first
    function = {None: fg.divide, "floor": fg.floor_divide, "trunc": fg.trunc_divide}[rounding_mode]
    return function(x, other)


@lowers("floor_divide")
def floor_divide(out: Any, x: Any, other: Any) -> Tensor:
    return div(out, x, other, "floor")


@lowers("threshold")
def threshold(out: Any, x: Tensor, threshold: Any, value: Any) -> Tensor:
    if not x.dtype.is_float and float in (type(threshold), type(value)):
        threshold, value = int(threshold), int(value)
    return fg.where(x <= threshold, value, x)


@lowers("fma", namespace="prims")
def fma(out: Any, a: Any, b: Any, c: Any) -> Tensor:
    return fg.fma(a, b, c) if out.dtype.is_floating_point else fg.add(fg.multiply(a, b), c)


@lowers("clamp")
def clamp(out: Any, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return fg.clip(*(each.to(out.dtype) if isinstance(each, Tensor) else each for each in (x, min, max)))


@lowers("require", namespace="flydsl")
def required(out: Any, condition: Tensor, x: Tensor, message: str) -> Tensor:
    return require(condition, x, message)


@lowers("gelu")
def gelu(out: Any, x: Tensor, approximate: str = "none") -> Tensor:
    return fg.gelu(x, approximate)


@lowers("sign")
def sign(out: Any, x: Tensor) -> Tensor:
    return fg.where(fg.isnan(x), 0, fg.sign(x)) if x.dtype.is_float else fg.sign(x)


@lowers("fmax")
def fmax(out: Any, x: Tensor, other: Tensor) -> Tensor:
    return fg.where((x >= other) | (other != other), x, other)


@lowers("fmin")
def fmin(out: Any, x: Tensor, other: Tensor) -> Tensor:
    return fg.where((x <= other) | (other != other), x, other)


@functools.cache
def _e4m3_saturates() -> bool:
    """PyTorch's conversion overflows to NaN in some versions, and to the greatest value in others."""
    with private.unset_fake_temporarily():
        return bool(torch.tensor(2 * _E4M3_MAX, device="cpu").to(torch.float8_e4m3fn).float().isfinite())


def convert(x: Tensor, torch_dtype: Any) -> Tensor:
    dtype = as_dtype(torch_dtype)
    if x.dtype.is_float and dtype.is_integer and (dtype.bits < 32 or dtype == fg.uint32):
        return x.to(fg.int32 if dtype.bits < 32 else fg.int64).to(dtype)  # PyTorch wraps: -1.0 is 255 as uint8
    if dtype == fg.float8_e4m3fn and x.dtype != dtype and _e4m3_saturates():
        x = fg.clip(x.to(fg.float32), -_E4M3_MAX, _E4M3_MAX)
    return x.to(dtype)


@lowers("_to_copy", "clone", "lift_fresh_copy")
@lowers("convert_element_type", namespace="prims")
def to_copy(out: Any, x: Tensor, dtype: Any = None, **placement: Any) -> Tensor:
    return convert(x, out.dtype)


@lowers("copy.default", "copy_.default")
def copy(out: Any, destination: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    source = convert(source, out.dtype) if isinstance(source, Tensor) else fg.asarray(source, dtype=out.dtype)
    return fg.broadcast_to(source, shape_of(out))


@lowers("view.dtype")
def view_dtype(out: Any, x: Tensor, dtype: Any) -> Tensor:
    return fg.bitcast(x, dtype)


@lowers("round.decimals")
def round_decimals(out: Any, x: Tensor, *, decimals: int) -> Tensor:
    if not x.dtype.is_float:
        raise ArgumentError("it rounds integers to decimals")
    power = 10.0 ** abs(decimals)
    if decimals < 0:
        return in_float32(lambda wide: fg.round(wide / power) * power, x)
    return in_float32(lambda wide: fg.round(wide * power) / power, x)


@lowers("ldexp.Tensor")
def ldexp(out: Any, x: Tensor, exponent: Tensor) -> Tensor:
    """In steps for an integer exponent, since the power alone may overflow where the product does not."""
    wide = widened(as_dtype(out.dtype))
    if exponent.dtype.is_float:
        return x.to(wide) * fg.exp2(exponent)
    bias, fraction = (1023, 52) if wide == fg.float64 else (127, 23)
    result, remaining = x.to(wide), exponent.to(fg.int64)
    for _ in range(3):
        step = fg.clip(remaining, 1 - bias, bias)
        power = ((step + bias) << fraction).to(fg.int64 if wide == fg.float64 else fg.int32)
        result, remaining = result * fg.bitcast(power, wide), remaining - step
    return result


@lowers("nextafter")
def nextafter(out: Any, x: Tensor, toward: Tensor) -> Tensor:
    return fg.nextafter(x.to(out.dtype), toward.to(out.dtype))
