"""Subscripts and gathers, by NumPy's rules. A negative index counts from the end.

An index that is out of range is an error, unless a `mode` says what it means.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.errors import ArgumentError, BoundsError, TraceError
from flydsl.graph.ir.core import Shape
from flydsl.graph.ir.ranges import is_in_range, range_of
from flydsl.graph.ir.rounding import holds, integer_range
from flydsl.graph.ops.checks import as_axis, as_extent, as_int, broadcast_shapes, replaced
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import clip, minimum, where
from flydsl.graph.ops.manipulation import broadcast_to, reshape, sliced, walk
from flydsl.graph.ops.promotion import as_tensor, astype, fitting, index_dtype
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor

ReadMode = Literal["raise", "clip", "wrap", "fill"]
_READ_MODES = ("raise", "clip", "wrap", "fill")


def check_mode(mode: str, modes: Sequence[str] = _READ_MODES) -> None:
    if mode not in modes:
        raise ArgumentError(f"mode: expected one of {modes}, got {mode!r}")


def _check_bounds(index: int, extent: int, axis: int) -> None:
    if not -extent <= index < extent:
        raise BoundsError(f"index {index} is out of range for axis {axis}, which has {extent} elements")


def as_index(x: Tensor, axis: int, index: Any, mode: str = "raise") -> Tensor:
    """Under the modes "clip" and "wrap", the result is in range."""
    if isinstance(index, tuple | list):
        index = np.array(index, dtype=None if index else np.int64)
    tensor = as_tensor(index, x.graph, "indices")
    if tensor.dtype == dtypes.bool_:
        raise TraceError("indexing with a mask gives a shape that depends on the data; use fg.where")
    if not tensor.dtype.is_integer:
        raise ArgumentError(f"indices: expected integers, got {tensor.dtype}")
    if mode == "raise" and not isinstance(index, Tensor) and tensor.size:
        _check_bounds(int(np.min(index)), x.shape[axis], axis)
        _check_bounds(int(np.max(index)), x.shape[axis], axis)
    extent = x.shape[axis]
    if mode == "wrap" and extent:
        tensor = (tensor if tensor.dtype.bits == 64 else astype(tensor, dtypes.int64)) % extent
    if tensor.dtype == dtypes.uint64:  # the largest would wrap, and count from the end
        tensor = minimum(tensor, integer_range(dtypes.int64)[1])
    tensor = astype(tensor, dtypes.int32 if holds(dtypes.int32, tensor.dtype) else dtypes.int64)
    return _clipped(tensor, extent) if mode == "clip" else tensor


def _beside(index: Tensor, extent: int) -> Tensor:
    """The index in a dtype that holds the extent too."""
    return index if holds(index.dtype, index_dtype(extent)) else astype(index, dtypes.int64)


def _clipped(index: Tensor, extent: int) -> Tensor:
    return index if is_in_range(index.value, extent) else clip(_beside(index, extent), -extent, extent - 1)


def never_negative(index: Tensor, extent: int) -> Tensor:
    """For callers to whom a negative index is out of range, and does not count from the end."""
    if not index.dtype.is_integer or range_of(index.value).low >= 0:
        return index
    mark = index.graph.mark()
    moved = where(index < 0, extent, _beside(index, extent))
    index.graph.set_prefix(mark, "check_")
    return moved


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


def gather_or_fill(x: Tensor, indices: Sequence[Tensor], shape: Shape, fill_value: Any) -> Tensor:
    fill = x.graph.constant(fitting(fill_value, x.dtype, "fill_value"), shape, x.dtype)
    if x.size == 0:
        return fill
    axes = list(zip(indices, x.shape, strict=True))
    clipped = [_clipped(index, extent) for index, extent in axes]
    inside = [new == old for new, old in zip(clipped, indices, strict=True) if new is not old]
    found = gather(x, clipped, shape)
    return where(functools.reduce(Tensor.__and__, inside), found, fill) if inside else found


def _read(x: Tensor, indices: Sequence[Tensor], shape: Shape, mode: str, fill_value: Any) -> Tensor:
    check_mode(mode)
    if mode == "fill":
        return gather_or_fill(x, indices, shape, _default_fill(x) if fill_value is None else fill_value)
    if fill_value is not None:
        raise ArgumentError(f'fill_value: it needs mode="fill", not {mode!r}')
    return gather(x, indices, shape)


def _default_fill(x: Tensor) -> Any:
    """A value that stands out: NaN, the lowest signed integer, the highest unsigned one, or True."""
    if x.dtype.is_integer:
        return integer_range(x.dtype)[x.dtype.kind == "uint"]
    return math.nan if x.dtype.is_float else True


def take(x: Any, indices: Any, axis: int | None = None, *, mode: ReadMode = "raise", fill_value: Any = None) -> Tensor:
    """The axes of `indices` replace `axis`. Without an axis, `x` is flattened.

    An index that is out of range gives the nearer end with the mode "clip", counts round the axis with "wrap", and
    gives `fill_value` with "fill". As in NumPy's `take`, "clip" also turns every negative index into 0.
    """
    x = as_tensor(x, graph_of(x, indices))
    if axis is None:
        x, axis = reshape(x, x.size), 0
    axis = as_axis(axis, x.ndim)
    index = as_index(x, axis, indices, mode)
    index = clip(index, 0) if mode == "clip" else index
    return _read(x, *_every_index(x, {axis: index}, axis), mode, fill_value)


def take_along_axis(
    x: Any, indices: Any, axis: int = -1, *, mode: ReadMode = "raise", fill_value: Any = None
) -> Tensor:
    x = as_tensor(x, graph_of(x, indices))
    axis = as_axis(axis, x.ndim)
    index = as_index(x, axis, indices, mode)
    if index.ndim != x.ndim:
        raise ArgumentError(f"indices: shape {index.shape} does not have the rank of x, of shape {x.shape}")
    shape = broadcast_shapes(replaced(x.shape, axis, 1), index.shape)
    x = broadcast_to(x, replaced(shape, axis, x.shape[axis]))
    every = [index if each == axis else positions(x.graph, shape, each) for each in range(x.ndim)]
    return _read(x, every, shape, mode, fill_value)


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


class Picks(NamedTuple):
    """The index arrays of a subscript, which alone can name an element twice."""

    indices: Sequence[Tensor]
    extents: Shape  # of the axes that they index
    place: int  # of their own axes in the result


def subscript(x: Tensor, key: Any, mode: ReadMode = "raise", fill_value: Any = None) -> Tensor:
    """`x[key]`."""
    view, arrays, place, _, _ = _select(x, key, mode)
    if not arrays and mode == "raise" and fill_value is None:
        return view
    return _read(view, *_every_index(view, arrays, place), mode, fill_value)


def selected_indices(x: Tensor, key: Any, mode: str) -> tuple[list[Tensor], Shape, Picks]:
    """For each axis of `x`, the index of each element of `x[key]`; the shape of that; and the key's arrays."""
    view, arrays, place, slices, view_axes = _select(x, key, mode)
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
    return indices, shape, Picks(list(arrays.values()), tuple(view.shape[axis] for axis in arrays), place)


def _select(x: Tensor, key: Any, mode: str) -> _Selection:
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
        is_array = not isinstance(item, slice) and (_is_array(item) or mode != "raise")  # a mode covers integers too
        if isinstance(item, slice) or is_array:
            view_axes[axis] = len(shape)
        if isinstance(item, slice):
            slices[axis] = _checked_slice(item)
            shape.append(walk(slices[axis], x.shape[axis])[2])
            continue
        first_pick = len(shape) if first_pick is None else first_pick
        if is_array:
            arrays[len(shape)] = as_index(x, axis, item, mode)
            shape.append(x.shape[axis])
        else:
            index = as_extent(item, "index")
            _check_bounds(index, x.shape[axis], axis)
            slices[axis] = slice(index, index + 1 or None)
    place = (first_pick or 0) if adjacent else 0
    return _Selection(reshape(sliced(x, slices), shape), arrays, place, slices, view_axes)
