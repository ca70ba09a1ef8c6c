"""Views, indexing, and operators that make tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.indexing import never_negative
from flydsl.graph.ops.manipulation import sliced, walk
from flydsl.graph.ops.promotion import index_dtype
from flydsl.sizes import Size
from flydsl.torch.aten.pointwise import convert
from flydsl.torch.aten.table import lowers, shape_of, with_an_axis


@lowers("view.default", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "detach_copy")
def reshape(out: Any, x: Tensor, *described_by_out: Any) -> Tensor:
    return fg.reshape(x, shape_of(out))


@lowers("expand")
def expand(out: Any, x: Tensor, size: Any, implicit: bool = False) -> Tensor:
    return fg.broadcast_to(x, shape_of(out))


@lowers("broadcast_in_dim", namespace="prims")
def broadcast_in_dim(out: Any, x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    return fg.broadcast_to(fg.expand_dims(x, [axis for axis in range(len(shape)) if axis not in dims]), shape_of(out))


@lowers("permute")
def permute(out: Any, x: Tensor, dims: Sequence[int]) -> Tensor:
    return fg.permute_dims(x, dims)


@lowers("slice.Tensor")
def slice_(out: Any, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return sliced(x, {dim % x.ndim: slice(start, end, int(step))})


@lowers("select.int")
def select(out: Any, x: Tensor, dim: int, index: int) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (index,)]


@lowers("split_with_sizes")
def split_with_sizes(out: Any, x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return fg.split(x, list(sizes), dim)


@lowers("flip")
@lowers("rev", namespace="prims")
def flip(out: Any, x: Tensor, dims: Sequence[int]) -> Tensor:
    return fg.flip(x, dims) if x.ndim else x


@lowers("repeat")
def repeat(out: Any, x: Tensor, repeats: Sequence[int]) -> Tensor:
    return fg.tile(x, repeats)


@lowers("cat")
def cat(out: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # PyTorch skips a tensor of shape (0,) whatever the rank of the others.
    return fg.concat([x.to(out.dtype) for x in tensors if x.ndim == out.ndim], dim)


@lowers("constant_pad_nd")
def constant_pad(out: Any, x: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return pad_or_crop(x, widths, value)


def pad_or_crop(x: Tensor, widths: Sequence[tuple[int, int]], value: Any = 0) -> Tensor:
    padded = fg.pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], value)
    return padded[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)]


@lowers("slice_scatter")
def slice_scatter(
    out: Any, x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    dim %= x.ndim
    first, step, count = walk(slice(start, end, int(step)), x.shape[dim])
    source = convert(source, x.dtype)
    if not count:
        return x
    if step == 1:
        return fg.concat([sliced(x, {dim: slice(first)}), source, sliced(x, {dim: slice(first + count, None)})], dim)
    offset = fg.arange(x.shape[dim]) - first
    hit = (offset >= 0) & (offset % step == 0) & (offset // step < count)
    spread = fg.take(source, fg.where(hit, offset // step, 0), dim)
    return fg.where(fg.reshape(hit, (-1,) + (1,) * (x.ndim - dim - 1)), spread, x)


@lowers("select_scatter")
def select_scatter(out: Any, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return slice_scatter(out, x, fg.expand_dims(source, dim), dim, index, index + 1)


@lowers("gather.default")
def gather(out: Any, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if not index.size:
        return empty(out)
    x, index = with_an_axis(x), with_an_axis(index)
    within = {axis: slice(extent) for axis, extent in enumerate(index.shape) if axis != dim % x.ndim}
    return fg.reshape(fg.take_along_axis(sliced(x, within), never_negative(index, x.shape[dim]), dim), shape_of(out))


@lowers("index_select.default")
def index_select(out: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = with_an_axis(x)
    return fg.reshape(fg.take(x, never_negative(index, x.shape[dim]), dim), shape_of(out))


@lowers("embedding")
def embedding(out: Any, weight: Tensor, indices: Tensor, *for_the_gradient: Any) -> Tensor:
    return fg.take(weight, never_negative(indices, weight.shape[0]), 0)


@lowers("index.Tensor")
def index(out: Any, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if any(each is not None and each.dtype == fg.uint8 for each in indices):
        raise ArgumentError("PyTorch reads uint8 indices as a mask")
    return x[tuple(slice(None) if each is None else each for each in indices)]


@lowers("full", "full_like", "fill.Scalar")
def full(out: Any, size_or_tensor: Any, value: Any, **placement: Any) -> Tensor:
    return fg.full(shape_of(out), value, dtype=out.dtype)


@lowers("scalar_tensor")
def scalar_tensor(out: Any, value: Any, **placement: Any) -> Tensor:
    return fg.full((), value, dtype=out.dtype)


@lowers("empty", "empty_like", "empty_permuted", "empty_strided")
def empty(out: Any, *described_by_out: Any, **placement: Any) -> Tensor:
    return fg.zeros(shape_of(out), dtype=out.dtype)


@lowers("arange.start_step")
def arange(out: Any, start: Any, end: Any, step: Any = 1, **placement: Any) -> Tensor:
    if not out.dtype.is_floating_point and not all(isinstance(number, int | Size) for number in (start, end, step)):
        raise ArgumentError("it counts in floats but gives integers")
    return fg.arange(start, end, step, dtype=out.dtype)


@lowers("iota", namespace="prims")
def iota(out: Any, length: int, *, start: int, step: int, **placement: Any) -> Tensor:
    return fg.arange(start, start + length * step, step, dtype=out.dtype)


@lowers("unfold")
def unfold(out: Any, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not out.numel():
        return empty(out)
    x = with_an_axis(x)
    dim %= x.ndim
    shape = ((x.shape[dim] - size) // step + 1, size)
    index = positions(x.graph, shape, 0).to(index_dtype(x.shape[dim])) * step + positions(x.graph, shape, 1)
    return fg.reshape(fg.moveaxis(fg.take(x, index, dim), dim + 1, -1), shape_of(out))


@lowers("diagonal.default")
def diagonal(out: Any, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if not out.numel():
        return empty(out)
    along = fg.arange(out.shape[-1])
    return fg.moveaxis(x, (dim1, dim2), (-2, -1))[..., along + max(-offset, 0), along + max(offset, 0)]


@lowers("diagonal_scatter")
def diagonal_scatter(out: Any, x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if not source.size:
        return x
    matrices = fg.moveaxis(x, (dim1, dim2), (-2, -1))
    row, column = (fg.iota(matrices.shape[-2:], axis) for axis in (0, 1))
    along = fg.minimum(fg.minimum(row, column), source.shape[-1] - 1)
    result = fg.where(column - row == offset, fg.take(convert(source, x.dtype), along, -1), matrices)
    return fg.moveaxis(result, (-2, -1), (dim1, dim2))
