"""Counter-based random numbers: Philox4x32-10 of each element's row-major index.

A value depends only on `seed`, `stream` and that index, so it is the same under every schedule and on every target.
Both are integers of up to 64 bits, or integer tensors of rank 0, which can change without a new compilation.
"""

from __future__ import annotations

import math
from typing import Any

from flydsl import dtypes
from flydsl.dtypes import DType, as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.ir.rounding import PRECISION, widened
from flydsl.graph.ops.checks import as_int, as_shape
from flydsl.graph.ops.creation import positions, zeros_like
from flydsl.graph.ops.elementwise import cos, log, sqrt, where
from flydsl.graph.ops.manipulation import reshape
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.tracing.builder import Graph, graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.philox import philox


def _halves(wide: Tensor) -> tuple[Tensor, Tensor]:
    return astype(wide, dtypes.uint32), astype(wide >> 32, dtypes.uint32)


def _as_key(graph: Graph, value: Any, argument: str) -> tuple[Tensor, Tensor]:
    if not isinstance(value, Tensor):
        value = graph.constant(as_int(value, argument), (), dtypes.uint64)
    if value.size != 1 or not value.dtype.is_integer:
        raise ArgumentError(f"{argument}: expected one integer, got {value!r}")
    return _halves(astype(reshape(value, ()), dtypes.uint64))


def _product(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    return _halves(astype(word, dtypes.uint64) * factor)


def _words(seed: Any, stream: Any, shape: Any, count: int) -> list[Tensor]:
    """1, 2 or 4 words for each element. Neighbours share a block of four."""
    graph, extents, sharing = graph_of(seed, stream), as_shape(shape), 4 // count
    index = reshape(positions(graph, (math.prod(extents),), 0), extents)
    block, lane = index // sharing, index % sharing
    low = astype(block, dtypes.uint32)
    high = zeros_like(low) if block.dtype.bits == 32 else astype(block >> 32, dtypes.uint32)
    words = philox([low, high, *_as_key(graph, stream, "stream")], _as_key(graph, seed, "seed"), _product)
    chosen = words[:count]
    for other in range(1, sharing):
        chosen = [where(lane == other, words[other * count + k], word) for k, word in enumerate(chosen)]
    return chosen


def _float_dtype(dtype: Any) -> DType:
    element = as_dtype(dtype)
    if not element.is_float:
        raise ArgumentError(f"dtype: expected a float dtype, got {element}")
    return element


def _fraction(words: list[Tensor], dtype: DType) -> Tensor:
    """As many bits as `dtype` holds exactly, so that none rounds up to 1."""
    whole = words[0] if len(words) == 1 else (astype(words[0], dtypes.uint64) << 32) | astype(words[1], dtypes.uint64)
    return astype(
        astype(whole >> (whole.dtype.bits - PRECISION[dtype]), widened(dtype)) * 2.0 ** -PRECISION[dtype], dtype
    )


def bits(seed: Any, shape: Any, *, stream: Any = 0) -> Tensor:
    """Random uint32 words."""
    return _words(seed, stream, shape, 1)[0]


def uniform(seed: Any, shape: Any, *, dtype: Any = dtypes.float32, stream: Any = 0) -> Tensor:
    """Floats in [0, 1)."""
    element = _float_dtype(dtype)
    return _fraction(_words(seed, stream, shape, widened(element).bits // 32), element)


def normal(seed: Any, shape: Any, *, dtype: Any = dtypes.float32, stream: Any = 0) -> Tensor:
    """Floats of mean 0 and variance 1, by the Box-Muller transform."""
    element = _float_dtype(dtype)
    wide, each = widened(element), widened(element).bits // 32
    words = _words(seed, stream, shape, 2 * each)
    radius = sqrt(log(1 - _fraction(words[:each], wide)) * -2)
    return astype(radius * cos(_fraction(words[each:], wide) * (2 * math.pi)), element)


def dropout(x: Any, p: float, seed: Any, *, stream: Any = 0) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`."""
    x = as_tensor(x, graph_of(x, seed))
    if isinstance(p, Tensor) or not isinstance(p, int | float) or not 0 <= p <= 1:
        raise ArgumentError(f"p: expected a probability between 0 and 1, got {p!r}")
    if p in (0, 1):
        return zeros_like(x) if p else x
    with x.graph:
        return where(bits(seed, x.shape, stream=stream) >= int(p * 2**32), x * (1 / (1 - p)), 0)
