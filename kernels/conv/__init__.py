"""Convolutions. Those in 2-D and 3-D are implicit GEMMs: the product's loads find the windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.kernels._checks import FLOATS, HALVES, expect, in_reach, multiple, optional
from flydsl.kernels._epilogue import finish
from flydsl.kernels.common import VECTOR_BYTES
from flydsl.kernels.conv import implicit_gemm, sliding_filter
from flydsl.targets import TARGETS

PerAxis = int | Sequence[int]
_WINDOW = ("stride", "padding", "dilation")


def _each(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if not all(type(number) is int for number in values):
        raise ArgumentError(f"{name}: expected an integer, or {rank} of them, got {value!r}")
    return values


def _padded(x: Tensor, axis: int, zeros: int) -> Tensor:
    return fg.pad(x, tuple((0, zeros * (each == axis % x.ndim)) for each in range(x.ndim))) if zeros else x


def _everywhere(by_hand: Tensor, as_graph: Tensor) -> Tensor:
    """The graph is left to give the gradient."""
    return fg.per_target(as_graph, **dict.fromkeys(TARGETS, by_hand))


def _conv(
    space: Sequence[str],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    channels_last: bool,
    **geometry: Any,
) -> Tensor:
    def axes(first: str, channels: str) -> tuple[str, ...]:
        return (first, *space, channels) if channels_last else (first, channels, *space)

    expect("x", x, FLOATS, *axes("batch", "channels"))
    expect("weight", weight, (x.dtype,), *axes("filters", "channels / groups"))
    optional("bias", bias, FLOATS, weight.shape[0])
    if not channels_last:
        x, weight = fg.moveaxis(x, 1, -1), fg.moveaxis(weight, 1, -1)

    sums = fg.conv(fg.moveaxis(x, -1, 1), fg.moveaxis(weight, -1, 1), bias, **geometry)  # which checks the geometry
    result = finish(fg.moveaxis(sums, 1, -1), None, activation, x.dtype)
    window = implicit_gemm.Window(*(_each(name, geometry[name], len(space)) for name in _WINDOW))
    groups, width = geometry["groups"], implicit_gemm.WIDTH
    has_vectors = groups == 1 or not (weight.shape[-1] % width or weight.shape[0] // groups % width)
    sizes = [math.prod(t.shape[:-1]) * (t.shape[-1] + -t.shape[-1] % width) for t in (x, weight, result)]
    if x.dtype in HALVES and has_vectors and all(0 < size < 1 << 31 for size in sizes):
        channels, filters = -x.shape[-1] % width, -weight.shape[0] % width  # zeros that make whole vectors
        x, weight = _padded(x, -1, channels), _padded(_padded(weight, -1, channels), 0, filters)
        bias = None if bias is None else _padded(bias, 0, filters)
        out = fg.spec((*result.shape[:-1], weight.shape[0]), x.dtype)
        padded = fg.kernel_call(implicit_gemm.launch, x, weight, bias, window, activation, static=True, out=out)
        result = _everywhere(padded[..., : result.shape[-1]], result)
    return result if channels_last else fg.moveaxis(result, -1, 1)


@fg.jit
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
) -> Tensor:
    """As PyTorch's. With `channels_last`, the channels are the last axis of `x`, `weight` and the result."""
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _conv(("height", "width"), x, weight, bias, activation, channels_last, **geometry)


@fg.jit
def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
) -> Tensor:
    """As `conv2d`."""
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _conv(("depth", "height", "width"), x, weight, bias, activation, channels_last, **geometry)


@fg.jit
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, state: Tensor | None = None, activation: str | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Filters each channel of (batch, time, channels) by its row of `weight`, whose last tap meets the present.

    `state` holds the taps - 1 earlier steps, which are otherwise zeros. If it is given, the next is returned too.
    """
    expect("x", x, FLOATS, "batch", "time", "channels")
    batch, time, channels = x.shape
    expect("weight", weight, FLOATS, channels, "taps")
    taps = weight.shape[1]
    multiple("weight", "the number of taps", taps, 1)
    optional("bias", bias, FLOATS, channels)
    optional("state", state, (x.dtype,), batch, taps - 1, channels)
    history = fg.concat([fg.zeros((batch, taps - 1, channels), dtype=x.dtype) if state is None else state, x], axis=1)
    first, *others = (history[:, tap : tap + time].to(fg.float32) * weight[:, tap] for tap in range(taps))
    result = finish(sum(others, first), bias, activation, x.dtype)
    slides = time >= sliding_filter.STEPS and 1 < taps <= sliding_filter.MAX_TAPS
    if slides and channels * x.dtype.itemsize % VECTOR_BYTES == 0 and in_reach(x):
        out = fg.spec(x.shape, x.dtype)
        result = _everywhere(
            fg.kernel_call(sliding_filter.launch, x, weight, bias, state, activation, static=True, out=out), result
        )
    return result if state is None else (result, history[:, time:])
