"""The `grouped_dot` node: products of runs of one axis, whose lengths are data.

Its third operand has the int32 end of each of G groups along that axis. The attribute `cuts` names the axis:

    "rows"    (M, K), (G, N, K) -> (M, N)      each run of rows has a matrix of its own; later rows give zeros
    "terms"   (M, K), (N, K)    -> (G, M, N)   each run of terms has a result of its own
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.errors import BoundsError
from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.rounding import widened

Array = np.ndarray[Any, Any]
BAD_ENDS = "the ends of a grouped product's groups fall, or lie outside the axis that they cut"


def is_valid(node: Node, result: Value, a: Value, b: Value, ends: Value) -> bool:
    (m, k), n, (groups,) = a.shape, b.shape[-2], ends.shape
    shapes = {"rows": ((groups, n, k), (m, n)), "terms": ((n, k), (groups, m, n))}[node.attrs["cuts"]]
    accumulators = (widened(a.dtype),) if a.dtype.is_float else (dtypes.int32, dtypes.int64)
    return (b.shape, result.shape) == shapes and result.dtype in accumulators and ends.dtype == dtypes.int32


def evaluate(node: Node, result: Value, a: Array, b: Array, ends: Array) -> Array:
    exact, cuts_rows = np.float64 if result.dtype.is_float else np.int64, node.attrs["cuts"] == "rows"
    a, b, edges = a.astype(exact), b.astype(exact), [0, *ends.tolist()]
    if sorted(edges) != edges or edges[-1] > a.shape[not cuts_rows]:
        raise BoundsError(BAD_ENDS, location=node.location)
    sums = np.zeros(result.shape, exact)
    with np.errstate(all="ignore"):
        for group, run in enumerate(itertools.starmap(slice, itertools.pairwise(edges))):
            if cuts_rows:
                sums[run] = a[run] @ b[group].T
            else:
                sums[group] = a[:, run] @ b[:, run].T
        return sums.astype(result.dtype.numpy)
