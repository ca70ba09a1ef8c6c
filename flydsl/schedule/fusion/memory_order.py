"""Chooses the order in which the axes of each temporary lie in memory, before anything is fused.

A temporary takes the order that a convolution needs to read it, and otherwise the one in which its producer finds it
cheapest to write. So the channels stay last between convolutions, and the order changes only where a graph begins or
ends, or where a reader splits the channels into groups.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from flydsl.graph.ir.core import Node, Value
from flydsl.graph.passes.channel_order import KEEP_ORDER, is_image, is_row_major, wanted_channels_first
from flydsl.schedule.fusion.builder import BufferView
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, dense, row_major, slowest_first
from flydsl.schedule.ir.images import own_coordinates, strides_of
from flydsl.schedule.ir.index import reshape
from flydsl.sizes import Extent, gcd, lower_bound

Order = tuple[int, ...]  # axes, from the slowest to the fastest
Strides = tuple[Extent, ...]

_POINTWISE = ("elementwise", "iterate", "custom", "scan")


def is_convolution(value: Value) -> bool:
    """Whether it is the dot that a convolution has become."""
    return bool(value.node.attrs.get("convolution"))


def _may_be_prologue(x: Value, dot: Value) -> bool:
    """Whether it is elementwise work before a convolution that reads each element once. Its cost then decides."""
    images = dot.node.operands[0]
    while images is not x and images.node.op in ("transpose", "reshape", "im2col"):
        (images,) = images.node.operands
    return bool(dot.node.attrs.get("prologue")) and images is x and x.node.op == "elementwise"


def _after_convolutions(nodes: Sequence[Node]) -> set[Value]:
    """The values that follow from a convolution with no other dot in between."""
    found: set[Value] = set()
    for node in nodes:
        if is_convolution(node.results[0]) or (node.op in (*KEEP_ORDER, "transpose") and found & set(node.operands)):
            found.update(node.results)
    return found


class MemoryOrder:
    """`views` has the values whose memory is settled: the inputs and the outputs."""

    def __init__(self, nodes: Sequence[Node], views: Mapping[Value, BufferView], inlined: Collection[Value]) -> None:
        self.views = views
        self.operands: dict[Value, list[Value]] = {}  # for each convolution, the values that it has to find in memory
        self.wanted: dict[Value, Order] = {}  # the order of each of those
        for value in (node.results[0] for node in nodes if is_convolution(node.results[0])):
            found = {
                x: order for x, order in filter(None, map(self._stored_for, value.node.operands)) if x not in inlined
            }
            self.operands[value] = [x for x in found if not _may_be_prologue(x, value)]
            self.wanted |= found
        self._convolved = _after_convolutions(nodes)
        plain = (x for x, view in views.items() if view.buffer.role == "output" and is_row_major(x.shape, view.strides))
        self._channels_first = wanted_channels_first(nodes, plain, self.wanted) if self.operands else set()

    def of(self, value: Value, known: Mapping[Value, Strides]) -> Order:
        """`known` has the strides behind the earlier values."""
        if value in self.wanted:
            return self.wanted[value]
        if value in self._channels_first and value in self._convolved:
            return tuple(range(len(value.shape)))
        return slowest_first(strides_behind(value, known))

    def _stored_for(self, operand: Value) -> tuple[Value, Order] | None:
        """What has to be stored, and how, for an operand to be read in whole vectors along its last axis."""
        x = matrix = operand
        while x.node.op in ("transpose", "reshape", "im2col"):
            operand = x.node.operands[0] if x.node.op == "im2col" else operand
            (x,) = x.node.operands
        if self._is_readable(operand, either_axis=operand is matrix):
            return (x, slowest_first(self.views[x].strides)) if x in self.views else None
        x, order = operand, tuple(range(len(operand.shape)))
        if operand is matrix and x.node.op == "slice" and x.node.operands[0].node.op == "pad":
            (x,) = x.node.operands  # filters with spare rows
        elif operand is not matrix and x.node.op == "reshape":
            (flat,) = x.node.operands
            if flat.node.op == "transpose" and flat not in self.views and len(flat.shape) == 3:
                return flat, (0, 1, 2)  # images whose space is one axis
        while x.node.op == "transpose":
            x, order = x.node.operands[0], tuple(x.node.attrs["axes"][axis] for axis in order)
        if x not in self.views and self.wanted.get(x, order) == order and x.node.op != "kernel_call":
            return x, order
        return operand, tuple(range(len(operand.shape)))

    def _is_readable(self, value: Value, *, either_axis: bool) -> bool:
        """Matrix units can transpose a matrix of 16-bit elements as they read it."""
        at, rank = own_coordinates(value.shape), len(value.shape)
        while value not in self.views:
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
        buffer, offset = self.views[value].buffer, self.views[value].offset(at)
        if (strides := strides_of(offset, rank)) is None or min(map(lower_bound, strides)) < 0:
            return False
        if either_axis and buffer.dtype.bits == 16 and strides[-2] == 1:
            strides = (*strides[:-2], strides[-1], 1)
        if strides[-1] not in (0, 1):
            return False
        elements = gcd(offset.constant - buffer.origin, *strides[:-1])
        return gcd(elements * buffer.dtype.itemsize, buffer.alignment) % ALLOCATION_ALIGNMENT == 0


def strides_behind(value: Value, known: Mapping[Value, Strides]) -> Strides:
    """Strides whose order is the one in which the value is cheapest to walk."""
    node = value.node
    behind = [known[operand] for operand in node.operands]
    if node.op in ("constant", "size", "iota"):
        return (0,) * len(value.shape)
    if node.op in _POINTWISE:
        # A sequence that was once transposed should not pass that order down a whole stream of residuals.
        return max(behind, key=lambda strides: (sum(map(bool, strides)), 1 < len(strides) <= 3 and strides[-1] == 1))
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
    return is_image(old) and is_image(new) and old[:2] == new[:2] and strides[1] == 1 and all(strides[2:])
