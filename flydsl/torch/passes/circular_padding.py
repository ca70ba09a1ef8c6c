"""Writes circular padding as a concatenation. PyTorch's own form updates slices of an empty tensor, again and again."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx


def _wrapped(x: Tensor, widths: Sequence[int]) -> Tensor:
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        x = torch.cat([x.narrow(-axis, x.shape[-axis] - before, before), x, x.narrow(-axis, 0, after)], -axis)
    return x.contiguous()


def concatenate_circular_padding(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if (
            node.op != "call_function"
            or getattr(node.target, "__name__", None) != "pad"
            or not node.target.__module__.startswith("torch.")
        ):
            continue
        given = dict(zip(("input", "pad", "mode"), node.args, strict=False)) | dict(node.kwargs)
        if given.get("mode") == "circular" and all(type(width) is int and width >= 0 for width in given["pad"]):
            node.target, node.args, node.kwargs = _wrapped, (given["input"], tuple(given["pad"])), {}
            module.recompile()
