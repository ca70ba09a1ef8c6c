"""Convolutions. Those in 2-D and 3-D are implicit GEMMs: the product's loads find the windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.kernels import implicit_gemm
from flydsl.kernels._checks import FLOATS, HALVES, expect, multiple, optional
from flydsl.kernels._epilogue import finish

PerAxis = int | Sequence[int]
_WINDOW = ("stride", "padding", "dilation")


def _each(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if not all(type(number) is int for number in values):
        raise ArgumentError(f"{name}: expected an integer, or {rank} of them, got {value!r}")
    return values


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

    def as_graph(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        sums = fg.conv(fg.moveaxis(x, -1, 1), fg.moveaxis(weight, -1, 1), bias, **geometry)
        return finish(fg.moveaxis(sums, 1, -1), None, activation, x.dtype)

    def backward(inputs: tuple[Tensor, ...], _: Tensor, cotangent: Tensor) -> Any:
        return fg.vjp(as_graph, *inputs)[1](cotangent)

    def by_hand(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        out = fg.spec(result.shape, x.dtype)
        return fg.kernel_call(implicit_gemm.launch, x, weight, bias, window, activation, out=out)

    result = as_graph(x, weight, bias)  # which also checks the geometry
    window = implicit_gemm.Window(*(_each(name, geometry[name], len(space)) for name in _WINDOW))
    has_vectors = x.dtype in HALVES and not (x.shape[-1] % implicit_gemm.WIDTH or weight.shape[0] % implicit_gemm.WIDTH)
    if has_vectors and geometry["groups"] == 1 and all(0 < math.prod(t.shape) < 1 << 31 for t in (x, weight, result)):
        result = fg.custom_vjp(by_hand, backward)(x, weight, *([] if bias is None else [bias]))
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
    return result if state is None else (result, history[:, time:])
