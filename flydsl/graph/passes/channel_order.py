"""Finds the images, of (batch, channels, *space), whose later readers want the channels first."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence

from flydsl.graph.ir.core import Node, Shape, Value
from flydsl.graph.ir.nodes import row_major_strides
from flydsl.sizes import Extent, upper_bound

KEEP_ORDER = ("elementwise", "iterate", "custom", "scan", "reshape", "slice", "pad", "concat", "gather", "reduce")


def is_row_major(shape: Shape, strides: Sequence[Extent]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major_strides(shape), strict=True))


def is_image(shape: Shape) -> bool:
    """Whether it has both channels and space, so that their order matters."""
    return len(shape) > 2 and upper_bound(shape[1]) > 1 and upper_bound(math.prod(shape[2:])) > 1


def wanted_channels_first(nodes: Sequence[Node], outputs: Iterable[Value], stops: Container[Value] = ()) -> set[Value]:
    """Those that lead to one of the row-major `outputs`, or to a norm over groups, but not through a dot or a stop."""
    found = {value for value in outputs if is_image(value.shape)}
    for node in reversed(nodes):
        splits = node.op == "reshape" and _groups_channels(node.operands[0].shape, node.results[0].shape)
        if splits or (node.op in KEEP_ORDER and found.intersection(node.results)):
            found.update(x for x in node.operands if x not in stops)
    return found


def _groups_channels(old: Shape, new: Shape) -> bool:
    """Whether a reshape cuts the channels of each image into groups, and makes its space one axis."""
    return is_image(old) and len(new) in (3, 4) and new[0] == old[0] and upper_bound(new[1]) < upper_bound(old[1])
