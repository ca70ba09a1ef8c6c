"""The values that never become stages by choice, because their place is inside their readers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from flydsl.graph.ir.core import Node, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.sizes import upper_bound

LARGEST_FILTER = 1 << 16  # elements


def _is_free(node: Node) -> bool:
    """Whether it only rearranges, pads or widens its operands."""
    widens = operation(node) == "cast" and node.results[0].dtype.bits >= node.operands[0].dtype.bits
    return widens or node.op in (*VIEWS, "pad", "gather")


def inside_windows(nodes: Sequence[Node]) -> set[Value]:
    """The terms of the reductions over windows, and the padding, conversions and positions that only those read."""
    inside: set[Value] = set()
    positional: set[Value] = set()
    readers: dict[Value, list[Value]] = defaultdict(list)
    for node in nodes:
        value = node.results[0]
        terms = (x for x in node.operands if x in inside and math.prod(x.shape) == math.prod(value.shape))
        if (node.op == "gather" and "window" in node.attrs) or (node.op in ("elementwise", *VIEWS) and any(terms)):
            inside.add(value)
        if node.op in ("constant", "size", "iota", "elementwise", *VIEWS) and positional.issuperset(node.operands):
            positional.add(value)
        for operand in node.operands:
            readers[operand].append(value)
    for node in reversed(nodes) if inside else ():
        value = node.results[0]
        is_read_inside = [reader in inside for reader in readers[value]]
        if any(is_read_inside) and (value in positional or (_is_free(node) and all(is_read_inside))):
            inside.add(value)
    return inside


def between_dots_and_windows(nodes: Sequence[Node], inside: Collection[Value]) -> set[Value]:
    """The ends of elementwise work on a dot's result that windows read. An epilogue does it once, and has no halo."""
    following: set[Value] = set()
    found: set[Value] = set()
    for node in nodes:
        (value, *_), sources = node.results, following.intersection(node.operands)
        if value in inside:
            found.update(x for x in sources if x.node.op == "elementwise")
        elif node.op == "dot" or (sources and node.op in ("elementwise", "reshape", "transpose", "slice")):
            following.add(value)
    return found


def index_arithmetic(nodes: Sequence[Node]) -> set[Value]:
    """The integers that gathers compute their indices from, out of positions alone. They fold into the addresses."""
    positional: set[Value] = set()
    for node in nodes:
        is_plain = node.op in ("constant", "size", "iota", "elementwise", *VIEWS) and not node.results[0].dtype.is_float
        if is_plain and positional.issuperset(node.operands):
            positional.add(node.results[0])
    found = {index for node in nodes if node.op == "gather" for index in node.operands[1:] if index in positional}
    for node in reversed(nodes):
        if node.results[0] in found:
            found.update(node.operands)
    return found


def filters_of(nodes: Sequence[Node], inside: Collection[Value]) -> Iterator[Value]:
    """The small tensors that the terms of windows are multiplied by. With the channels last, a copy can pay."""
    products = (node for node in nodes if operation(node) == "mul" and node.results[0] in inside)
    for x in (operand for node in products for operand in node.operands if operand.dtype.is_float):
        if x.node.op in ("broadcast", "gather") and "window" not in x.node.attrs:
            source = x.node.operands[0]
            is_small = upper_bound(math.prod(source.shape)) <= LARGEST_FILTER and sum(n != 1 for n in source.shape) > 1
            if is_small and source in inside:
                yield source


def standing_for(nodes: Sequence[Node], inlined: Collection[Value]) -> set[Value]:
    """The padded, joined or converted forms of inlined values. To store one would be to store the value."""
    found = set(inlined)
    for node in nodes:
        if (_is_free(node) or node.op == "concat") and node.operands[0] in found:
            found.add(node.results[0])
    return found
