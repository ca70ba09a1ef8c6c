"""Eager mode's checks of tensors' values, which PyTorch's own decompositions leave out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from flydsl.torch import private
from flydsl.torch.passes.operators import operator

aten = torch.ops.aten


def _in_pytorch(condition: torch.Tensor, x: torch.Tensor, message: str) -> torch.Tensor:
    private.assert_async(condition.all(), message)
    return x.clone()


@operator("require(Tensor condition, Tensor x, str message) -> Tensor", _in_pytorch)
def _require(condition: torch.Tensor, x: torch.Tensor, message: str) -> torch.Tensor:
    """`x`, whose elements cannot be read where the condition is false."""
    return torch.empty_like(x)


def probability(x: Any, name: str) -> Any:
    return torch.ops.flydsl.require((x >= 0) & (x <= 1), x, f"all elements of {name} should be between 0 and 1")


def _binary_cross_entropy(decomposition: Callable[..., Any], x: Any, target: Any, *rest: Any, **kwargs: Any) -> Any:
    return decomposition(probability(x, "input"), probability(target, "target"), *rest, **kwargs)


def _max_unpool(decomposition: Callable[..., Any], x: Any, indices: Any, size: Sequence[int], *rest: Any) -> Any:
    """The decomposition flattens the planes, so that a bad index would reach into another."""
    inside = (indices >= 0) & (indices < math.prod(size))
    return decomposition(x, torch.ops.flydsl.require(inside, indices, "an index is out of range"), size, *rest)


# Each takes PyTorch's decomposition, and then the operator's arguments.
CHECKED: dict[Any, Callable[..., Any]] = {
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.max_unpool2d.default: _max_unpool,
    aten.max_unpool3d.default: _max_unpool,
}


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if num_classes != -1:
        inside = (tensor >= 0) & (tensor < num_classes)
        tensor = torch.ops.flydsl.require(inside, tensor, "a class of one_hot is out of range")
    return F.one_hot(tensor, num_classes)


def check_one_hot(module: fx.GraphModule) -> None:
    """In Dynamo's graph, because `one_hot` becomes a mere comparison before any decomposition sees it."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule) and (calls := each.graph.find_nodes(op="call_function", target=F.one_hot)):
            for node in calls:
                with each.graph.inserting_before(node):
                    checked = each.graph.call_function(_one_hot, node.args, node.kwargs)
                node.replace_all_uses_with(checked, propagate_meta=True)
                each.graph.erase_node(node)
            each.recompile()
