"""Convolution, its transpose and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import flydsl.graph as fg
from flydsl.dtypes import as_dtype
from flydsl.graph import Tensor
from flydsl.graph.ops.convolution import Convolution, transposed_window, window_of, with_bias
from flydsl.torch.aten.products import precision_of
from flydsl.torch.aten.table import lowers, per_axis, shape_of


def _convolution(out: Any, weight: Tensor, groups: int, *settings: Any) -> Convolution:
    """`out`'s dtype and device decide the arithmetic."""
    stride, padding, dilation, output_padding = (per_axis(setting, weight.ndim - 2) for setting in settings)
    window = transposed_window(window_of(weight.shape[2:], stride, padding, dilation), output_padding)
    return Convolution(window, int(groups), precision_of(out, torch.backends.cudnn.conv))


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
    give = _convolution(out, weight, groups, stride, padding, dilation, output_padding if transposed else 0).give
    sums = give("x", weight, x, shape_of(out)) if transposed else give("y", x, weight, shape_of(out))
    return with_bias(sums, bias, as_dtype(out.dtype))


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
    give = _convolution(out, weight, groups, stride, padding, dilation, output_padding if transposed else 0).give
    grad_x = give("y", grad, weight, x.shape) if transposed else give("x", weight, grad, x.shape)
    grad_weight = give("filter", grad, x, weight.shape) if transposed else give("filter", x, grad, weight.shape)
    return grad_x, grad_weight, fg.sum(grad, (0, *range(2, grad.ndim)))
