"""Convolutions. Those in 2-D and 3-D are graphs around `fg.conv`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.kernels._checks import FLOATS, expect, in_reach, multiple, optional
from flydsl.kernels._epilogue import finish
from flydsl.kernels.common import VECTOR_BYTES
from flydsl.kernels.conv import sliding_filter
from flydsl.targets import TARGETS

PerAxis = int | Sequence[int]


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
    if channels_last:
        x, weight = fg.moveaxis(x, -1, 1), fg.moveaxis(weight, -1, 1)
    sums = fg.conv(x, weight, bias, **geometry)
    return finish(fg.moveaxis(sums, 1, -1) if channels_last else sums, None, activation, x.dtype)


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
