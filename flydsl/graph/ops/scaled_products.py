"""Products of FP8 matrices in which each block of elements has a scale."""

from __future__ import annotations

from typing import Any

from flydsl import dtypes
from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.ir.rounding import is_float8
from flydsl.graph.ir.scaled_nodes import STEP
from flydsl.graph.ops.handwritten import per_target
from flydsl.graph.ops.manipulation import broadcast_to, moveaxis, reshape, sliced
from flydsl.graph.ops.products import dot_general
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor

Block = tuple[int, int]
_ON_HOPPER = {dtypes.float8_e4m3fn, dtypes.float8_e5m2}


def _dequantized(x: Tensor, scales: Tensor, block: Block) -> Tensor:
    down, across = scales.shape
    repeated = broadcast_to(reshape(scales, (down, 1, across, 1)), (down, block[0], across, block[1]))
    spread = sliced(reshape(repeated, (down * block[0], across * block[1])), dict(enumerate(map(slice, x.shape))))
    return astype(astype(x, dtypes.float32) * spread, dtypes.bfloat16)


def _checked(x: Tensor, scales: Tensor, block: Any, side: int) -> Tensor:
    if x.ndim != 2 or not is_float8(x.dtype):
        raise ArgumentError(f"x{side}: expected a matrix of 8-bit floats, got {x.dtype}{list(x.shape)}")
    if not (isinstance(block, tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise ArgumentError(f"block{side}: expected two positive integers, got {block!r}")
    shape = tuple((extent + size - 1) // size for extent, size in zip(x.shape, block, strict=True))
    if scales.shape != shape or not scales.dtype.is_float:
        raise ArgumentError(f"scale{side}: expected floats of shape {shape}, got {scales.dtype}{list(scales.shape)}")
    return astype(scales, dtypes.float32)


def scaled_matmul(
    x1: Any,
    x2: Any,
    scale1: Any,
    scale2: Any,
    *,
    block1: Block = (1, 128),
    block2: Block = (128, 128),
    out_dtype: Any = dtypes.bfloat16,
) -> Tensor:
    """(M, K) times (K, N), where each block of a matrix is multiplied by its scale. The last blocks may be partial.

    Hopper multiplies in FP8 and scales the sums, if both blocks span multiples of 128 terms and the second a multiple
    of 128 columns. Otherwise the scaled elements are rounded to bfloat16.
    """
    graph, names = graph_of(x1, x2, scale1, scale2), ("x1", "x2", "scale1", "scale2")
    a, b, of_a, of_b = (as_tensor(x, graph, name) for x, name in zip((x1, x2, scale1, scale2), names, strict=True))
    of_a, of_b = _checked(a, of_a, block1, 1), _checked(b, of_b, block2, 2)
    if a.shape[1] != b.shape[0]:
        raise ArgumentError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    b, of_b, blocks = moveaxis(b, 0, 1), moveaxis(of_b, 0, 1), (block1, block2[::-1])
    rounded = map(_dequantized, (a, b), (of_a, of_b), blocks)
    sums = dot_general(next(rounded), next(rounded), ((1,), (1,)), out_dtype=dtypes.float32)
    if {a.dtype, b.dtype} <= _ON_HOPPER and not any(size % STEP for size in (block1[1], *block2)) and a.size and b.size:
        direct = graph.emit("scaled_dot", (a, b, of_a, of_b), sums.shape, sums.dtype, blocks=blocks)
        sums = per_target(sums, sm_90=direct)
    return astype(sums, as_dtype(out_dtype, "out_dtype"))
