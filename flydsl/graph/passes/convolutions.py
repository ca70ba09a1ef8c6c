"""Turns each `convolution` node into a dot whose operand is an `im2col` of images that have their channels last."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from flydsl.graph.ir.convolution_nodes import Window, shapes_of
from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import row_major_strides
from flydsl.graph.ops.manipulation import broadcast_to, moveaxis, permute_dims, reshape, sliced
from flydsl.graph.ops.windows import framed, spaced
from flydsl.graph.passes.patches import VECTOR_BYTES, Patches, im2col, padded_channels
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, gcd, is_dynamic, most, same
from flydsl.targets import Target

LARGE_PICTURE = 512  # pixels; tiles that stay within a smaller one would be partly empty


def expand_convolutions(function: Function, target: Target) -> Function:
    if not any(node.op == "convolution" for node in function.nodes):
        return function
    rewriter = Rewriter(function, {})

    def expanded(node: Node) -> Value | None:
        if node.op != "convolution":
            return None
        graph = Graph()
        graph.location = node.location
        a, b = (graph.input("operand", value.shape, value.dtype) for value in node.operands)
        result = _Expansion(node, target).run(a, b)
        new = {a.value: rewriter.new[node.operands[0]], b.value: rewriter.new[node.operands[1]]}
        for step in graph.nodes_since(2):
            (value,), operands = step.results, [new[operand] for operand in step.operands]
            new[value] = rewriter.emit(step.op, operands, value.shape, value.dtype, **step.attrs)
        return new[result.value]

    return rewriter.run(expanded)


class _Phases(NamedTuple):
    """One axis of a transposed convolution, whose element `j * stride + phase` is an ordinary convolution at j.

    Only the phases in `live` meet any tap. Together they read `taps` elements, from `j - before` on and `gap` apart.
    """

    live: range
    taps: int
    gap: int
    before: int

    @staticmethod
    def of(taps: int, stride: int, dilation: int, before: int) -> _Phases:
        shifts, phases = zip(*(divmod(tap * dilation - before, stride) for tap in range(taps)), strict=True)
        gap = math.gcd(*(shift - shifts[0] for shift in shifts)) or 1
        return _Phases(range(min(phases), max(phases) + 1), (shifts[-1] - shifts[0]) // gap + 1, gap, shifts[-1])


class _Expansion:
    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.target, self.shapes = node, target, shapes_of(node)
        self.window: Window = node.attrs["window"]
        self.groups, self.rank = node.attrs["groups"], len(self.window.taps)
        self.filters, self.channels = int(self.shapes["filter"][0]) // self.groups, int(self.shapes["filter"][1])
        dtype = node.operands[0].dtype
        self.size = dtype.itemsize
        self.is_matrix = node.attrs["tf32"] or self.size == 1 or (self.size == 2 and dtype.is_float)

    def run(self, a: Tensor, b: Tensor) -> Tensor:
        gives = self.node.attrs["gives"]
        if gives == "filter":
            return self._filter(a, b)
        (images, weight), source = (a, b) if gives == "y" else (b, a), self.node.operands[gives == "x"]
        weight = reshape(weight, (self.groups, self.filters, self.channels, *self.window.taps))
        if self._is_plain_product(source):
            return self._plain_product(images, weight if gives == "y" else moveaxis(weight, 1, 2))
        images = moveaxis(images, 1, -1)
        if gives == "x":
            return moveaxis(self._transposed(images, moveaxis(weight, 1, -1)), -1, 1)
        return moveaxis(self._convolved(images, moveaxis(weight, 2, -1), self.window, self.shapes["y"][2:]), -1, 1)

    def _dot(self, a: Tensor, b: Tensor, **attrs: Any) -> Tensor:
        shape, dtype = (*a.shape[:2], b.shape[1]), self.node.results[0].dtype
        return a.graph.emit("dot", (a, b), shape, dtype, tf32=self.node.attrs["tf32"], **attrs)

    def _patches(self, window: Window, filters: int, channels: int) -> Patches:
        return Patches(window, self.groups, filters, channels, self.size, self.is_matrix, self.target)

    def _is_plain_product(self, images: Value) -> bool:
        """Whether it is pointwise, and the matrix units can read its images as they are given: channels first."""
        if self.window != Window.pointwise(self.rank) or self.groups > 1 or images.node.op != "input":
            return False
        pixels = math.prod(images.shape[2:])
        is_aligned = gcd(pixels * self.size, images.node.attrs["alignment"]) % VECTOR_BYTES == 0
        is_first = same(tuple(images.node.attrs["strides"]), row_major_strides(images.shape))
        return is_first and is_aligned and most(pixels) >= LARGE_PICTURE and (self.size == 2 or not self.is_matrix)

    def _plain_product(self, images: Tensor, weight: Tensor) -> Tensor:
        (batch, channels, *space), filters = images.shape, weight.shape[1]
        matrix = broadcast_to(reshape(weight, (1, filters, channels)), (batch, filters, channels))
        pixels = moveaxis(reshape(images, (batch, channels, math.prod(space))), 1, 2)
        return reshape(self._dot(matrix, pixels), self.node.results[0].shape)

    def _convolved(self, images: Tensor, weight: Tensor, window: Window, places: Shape) -> Tensor:
        """`weight` is (groups, filters, *taps, channels), and the result (batch, *places, groups * filters)."""
        patches = self._patches(window, weight.shape[1], weight.shape[-1])
        sums = self._dot(patches.of_images(images, places), patches.of_filters(weight), convolution=True)
        return reshape(moveaxis(sums, 0, 1), (images.shape[0], *places, self.groups * weight.shape[1]))

    def _filter(self, x: Tensor, y: Tensor) -> Tensor:
        """The sum runs over the pixels, so the planner splits it."""
        patches, places = self._patches(self.window, self.filters, self.channels), y.shape[2:]
        filters = patches.joined * self.filters
        stored = filters + -filters % patches.vector if self.is_matrix else filters
        y = padded_channels(moveaxis(y, 1, -1), patches.groups, stored)
        left = patches.of_images(moveaxis(x, 1, -1), places)
        right = im2col(y, Window.pointwise(self.rank), places, patches.groups, stored)
        sums = self._dot(moveaxis(left, 1, 2), moveaxis(right, 1, 2), convolution=True)
        weight = patches.filters_of(moveaxis(padded_channels(sums, 1, filters), 1, 2))
        return reshape(moveaxis(weight, -1, 2), self.shapes["filter"])

    def _transposed(self, y: Tensor, weight: Tensor) -> Tensor:
        """One convolution has a set of filters for each phase of the result, so no zeros are put between y's elements.

        `weight` is (groups, channels, *taps, filters).
        """
        window, rank, space = self.window, self.rank, self.shapes["x"][2:]
        axes = list(map(_Phases.of, window.taps, window.stride, window.dilation, window.before))
        for k, axis in reversed(list(enumerate(axes))):
            weight = _by_phase(weight, 2 + k, axis, window.stride[k], window.dilation[k], window.before[k])
        phases, taps = range(3, 2 + 2 * rank, 2), range(2, 2 + 2 * rank, 2)
        weight = permute_dims(weight, (0, *phases, 1, *taps, 2 + 2 * rank))
        weight = reshape(weight, (self.groups, -1, *weight.shape[2 + rank :]))

        extra = [self._further_places(k, space[k], y.shape[1 + k]) for k in range(rank)]
        places = tuple(count + more for count, more in zip(y.shape[1:-1], extra, strict=True))
        _, counts, gaps, before = zip(*axes, strict=True)
        after = tuple(more + (a.taps - 1) * a.gap - a.before for more, a in zip(extra, axes, strict=True))
        x = self._convolved(y, weight, Window(counts, (1,) * rank, gaps, before, after), places)

        x = reshape(x, (*x.shape[:-1], self.groups, *(len(axis.live) for axis in axes), self.channels))
        interleaved = (axis for k in range(rank) for axis in (1 + k, 2 + rank + k))
        x = permute_dims(x, (0, *interleaved, 1 + rank, 2 + 2 * rank))
        x = framed(x, {2 + 2 * k: (axis.live.start, window.stride[k]) for k, axis in enumerate(axes)})
        whole = (count * step for count, step in zip(places, window.stride, strict=True))
        x = reshape(x, (x.shape[0], *whole, self.groups * self.channels))
        return framed(x, {1 + k: (0, extent) for k, extent in enumerate(space)})

    def _further_places(self, axis: int, extent: Extent, count: Extent) -> int:
        """How many more places than y's `count` it takes to cover `extent` elements of x, at the most."""
        window, step = self.window, self.window.stride[axis]
        beyond = extent - count * step
        if is_dynamic(beyond):
            beyond = window.spans[axis] - window.before[axis] - window.after[axis] - 1
        return -(-beyond // step)


def _by_phase(weight: Tensor, axis: int, phases: _Phases, stride: int, dilation: int, before: int) -> Tensor:
    """Splits an axis of taps into the taps of `phases`, and the phases. A phase has zeros for those it lacks."""
    shifts = (phases.taps - 1) * phases.gap + 1
    if stride == 1:
        split, gap = reshape(weight, (*weight.shape[: axis + 1], 1, *weight.shape[axis + 1 :])), 1
    else:
        lowest = phases.before - (shifts - 1)
        line = framed(spaced(weight, {axis: dilation}), {axis: (-before - lowest * stride, shifts * stride)})
        split, gap = reshape(line, (*weight.shape[:axis], shifts, stride, *weight.shape[axis + 1 :])), phases.gap
    return sliced(split, {axis: slice(None, None, -gap), axis + 1: slice(phases.live.start, phases.live.stop)})
