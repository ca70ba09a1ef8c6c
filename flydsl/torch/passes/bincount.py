"""`bincount` gives as many bins as its largest number needs. Where the graph shows how many matter, it is compiled."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.passes import operators
from flydsl.torch.translate.nodes import add_call, is_view, name_of, tensors_of

aten = torch.ops.aten
_KEEP_ELEMENTS = ("aten.clone", "aten._unsafe_view", "aten.gather", "aten.index", "aten.index_select", "aten.flip")
_AXIS_OF_INDICES = {"aten.topk": 2, "aten.kthvalue": 2, "aten.sort": 1, "aten.max": 1, "aten.min": 1}  # its argument


def _in_pytorch(x: torch.Tensor, weights: torch.Tensor | None, length: int) -> torch.Tensor:
    return torch.bincount(x, weights, length)[:length]


@operators.operator("bincount(Tensor x, Tensor? weights, SymInt length) -> Tensor", _in_pytorch)
def _bincount(x: torch.Tensor, weights: torch.Tensor | None, length: int) -> torch.Tensor:
    """The first `length` bins."""
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return x.new_empty(length, dtype=dtype)


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _bound(node: fx.Node) -> Any:
    """A number that all the elements are below, if the operators behind them show one."""
    if node.op != "call_function" or not node.args:
        return None
    name, source = name_of(node), node.args[0]
    if node.target is operator.getitem and name_of(source) in _AXIS_OF_INDICES:
        if node.args[1] == 0:
            return _bound(source.args[0])
        shape = tensors_of(source.args[0])[0].shape or (1,)
        return shape[_argument(source, _AXIS_OF_INDICES[name_of(source)], "dim", -1)]
    if name in ("aten.argmax", "aten.argmin"):
        (x,), axis = tensors_of(source), _argument(node, 1, "dim")
        return x.numel() if axis is None or not x.ndim else x.shape[axis]
    if node.target is aten.clamp.default and isinstance(highest := _argument(node, 2, "max"), int):
        return highest + 1
    if node.target is aten.remainder.Scalar and isinstance(divisor := node.args[1], int) and divisor > 0:
        return divisor
    widens = name == "aten._to_copy" and tensors_of(node)[0].dtype in (torch.int32, torch.int64)
    keeps = name in _KEEP_ELEMENTS or (is_view(node) and node.target not in (aten.view.dtype, aten.as_strided.default))
    return _bound(source) if widens or keeps else None


def _takes_first(user: fx.Node, length: int) -> bool:
    end = _argument(user, 3, "end") if user.target is aten.slice.Tensor else None
    start = _argument(user, 2, "start") or 0
    return isinstance(end, int) and isinstance(start, int) and start >= 0 and 0 <= end <= length


def count_into_known_bins(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.bincount.default):
        x, weights, length = node.args[0], _argument(node, 1, "weights"), _argument(node, 2, "minlength", 0)
        if not isinstance(length, int) or not length:
            continue
        (size,), bound = tensors_of(node)[0].shape, _bound(x)
        if bound is not None and private.statically_known_true(bound <= length):
            private.check(size == length)
        readers = [user for user in node.users if tensors_of(user) or user.op == "output"]
        if private.statically_known_true(size == length) or all(_takes_first(user, length) for user in readers):
            with graph.inserting_before(node):
                counts = add_call(node, torch.ops.flydsl.bincount.default, x, weights, length)
            counts.meta.pop("unbacked_bindings", None)
            node.replace_all_uses_with(counts)
            graph.erase_node(node)
