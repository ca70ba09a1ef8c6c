"""A sort's indices name each place once, so a scatter of rows by them is a gather by their inverse, which fuses.

A mixture of experts restores the order of its tokens so, and sums each token's copies: in its forward pass, or as the
gradient of `x[order // copies]`. That sum then needs no atomics.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.nodes import add_call, is_same_shape, name_of, tensors_of

aten = torch.ops.aten
_UNCHANGED = ("aten.alias", "aten.clone", "aten.detach")


def _behind(node: Any) -> Any:
    while isinstance(node, fx.Node) and name_of(node) in _UNCHANGED:
        node = node.args[0]
    return node


def _inverted(node: fx.Node) -> fx.Node | None:
    """The order of which `node` is the inverse, as after `inverse[order] = arange(n)`."""
    found = _scatter_of_rows(node)
    if node.target is aten.scatter.src and tensors_of(node)[0].ndim == 1:
        found = node.args[2], node.args[3], False
    if not found or found[2] or not (order := _order(found[0])):
        return None
    (result,), places, shape = tensors_of(node), _behind(found[1]), tensors_of(order)[0].shape
    counts = places.target is aten.arange.start_step and places.args[0] == 0 and places.args[2:] in ((), (1,))
    counts |= name_of(places) == "prims.iota" and (places.kwargs["start"], places.kwargs["step"]) == (0, 1)
    is_whole = counts and is_same_shape(result.shape, shape) and is_same_shape(tensors_of(places)[0].shape, shape)
    return order if is_whole and result.dtype in (torch.int32, torch.int64) else None


def _order(node: Any) -> fx.Node | None:
    """The indices of the sort of a vector, or their inverse, if that is what `node` has."""
    node = _behind(node)
    if isinstance(node, fx.Node) and _inverted(node):
        return node
    is_second = isinstance(node, fx.Node) and node.target is operator.getitem and node.args[1] == 1
    return node if is_second and name_of(node.args[0]) == "aten.sort" and tensors_of(node)[0].ndim == 1 else None


def _order_and_copies(index: fx.Node) -> tuple[fx.Node | None, Any]:
    divides = name_of(index) == "aten.floor_divide" or (
        name_of(index) == "aten.div" and index.kwargs.get("rounding_mode")
    )
    if divides and isinstance(copies := index.args[1], int) and copies > 0:
        return _order(index.args[0]), copies
    return _order(index), 1


def _scatter_of_rows(node: fx.Node) -> tuple[fx.Node, fx.Node, bool] | None:
    """The index, the rows, and whether they are added."""
    name, (_, *args) = name_of(node), node.args or (None,)
    if name in ("aten.index_put", "aten._unsafe_index_put") and len(args[0]) == 1 and not node.kwargs:
        return args[0][0], args[1], any(args[2:])
    if name in ("aten.index_copy", "aten.index_add") and args[0] == 0 and node.kwargs.get("alpha", 1) == 1:
        return args[1], args[2], name == "aten.index_add"
    return None


def gather_by_inverse_orders(graph: fx.Graph) -> None:
    inverses: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if not (found := _scatter_of_rows(node)):
            continue
        (index, rows, adds), (result,) = found, tensors_of(node)
        (order, copies), (given,) = _order_and_copies(index), tensors_of(rows)
        if order is None or (result.ndim < 2 and not adds) or not result.is_contiguous() or given.dtype != result.dtype:
            continue
        length, features = tensors_of(order)[0].shape[0], list(result.shape[1:])
        fits = private.sym_eq((result.shape[0] * copies, *given.shape), (length, length, *features))
        if not (
            private.statically_known_true(fits) and all(type(n) is int for n in features) and (adds or copies == 1)
        ):
            continue
        if order not in inverses:
            with graph.inserting_before(order.next):
                inverses[order] = _inverted(order) or _inverse(order)
        with graph.inserting_before(node):
            moved = add_call(node, aten.index.Tensor, rows, [inverses[order]])
            moved = add_call(node, aten.clone.default, moved, memory_format=torch.contiguous_format)
            if adds:
                copied = add_call(node, aten.view.default, moved, [-1, copies, *features])
                total = add_call(node, aten.sum.dim_IntList, copied, [1], dtype=result.dtype)
                moved = add_call(node, aten.add.Tensor, total, node.args[0])
        node.replace_all_uses_with(moved)
        graph.erase_node(node)
    if inverses:
        graph.eliminate_dead_code()


def _inverse(order: fx.Node) -> fx.Node:
    length = tensors_of(order)[0].shape[0]
    count = length if isinstance(length, int) else add_call(order, aten.sym_size.int, order, 0)
    places = add_call(order, aten.arange.start_step, 0, count, 1, device=tensors_of(order)[0].device)
    return add_call(order, aten.index_put.default, places, [order], places)
