"""The `scaled_dot` node: FP8 matrices (M, K) and (N, K), and their float32 scales, give float32 sums (M, N).

The attribute `blocks` has the shape of the block that shares a scale, in each of the two.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.graph.ir.core import Node, Value

Array = np.ndarray[Any, Any]
STEP = 128  # its blocks' lengths, and the second one's height, are multiples of it


def is_valid(node: Node, result: Value, a: Value, b: Value, *scales: Value) -> bool:
    fits = a.shape[1] == b.shape[1] and result.shape == (a.shape[0], b.shape[0]) and len(node.attrs["blocks"]) == 2
    return fits and [x.dtype for x in (result, *scales)] == [dtypes.float32] * 3


def evaluate(node: Node, result: Value, *operands: Array) -> Array:
    a, b = (
        x.astype(np.float64) * scales.repeat(height, 0).repeat(length, 1)[: x.shape[0], : x.shape[1]]
        for x, scales, (height, length) in zip(operands[:2], operands[2:], node.attrs["blocks"], strict=True)
    )
    return np.asarray(a @ b.T, np.float32)
