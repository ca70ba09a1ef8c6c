"""Lets the forward pass compute the gradients of a loss's last linear layer, so that its logits need not be saved.

Those gradients are linear in the cotangent of a scalar loss. So they are computed for a cotangent of 1, which needs
nothing from the backward pass, and are scaled there. The partitioner saves them, as they are smaller than the logits.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx, ops

from flydsl.torch.translate.nodes import add_call, is_static, name_of

_LEAST_BYTES = 1 << 20  # of logits
_DTYPES = (torch.bfloat16, torch.float32)  # float16 needs its cotangent, which a loss scaler has made large
_UNARY = "view _unsafe_view reshape expand permute t transpose squeeze unsqueeze alias clone _to_copy neg sum slice"
# The positions of the arguments that an operator is linear in together. Each must be a cotangent or zeros.
_LINEAR: dict[str, list[tuple[int, ...]]] = {
    **{name: [(0,)] for name in (*_UNARY.split(), "div", "convert_element_type")},
    **{name: [(0,), (1,)] for name in ("mul", "mm")},
    **{name: [(0, 1)] for name in ("add", "sub", "slice_scatter", "select_scatter")},
    "where": [(1, 2)],
    "constant_pad_nd": [(0, 2)],
    "scatter_add": [(0, 3)],
}


def compute_gradients_early(joint: fx.Graph) -> None:
    tangents = [node for node in joint.nodes if node.op == "placeholder" and node.name.startswith("tangents")]
    for tangent in tangents:
        if isinstance(value := tangent.meta.get("val"), torch.Tensor) and not value.ndim and value.dtype in _DTYPES:
            inside, ends = _linear_in(joint, tangent, tangents)
            if _pays(inside, ends):
                _with_unit_cotangent(joint, tangent, inside, ends)


def _is_zero(x: Any) -> bool:
    if not isinstance(x, fx.Node):
        return bool(x == 0)
    position = {"aten.scalar_tensor": 0, "aten.full": 1, "aten.full_like": 1}.get(name_of(x))
    return position is not None and _is_zero(x.args[position])


def _is_linear(node: fx.Node, inside: Collection[fx.Node]) -> bool:
    """A backward pass that a user wrote need not be, as when it clips."""
    namespace, _, name = name_of(node).partition(".")
    varying = {k for k, x in enumerate(node.args) if isinstance(x, fx.Node) and x in inside}
    return (
        namespace in ("aten", "prims")
        and is_static(node)
        and node.meta["val"].dtype in _DTYPES
        and not node.kwargs.get("rounding_mode")
        and not any(isinstance(x, fx.Node) and x in inside for x in node.kwargs.values())
        and any(
            varying.issubset(group) and all(k in varying or all(map(_is_zero, node.args[k : k + 1])) for k in group)
            for group in _LINEAR.get(name, ())
        )
    )


def _linear_in(joint: fx.Graph, tangent: fx.Node, tangents: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """What is linear in this tangent and waits for no other, up to the `ends`: the first products, and a bias's sum."""
    inside, ends, later = {tangent: None}, [], set(tangents) - {tangent}
    for node in joint.nodes:
        if not later.isdisjoint(node.all_input_nodes):
            later.add(node)
        elif not inside.keys().isdisjoint(node.all_input_nodes):
            is_linear = node.op == "call_function" and _is_linear(node, inside)
            if is_linear and not (
                name_of(node) == "aten.mm" or (name_of(node) == "aten.sum" and node.args[1:2] == ([0],))
            ):
                inside[node] = None
            else:
                ends += [node] * is_linear
                later.add(node)
    return list(inside), ends


def _size(node: fx.Node) -> int:
    return int(node.meta["val"].numel())


def _pays(inside: list[fx.Node], ends: list[fx.Node]) -> bool:
    """Whether the gradient of a softmax is used up by products whose results are smaller."""
    products, largest = [node for node in ends if name_of(node) == "aten.mm"], max(map(_size, inside))
    large = [node for node in inside if 2 * _size(node) > largest]
    return (
        bool(products)
        and largest * products[0].meta["val"].itemsize >= _LEAST_BYTES
        and sum(map(_size, ends)) < largest
        and all({*inside, *ends}.issuperset(node.users) for node in large)
        and any(name_of(x) == "aten.exp" for node in large for x in node.all_input_nodes)
    )


def _with_unit_cotangent(joint: fx.Graph, tangent: fx.Node, inside: list[fx.Node], ends: list[fx.Node]) -> None:
    value, moved = tangent.meta["val"], [node for node in joint.nodes if node in inside[1:] or node in ends]
    with joint.inserting_before(moved[0]):
        copies = {tangent: add_call(moved[0], ops.aten.full.default, [], 1.0, dtype=value.dtype, device=value.device)}
    for node in moved:
        with joint.inserting_before(node):
            copies[node] = joint.node_copy(node, lambda x: copies.get(x, x))
            if node in ends:
                # Beside bfloat16, the cotangent would be rounded, which would scale every gradient alike.
                wide = add_call(node, ops.aten._to_copy.default, copies[node], dtype=torch.float32)
                scaled = add_call(node, ops.aten.mul.Tensor, wide, tangent)
                node.replace_all_uses_with(
                    add_call(node, ops.aten._to_copy.default, scaled, dtype=node.meta["val"].dtype)
                )
    for node in reversed(moved):
        if not node.users:
            joint.erase_node(node)
