"""Matrix products. A weight is (N, K), as in PyTorch's linear layers."""

from __future__ import annotations

import math
from typing import Any

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.kernels._checks import FLOATS, FP8, HALVES, dtype_of, expect, in_reach, multiple, no_gradient, optional
from flydsl.kernels._epilogue import finish
from flydsl.kernels.gemm import int4 as int4_gemm
from flydsl.kernels.gemm import preshuffled as preshuffled_gemm

NIBBLES = int4_gemm.NIBBLES
_FEW_ROWS = 32  # up to these, a product is as fast as its weight can be read
MX_BLOCK_BYTES = 16  # of FP4 values that share a scale
_SIDE, _STEP_BYTES = preshuffled_gemm.SIDE, preshuffled_gemm.STEP * 4


def _sums(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    optional("bias", bias, FLOATS, weight.shape[0])
    return fg.matmul(x, weight.mT, out_dtype=fg.float32)


@fg.jit
def matmul(a: Tensor, b: Tensor, out_dtype: Any = None) -> Tensor:
    """(..., M, K) by (..., K, N), with any strides. The batch axes broadcast."""
    expect("a", a, (*FLOATS, fg.float64, fg.int8), ..., "M", "K")
    expect("b", b, (a.dtype,), ..., a.shape[-1], "N")
    return fg.matmul(a, b, out_dtype=fg.int32 if out_dtype is None and a.dtype == fg.int8 else out_dtype).named("out")


@fg.jit
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """activation(x weightᵀ + bias)."""
    expect("x", x, FLOATS, ..., "K")
    expect("weight", weight, (x.dtype,), "N", x.shape[-1])
    return finish(_sums(x, weight, bias), bias, activation, x.dtype)


def _scale(name: str, scale: Tensor, rows: int) -> Tensor:
    """As a column."""
    expect(name, scale, FLOATS, ...)
    if scale.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)):
        raise ArgumentError(f"{name}: expected one scale, or shape ({rows},) or ({rows}, 1), got {scale.shape}")
    return fg.reshape(scale, (-1, 1)).to(fg.float32)


@fg.jit
def scaled_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: Any = fg.bfloat16,
) -> Tensor:
    """A product of FP8 or of int8 matrices. Each has one scale, or one for each of its rows."""
    expect("x", x, (*FP8, fg.int8), "M", "K")
    expect("weight", weight, FP8 if x.dtype in FP8 else (fg.int8,), "N", x.shape[1])
    optional("bias", bias, FLOATS, weight.shape[0])
    sums = fg.matmul(x, weight.mT, out_dtype=fg.float32 if x.dtype in FP8 else fg.int32).to(fg.float32)
    sums = sums * _scale("x_scale", x_scale, x.shape[0]) * _scale("weight_scale", weight_scale, weight.shape[0]).mT
    return finish(sums, bias, activation, dtype_of("out_dtype", out_dtype, FLOATS))


def _spread(scales: Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    """A view with each block's scale at all of its elements."""
    down, across = scales.shape
    repeated = fg.broadcast_to(scales[:, None, :, None], (down, block[0], across, block[1]))
    return fg.reshape(repeated, (down * block[0], across * block[1]))[: shape[0], : shape[1]].to(fg.float32)


def _check_blocks(name: str, values: Tensor, scales: Tensor, block: Any) -> None:
    if not (isinstance(block, tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise ArgumentError(f"{name}_block: expected two positive integers, got {block!r}")
    expect(f"{name}_scale", scales, FLOATS, *(-(-n // size) for n, size in zip(values.shape, block, strict=True)))


@fg.jit
def block_scaled_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    x_block: tuple[int, int] = (1, 128),
    weight_block: tuple[int, int] = (128, 128),
    out_dtype: Any = fg.bfloat16,
) -> Tensor:
    """A product of FP8 matrices with a scale for each block.

    Hopper multiplies the usual blocks in FP8, and scales the sums. Else the scaled operands are rounded to bfloat16.
    """
    expect("x", x, FP8, "M", "K")
    expect("weight", weight, FP8, "N", x.shape[1])
    optional("bias", bias, FLOATS, weight.shape[0])
    _check_blocks("x", x, x_scale, x_block)
    _check_blocks("weight", weight, weight_scale, weight_block)
    blocks = {"block1": x_block, "block2": (weight_block[1], weight_block[0])}
    sums = fg.scaled_matmul(x, weight.mT, x_scale, weight_scale.mT, **blocks, out_dtype=fg.float32)
    return finish(sums, bias, None, dtype_of("out_dtype", out_dtype, FLOATS))


@fg.jit
def int8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """For an int8 weight with one scale, or one for each of its rows."""
    expect("x", x, HALVES, ..., "K")
    expect("weight", weight, (fg.int8,), "N", x.shape[-1])
    scale = _scale("scale", scale, weight.shape[0])[:, 0]
    return finish(_sums(x, weight.to(x.dtype), bias) * scale, bias, activation, x.dtype)


def _shifts() -> Tensor:
    return fg.arange(NIBBLES, dtype=fg.int32) * 4


@fg.jit
def pack_int4(codes: Tensor) -> Tensor:
    """From (N, K) integers of 0 to 15 to (N, K / 8) int32, with the first of each eight in the lowest bits."""
    expect("codes", codes, (fg.uint8, fg.int8, fg.int32, fg.int64), "N", "K")
    multiple("codes", "K", codes.shape[1], NIBBLES)
    nibbles = fg.reshape(codes.to(fg.int32) & 15, (codes.shape[0], codes.shape[1] // NIBBLES, NIBBLES))
    return fg.sum(nibbles << _shifts(), axis=-1, dtype=fg.int32)


@fg.jit
def int4_linear(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """The weight is `(code - zero) * scale`, rounded to x's dtype. `scales` and `zeros` are (N, groups along K).

    `packed` comes from `pack_int4`. Without `zeros`, each is 8.
    """
    expect("x", x, HALVES, ..., "K")
    multiple("x", "K", x.shape[-1], NIBBLES)
    expect("packed", packed, (fg.int32,), "N", x.shape[-1] // NIBBLES)
    shape = (packed.shape[0], x.shape[-1])
    expect("scales", scales, FLOATS, shape[0], "groups")
    optional("zeros", zeros, (*FLOATS, fg.uint8, fg.int8, fg.int32), *scales.shape)
    if not scales.shape[1] or shape[1] % scales.shape[1]:
        raise ArgumentError(f"scales: {scales.shape[1]} groups do not divide K, which is {shape[1]}")
    group = (1, shape[1] // scales.shape[1])
    codes = fg.reshape((packed[:, :, None] >> _shifts()) & 15, shape).to(fg.float32)
    weight = (codes - (8 if zeros is None else _spread(zeros, group, shape))) * _spread(scales, group, shape)
    result = finish(_sums(x, weight.to(x.dtype), bias), bias, activation, x.dtype)
    rows = math.prod(x.shape[:-1])
    is_exact = scales.dtype == x.dtype and (zeros is None or zeros.dtype == fg.uint8)  # when computed in 16 bits
    if not (is_exact and rows <= _FEW_ROWS and group[1] % int4_gemm.RUN == shape[0] % 4 == 0 and in_reach(x, packed)):
        return result
    out = fg.spec(result.shape, x.dtype)
    by_hand = fg.kernel_call(int4_gemm.launch, x, packed, scales, zeros, bias, activation, static=True, out=out)
    return fg.per_target(result, sm_80=by_hand, sm_90=by_hand)


@fg.jit
def preshuffle(weight: Tensor) -> Tensor:
    """From (N, K) to (N / 16, 16 K), where each 64 bytes of 16 rows are in the order of the lanes that take them."""
    expect("weight", weight, (*HALVES, fg.uint8), "N", "K")
    (n, k), size = weight.shape, weight.dtype.itemsize
    multiple("weight", "N", n, _SIDE)
    multiple("weight", "the length of a row", k, _STEP_BYTES // size)
    chunks = fg.reshape(weight, (n // _SIDE, _SIDE, k * size // 16, 16 // size))
    return fg.reshape(fg.moveaxis(chunks, 1, 2), (n // _SIDE, _SIDE * k))


def _preshuffled_result(x: Tensor, weight: Tensor, out_dtype: Any) -> Any:
    multiple("x", "M", x.shape[0], 1)
    multiple("x", "the length of a row", x.shape[1], _STEP_BYTES // x.dtype.itemsize)
    expect("weight", weight, (x.dtype,), "N / 16", _SIDE * x.shape[1])
    multiple("weight", "N", weight.shape[0] * _SIDE, _SIDE)
    return fg.spec((x.shape[0], weight.shape[0] * _SIDE), dtype_of("out_dtype", out_dtype, FLOATS))


@fg.jit
def preshuffled_linear(x: Tensor, weight: Tensor, out_dtype: Any = None) -> Tensor:
    """x weightᵀ on gfx942 and gfx950, for a weight from `preshuffle`."""
    expect("x", x, HALVES, "M", "K")
    out = _preshuffled_result(x, weight, x.dtype if out_dtype is None else out_dtype)
    result: Tensor = fg.kernel_call(
        preshuffled_gemm.launch, x, weight, static=True, out=out, vjp=no_gradient("preshuffled_linear")
    )
    return result


@fg.jit
def preshuffle_scales(scales: Tensor) -> Tensor:
    """From (rows, K / 32) E8M0 bytes to (rows / 32 rounded up, K), where a lane's four for each step are one word."""
    expect("scales", scales, (fg.uint8,), "rows", "K / 32")
    (rows, blocks), in_step = scales.shape, _STEP_BYTES // MX_BLOCK_BYTES
    multiple("scales", "K / 32", blocks, in_step)
    groups = -(-rows // preshuffled_gemm.SCALED_ROWS)
    padded = fg.pad(scales, ((0, groups * preshuffled_gemm.SCALED_ROWS - rows), (0, 0)))
    # From (group, half, row, step, slice, block) to (group, step, block, row, slice, half).
    parts = fg.permute_dims(fg.reshape(padded, (groups, 2, _SIDE, blocks // in_step, 2, 4)), (0, 3, 5, 2, 4, 1))
    return fg.reshape(parts, (groups, blocks * preshuffled_gemm.SCALED_ROWS))


@fg.jit
def mxfp4_linear(
    x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, out_dtype: Any = fg.bfloat16
) -> Tensor:
    """x weightᵀ on gfx950. A byte has two E2M1 values, the first in its low bits, and 32 values share an E8M0 scale.

    `x` is (M, K / 2) and `x_scales` is (M, K / 32). The weight comes from `preshuffle`, and its scales from
    `preshuffle_scales`.
    """
    expect("x", x, (fg.uint8,), "M", "K / 2")
    out = _preshuffled_result(x, weight, out_dtype)
    expect("x_scales", x_scales, (fg.uint8,), x.shape[0], x.shape[1] // MX_BLOCK_BYTES)
    groups = -(-out.shape[1] // preshuffled_gemm.SCALED_ROWS)
    expect("weight_scales", weight_scales, (fg.uint8,), groups, 2 * x.shape[1])
    operands = x, weight, preshuffle_scales(x_scales), weight_scales
    result: Tensor = fg.kernel_call(preshuffled_gemm.launch_mxfp4, *operands, static=True, out=out)
    return result
