"""Finds key and value heads that a model repeats for each query head of a group, and attends to the originals.

The copies are then not saved, and the backward kernel sums their gradients itself.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from flydsl.torch.passes.attention import FIRST_ARGUMENT
from flydsl.torch.translate.nodes import is_same_shape, name_of

_SAME_ORDER = ("aten.view", "aten._unsafe_view", "aten.clone", "aten.alias")


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def _has_shape(node: fx.Node, shape: tuple[Any, ...]) -> bool:
    return is_same_shape(_shape(node), shape)


def _original(repeated: fx.Node) -> fx.Node | None:
    """The `x` of `x[:, :, None].expand(...).reshape(batch, -1, length, features)`."""
    expand = repeated
    while name_of(expand) in _SAME_ORDER and _dtype_stays(expand):
        expand = expand.args[0]
    if name_of(expand) != "aten.expand":
        return None
    source = expand.args[0]
    while name_of(source) == "aten.alias" or (name_of(source) == "aten.slice" and _is_whole(source)):
        source = source.args[0]
    wide = _shape(expand)
    if name_of(source) != "aten.unsqueeze" or source.args[1] != 2 or len(wide) != 5:
        return None
    batch, heads, group, *rest = wide
    fits = _has_shape(repeated, (batch, heads * group, *rest)) and _has_shape(source.args[0], (batch, heads, *rest))
    return source.args[0] if fits else None


def _dtype_stays(node: fx.Node) -> bool:
    return bool(node.meta["val"].dtype == node.args[0].meta["val"].dtype)


def _is_whole(node: fx.Node) -> bool:
    return _has_shape(node, _shape(node.args[0]))


def _group_sum(backward: fx.Node, position: int, shape: tuple[int, ...]) -> fx.Node | None:
    """The sum over each group, if nothing else uses that gradient."""
    (node, *others) = [user for user in backward.users if user.args[1] == position] or [None]
    while node is not None and not others and len(node.users) == 1:
        (node,) = node.users
        if name_of(node) == "aten.sum":
            summed = node.args[1:] == ([2], True) and _has_shape(node, (*shape[:2], 1, *shape[2:]))
            return node if summed else None
        if name_of(node) not in _SAME_ORDER:
            break
    return None


def share_heads(joint: fx.Graph) -> None:
    for node in [node for node in joint.nodes if name_of(node) in FIRST_ARGUMENT]:
        first = FIRST_ARGUMENT[name_of(node)]
        k, v = map(_original, node.args[first + 1 : first + 3])
        if k is None or v is None or not is_same_shape(_shape(k)[:2], _shape(v)[:2]):
            continue
        is_backward = first > 0
        sums = [_group_sum(node, at, x.meta["val"].shape) for at, x in ((1, k), (2, v)) if is_backward]
        if None in sums:
            continue
        node.update_arg(first + 1, k)
        node.update_arg(first + 2, v)
        if is_backward:
            _take_sums(joint, node, sums)
    joint.eliminate_dead_code()


def _take_sums(joint: fx.Graph, backward: fx.Node, sums: list[fx.Node]) -> None:
    mode = backward.meta["val"][0].fake_mode
    with mode:
        backward.meta["val"] = backward.target(*fx.node.map_arg(backward.args, lambda node: node.meta["val"]))
    for position, total in enumerate(sums, 1):
        with joint.inserting_before(total), mode:
            gradient = joint.call_function(operator.getitem, (backward, position))
            gradient.meta = {**total.meta, "val": backward.meta["val"][position]}
            spread = joint.call_function(torch.ops.aten.unsqueeze.default, (gradient, 2))
            spread.meta = {**total.meta, "val": gradient.meta["val"].unsqueeze(2)}
        # A copy keeps the strides that later views were traced for. It folds into its readers.
        total.target, total.args = torch.ops.aten.clone.default, (spread,)
        total.kwargs = {"memory_format": torch.contiguous_format}
