"""Functions that rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.graph.ir.core import Number
from flydsl.graph.ir.rounding import round_number
from flydsl.graph.ops.checks import (
    Axes,
    as_axes,
    as_axis,
    as_extent,
    as_extents,
    as_ints,
    as_shape,
    broadcast_shapes,
    replaced,
    stretches,
)
from flydsl.graph.ops.promotion import as_tensor, astype, fitting, result_type
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, same, upper_bound


def reshape(x: Any, shape: Any, *, copy: bool | None = None) -> Tensor:
    """One extent may be -1, and then follows from the others. No tensor changes, so `copy` has no effect."""
    x, asked = as_tensor(x), as_extents(shape, "shape")
    is_open = [same(extent, -1) for extent in asked]
    known = math.prod(extent for extent in asked if not same(extent, -1))
    extents = replaced(asked, is_open.index(True), x.size // known) if any(is_open) and known else asked
    if any(extent < 0 for extent in extents) or math.prod(extents) != x.size:
        raise ArgumentError(f"shape: cannot reshape {x.shape}, which has {x.size} elements, to {asked}")
    return x if same(extents, x.shape) else x.graph.emit("reshape", (x,), extents, x.dtype)


def permute_dims(x: Any, axes: Sequence[int]) -> Tensor:
    x = as_tensor(x)
    order = as_axes(axes, x.ndim, "axes")
    if len(order) != x.ndim:
        raise ArgumentError(f"axes: {axes} is not an order of the {x.ndim} axes of {x.shape}")
    return x.graph.emit("transpose", (x,), tuple(x.shape[axis] for axis in order), x.dtype, axes=order)


def matrix_transpose(x: Any) -> Tensor:
    return moveaxis(x, -2, -1)


def moveaxis(x: Any, source: Axes, destination: Axes) -> Tensor:
    x = as_tensor(x)
    sources, destinations = as_axes(source, x.ndim, "source"), as_axes(destination, x.ndim, "destination")
    if len(sources) != len(destinations):
        raise ArgumentError(f"source {source} and destination {destination} differ in length")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def broadcast_to(x: Any, shape: Any) -> Tensor:
    x, extents = as_tensor(x), as_shape(shape)
    if same(x.shape, extents):
        return x
    aligned = (1,) * (len(extents) - x.ndim) + x.shape
    if x.ndim > len(extents) or not all(map(stretches, aligned, extents)):
        raise ArgumentError(f"shape: cannot broadcast {x.shape} to {extents}")
    if x.value.node.op == "constant" and not x.value.named:
        return x.graph.emit("constant", (), extents, x.dtype, **x.value.node.attrs)
    x = reshape(x, aligned)
    return x if same(aligned, extents) else x.graph.emit("broadcast", (x,), extents, x.dtype)


def broadcast_arrays(*arrays: Any) -> list[Tensor]:
    tensors = _tensors(arrays)
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [broadcast_to(tensor, shape) for tensor in tensors]


def expand_dims(x: Any, axis: int | Sequence[int] = 0) -> Tensor:
    x = as_tensor(x)
    shape = list(x.shape)
    for place in sorted(as_axes(axis, x.ndim + len(as_ints(axis, "axis")))):
        shape.insert(place, 1)
    return reshape(x, shape)


def squeeze(x: Any, axis: int | Sequence[int]) -> Tensor:
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    if any(x.shape[dropped] != 1 for dropped in axes):
        raise ArgumentError(f"axis: {axis} does not have extent 1 in {x.shape}")
    return reshape(x, [extent for kept, extent in enumerate(x.shape) if kept not in axes])


def walk(item: slice, extent: Extent) -> tuple[Extent, int, Extent]:
    """The start, the step and the count of what a Python slice takes from an axis."""
    step = 1 if item.step is None else item.step
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def place(bound: Extent, default: Extent) -> Extent:
        if bound is None:
            return default
        return max(bound + extent, first) if bound < 0 else min(bound, last)

    start = place(item.start, first if step > 0 else last)
    stop = place(item.stop, last if step > 0 else first)
    distance = max(stop - start if step > 0 else start - stop, 0)
    count = (distance + abs(step) - 1) // abs(step)
    return start if count else 0, step if upper_bound(count) > 1 else 1, count


def sliced(x: Tensor, slices: dict[int, slice]) -> Tensor:
    """Applies a Python slice to some of the axes."""
    walks = [walk(slices.get(axis, slice(None)), extent) for axis, extent in enumerate(x.shape)]
    if all(same(taken, (0, 1, extent)) for taken, extent in zip(walks, x.shape, strict=True)):
        return x
    starts, steps, counts = zip(*walks, strict=True)
    return x.graph.emit("slice", (x,), counts, x.dtype, starts=starts, steps=steps)


def flip(x: Any, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    return sliced(x, dict.fromkeys(as_axes(axis, x.ndim), slice(None, None, -1)))


def split(x: Any, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cuts an axis into `sizes` equal parts, or into parts of the listed extents."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    extents = as_shape(sizes, "sizes")
    if not isinstance(sizes, Sequence):
        extents = (x.shape[axis] // max(extents[0], 1),) * extents[0]
    if sum(extents) != x.shape[axis]:
        raise ArgumentError(f"sizes: {sizes} does not divide up the {x.shape[axis]} elements of axis {axis}")
    parts, start = [], 0
    for extent in extents:
        parts.append(sliced(x, {axis: slice(start, start + extent)}))
        start += extent
    return parts


def unstack(x: Any, axis: int = 0) -> tuple[Tensor, ...]:
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    return tuple(squeeze(part, axis) for part in split(x, [1] * x.shape[axis], axis))


def _tensors(arrays: Any) -> list[Tensor]:
    if not isinstance(arrays, tuple | list) or not arrays:
        raise ArgumentError(f"arrays: expected a tuple or list of at least one tensor, got {arrays!r}")
    graph = graph_of(*arrays)
    return [as_tensor(array, graph, f"arrays[{position}]") for position, array in enumerate(arrays)]


def concat(arrays: Sequence[Any], axis: int | None = 0) -> Tensor:
    tensors = _tensors(arrays)
    if axis is None:
        tensors, axis = [reshape(tensor, -1) for tensor in tensors], 0
    first = tensors[0]
    axis = as_axis(axis, first.ndim)
    for position, tensor in enumerate(tensors):
        if tensor.ndim != first.ndim or replaced(tensor.shape, axis) != replaced(first.shape, axis):
            raise ArgumentError(f"arrays[{position}]: {tensor.shape} cannot join {first.shape} along axis {axis}")
    if len(tensors) == 1:
        return first
    dtype = result_type(*tensors)
    shape = replaced(first.shape, axis, sum(tensor.shape[axis] for tensor in tensors))
    return first.graph.emit("concat", [astype(tensor, dtype) for tensor in tensors], shape, dtype, axis=axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    tensors = _tensors(arrays)
    for position, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise ArgumentError(f"arrays[{position}]: {tensor.shape} cannot be stacked on {tensors[0].shape}")
    return concat([expand_dims(tensor, axis) for tensor in tensors], axis)


def pad(x: Any, pad_width: Any, value: Number = 0) -> Tensor:
    """`pad_width` is a (before, after) pair for each axis, or one pair or one integer for all of them."""
    x = as_tensor(x)
    nested = isinstance(pad_width, Sequence) and all(isinstance(pair, Sequence) for pair in pad_width)
    pair = pad_width if isinstance(pad_width, Sequence) else (pad_width, pad_width)
    widths = [as_shape(each, "pad_width") for each in (pad_width if nested else [pair] * x.ndim)]
    if len(widths) != x.ndim or any(len(each) != 2 for each in widths):
        raise ArgumentError(f"pad_width: expected a (before, after) pair for each axis of {x.shape}, got {pad_width}")
    shape = tuple(extent + sum(each) for extent, each in zip(x.shape, widths, strict=True))
    value = round_number(fitting(value, x.dtype, "value"), x.dtype)
    return x.graph.emit("pad", (x,), shape, x.dtype, before=tuple(each[0] for each in widths), value=value)


def pad_axis(x: Tensor, axis: int, before: int, after: int, value: Number) -> Tensor:
    return pad(x, [(before, after) if each == axis else (0, 0) for each in range(x.ndim)], value)


def roll(x: Any, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, x.size), as_extent(shift, "shift"), 0), x.shape)
    axes = [as_axis(each, x.ndim) for each in as_ints(axis, "axis")]
    shifts = as_extents(shift, "shift") * (1 if isinstance(shift, Sequence) else len(axes))
    if len(shifts) != len(axes):
        raise ArgumentError(f"shift {shift} and axis {axis} differ in length")
    rolled: Tensor = x
    for along, distance in zip(axes, shifts, strict=True):
        cut = -distance % max(x.shape[along], 1)
        rolled = concat([sliced(rolled, {along: slice(cut, None)}), sliced(rolled, {along: slice(cut)})], along)
    return rolled


def repeat(x: Any, repeats: int, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row. The count is a Python integer, since it decides the shape."""
    x = as_tensor(x)
    if axis is None:
        x, axis = reshape(x, x.size), 0
    axis, (count,) = as_axis(axis, x.ndim), as_shape(as_extent(repeats, "repeats"), "repeats")
    copies = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, x.shape[axis], count))
    return reshape(copies, replaced(x.shape, axis, x.shape[axis] * count))


def tile(x: Any, repetitions: Sequence[int]) -> Tensor:
    x, counts = as_tensor(x), as_shape(repetitions, "repetitions")
    counts = (1,) * (x.ndim - len(counts)) + counts
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spread = reshape(x, [part for _, extent in pairs for part in (1, extent)])
    copies = broadcast_to(spread, [part for pair in pairs for part in pair])
    return reshape(copies, [count * extent for count, extent in pairs])
