"""Random operators become functions of a seed. PyTorch's generator draws all of a graph's seeds in one call."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from flydsl.torch import operators
from flydsl.torch.nodes import tensors_of

aten = torch.ops.aten
_IS_NORMAL = {aten.rand.default: False, aten.randn.default: True}


@operators.operator("random(Tensor seed, SymInt[] size, ScalarType dtype, bool normal) -> Tensor")
def _random(seed: torch.Tensor, size: Any, dtype: torch.dtype, normal: bool) -> torch.Tensor:
    return seed.new_empty(size, dtype=dtype)


def _call(graph: fx.Graph, mode: Any, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    with mode:
        node.meta["val"] = target(*fx.node.map_arg(args, lambda each: each.meta["val"]), **kwargs)
    return node


def draw_seeds(graph: fx.Graph) -> None:
    draws: dict[torch.device, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.target in _IS_NORMAL and tensors_of(node)[0].is_floating_point():
            draws.setdefault(tensors_of(node)[0].device, []).append(node)
    for device, nodes in draws.items():
        mode = tensors_of(nodes[0])[0].fake_mode
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            # Rows of 16 bytes are all aligned alike, so that equal layers still share their program.
            table = _call(graph, mode, aten.randint.default, (1 << 63) - 1, [len(nodes), 2], device=device)
            table.meta["draws_seeds"] = True
            rows = _call(graph, mode, aten.unbind.int, table)
            for position, node in enumerate(nodes):
                seed = _call(graph, mode, operator.getitem, rows, position)
                node.args = (seed, node.args[0], tensors_of(node)[0].dtype, _IS_NORMAL[node.target])
                node.target, node.kwargs = torch.ops.flydsl.random.default, {}
