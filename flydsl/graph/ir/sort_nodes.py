"""The `sort` node: the first elements of each row in a stable order, and their int64 indices.

Its operand is (rows, length) and its two results are (rows, count); only the number of rows may be dynamic. The order
is `descending` or not. Both zeros are equal, and NaN is larger than any number. If `group` is not 0, a second operand
lists for each row the runs of `group` elements that hold all the results, so a kernel need read no others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.graph.ir.core import Node, Value

Array = np.ndarray[Any, Any]


def is_valid(node: Node, values: Value, x: Value, *groups: Value) -> bool:
    (rows, length), (_, count), indices = x.shape, values.shape, node.results[1]
    return (
        values.shape == indices.shape == (rows, count)
        and (values.dtype, indices.dtype) == (x.dtype, dtypes.int64)
        and 0 < count <= length
        and [each.shape for each in groups] == [(rows, count)] * bool(node.attrs["group"])
    )


def evaluate(node: Node, operands: Sequence[Array]) -> list[Array]:
    """It sorts whole rows, whatever groups are listed."""
    x = operands[0]
    keys = x.astype(np.float64) if node.operands[0].dtype.is_float else x
    if node.attrs["descending"]:
        order = x.shape[1] - 1 - np.argsort(keys[:, ::-1], axis=1, kind="stable")[:, ::-1]
    else:
        order = np.argsort(keys, axis=1, kind="stable")
    indices = order[:, : node.results[0].shape[1]].astype(np.int64)
    return [np.take_along_axis(x, indices, 1), indices]
