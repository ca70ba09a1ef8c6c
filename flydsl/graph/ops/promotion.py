"""Turning what users pass into tensors, and PyTorch's rules for mixing dtypes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType, as_dtype
from flydsl.errors import ArgumentError, TraceError
from flydsl.graph.ir.core import Number
from flydsl.graph.ir.rounding import holds, integer_range, is_float8
from flydsl.graph.tracing.builder import Graph, graph_of
from flydsl.graph.tracing.tensor import Tensor, check_device
from flydsl.sizes import Extent, Real, Size, upper_bound

Operand = Tensor | Number
NUMBERS: Any = (bool, int, float, Size, Real)

_CATEGORY = {"bool": 0, "int": 1, "uint": 1, "float": 2}
_SIGNED = (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64)


def number_dtype(number: Number) -> DType:
    if isinstance(number, bool):
        return dtypes.bool_
    return dtypes.int64 if isinstance(number, int | Size) else dtypes.float32


def as_operand(value: Any, graph: Graph | None = None, argument: str = "x") -> Operand:
    """Numbers stay numbers, because they take the dtype of what they meet. As in PyTorch, NumPy's are no different."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):
        return (graph or graph_of()).literal(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, NUMBERS):
        return value
    if hasattr(value, "__dlpack__"):
        raise TraceError(
            f"{argument}: a {type(value).__module__}.{type(value).__name__} cannot be captured; "
            "pass it as an argument of the @fg.jit function"
        )
    raise ArgumentError(f"{argument}: expected a tensor, a NumPy array or a number, got {type(value).__name__}")


def as_tensor(value: Any, graph: Graph | None = None, argument: str = "x") -> Tensor:
    operand = as_operand(value, graph, argument)
    if isinstance(operand, Tensor):
        return operand
    dtype = number_dtype(operand)
    return (graph or graph_of()).constant(fitting(operand, dtype, argument), (), dtype)


def fitting(number: Any, dtype: DType, argument: str) -> Number:
    """Refuses a number that an integer dtype cannot hold."""
    if isinstance(number, np.generic):
        number = number.item()
    if not isinstance(number, NUMBERS):
        raise ArgumentError(f"{argument}: expected a number, got {number!r}")
    if dtype.is_integer:
        low, high = integer_range(dtype)
        if not low <= number <= high:
            raise ArgumentError(f"{argument}: {number} is outside the range of {dtype}")
    return number


def promote_types(first: DType, second: DType) -> DType:
    if first == second:
        return first
    if is_float8(first) or is_float8(second):
        raise ArgumentError(f"{first} and {second} do not mix; convert the 8-bit float with .to(dtype)")
    if _CATEGORY[first.kind] != _CATEGORY[second.kind]:
        return max(first, second, key=lambda dtype: _CATEGORY[dtype.kind])
    for candidate in (first, second, *((dtypes.float32,) if first.is_float else _SIGNED)):
        if holds(candidate, first) and holds(candidate, second):
            return candidate
    raise ArgumentError(f"no integer dtype holds both {first} and {second}; convert one with .to(dtype)")


def result_type(*operands: Any) -> DType:
    """The dtype that tensors, dtypes and Python numbers promote to.

    A tensor of rank 0 counts only if it is of a higher category (bool, integer, float) than all the tensors with
    axes, and a Python number only if it is of a higher one than all tensors.
    """
    with_axes: list[DType] = []
    without_axes: list[DType] = []
    numbers: list[DType] = []
    for operand in operands:
        if isinstance(operand, np.generic):
            operand = operand.item()
        if isinstance(operand, Tensor | np.ndarray):
            (with_axes if operand.ndim else without_axes).append(as_dtype(operand.dtype))
        elif isinstance(operand, NUMBERS):
            numbers.append(number_dtype(operand))
        else:
            with_axes.append(as_dtype(operand))
    tiers = [functools.reduce(promote_types, tier) for tier in (with_axes, without_axes, numbers) if tier]
    if not tiers:
        raise ArgumentError("result_type needs at least one tensor, dtype or number")
    return max(tiers, key=lambda dtype: _CATEGORY[dtype.kind])


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_float else dtypes.float32


def index_dtype(extent: Extent) -> DType:
    """Holds every index of an axis, and one value more."""
    return dtypes.int32 if upper_bound(extent) < 1 << 31 else dtypes.int64


def astype(x: Any, dtype: Any, *, copy: bool = True, device: Any = None) -> Tensor:
    """Floats round to nearest even and integers wrap. A float saturates as an integer, and NaN gives 0."""
    check_device(device)
    x, dtype = as_tensor(x), as_dtype(dtype)
    if x.dtype == dtype:
        return x
    return x.graph.emit("elementwise", (x,), x.shape, dtype, function="cast")


def bitcast(x: Any, dtype: Any) -> Tensor:
    """The same bits read as another dtype of the same width."""
    x, dtype = as_tensor(x), as_dtype(dtype)
    if x.dtype == dtype:
        return x
    if x.dtype.bits != dtype.bits or dtypes.bool_ in (x.dtype, dtype):
        raise ArgumentError(f"dtype: cannot read the bits of {x.dtype} as {dtype}; both must be numbers of one width")
    return x.graph.emit("elementwise", (x,), x.shape, dtype, function="bitcast")
