"""Searches in sorted sequences."""

from __future__ import annotations

from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.ops.indexing import never_negative
from flydsl.graph.ops.searching import bisect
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
    """As in PyTorch, a search goes on past a NaN in the sequence."""
    return bisect(sequence, values, lambda passed: passed > values if right else passed >= values)


@lowers("bucketize")
def bucketize(out: Any, values: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(out, boundaries, values, right=right)
