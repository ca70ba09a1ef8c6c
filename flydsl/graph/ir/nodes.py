"""Making and naming nodes, for the builder and the passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.functions import PRECISE

VIEWS = ("reshape", "transpose", "broadcast", "slice")


def make_node(
    op: str,
    operands: Sequence[Value],
    attrs: dict[str, Any],
    types: Sequence[tuple[Shape, DType]],
    location: Location | None,
    origin: Node | None = None,
) -> Node:
    """`origin` is the node that it is a copy or a part of."""
    node = Node(op, tuple(operands), attrs, location)
    if origin:
        node.prefix, node.revised = origin.prefix, origin.revised
    node.results = tuple(Value(node, k, tuple(shape), dtype, "") for k, (shape, dtype) in enumerate(types))
    return node


def operation(node: Node) -> str:
    """The scalar function of an elementwise node, be it coarse or precise, and the op of any other."""
    name: str = node.attrs["function"] if node.op == "elementwise" else node.op
    return PRECISE.get(name, name)


def keeps_name(value: Value) -> bool:
    return value.named or value.node.op == "input"


def number_values(function: Function) -> None:
    """Names each value that the user did not name after its operation: exp0, exp1, and so on."""
    values = [value for node in function.nodes for value in node.results]
    taken = {value.name for value in values if keeps_name(value)}
    counts: Counter[str] = Counter()
    for value in values:
        if keeps_name(value):
            continue
        stem = value.node.prefix + operation(value.node)
        stem += "_" if stem[-1].isdigit() else ""
        while f"{stem}{counts[stem]}" in taken:
            counts[stem] += 1
        value.name = f"{stem}{counts[stem]}"
        counts[stem] += 1


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)
