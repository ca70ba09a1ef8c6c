"""Moves a GPU graph's scalars from the host to the GPU, where a replayed graph can read their new values.

A float argument that changes is such a scalar. The moved nodes are marked `from_host`, and keep their precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.aten import find_lowering
from flydsl.torch.translate.nodes import is_host_scalar, is_update, tensors_of

Boxed = Callable[[list[Any]], Any]


def move_host_scalars(module: fx.GraphModule) -> None:
    """For a graph that has both passes, or no backward one. It moves all or none."""
    devices = {x.device for node in module.graph.nodes for x in tensors_of(node) if not is_host_scalar(x)}
    scalars = [
        node for node in module.graph.nodes if node.op != "output" and any(map(is_host_scalar, tensors_of(node)))
    ]
    if len(devices) != 1 or (gpu := devices.pop()).type == "cpu" or not all(map(_can_move, scalars)):
        return
    for node in scalars:
        with (scalar := node.meta["val"]).fake_mode:
            node.meta = {**node.meta, "val": torch.empty((), dtype=scalar.dtype, device=gpu), "from_host": True}
        if node.op == "get_attr":
            with private.unset_fake_temporarily(), private.disable_current_modes():
                setattr(module, str(node.target), getattr(module, str(node.target)).to(gpu))
        elif node.op == "call_function" and ("device" in node.kwargs or not node.all_input_nodes):
            node.update_kwarg("device", gpu)


def _can_move(node: fx.Node) -> bool:
    """Whether only our programs can tell."""
    near = [*node.users, node] if node.op == "call_function" else node.users
    is_ours = all(find_lowering(each.target) is not None and not is_update(each) for each in near)
    return is_ours and isinstance(node.meta["val"], torch.Tensor) and not node.name.startswith("tangents")


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from the host would wait for the GPU, and a fill does not."""
    if device.type != "cpu" and is_host_scalar(tensor):
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    return tensor.to(device)


def with_moved_inputs(run: Boxed, graph: fx.Graph) -> Boxed:
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    moved = {k: node.meta["val"].device for k, node in inputs if "from_host" in node.meta}

    def call(arguments: list[Any]) -> Any:
        for position, device in moved.items():
            arguments[position] = on_device(arguments[position], device)
        return run(arguments)

    return private.boxed(call) if moved else run
