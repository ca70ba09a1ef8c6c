"""Grouped products, as in a mixture of experts: one axis is cut into runs, whose lengths are data."""

from __future__ import annotations

from typing import Any

from flydsl import dtypes
from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.ops.creation import zeros
from flydsl.graph.ops.elementwise import clip
from flydsl.graph.ops.manipulation import moveaxis
from flydsl.graph.ops.products import check_precision, multiplied, product_dtype
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import upper_bound

MAX_LENGTH = 1 << 30  # of the axis that is cut


def _transposed(x: Tensor) -> Tensor:
    return moveaxis(x, -1, -2)


def grouped_matmul(x1: Any, x2: Any, ends: Any, *, precision: str | None = None, out_dtype: Any = None) -> Tensor:
    """A product for each of G groups. Group g is the run from `ends[g - 1]`, or 0, to `ends[g]` along one axis.

    (M, K) times (G, K, N) cuts M, and (G, M, K) times (K, N) cuts N. Both give (M, N), with zeros after the last group.
    (M, K) times (K, N) cuts K, and gives (G, M, N). Ends that fall, or pass the axis, are an error when it runs.
    """
    check_precision(precision)
    graph = graph_of(x1, x2, ends)
    a, b, ends = (as_tensor(x, graph, name) for x, name in ((x1, "x1"), (x2, "x2"), (ends, "ends")))
    if (a.ndim, b.ndim) not in ((2, 3), (3, 2), (2, 2)) or a.shape[-1] != b.shape[-2]:
        raise ArgumentError(f"cannot multiply groups of matrices of shapes {a.shape} and {b.shape}")
    if ends.ndim != 1 or not ends.dtype.is_integer or any(x.shape[0] != ends.shape[0] for x in (a, b) if x.ndim == 3):
        raise ArgumentError(f"ends: expected an integer for each group, got {ends.dtype}{list(ends.shape)}")
    if a.ndim == 3:
        swapped = grouped_matmul(_transposed(b), _transposed(a), ends, precision=precision, out_dtype=out_dtype)
        return _transposed(swapped)

    cuts, length = ("rows", a.shape[0]) if b.ndim == 3 else ("terms", a.shape[1])
    if upper_bound(length) > MAX_LENGTH:
        raise ArgumentError(
            f"x1: groups can cut an axis of {MAX_LENGTH:,} elements, and this has {upper_bound(length):,}"
        )
    result = product_dtype(a, b) if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    shape = (int(ends.shape[0]),) * (cuts == "terms") + (a.shape[0], b.shape[-1])
    if 0 in (*a.shape, *b.shape, int(ends.shape[0])):
        with graph:
            return zeros(shape, dtype=result)
    a, b, accumulator = multiplied(a, b, result)
    if ends.dtype.bits > 32:  # one that is out of range must stay so
        ends = clip(astype(ends, dtypes.int64), -1, MAX_LENGTH + 1)
    operands, tf32 = (a, _transposed(b), astype(ends, dtypes.int32)), precision == "tf32" and a.dtype == dtypes.float32
    return astype(graph.emit("grouped_dot", operands, shape, accumulator, cuts=cuts, tf32=tf32), result)
