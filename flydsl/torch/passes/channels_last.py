"""Gives the images around convolutions the strides of channels-last tensors, where only our programs can tell.

Within a program the scheduler chooses each temporary's order. This is for what passes between programs: from one piece
of a long graph to the next, and from the forward pass to the backward one.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import torch
from torch import fx

from flydsl.torch.aten import find_lowering
from flydsl.torch.translate.nodes import is_view, name_of, tensors_of

_CONVOLUTIONS = ("aten.convolution", "aten.convolution_backward")
_VIEWS_OF_ANY_ORDER = ("alias", "detach", "expand", "permute", "select", "slice", "split_with_sizes")


def keep_channels_last(graph: fx.Graph) -> None:
    is_hidden = functools.cache(lambda node: all(_takes_any_order(user, is_hidden) for user in node.users))
    for node in _images(graph):
        if _is_ours(node) and not is_view(node) and is_hidden(node):
            image = node.meta["val"]
            _, channels, *space = image.shape
            within = [channels * math.prod(space[axis + 1 :]) for axis in range(len(space))]
            with image.fake_mode:
                restrided = image.new_empty_strided(image.shape, (channels * math.prod(space), 1, *within))
            node.meta = {**node.meta, "val": restrided, "channels_last": True}


def _is_ours(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_ours(node.args[0])
    return node.op == "call_function" and find_lowering(node.target) is not None and "strided" not in name_of(node)


def _takes_any_order(user: fx.Node, is_hidden: Callable[[fx.Node], bool]) -> bool:
    if not _is_ours(user) or not is_view(user):
        return _is_ours(user)
    return (
        user.target is operator.getitem or name_of(user).removeprefix("aten.") in _VIEWS_OF_ANY_ORDER
    ) and is_hidden(user)


def _images(graph: fx.Graph) -> list[fx.Node]:
    """The tensors that lead to a convolution, or follow from one, with their axes in the same places."""
    found = dict.fromkeys(node for node in graph.nodes if name_of(node) in _CONVOLUTIONS)
    pending = list(found)
    while pending:
        node = pending.pop()
        near = [*node.all_input_nodes, *node.users]
        if name_of(node) in _CONVOLUTIONS:  # the filter and its gradient are no images
            count = 1 + (name_of(node) == _CONVOLUTIONS[1])
            near = [*node.args[:count], *(user for user in node.users if count == 1 or user.args[1] == 0)]
        rank = tensors_of(node)[0].ndim if node.op != "output" else 0
        for other in near:
            moves_axes = is_view(other) and name_of(other) not in ("aten.slice", "aten.alias", "aten.detach")
            if other not in found and not moves_axes and any(x.ndim == rank for x in tensors_of(other)[:1]):
                found[other] = None
                pending.append(other)
    return [node for node in found if isinstance(x := node.meta.get("val"), torch.Tensor) and x.is_contiguous()]
