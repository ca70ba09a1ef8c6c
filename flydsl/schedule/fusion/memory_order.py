"""Chooses the order in which the axes of each temporary lie in memory, before anything is fused.

A temporary takes the order that a convolution needs to read it, and otherwise the one in which its producer finds it
cheapest to write. So the channels stay last between convolutions, and the order changes only where a graph begins or
ends, or where a reader splits the channels into groups.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from flydsl.graph.ir.core import Node, Shape, Value
from flydsl.schedule.fusion.builder import Home
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, dense, row_major, slowest_first
from flydsl.schedule.ir.images import own_coordinates, strides_of
from flydsl.schedule.ir.index import reshape
from flydsl.sizes import Extent, gcd, least, most

Order = tuple[int, ...]  # axes, from the slowest to the fastest
Strides = tuple[Extent, ...]

_POINTWISE = ("elementwise", "iterate", "custom", "scan")
_KEEP_ORDER = (*_POINTWISE, "reshape", "slice", "pad", "concat", "gather", "reduce")


def is_convolution(value: Value) -> bool:
    """Whether it is the dot that a convolution has become."""
    return bool(value.node.attrs.get("convolution"))


def is_row_major(shape: Shape, strides: Strides) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major(shape), strict=True))


class MemoryOrder:
    """`homes` has the values whose memory is settled: the inputs and the outputs."""

    def __init__(self, nodes: Sequence[Node], homes: Mapping[Value, Home], inlined: Collection[Value]) -> None:
        self.homes = homes
        self.operands: dict[Value, list[Value]] = {}  # for each convolution, the values that it has to find in memory
        self.wanted: dict[Value, Order] = {}  # the order of each of those
        for value in (node.results[0] for node in nodes if is_convolution(node.results[0])):
            found = dict(filter(None, (self._stored_for(operand, inlined) for operand in value.node.operands)))
            self.operands[value] = list(found)
            self.wanted |= found
        self._convolved = set(self._after_convolutions(nodes))
        self._channels_first = self._read_in_row_major_order(nodes) if self.operands else set()

    def of(self, value: Value, known: Mapping[Value, Strides]) -> Order:
        """`known` has the strides behind the earlier values."""
        if value in self.wanted:
            return self.wanted[value]
        if value in self._channels_first and value in self._convolved:
            return tuple(range(len(value.shape)))
        return slowest_first(strides_behind(value, known))

    def _stored_for(self, operand: Value, inlined: Collection[Value]) -> tuple[Value, Order] | None:
        """What has to be stored, and how, for an operand to be read in whole vectors along its last axis."""
        x = operand
        while x.node.op in ("transpose", "reshape", "im2col"):
            operand = x.node.operands[0] if x.node.op == "im2col" else operand
            (x,) = x.node.operands
        if x in inlined or operand in inlined:
            return None
        if self._is_readable(operand):
            return (x, slowest_first(self.homes[x].strides)) if x in self.homes else None
        x, order = operand, tuple(range(len(operand.shape)))
        while x.node.op == "transpose":
            x, order = x.node.operands[0], tuple(x.node.attrs["axes"][axis] for axis in order)
        if x not in self.homes and self.wanted.get(x, order) == order and x.node.op != "kernel_call":
            return x, order
        return operand, tuple(range(len(operand.shape)))

    def _is_readable(self, value: Value) -> bool:
        at, rank = own_coordinates(value.shape), len(value.shape)
        while value not in self.homes:
            node = value.node
            if node.op == "transpose":
                at = tuple(at[node.attrs["axes"].index(axis)] for axis in range(len(at)))
            elif node.op == "reshape":
                at = reshape(at, value.shape, node.operands[0].shape)
            elif node.op == "slice":
                walks = zip(at, node.attrs["starts"], node.attrs["steps"], strict=True)
                at = tuple(c * step + start for c, start, step in walks)
            else:
                return False
            (value,) = node.operands
        buffer, offset = self.homes[value].buffer, self.homes[value].offset(at)
        if (strides := strides_of(offset, rank)) is None or strides[-1] not in (0, 1) or min(map(least, strides)) < 0:
            return False
        elements = gcd(offset.constant - buffer.origin, *strides[:-1])
        return gcd(elements * buffer.dtype.itemsize, buffer.alignment) % ALLOCATION_ALIGNMENT == 0

    def _after_convolutions(self, nodes: Sequence[Node]) -> Iterator[Value]:
        found: set[Value] = set(self.operands)
        for node in nodes:
            if node.op in (*_KEEP_ORDER, "transpose") and found.intersection(node.operands):
                found.update(node.results)
                yield from node.results

    def _read_in_row_major_order(self, nodes: Sequence[Node]) -> set[Value]:
        """The images that lead, with no convolution in between, to such an output or to a norm over groups."""
        found = {
            value
            for value, home in self.homes.items()
            if home.buffer.role == "output" and _is_image(value.shape) and is_row_major(value.shape, home.strides)
        }
        for node in reversed(nodes):
            splits = node.op == "reshape" and _groups_channels(node.operands[0].shape, node.results[0].shape)
            if splits or (node.op in _KEEP_ORDER and found.intersection(node.results)):
                found.update(x for x in node.operands if x not in self.wanted)
        return found


def _is_image(shape: Shape) -> bool:
    """Whether it has both channels and space, so that their order matters."""
    return len(shape) > 2 and most(shape[1]) > 1 and most(math.prod(shape[2:])) > 1


def _groups_channels(old: Shape, new: Shape) -> bool:
    """Whether a reshape cuts the channels of each image into groups, and makes its space one axis."""
    return _is_image(old) and len(new) in (3, 4) and new[0] == old[0] and most(new[1]) < most(old[1])


def strides_behind(value: Value, known: Mapping[Value, Strides]) -> Strides:
    """Strides whose order is the one in which the value is cheapest to walk."""
    node = value.node
    behind = [known[operand] for operand in node.operands]
    if node.op in ("constant", "size", "iota"):
        return (0,) * len(value.shape)
    if node.op in _POINTWISE:
        return max(behind, key=lambda strides: sum(map(bool, strides)))
    if node.op in ("slice", "pad", "concat"):
        return behind[0]
    if node.op == "transpose":
        return tuple(behind[0][axis] for axis in node.attrs["axes"])
    if node.op == "broadcast":
        return tuple(0 if n == 1 else stride for n, stride in zip(node.operands[0].shape, behind[0], strict=True))
    if node.op == "reduce":
        return tuple(stride for axis, stride in enumerate(behind[0]) if axis not in node.attrs["axes"])
    if node.op in ("reshape", "gather") and _keeps_channels_last(node, behind[0]):
        return dense(value.shape, (0, *range(2, len(value.shape)), 1))
    return row_major(value.shape)


def _keeps_channels_last(node: Node, strides: Strides) -> bool:
    """Whether it only rearranges the space of images whose channels are last, as pooling and upsampling do."""
    old, new = node.operands[0].shape, node.results[0].shape
    return _is_image(old) and _is_image(new) and old[:2] == new[:2] and strides[1] == 1 and all(strides[2:])
