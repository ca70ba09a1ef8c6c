"""`embedding_bag` and its gradients. The bags' lengths are data, so the forward pass is a kernel written by hand."""

from __future__ import annotations

from typing import Any

import flydsl.graph as fg
from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops.assertions import require
from flydsl.graph.ops.indexing import never_negative
from flydsl.torch.aten.scatters import accumulated
from flydsl.torch.aten.searches import position_in
from flydsl.torch.aten.table import lowers, shape_of

SUM, MEAN, MAX = range(3)


def _edges(offsets: Tensor, bags: Any, count: Any) -> Tensor:
    """Where each bag starts, and then where the last ends."""
    given = offsets.to(fg.int64)
    edges = given if offsets.shape[0] > bags else fg.concat([given, fg.full((1,), count, dtype=fg.int64)])
    before = fg.concat([fg.zeros(1, dtype=fg.int64), edges[:-1]])
    is_valid = (before <= edges) & (edges <= count) & ((edges == 0) | (fg.arange(bags + 1) > 0))
    return require(
        is_valid, edges, "the offsets of embedding_bag have to start at 0, never fall, and lie within the indices"
    )


def _bag_of_each(offsets: Tensor, count: Any) -> Tensor:
    """One past the last bag for an index that none has."""
    return fg.maximum(position_in(offsets.to(fg.int64), fg.arange(count, dtype=fg.int64), right=True) - 1, 0)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    out: Any,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor]:
    """Of the three results that serve the gradient, PyTorch leaves some empty, depending on the device."""
    from flydsl.kernels._embedding_bag import embedding_bag as launcher

    (bags, features), (count,) = shape_of(out[0]), indices.shape
    if 0 in (count, bags, features):
        return [fg.zeros(shape_of(each), dtype=each.dtype) for each in out]
    if not weight.shape[0]:
        raise ArgumentError("it has indices but no rows")
    types = [((bags, features), weight.dtype), ((bags,), fg.int64), *[((bags, features), fg.int64)] * (mode == MAX)]
    operands = weight, indices, _edges(offsets, bags, count), per_sample_weights
    specs = tuple(fg.spec(*each) for each in types)
    result, sizes, *best = fg.kernel_call(launcher, (int(features), mode, int(padding_idx)), *operands, out=specs)
    owners = fg.minimum(_bag_of_each(offsets, count), bags - 1)
    extras = zip((owners, sizes, *(best or [sizes])), map(shape_of, out[1:]), strict=True)
    return [result, *(x if x.shape == shape else _cut_to(x, shape) for x, shape in extras)]


def _cut_to(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return fg.pad(x, [(0, 1)])[: shape[0]] if len(shape) == x.ndim == 1 else fg.zeros(shape, dtype=x.dtype)


def _of_each_index(grad: Tensor, indices: Tensor, offsets: Tensor, padding_idx: int) -> tuple[Tensor, Tensor]:
    """The bag of each index, and whether the index counts."""
    owners = _bag_of_each(offsets, indices.shape[0])
    return fg.minimum(owners, grad.shape[0] - 1), (owners < grad.shape[0]) & (indices != padding_idx)


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    out: Any,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    best: Tensor,
    rows: Any,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    if sparse or scale_grad_by_freq:
        raise ArgumentError("flydsl has neither its sparse gradient nor one scaled by frequency")
    if not (grad.size and indices.size):
        return fg.zeros(shape_of(out), dtype=out.dtype)
    wide = grad.to(widened(grad.dtype))
    if mode == MAX:
        is_filled = (sizes[: grad.shape[0], None] > 0) & (best >= 0)
        key = fg.maximum(best, 0), fg.arange(grad.shape[1])
        return accumulated(shape_of(out), key, fg.where(is_filled, wide, 0))
    owners, counts = _of_each_index(grad, indices, offsets, padding_idx)
    shares = fg.take(wide, owners, 0)
    if mode == MEAN:
        shares = shares / fg.maximum(fg.take(sizes, owners), 1).to(wide.dtype)[:, None]
    if per_sample_weights is not None:
        shares = shares * per_sample_weights.to(wide.dtype)[:, None]
    return accumulated(shape_of(out), never_negative(indices, rows), fg.where(counts[:, None], shares, 0))


@lowers("_embedding_bag_per_sample_weights_backward")
def per_sample_weights_backward(
    out: Any,
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    if not (grad.size and indices.size):
        return fg.zeros(shape_of(out), dtype=out.dtype)
    (owners, counts), wide = _of_each_index(grad, indices, offsets, padding_idx), widened(as_dtype(out.dtype))
    rows = fg.take(weight, never_negative(indices, weight.shape[0]), 0)
    return fg.where(counts, fg.sum(fg.take(grad, owners, 0).to(wide) * rows.to(wide), -1), 0)
