"""Convolutions in which each filter reads one channel. They reuse too little for `im2col` and the matrix units."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Shape
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops.manipulation import flip, moveaxis, reshape
from flydsl.graph.ops.products import dot_general, product_dtype
from flydsl.graph.ops.windows import framed, spaced, windows_of
from flydsl.graph.tracing.tensor import Tensor


def is_depthwise(filter_shape: Shape, groups: int) -> bool:
    return filter_shape[1] == 1 and (groups > 1 or filter_shape[0] == 1)


def output(x: Tensor, weight: Tensor, shape: Shape, window: Window, groups: int, precision: str | None) -> Tensor:
    axes = enumerate(zip(x.shape[2:], window.before, window.after, strict=True), 2)
    x = framed(x, {axis: (before, before + extent + after) for axis, (extent, before, after) in axes})
    return _product(x, weight, shape[2:], window.stride, window.dilation, groups, precision)


def input(weight: Tensor, y: Tensor, shape: Shape, window: Window, groups: int, precision: str | None) -> Tensor:
    outputs, inputs, *taps = weight.shape
    by_group = reshape(weight, (groups, outputs // groups, inputs, *taps))
    swapped = reshape(moveaxis(by_group, 1, 2), (groups * inputs, outputs // groups, *taps))
    mirrored = flip(swapped, range(2, weight.ndim))
    before = [span - 1 - zeros for span, zeros in zip(window.spans, window.before, strict=True)]
    apart = spaced(y, dict(enumerate(window.stride, 2)))
    return _slide(apart, mirrored, shape[2:], [1] * len(taps), before, window.dilation, groups, precision)


def filter(x: Tensor, y: Tensor, shape: Shape, window: Window, groups: int, precision: str | None) -> Tensor:
    """The batch is summed over, and so takes the place of the channels."""
    batch, _, *picture = x.shape
    by_group = moveaxis(reshape(x, (batch, groups, shape[1], *picture)), (0, 2), (2, 0))
    x, y = reshape(by_group, (shape[1], groups * batch, *picture)), moveaxis(y, 0, 1)
    return moveaxis(_slide(x, y, shape[2:], window.dilation, window.before, window.stride, groups, precision), 0, 1)


def _slide(
    x: Tensor,
    weight: Tensor,
    extents: Shape,
    stride: Sequence[int],
    before: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    precision: str | None,
) -> Tensor:
    """Pads or crops the far end of `x`, so that the result's picture has these extents."""
    axes = zip(extents, stride, weight.shape[2:], dilation, before, strict=True)
    x = framed(x, {k: (zeros, (n - 1) * s + (w - 1) * d + 1) for k, (n, s, w, d, zeros) in enumerate(axes, 2)})
    return _product(x, weight, extents, stride, dilation, groups, precision)


def _product(
    x: Tensor,
    weight: Tensor,
    extents: Shape,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    precision: str | None,
) -> Tensor:
    patches = windows_of(x, weight.shape[2:], stride, 0, dilation, 0)
    patches = reshape(patches, (x.shape[0], groups, weight.shape[1], *patches.shape[2:]))
    filters = reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    summed, dtype = (2, *range(-len(extents), 0)), widened(product_dtype(x, weight))
    product = dot_general(patches, filters, (summed, summed), ((1,), (0,)), precision=precision, out_dtype=dtype)
    return reshape(moveaxis(product, (0, -1), (1, 2)), (x.shape[0], weight.shape[0], *extents))
