"""Looks behind the views of a dot's operands, for smaller ones that attention can read in their place."""

from __future__ import annotations

import math
from collections.abc import Callable

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.passes import score_layouts as layouts
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import is_dynamic, same

IsOpaque = Callable[[Node], bool]


def _views(value: Value, passes: Callable[[Node], bool], is_opaque: IsOpaque) -> tuple[Value, list[Node]]:
    """What lies behind them, and the nodes from there on."""
    path: list[Node] = []
    while passes(value.node) and not is_opaque(value.node) and not value.named:
        path.insert(0, value.node)
        (value,) = value.node.operands
    return value, path


def before_widening(graph: Graph, value: Value, dtype: DType, is_opaque: IsOpaque) -> Tensor:
    """The operand in `dtype` if it is float32 only by a cast from that, since its products are the same."""
    source, path = _views(value, lambda node: node.op in VIEWS, is_opaque)
    is_cast = operation(source.node) == "cast" and not is_opaque(source.node) and not source.named
    if not is_cast or (source.node.operands[0].dtype, value.dtype) != (dtype, dtypes.float32):
        return Tensor(graph, value)
    x = Tensor(graph, source.node.operands[0])
    for node in path:
        x = graph.emit(node.op, [x], node.results[0].shape, dtype, **node.attrs)
    return x


def repeats_of(value: Value, is_opaque: IsOpaque) -> int:
    """How many neighbouring matrices of a batch are known to be equal, as the repeated heads of a group are."""

    def passes(node: Node) -> bool:
        is_whole = node.op == "broadcast" and same(node.operands[0].shape, node.results[0].shape)
        return is_whole or operation(node) in ("reshape", "transpose", "cast")

    source, path = _views(value, passes, is_opaque)
    if source.node.op != "broadcast" or is_opaque(source.node):
        return 1
    shape = source.shape
    axis = max(k for k, extent in enumerate(source.node.operands[0].shape) if not same((extent,), (shape[k],)))
    layers, rest = math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])
    layout: layouts.Layout | None = layouts.layout_of((layers, 1, rest))
    for node in path:
        if node.op == "transpose" and layout:
            layout = layouts.transposed(layout, node.operands[0].shape, node.attrs["axes"])
    is_batch = layout and layout[0] == (layouts.BATCH, value.shape[0], 1) and same((layers,), value.shape[:1])
    return shape[axis] if is_batch and not is_dynamic(shape[axis]) else 1
