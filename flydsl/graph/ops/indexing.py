"""Subscripts and gathers, by NumPy's rules. A negative index counts from the end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.errors import ArgumentError, BoundsError, TraceError
from flydsl.graph.ir.core import Shape
from flydsl.graph.ir.rounding import holds, integer_range
from flydsl.graph.ops.checks import as_axis, as_extent, as_int, broadcast_shapes, replaced
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import minimum
from flydsl.graph.ops.manipulation import broadcast_to, reshape, sliced, walk
from flydsl.graph.ops.promotion import as_tensor, astype, index_dtype
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor


def _check_bounds(index: int, extent: int, axis: int) -> None:
    if not -extent <= index < extent:
        raise BoundsError(f"index {index} is out of range for axis {axis}, which has {extent} elements")


def as_index(x: Tensor, axis: int, index: Any) -> Tensor:
    if isinstance(index, tuple | list):
        index = np.array(index, dtype=None if index else np.int64)
    tensor = as_tensor(index, x.graph, "indices")
    if tensor.dtype == dtypes.bool_:
        raise TraceError("indexing with a mask gives a shape that depends on the data; use fg.where")
    if not tensor.dtype.is_integer:
        raise ArgumentError(f"indices: expected integers, got {tensor.dtype}")
    if not isinstance(index, Tensor) and tensor.size:
        _check_bounds(int(np.min(index)), x.shape[axis], axis)
        _check_bounds(int(np.max(index)), x.shape[axis], axis)
    if tensor.dtype == dtypes.uint64:  # the largest would wrap, and count from the end
        tensor = minimum(tensor, integer_range(dtypes.int64)[1])
    return astype(tensor, dtypes.int32 if holds(dtypes.int32, tensor.dtype) else dtypes.int64)


def gather(x: Tensor, indices: Sequence[Tensor], shape: Shape) -> Tensor:
    if x.size == 0 and 0 not in shape:
        raise BoundsError(f"cannot take elements from a tensor of shape {x.shape}")
    return x.graph.emit("gather", (x, *(broadcast_to(index, shape) for index in indices)), shape, x.dtype)


def _every_index(x: Tensor, indices: dict[int, Tensor], place: int) -> tuple[list[Tensor], Shape]:
    """The indices broadcast together, and their axes stand at `place` among the axes that pass through."""
    block = broadcast_shapes(*(index.shape for index in indices.values()))
    passing = [axis for axis in range(x.ndim) if axis not in indices]
    extents = [x.shape[axis] for axis in passing]
    shape = (*extents[:place], *block, *extents[place:])
    every = {axis: reshape(index, index.shape + (1,) * (len(passing) - place)) for axis, index in indices.items()}
    for position, axis in enumerate(passing):
        every[axis] = positions(x.graph, shape, position if position < place else position + len(block))
    return [broadcast_to(every[axis], shape) for axis in range(x.ndim)], shape


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The axes of `indices` replace `axis`. Without an axis, `x` is flattened."""
    x = as_tensor(x, graph_of(x, indices))
    if axis is None:
        x, axis = reshape(x, x.size), 0
    axis = as_axis(axis, x.ndim)
    return gather(x, *_every_index(x, {axis: as_index(x, axis, indices)}, axis))


def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Tensor:
    x = as_tensor(x, graph_of(x, indices))
    axis = as_axis(axis, x.ndim)
    index = as_index(x, axis, indices)
    if index.ndim != x.ndim:
        raise ArgumentError(f"indices: shape {index.shape} does not have the rank of x, of shape {x.shape}")
    shape = broadcast_shapes(replaced(x.shape, axis, 1), index.shape)
    x = broadcast_to(x, replaced(shape, axis, x.shape[axis]))
    return gather(x, [index if each == axis else positions(x.graph, shape, each) for each in range(x.ndim)], shape)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray | list | tuple | bool) or hasattr(item, "__dlpack__")


def _checked_slice(item: slice) -> slice:
    start, stop = (None if part is None else as_extent(part, "a slice's bound") for part in (item.start, item.stop))
    step = None if item.step is None else as_int(item.step, "a slice's bound")
    if step == 0:
        raise ArgumentError("a slice's step cannot be zero")
    return slice(start, stop, step)


class _Selection(NamedTuple):
    """A subscript as a view, and then index arrays on some axes of that view."""

    view: Tensor
    arrays: dict[int, Tensor]
    place: int  # of the arrays' axes in the result
    slices: dict[int, slice]  # by axis of the subscripted tensor
    view_axes: dict[int, int]  # for each of its axes that the view keeps


def subscript(x: Tensor, key: Any) -> Tensor:
    """`x[key]`."""
    view, arrays, place, _, _ = _select(x, key)
    return gather(view, *_every_index(view, arrays, place)) if arrays else view


def selected_indices(x: Tensor, key: Any) -> tuple[list[Tensor], Shape]:
    """For each axis of `x`, the index of each element of `x[key]`; and the shape of that."""
    view, arrays, place, slices, view_axes = _select(x, key)
    in_view, shape = _every_index(view, arrays, place)
    indices = []
    for axis, extent in enumerate(x.shape):
        start, step, _ = walk(slices.get(axis, slice(None)), extent)
        if axis not in view_axes:
            indices.append(x.graph.constant(start, shape, index_dtype(extent)))
        elif axis in slices:
            indices.append(astype(in_view[view_axes[axis]], index_dtype(extent)) * step + start)
        else:
            indices.append(in_view[view_axes[axis]])
    return indices, shape


def _select(x: Tensor, key: Any) -> _Selection:
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    consumed = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise BoundsError("a subscript can have only one ellipsis")
    if consumed > x.ndim:
        raise BoundsError(f"{consumed} indices are too many for a tensor of shape {x.shape}")
    picking = [k for k, item in enumerate(items) if not (item is None or item is Ellipsis or isinstance(item, slice))]
    adjacent = not picking or picking[-1] - picking[0] + 1 == len(picking)
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * (x.ndim - consumed)

    slices: dict[int, slice] = {}
    arrays: dict[int, Tensor] = {}  # by axis of the sliced and reshaped tensor
    shape: list[int] = []
    view_axes: dict[int, int] = {}
    first_pick = None
    axes = iter(range(x.ndim))
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis = next(axes)
        if isinstance(item, slice) or _is_array(item):
            view_axes[axis] = len(shape)
        if isinstance(item, slice):
            slices[axis] = _checked_slice(item)
            shape.append(walk(slices[axis], x.shape[axis])[2])
            continue
        first_pick = len(shape) if first_pick is None else first_pick
        if _is_array(item):
            arrays[len(shape)] = as_index(x, axis, item)
            shape.append(x.shape[axis])
        else:
            index = as_extent(item, "index")
            _check_bounds(index, x.shape[axis], axis)
            slices[axis] = slice(index, index + 1 or None)
    place = (first_pick or 0) if adjacent else 0
    return _Selection(reshape(sliced(x, slices), shape), arrays, place, slices, view_axes)
