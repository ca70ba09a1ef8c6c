"""Operators that write at given indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.graph.ir.rounding import integer_range, widened
from flydsl.graph.ops.assertions import require
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.indexing import never_negative
from flydsl.graph.ops.manipulation import sliced, walk
from flydsl.graph.ops.scatters import FEW_COMPARISONS, SHORT_COUNT
from flydsl.sizes import upper_bound
from flydsl.torch.aten.pointwise import convert
from flydsl.torch.aten.reductions import vector_norm
from flydsl.torch.aten.shapes import slice_scatter
from flydsl.torch.aten.table import lowers, shape_of, with_an_axis

_COMBINES = {None: None, "add": "add", "sum": "add", "mean": "add", "amax": "maximum", "amin": "minimum"}
_SMALL_PART = 4  # a part that is this many times smaller than its tensor is scattered, and a larger one concatenated


def _combined(x: Tensor, key: Any, source: Any, reduce: str | None, include_self: bool = True) -> Tensor:
    if reduce not in _COMBINES:
        raise ArgumentError(f"flydsl has no scatter that combines by {reduce!r}")
    combine, base = _COMBINES[reduce], x.to(widened(x.dtype)) if reduce else x
    if not include_self:
        low, high = (-float("inf"), float("inf")) if x.dtype.is_float else integer_range(x.dtype)
        base = base.at[key].set({"maximum": low, "minimum": high}.get(str(combine), 0))
    result = fg.scatter(base, key, source, combine=combine, repeatable=torch.are_deterministic_algorithms_enabled())
    if reduce != "mean":
        return result
    counts = fg.maximum(fg.full(x.shape, int(include_self), dtype=fg.int32).at[key].add(1), 1)
    return result / counts if x.dtype.is_float else result // counts


def accumulated(shape: Sequence[int], key: Any, source: Tensor) -> Tensor:
    """Zeros, with each element of `source` added at its place."""
    return _combined(fg.zeros(shape, dtype=source.dtype), key, source, "add")


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (fg.bool, fg.uint8)


def _of_rank(x: Tensor, rank: int) -> Tensor:
    """Adds or drops leading axes of one element."""
    return fg.reshape(x, ((1,) * rank + x.shape)[x.ndim :])


def _ranks(mask: Tensor) -> Tensor:
    """How many true elements come before each true one, and 0 for the others."""
    return fg.where(mask, fg.reshape(fg.cumulative_sum(fg.reshape(mask, -1)), mask.shape) - 1, 0)


def _under_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    if not (x.size and values.size):
        return x
    mask, values = mask != 0, _of_rank(convert(values, x.dtype), x.ndim - mask.ndim + 1)
    rows = fg.zeros((1,) * mask.ndim, dtype=fg.int32) if values.shape[axis] == 1 else _ranks(mask)
    if values.shape[axis] != 1:
        fits = fg.sum(mask) == values.shape[axis]
        mask = require(fits, mask, "the values are not as many as the elements that the mask selects")
    spread = fg.take(values, rows, axis)
    mask = fg.reshape(mask, mask.shape + (1,) * (x.ndim - axis - mask.ndim))
    return fg.where(mask, x + spread if accumulate else spread, x)


@lowers("index_put", "_unsafe_index_put")
def index_put(
    out: Any, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if any(map(_is_mask, indices)):
        if len(given) > 1:
            raise ArgumentError("it has a mask beside other indices")
        return _under_mask(x, *given[0], values, accumulate)
    key = tuple(slice(None) if index is None else index for index in indices)
    return _combined(x, key, _of_rank(values, x[key].ndim), "add" if accumulate else None)


@lowers("assign", namespace="flydsl")
def assign(out: Any, x: Tensor, source: Tensor, *chain: Sequence[int]) -> Tensor:
    places = [(0, 1, extent) for extent in x.shape]  # the first index, the step and the count
    axes = list(range(x.ndim))  # that the chain has not dropped
    for dim, start, end, step in zip(*chain, strict=True):
        axis = axes[dim] if step else axes.pop(dim)
        first, stride, extent = places[axis]
        offset, step, count = walk(slice(start, end, step) if step else slice(start, start + 1 or None), extent)
        places[axis] = first + offset * stride, step * stride, count
    part = fg.reshape(convert(source, x.dtype), tuple(count for *_, count in places))
    key = tuple(slice(first, first + (count - 1) * step + 1 if count else first, step) for first, step, count in places)
    if part.size and _SMALL_PART * upper_bound(part.size) <= upper_bound(x.size):
        return x.at[key].set(part)
    for axis in reversed(range(x.ndim)):
        part = slice_scatter(out, x[key[:axis]], part, axis, key[axis].start, key[axis].stop, key[axis].step)
    return part


def _along(out: Any, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None, include_self: bool) -> Tensor:
    if not index.size:
        return x
    x, index = with_an_axis(x), with_an_axis(index)
    dim %= x.ndim
    extent = x.shape[dim]
    if isinstance(source, Tensor):
        source = sliced(with_an_axis(source), dict(enumerate(map(slice, index.shape))))
    else:
        source = fg.full((), source, dtype=x.dtype)
    if reduce is None and index.shape == (*x.shape[:dim], 1, *x.shape[dim + 1 :]):
        # One element of each row, as in a one-hot label. As a choice it fuses with its readers and is never stored.
        index = require((index >= 0) & (index < extent), index, "the index of a scatter is out of range")
        return fg.reshape(fg.where(positions(x.graph, x.shape, dim) == index, source, x), shape_of(out))
    index = never_negative(index, extent)
    key = tuple(index if axis == dim else positions(x.graph, index.shape, axis) for axis in range(x.ndim))
    return fg.reshape(_combined(x, key, source, reduce, include_self), shape_of(out))


@lowers("scatter")
def scatter(out: Any, x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Tensor:
    return _along(out, x, dim, index, source, reduce, True)


@lowers("scatter_add")
def scatter_add(out: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _along(out, x, dim, index, source, "add", True)


@lowers("scatter_reduce")
def scatter_reduce(
    out: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return _along(out, x, dim, index, source, reduce, include_self)


def _slices(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    """Updates the slices of `x` along `dim` that `index` names. None of these operators counts from the end."""
    whole = with_an_axis(x)
    key = (*[slice(None)] * (dim % whole.ndim), never_negative(with_an_axis(index), whole.shape[dim]))
    return fg.reshape(_combined(whole, key, with_an_axis(source), reduce, include_self), x.shape)


@lowers("index_copy")
def index_copy(out: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _slices(x, dim, index, source, None)


def _is_small_sum(places: Any, updates: Any, indices: Any) -> bool:
    """Whether each place may as well look at every update, which takes one launch and no atomics."""
    return (
        0 < upper_bound(places * updates) <= FEW_COMPARISONS
        and upper_bound(places) <= upper_bound(indices) <= SHORT_COUNT
    )


@lowers("index_add")
def index_add(out: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    source = source if alpha == 1 else (source * alpha).to(x.dtype)
    if x.ndim and x.dtype.is_float and _is_small_sum(x.shape[dim], source.size, index.size):
        index, dim, rank = with_an_axis(index), dim % x.ndim, x.ndim + 1
        index = require((index >= 0) & (index < x.shape[dim]), index, "the index of index_add is out of range")
        is_mine = positions(x.graph, (x.shape[dim], 1), 0) == index
        terms = fg.where(fg.expand_dims(is_mine, range(2, rank - dim)), fg.expand_dims(source, dim), 0)
        return x.to(widened(x.dtype)) + fg.sum(terms.to(widened(x.dtype)), dim + 1)
    return _slices(x, dim, index, source, "add")


@lowers("index_reduce")
def index_reduce(
    out: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return _slices(x, dim, index, source, reduce, include_self)


@lowers("index_fill")
def index_fill(out: Any, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    whole = with_an_axis(x)
    return fg.reshape(whole.at[(*[slice(None)] * (dim % whole.ndim), index)].set(value), x.shape)


@lowers("masked_scatter")
def masked_scatter(out: Any, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (fg.broadcast_to(each, shape_of(out)) for each in (x, mask))
    if not (x.size and source.size):
        return x
    return fg.where(mask, fg.take(source, _ranks(mask)), x)


@lowers("embedding_renorm")
def embedding_renorm(out: Any, weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = fg.take(weight, indices, 0).to(widened(weight.dtype))
    norms = fg.expand_dims(vector_norm(rows, norm_type), -1)
    return _combined(weight, indices, fg.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows), None)


@lowers("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def replication_pad_backward(out: Any, grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    rank = len(padding) // 2
    axes = enumerate(zip(padding[-2::-2], x.shape[-rank:], strict=True))
    key = [fg.clip(positions(x.graph, grad.shape[-rank:], k) - before, 0, extent - 1) for k, (before, extent) in axes]
    return accumulated(x.shape, (..., *key), grad)
