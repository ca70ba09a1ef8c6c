"""Functions that make a tensor from numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.ir.core import Number, Shape
from flydsl.graph.ops.checks import as_axis, as_extent, as_shape
from flydsl.graph.ops.elementwise import where
from flydsl.graph.ops.promotion import NUMBERS, as_tensor, astype, fitting, index_dtype, number_dtype, result_type
from flydsl.graph.tracing.builder import Graph, graph_of
from flydsl.graph.tracing.tensor import Tensor, check_device
from flydsl.sizes import Size, upper_bound


def asarray(obj: Any, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor from a tensor, a NumPy array, a number or nested lists of numbers."""
    check_device(device)
    if copy is False and not (isinstance(obj, Tensor) and (dtype is None or obj.dtype == dtype)):
        raise ArgumentError("copy: only a traced tensor of that dtype can be taken without a copy")
    if isinstance(obj, NUMBERS):
        return full((), obj, dtype=dtype)
    if isinstance(obj, np.generic):
        obj = np.asarray(obj)
    if isinstance(obj, tuple | list):
        try:
            obj = np.array(obj)
        except ValueError as error:
            raise ArgumentError(f"obj: {error}") from None
        if dtype is None and obj.dtype == np.float64:
            obj = obj.astype(np.float32)
    tensor = as_tensor(obj, argument="obj")
    return tensor if dtype is None else astype(tensor, dtype)


def full(shape: Any, fill_value: Number, *, dtype: Any = None, device: Any = None) -> Tensor:
    check_device(device)
    number = fitting(fill_value, dtypes.float64, "fill_value")
    element = number_dtype(number) if dtype is None else as_dtype(dtype)
    return graph_of().constant(fitting(number, element, "fill_value"), as_shape(shape), element)


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Zeros, which cost nothing until they are stored."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(x: Any, fill_value: Number, *, dtype: Any = None, device: Any = None) -> Tensor:
    x = as_tensor(x)
    with x.graph:
        return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device)


def zeros_like(x: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return zeros_like(x, dtype=dtype, device=device)


def positions(graph: Graph, shape: Shape, axis: int, *, reach: int = 0) -> Tensor:
    """Each element's index along `axis`, in the narrowest index dtype that also holds `reach`."""
    return graph.emit("iota", (), shape, index_dtype(max(upper_bound(shape[axis]), upper_bound(reach))), axis=axis)


def iota(shape: Any, axis: int = 0, *, dtype: Any = dtypes.int64) -> Tensor:
    """Each element is its own index along `axis`."""
    extents = as_shape(shape)
    return astype(positions(graph_of(), extents, as_axis(axis, len(extents))), dtype)


def arange(
    start: Number, stop: Number | None = None, step: Number = 1, *, dtype: Any = None, device: Any = None
) -> Tensor:
    check_device(device)
    if stop is None:
        start, stop = 0, start
    start, stop, step = (fitting(number, dtypes.float64, "arange") for number in (start, stop, step))
    if step == 0 or not all(isinstance(x, Size) or math.isfinite(x) for x in (start, stop, step)):
        raise ArgumentError(f"cannot count from {start} to {stop} in steps of {step}")
    natural = result_type(0, start, stop, step)
    result = natural if dtype is None else as_dtype(dtype)
    if natural.is_float:
        count: Any = max(math.ceil((stop - start) / step), 0)
        # float32 is exact for counting in whole numbers below 2**24; anything else would be rounded twice.
        whole = start % 1 == 0 and step % 1 == 0 and abs(start) + abs(stop) < 1 << 24
        working = dtypes.float32 if whole else dtypes.float64
    else:
        count = max((stop - start + step - (1 if step > 0 else -1)) // step, 0)
        working = index_dtype(abs(start) + abs(stop))
    return astype(iota((count,), dtype=working) * step + start, result)


def linspace(
    start: Number, stop: Number, num: int, *, dtype: Any = None, endpoint: bool = True, device: Any = None
) -> Tensor:
    check_device(device)
    index = iota(as_shape(num, "num"), dtype=dtypes.float64)
    values = index * ((stop - start) / max(num - 1 if endpoint else num, 1)) + start
    if endpoint and num > 1:
        values = where(index == num - 1, stop, values)
    return astype(values, dtypes.float32 if dtype is None else dtype)


def _diagonals(graph: Graph, shape: Shape) -> Tensor:
    """Column minus row."""
    if len(shape) < 2:
        raise ArgumentError(f"x: expected a matrix or a batch of them, got shape {shape}")
    return positions(graph, shape[-2:], 1) - positions(graph, shape[-2:], 0)


def eye(n_rows: int, n_cols: int | None = None, *, k: int = 0, dtype: Any = None, device: Any = None) -> Tensor:
    check_device(device)
    shape = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    return astype(_diagonals(graph_of(), shape) == as_extent(k, "k"), dtypes.float32 if dtype is None else dtype)


def tril(x: Any, k: int = 0) -> Tensor:
    x = as_tensor(x)
    return where(_diagonals(x.graph, x.shape) <= as_extent(k, "k"), x, False)


def triu(x: Any, k: int = 0) -> Tensor:
    x = as_tensor(x)
    return where(_diagonals(x.graph, x.shape) >= as_extent(k, "k"), x, False)
