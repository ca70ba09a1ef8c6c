"""Random operators become functions of a seed. PyTorch's generator draws all of a graph's seeds in one call."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from flydsl.torch.passes import operators
from flydsl.torch.translate.nodes import add_call, tensors_of

aten = torch.ops.aten
_IS_NORMAL = {aten.rand.default: False, aten.randn.default: True}


@operators.operator("random(Tensor seed, SymInt[] size, ScalarType dtype, bool normal) -> Tensor")
def _random(seed: torch.Tensor, size: Any, dtype: torch.dtype, normal: bool) -> torch.Tensor:
    return seed.new_empty(size, dtype=dtype)


def draw_seeds(graph: fx.Graph, *, only_checkpointed: bool = False) -> None:
    """A checkpointed draw gets its seed before the passes are split, and the backward pass reads that seed again."""
    draws: dict[torch.device, list[fx.Node]] = {}
    for node in (node for node in graph.nodes if "recompute" in node.meta or not only_checkpointed):
        if node.target in _IS_NORMAL and tensors_of(node)[0].is_floating_point():
            draws.setdefault(tensors_of(node)[0].device, []).append(node)
    for device, nodes in draws.items():
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            # Rows of 16 bytes are all aligned alike, so that equal layers still share their program.
            table = add_call(nodes[0], aten.randint.default, (1 << 63) - 1, [len(nodes), 2], device=device)
            table.meta |= {"draws_seeds": True, "recompute": CheckpointPolicy.MUST_SAVE}
            rows = add_call(nodes[0], aten.unbind.int, table)
            rows.meta.pop("recompute", None)
            for position, node in enumerate(nodes):
                seed = add_call(node, operator.getitem, rows, position)
                seed.meta.pop("recompute", None)
                node.args = (seed, node.args[0], tensors_of(node)[0].dtype, _IS_NORMAL[node.target])
                node.target, node.kwargs = torch.ops.flydsl.random.default, {}
