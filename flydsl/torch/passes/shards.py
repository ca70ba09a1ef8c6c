"""Attention on DTensors whose batch or heads are sharded, which each rank computes on its own part."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def are_independent_shards(q: Any, k: Any, v: Any, mask: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or mask is not None or not all(isinstance(x, module.DTensor) and x.ndim == 4 for x in (q, k, v)):
        return False
    mesh = q.device_mesh
    if any((x.device_mesh, x.placements, x.shape[0]) != (mesh, q.placements, q.shape[0]) for x in (k, v)):
        return False
    parts = [1, 1]  # of the batch and of the heads
    for placement, ranks in zip(q.placements, mesh.shape, strict=True):
        if type(placement) is module.Shard and placement.dim < len(parts):
            parts[placement.dim] *= ranks
        elif not placement.is_replicate():
            return False
    return all(x.shape[axis] % count == 0 for x in (q, k, v) for axis, count in enumerate(parts))


def on_each_shard(function: Callable[..., torch.Tensor], tensors: Sequence[Any]) -> Any:
    first = tensors[0]
    return type(first).from_local(function(*(x.to_local() for x in tensors)), first.device_mesh, first.placements)
