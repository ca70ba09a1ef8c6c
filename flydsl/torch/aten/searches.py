"""Searches in sorted sequences."""

from __future__ import annotations

from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.ops.indexing import never_negative
from flydsl.sizes import upper_bound
from flydsl.torch.aten.table import lowers, shape_of


@lowers("searchsorted")
def searchsorted(
    out: Any,
    sequence: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if sorter is not None:
        sequence = fg.take_along_axis(sequence, never_negative(sorter, sequence.shape[-1]), -1)
    values = fg.broadcast_to(fg.asarray(values, dtype=fg.result_type(sequence, values)), shape_of(out))
    return position_in(sequence, values, right=right or side == "right")


def position_in(sequence: Tensor, values: Tensor, *, right: bool) -> Tensor:
    """Finds the position bit by bit, from the highest. NaN belongs at the end."""
    length, dtype, position = sequence.shape[-1], values.dtype, fg.zeros(values.shape, dtype=fg.int64)
    for bit in reversed(range(upper_bound(length).bit_length() if values.size else 0)):
        further = position + (1 << bit)
        index = fg.minimum(further, length) - 1
        passed = (fg.take(sequence, index) if sequence.ndim == 1 else fg.take_along_axis(sequence, index)).to(dtype)
        too_far = passed > values if right else passed >= values
        position = fg.where((further > length) | too_far, position, further)
    return position


@lowers("bucketize")
def bucketize(out: Any, values: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(out, boundaries, values, right=right)
