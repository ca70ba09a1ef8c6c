"""Widens a product whose result is saved in rows of an awkward length, such as logits over 50257 words.

Rows that start on a line of the cache are stored by TMA and read in wide loads. The price is a copy of the weights.
"""

from __future__ import annotations

from torch import fx, ops

from flydsl.torch.translate.formulas import example_of, has_example
from flydsl.torch.translate.nodes import add_call, is_cheap, is_static, name_of

_ALIGNMENT, _LINE_BYTES = 16, 128
_LEAST_LINES = 16  # in a row, so that padding adds little
_LEAST_GAIN = 2  # how many times larger than the weights the result has to be
_PRODUCTS = (ops.aten.mm.default, ops.aten.addmm.default)


def _is_only_saved(product: fx.Node, backward: set[fx.Node]) -> bool:
    """Whether the backward pass reads it, and no output is an elementwise function of it."""
    found, pending = set[fx.Node](), [product]
    while pending:
        users = set(pending.pop().users) - found
        found |= users
        pending += [user for user in users - backward if is_cheap(user) or name_of(user) == "aten._unsafe_view"]
    return bool(found & backward) and all(node.op != "output" for node in found)


def pad_products(joint: fx.Graph) -> None:
    backward: set[fx.Node] = set()
    for node in joint.nodes:
        is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
        if is_tangent or (node.op != "output" and not backward.isdisjoint(node.all_input_nodes)):
            backward.add(node)
    for node in [node for node in joint.nodes if node.target in _PRODUCTS and node not in backward]:
        if not all(map(is_static, node.args[:-2] + node.args[-1:])) or not has_example(node.meta["val"].shape[0]):
            continue
        result, terms = node.meta["val"], node.args[-1].meta["val"].shape[0]
        row_bytes = result.shape[1] * result.itemsize
        large = row_bytes >= _LEAST_LINES * _LINE_BYTES and example_of(result.shape[0]) >= _LEAST_GAIN * terms
        if row_bytes % _ALIGNMENT and large and _is_only_saved(node, backward):
            _widen(node, -row_bytes % _LINE_BYTES // result.itemsize)


def _widen(product: fx.Node, extra: int) -> None:
    aten, columns = ops.aten, product.meta["val"].shape[1]
    *biases, a, b = product.args

    def padded(x: fx.Node) -> fx.Node:
        value = x.meta["val"]
        if value.shape[-1:] != (columns,):  # a bias that is the same for every column
            return x
        if value.ndim == 2 and value.stride(0) < value.stride(1):
            rows = add_call(product, aten.permute.default, x, [1, 0])
            rows = add_call(product, aten.constant_pad_nd.default, rows, [0, 0, 0, extra])
            return add_call(product, aten.permute.default, rows, [1, 0])
        return add_call(product, aten.constant_pad_nd.default, x, [0, extra])

    with product.graph.inserting_before(product):
        wide = add_call(product, product.target, *map(padded, biases), a, padded(b), **product.kwargs)
        part = add_call(product, aten.slice.Tensor, wide, 1, 0, columns)
    # A copy keeps the strides that later views were traced for. It folds into its readers.
    product.target, product.args, product.kwargs = aten.clone.default, (part,), {}
