"""Results whose rows are shorter or longer than those of the kernel's space, and are stored in pieces."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from flydsl.graph.ir.core import Value
from flydsl.graph.ir.sort_nodes import MAX_SMALLEST
from flydsl.schedule.ir.guards import Guards, within
from flydsl.schedule.ir.index import ZERO, Index, reshape, variable
from flydsl.schedule.ir.region import Placement
from flydsl.schedule.ir.scalar import COL, ROW
from flydsl.sizes import is_dynamic, provably_le

if TYPE_CHECKING:
    from flydsl.schedule.fusion.builder import Builder, Coordinates

_ON_THE_WAY = (
    "elementwise",
    "iterate",
    "custom",
    "reshape",
    "transpose",
    "broadcast",
    "slice",
    "concat",
    "gather",
    "pad",
)


def _sources(builder: Builder, value: Value) -> set[str]:
    """The ops of the sorts, products and reductions from which the kernel itself computes the value's elements."""
    found, stack = {value}, [value]
    while stack:
        node = stack.pop().node
        new = [x for x in node.operands if x not in found and node.op in _ON_THE_WAY and builder.view_of(x) is None]
        found.update(new)
        stack += new
    return {x.node.op for x in found} - set(_ON_THE_WAY)


def is_top_k(builder: Builder, value: Value, length: int) -> bool:
    """Whether it is made of a top-k of the kernel's rows, whose `length` places each thread then has."""
    return length <= MAX_SMALLEST and "smallest" in _sources(builder, value)


def pieces(builder: Builder, value: Value) -> list[tuple[Placement, Coordinates, Guards]]:
    """The stores of a value that has a top-k in each row, the start of a sorted row, or two runs of a product's."""
    space, size, sources = builder.space, math.prod(value.shape), _sources(builder, value)
    row, col, length = variable(ROW, space.rows), variable(COL, space.cols), size // space.rows
    if length * space.rows != size:
        return []

    def at(place: Index) -> Coordinates:
        return reshape((row, place), (space.rows, length), value.shape)

    if "smallest" in sources and not is_dynamic(length) and length <= MAX_SMALLEST:
        return [("row", at(ZERO + place), ()) for place in range(length)]
    if "grouped_dot" in sources and length == 2 * space.cols:
        return [("element", at(col + half * space.cols), ()) for half in range(2)]
    if "sorted" in sources and provably_le(length, space.cols) and (inside := within(col, 0, length)):
        return [("element", at(col), inside)]
    return []
