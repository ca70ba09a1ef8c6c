"""Writes nearest-neighbour upsampling by a power of two as a broadcast, whose gradient needs no atomics."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, fx


def _repeated(x: Tensor, factor: int, is_contiguous: bool) -> Tensor:
    """The result's channels are first or last in memory, as in eager mode."""
    batch, channels, *space = x.shape
    apart = x.reshape(batch, channels, *(n for extent in space for n in (extent, 1)))
    repeats = apart.expand(batch, channels, *(n for extent in space for n in (extent, factor)))
    order = torch.contiguous_format if is_contiguous else {4: torch.channels_last, 5: torch.channels_last_3d}[x.ndim]
    return repeats.reshape(batch, channels, *(extent * factor for extent in space)).clone(memory_format=order)


def repeat_pixels(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=F.interpolate):
        given = dict(zip(("input", "size", "scale_factor", "mode"), node.args, strict=False)) | dict(node.kwargs)
        factor, result = given.get("scale_factor"), node.meta["example_value"]
        is_nearest = given.get("mode", "nearest") == "nearest" and isinstance(factor, int | float)
        if is_nearest and factor in (2, 4, 8) and (result.is_contiguous() or result.ndim > 3):
            node.target, node.args, node.kwargs = _repeated, (given["input"], int(factor), result.is_contiguous()), {}
            module.recompile()
