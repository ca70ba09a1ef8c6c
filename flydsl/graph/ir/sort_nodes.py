"""The `sort` node, and the two that it becomes before it is scheduled. Each works along the rows of a matrix.

    sort        (rows, length) -> (rows, count), twice    the first elements in a stable order, and their int64 indices
    sorted      (rows, length) -> (rows, length)          unsigned words, in rising order
    smallest    (rows, length) -> (rows, count)           the first of those, and the largest word past the last

The order of a `sort` is `descending` or not. Both zeros are equal, and NaN is larger than any number. If its
`place` is not None, it gives only the element that sorts there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.graph.ir.core import Node, Value

Array = np.ndarray[Any, Any]
MAX_SMALLEST = 16  # they stay in a thread's registers


def is_valid(node: Node, values: Value, x: Value) -> bool:
    (rows, _), (_, count), indices = x.shape, values.shape, node.results[1]
    return values.shape == indices.shape == (rows, count) and (values.dtype, indices.dtype) == (x.dtype, dtypes.int64)


def is_valid_on_words(node: Node, result: Value, x: Value) -> bool:
    (rows, length), (_, count) = x.shape, result.shape
    fits = count == length if node.op == "sorted" else 0 < count <= MAX_SMALLEST
    return fits and result.shape[0] == rows and result.dtype == x.dtype in (dtypes.uint32, dtypes.uint64)


def evaluate(node: Node, operands: Sequence[Array]) -> list[Array]:
    (x,) = operands
    keys = x.astype(np.float64) if node.operands[0].dtype.is_float else x
    if node.attrs["descending"]:
        order = x.shape[1] - 1 - np.argsort(keys[:, ::-1], axis=1, kind="stable")[:, ::-1]
    else:
        order = np.argsort(keys, axis=1, kind="stable")
    indices = order[:, node.attrs["place"] :][:, : node.results[0].shape[1]].astype(np.int64)
    return [np.take_along_axis(x, indices, 1), indices]


def evaluate_on_words(node: Node, result: Value, x: Array) -> Array:
    count = result.shape[1]
    return np.pad(np.sort(x), ((0, 0), (0, count)), constant_values=np.iinfo(x.dtype).max)[:, :count]
