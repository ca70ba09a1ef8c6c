"""Writes a group norm that leads to a convolution in a form that leaves the channels where they are.

PyTorch's form makes one axis of a group's channels and pixels, which is slow unless the channels come first.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

_CONVOLUTIONS = {getattr(F, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)}


def _by_channel(
    dtype: torch.dtype,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Takes the moments of each channel, and joins those of a group."""
    x, (batch, channels, *space) = input.to(torch.promote_types(input.dtype, torch.float32)), input.shape
    moments = torch.var_mean(x, list(range(2, x.ndim)), correction=0)
    variances, means = (moment.reshape(batch, num_groups, channels // num_groups) for moment in moments)
    mean = means.mean(-1, keepdim=True)
    scale = torch.rsqrt((variances + (means - mean).square()).mean(-1, keepdim=True) + eps).expand_as(means)
    scale = scale if weight is None else scale * weight.reshape(num_groups, -1)
    shift = -mean * scale if bias is None else bias.reshape(num_groups, -1) - mean * scale
    scale, shift = (each.reshape(batch, channels, *[1] * len(space)) for each in (scale, shift))
    return (x * scale + shift).to(dtype)


def normalise_by_channel(module: fx.GraphModule) -> None:
    convolved: set[fx.Node] = set()  # the nodes that lead to a convolution
    for node in reversed(module.graph.nodes):
        if (node.op == "call_function" and node.target in _CONVOLUTIONS) or convolved.intersection(node.users):
            convolved.add(node)
    norms = [node for node in convolved if node.target is F.group_norm and node.meta["example_value"].ndim > 2]
    for node in norms:
        result = node.meta["example_value"]
        node.target, node.args = _laid_out, (result.dtype, result.is_contiguous(), *node.args)
    if norms:
        module.recompile()


def _laid_out(dtype: torch.dtype, is_contiguous: bool, *args: Any, **kwargs: Any) -> Tensor:
    """With the strides of PyTorch's result, on which a later `view` may rely."""
    result = _by_channel(dtype, *args, **kwargs)
    return result.contiguous() if is_contiguous else result
