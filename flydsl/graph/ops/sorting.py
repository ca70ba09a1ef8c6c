"""Sorts and selections. Equal elements keep their order, both zeros are equal, and NaN is larger than any number."""

from __future__ import annotations

import math
from typing import Any

from flydsl import dtypes
from flydsl.errors import ArgumentError
from flydsl.graph.ir.rounding import is_float8
from flydsl.graph.ops import reductions
from flydsl.graph.ops.checks import as_axis, as_extent, replaced
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import isnan, where
from flydsl.graph.ops.indexing import take_along_axis
from flydsl.graph.ops.manipulation import moveaxis, reshape, sliced
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, upper_bound

MAX_LENGTH = 1 << 29


def _first(x: Tensor, count: Extent, axis: int, descending: bool, place: Extent | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` elements of the sorted axis, or the one at `place`, and their indices."""
    length = x.shape[axis]
    if (longest := upper_bound(length)) > MAX_LENGTH:
        raise ArgumentError(f"x: an axis of {longest:,} elements is longer than the {MAX_LENGTH:,} that can be sorted")
    if longest == 1 or upper_bound(count) == 0 or 0 in x.shape:
        indices = positions(x.graph, replaced(x.shape, axis, count), axis)
        return sliced(x, {axis: slice(count)}), astype(indices, dtypes.int64)
    working = dtypes.uint8 if x.dtype is dtypes.bool_ else dtypes.float32 if is_float8(x.dtype) else x.dtype
    moved = moveaxis(astype(x, working), axis, -1)
    others = moved.shape[:-1]
    rows = reshape(moved, (math.prod(others), length))
    types = [((rows.shape[0], count), dtype) for dtype in (working, dtypes.int64)]
    found = x.graph.emit_node("sort", [rows], types, {"descending": bool(descending), "place": place}).results
    values, indices = (moveaxis(reshape(Tensor(x.graph, each), (*others, count)), -1, axis) for each in found)
    return astype(values, x.dtype), indices


def _along(x: Any, axis: int) -> tuple[Tensor, int, Extent]:
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    return x, axis, x.shape[axis]


def _count(k: Any, least: int, length: Extent) -> Extent:
    if not least <= (k := as_extent(k, "k")) <= length:
        raise ArgumentError(f"k: expected {least} to {length}, the length of the axis, got {k}")
    return k


def sort(x: Any, axis: int = -1, *, descending: bool = False, stable: bool = True, return_indices: bool = False) -> Any:
    """The elements in order along the axis, with their int64 indices if asked. It is always stable."""
    x, axis, length = _along(x, axis)
    values, indices = _first(x, length, axis, descending)
    return (values, indices) if return_indices else values


def argsort(x: Any, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The int64 indices that sort the axis. Of equal elements, the lowest index always comes first."""
    x, axis, length = _along(x, axis)
    return _first(x, length, axis, descending)[1]


def top_k(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements and their int64 indices: the best first, the lowest index among equals."""
    x, axis, length = _along(x, axis)
    return _first(x, _count(k, 0, length), axis, largest)


def _without_axis(x: Tensor, axis: int, keepdims: bool) -> Tensor:
    return x if keepdims else reshape(x, replaced(x.shape, axis))


def kthvalue(x: Any, k: int, axis: int = -1, *, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The `k`-th smallest element, counted from 1, and its int64 index."""
    x, axis, length = _along(x, axis)
    values, indices = _first(x, 1, axis, False, _count(k, 1, length) - 1)
    return _without_axis(values, axis, keepdims), _without_axis(indices, axis, keepdims)


def median(x: Any, axis: int = -1, *, keepdims: bool = False, return_indices: bool = False) -> Any:
    """The middle element, or the lower of the two. As in PyTorch, it is the first NaN if the axis has one."""
    x, axis, length = _along(x, axis)
    if length == 0:
        raise ArgumentError(f"x: axis {axis} of shape {x.shape} is empty, so it has no median")
    index = kthvalue(x, (length + 1) // 2, axis, keepdims=True)[1]
    if x.dtype.is_float:
        first_nan = reductions.min(where(isnan(x), positions(x.graph, x.shape, axis), length), axis, keepdims=True)
        index = where(first_nan < length, astype(first_nan, dtypes.int64), index)
    values = _without_axis(take_along_axis(x, index, axis, mode="clip"), axis, keepdims)
    return (values, _without_axis(index, axis, keepdims)) if return_indices else values
