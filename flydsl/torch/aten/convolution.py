"""Convolution, its transpose and its gradients. All are `fg.conv` of rearranged operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.torch.aten.products import precision_of
from flydsl.torch.aten.shapes import pad_or_crop
from flydsl.torch.aten.table import lowers, per_axis, shape_of


def _spaced(x: Tensor, steps: Sequence[int]) -> Tensor:
    """With `step - 1` zeros after each element of the picture."""
    for axis, step in enumerate(steps, 2):
        if step > 1:
            widths = [(0, step - 1 if each == axis + 1 else 0) for each in range(x.ndim + 1)]
            shape = (*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 1 :])
            x = fg.reshape(fg.pad(fg.expand_dims(x, axis + 1), widths), shape)
    return x


@dataclass(frozen=True)
class Geometry:
    """Of a convolution from `x` through `weight` to `y`. Each method gives one of the three from the other two."""

    out: Any  # its dtype and device decide the arithmetic
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def output(self, x: Tensor, weight: Tensor, shape: Sequence[int], bias: Tensor | None = None) -> Tensor:
        return self._slide(x, weight, shape[2:], self.stride, self.padding, self.dilation, bias)

    def input(self, y: Tensor, weight: Tensor, shape: Sequence[int], bias: Tensor | None = None) -> Tensor:
        outputs, inputs, *window = weight.shape
        by_group = fg.reshape(weight, (self.groups, outputs // self.groups, inputs, *window))
        swapped = fg.reshape(fg.moveaxis(by_group, 1, 2), (self.groups * inputs, outputs // self.groups, *window))
        mirrored = fg.flip(swapped, range(2, weight.ndim))
        before = [d * (w - 1) - p for d, w, p in zip(self.dilation, window, self.padding, strict=True)]
        spaced = _spaced(y, self.stride)
        return self._slide(spaced, mirrored, shape[2:], [1] * len(window), before, self.dilation, bias)

    def weight(self, x: Tensor, y: Tensor, shape: Sequence[int]) -> Tensor:
        """The batch is summed over, and so takes the place of the channels."""
        batch, _, *picture = x.shape
        by_group = fg.moveaxis(fg.reshape(x, (batch, self.groups, shape[1], *picture)), (0, 2), (2, 0))
        x = fg.reshape(by_group, (shape[1], self.groups * batch, *picture))
        swapped = self._slide(x, fg.moveaxis(y, 0, 1), shape[2:], self.dilation, self.padding, self.stride)
        return fg.moveaxis(swapped, 0, 1)

    def _slide(
        self,
        x: Tensor,
        window: Tensor,
        extents: Sequence[int],
        stride: Sequence[int],
        before: Sequence[int],
        dilation: Sequence[int],
        bias: Tensor | None = None,
    ) -> Tensor:
        """Pads or crops the far end of `x`, so that the result's picture has these extents."""
        if not (x.size and window.size):
            zeros = fg.zeros((x.shape[0], window.shape[0], *extents), dtype=x.dtype)
            return zeros if bias is None else zeros + fg.reshape(bias, bias.shape + (1,) * len(extents))
        axes = zip(extents, stride, window.shape[2:], dilation, before, x.shape[2:], strict=True)
        widths = [(pad, (n - 1) * s + (w - 1) * d + 1 - pad - extent) for n, s, w, d, pad, extent in axes]
        padded = pad_or_crop(x, [(0, 0), (0, 0), *widths])
        precision = precision_of(self.out, torch.backends.cudnn.conv)
        return fg.conv(padded, window, bias, stride=stride, dilation=dilation, groups=self.groups, precision=precision)


def _geometry(out: Any, rank: int, stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    return Geometry(out, per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), groups)


@lowers("convolution")
def convolution(
    out: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    geometry = _geometry(out, x.ndim - 2, stride, padding, dilation, groups)
    return (geometry.input if transposed else geometry.output)(x, weight, shape_of(out), bias)


@lowers("convolution_backward")
def convolution_backward(
    outs: Any,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """All three are built, and those that nothing uses are dropped with the other dead nodes."""
    out = next(each for each in outs if each is not None)
    geometry = _geometry(out, x.ndim - 2, stride, padding, dilation, groups)
    grad_x = (geometry.output if transposed else geometry.input)(grad, weight, x.shape)
    grad_weight = geometry.weight(grad, x, weight.shape) if transposed else geometry.weight(x, grad, weight.shape)
    return grad_x, grad_weight, fg.sum(grad, (0, *range(2, grad.ndim)))
