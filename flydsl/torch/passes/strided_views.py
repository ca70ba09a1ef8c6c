"""Replaces the `as_strided` operators that only reshape, which global pooling of channels-last images leaves behind."""

from __future__ import annotations

import torch
from torch import fx

from flydsl.torch.translate.nodes import add_call, is_same_shape

aten = torch.ops.aten


def reshape_strided_views(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        x, shape, *_ = node.args
        if _is_all_of(node.meta["val"], x.meta["val"]):
            with graph.inserting_after(node):
                view = add_call(node, aten.view.default, x, shape)
            node.replace_all_uses_with(view, lambda user: user.op != "output")  # whose strides the caller sees
            if not node.users:
                graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        base, source, *place = node.args
        whole, values = base.meta["val"], source.meta["val"]
        with whole.fake_mode:
            part = whole.as_strided(*fx.node.map_arg(place, lambda size: size.meta["val"]), **node.kwargs)
        if whole.ndim == 1 and values.is_contiguous() and _is_all_of(part, whole):
            with graph.inserting_after(node):
                node.replace_all_uses_with(add_call(node, aten._unsafe_view.default, source, [-1]))
            graph.erase_node(node)


def _is_all_of(view: torch.Tensor, base: torch.Tensor) -> bool:
    is_whole = is_same_shape((view.numel(), view.storage_offset()), (base.numel(), base.storage_offset()))
    return is_whole and view.is_contiguous() and base.is_contiguous()
