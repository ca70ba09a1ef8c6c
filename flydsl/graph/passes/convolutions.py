"""Turns each `convolution` node into a dot whose operand is an `im2col` of images that have their channels last."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from flydsl.dtypes import DType
from flydsl.graph.ir.convolution_nodes import Window, shapes_of
from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import operation, row_major_strides
from flydsl.graph.ir.rounding import is_narrow
from flydsl.graph.ops.manipulation import broadcast_to, moveaxis, permute_dims, reshape, sliced, stack
from flydsl.graph.ops.promotion import astype
from flydsl.graph.ops.windows import framed, spaced
from flydsl.graph.passes.block_choice import Layer
from flydsl.graph.passes.channel_order import is_row_major, wanted_channels_first
from flydsl.graph.passes.emitting import emitted
from flydsl.graph.passes.patches import VECTOR_BYTES, Patches, im2col, is_for_matrix_units, padded_channels
from flydsl.graph.passes.pixel_blocks import with_negative_zeros
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, gcd, is_dynamic, upper_bound
from flydsl.targets import Target

LARGE_PICTURE = 512  # pixels; tiles that stay within a smaller one would be partly empty
FEW_FILTERS = 64


def expand_convolutions(function: Function, target: Target) -> Function:
    if not any(node.op == "convolution" for node in function.nodes):
        return function
    rewriter = Rewriter(function, {})
    plain = (y.value for y in function.outputs if y.strides is None or is_row_major(y.value.shape, y.strides))
    channels_first = wanted_channels_first(function.nodes, plain)

    readers: dict[Value, list[Node | None]] = defaultdict(list, {y.value: [None] for y in function.outputs})
    for reader in function.nodes:
        for operand in reader.operands:
            readers[operand].append(reader)

    def rounded_to(value: Value) -> DType:
        first, *others = readers[value] or [None]
        return first.results[0].dtype if first and operation(first) == "cast" and not others else value.dtype

    def expanded(node: Node) -> Value | None:
        if node.op != "convolution":
            return None
        expansion = _Expansion(node, target, node.results[0] in channels_first, rounded_to(node.results[0]))
        return emitted(rewriter, expansion.run, node.operands)

    return rewriter.run(expanded)


class _Phases(NamedTuple):
    """One axis of a transposed convolution, whose element `j * stride + phase - crop` is an ordinary convolution at j.

    Only the phases in `live` meet any tap. Together they read `taps` elements, from `j - before` on and `gap` apart.
    """

    taps: int
    crop: int
    live: range
    gap: int
    before: int
    used: tuple[tuple[int, ...], ...]  # which of those each live phase reads

    @staticmethod
    def of(window: Window, axis: int, may_crop: bool) -> _Phases:
        """A crop moves taps between phases, which can let all of them read the same elements."""
        stride, found = window.stride[axis], []
        for crop in range(stride if may_crop else 1):
            places = (tap * window.dilation[axis] - window.before[axis] + crop for tap in range(window.taps[axis]))
            shifts, phases = zip(*(divmod(place, stride) for place in places), strict=True)
            gap = math.gcd(*(shift - shifts[0] for shift in shifts)) or 1
            live = range(min(phases), max(phases) + 1)
            taps = [(shifts[-1] - shift) // gap for shift in shifts]
            used = tuple(tuple(tap for tap, its in zip(taps, phases, strict=True) if its == phase) for phase in live)
            found.append(_Phases(taps[0] + 1, crop, live, gap, shifts[-1], used))
        return min(found, key=lambda phases: phases.taps * len(phases.live))


class _Expansion:
    def __init__(self, node: Node, target: Target, channels_first: bool, rounded: DType) -> None:
        """`channels_first` is the order in which the result will probably be stored, and `rounded` its next dtype."""
        self.rounded = rounded if is_narrow(rounded) else node.results[0].dtype
        self.node, self.target, self.shapes, self.channels_first = node, target, shapes_of(node), channels_first
        window: Window = node.attrs["window"]
        gaps = tuple(gap if taps > 1 else 1 for taps, gap in zip(window.taps, window.dilation, strict=True))
        self.window = replace(window, dilation=gaps)
        self.groups, self.rank = node.attrs["groups"], len(self.window.taps)
        self.filters, self.channels = int(self.shapes["filter"][0]) // self.groups, int(self.shapes["filter"][1])
        self.size, self.is_matrix = node.operands[0].dtype.itemsize, is_for_matrix_units(node)

    def run(self, a: Tensor, b: Tensor) -> Tensor:
        gives = self.node.attrs["gives"]
        if gives == "filter":
            return self._filter(a, b)
        (images, weight), source = (a, b) if gives == "y" else (b, a), self.node.operands[gives == "x"]
        weight = reshape(weight, (self.groups, self.filters, self.channels, *self.window.taps))
        if self._is_plain_product(source):
            return self._plain_product(images, weight if gives == "y" else moveaxis(weight, 1, 2))
        images = _channels_last(images, source)
        if gives == "x":
            x = moveaxis(self._transposed(images, moveaxis(weight, 1, -1)), -1, 1)
            return astype(x, self.node.results[0].dtype)
        convolved = partial(self._convolved, holes=True) if self.node.attrs.get("holes") else self._in_blocks
        return moveaxis(convolved(images, moveaxis(weight, 2, -1), self.window, self.shapes["y"][2:]), -1, 1)

    def _dot(self, a: Tensor, b: Tensor, **attrs: Any) -> Tensor:
        shape, dtype = (*a.shape[:2], b.shape[1]), self.node.results[0].dtype
        return a.graph.emit("dot", (a, b), shape, dtype, tf32=self.node.attrs["tf32"], **attrs)

    def _patches(self, window: Window, filters: int, channels: int) -> Patches:
        return Patches(window, self.groups, filters, channels, self.size, self.is_matrix, self.target)

    def _layer(self, window: Window, places: Shape, filters: int, channels: int) -> Layer:
        sizes = self.shapes["x"][0], places, self.groups, filters, channels, self.size
        return Layer(window, *sizes, self.is_matrix, self.target, self.channels_first)

    def _is_plain_product(self, images: Value) -> bool:
        """Whether it is pointwise, and the matrix units can read its images as they are given: channels first."""
        if self.window != Window.pointwise(self.rank) or self.groups > 1 or not _is_given_channels_first(images):
            return False
        pixels = math.prod(images.shape[2:])
        is_aligned = gcd(pixels * self.size, images.node.attrs["alignment"]) % VECTOR_BYTES == 0
        return is_aligned and upper_bound(pixels) >= LARGE_PICTURE and (self.size == 2 or not self.is_matrix)

    def _plain_product(self, images: Tensor, weight: Tensor) -> Tensor:
        (batch, channels, *space), filters = images.shape, weight.shape[1]
        matrix = broadcast_to(reshape(weight, (1, filters, channels)), (batch, filters, channels))
        pixels = moveaxis(reshape(images, (batch, channels, math.prod(space))), 1, 2)
        return reshape(self._dot(matrix, pixels), self.node.results[0].shape)

    def _in_blocks(self, images: Tensor, weight: Tensor, window: Window, places: Shape) -> Tensor:
        """As `_convolved`, with as many pixels in each row of the dot as is fastest."""
        (groups, filters, *_, channels), rank = weight.shape, self.rank
        block = self._layer(window, places, filters, channels).best_block()
        if math.prod(block.shape) == 1:
            return self._convolved(images, weight, window, places)
        holes = weight.dtype.is_float
        weight = with_negative_zeros(weight) if holes else weight
        copies = stack([block.filters(weight, 2, pixel) for pixel in block.pixels], 1)
        copies = reshape(copies, (groups, *block.shape, *copies.shape[2:]))
        copies = moveaxis(copies, 1 + rank, channel := 1 + rank - self.channels_first)
        coarse, blocks = block.covering(places)
        y = self._convolved(images, reshape(copies, (groups, -1, *coarse.taps, channels)), coarse, blocks, holes=holes)
        y = moveaxis(reshape(y, (*y.shape[:-1], *copies.shape[: 2 + rank])), 1 + rank + channel, -1)
        y = permute_dims(y, (0, *(axis for k in range(rank) for axis in (1 + k, 2 + rank + k)), 1 + rank, 2 + 2 * rank))
        y = reshape(y, (y.shape[0], *map(operator.mul, blocks, block.shape), groups * filters))
        return framed(y, {1 + k: (0, extent) for k, extent in enumerate(places)})

    def _convolved(
        self,
        images: Tensor,
        weight: Tensor,
        window: Window,
        places: Shape,
        used: tuple[range, ...] = (),
        holes: bool = False,
    ) -> Tensor:
        """`weight` is (groups, filters, *taps, channels), and the result (batch, *places, groups * filters).

        If it has `holes` already, its own zeros are negative.
        """
        patches = self._patches(window, weight.shape[1], weight.shape[-1])
        if patches.has_holes and not holes and weight.dtype.is_float:
            weight, holes = with_negative_zeros(weight), True
        left = patches.of_images(images, places, used)
        # On Hopper a prologue takes the dot from `wgmma` to `mma.sync`, which keeps up only with few 16-bit filters.
        keeps_up = self.size == 2 and weight.shape[1] <= FEW_FILTERS
        is_read_once = window == Window.pointwise(self.rank) and self.groups == 1
        prologue = is_read_once and (self.target.matrix != "wgmma" or keeps_up)
        sums = self._dot(left, patches.of_filters(weight), convolution=True, holes=holes, prologue=prologue)
        return reshape(moveaxis(sums, 0, 1), (images.shape[0], *places, self.groups * weight.shape[1]))

    def _filter(self, x: Tensor, y: Tensor) -> Tensor:
        """The sum runs over the pixels, so the planner splits it."""
        block = self._layer(self.window, y.shape[2:], self.filters, self.channels).gradient_block()
        y, count = _channels_last(y, self.node.operands[1]), block.shape[-1]
        if count > 1:
            y = reshape(y, (*y.shape[:-2], y.shape[-2] // count, count * self.filters))
        patches, places = self._patches(block.window, count * self.filters, self.channels), y.shape[1:-1]
        filters = patches.joined * patches.filters
        stored = filters + -filters % patches.vector if self.is_matrix else filters
        y = padded_channels(y, patches.groups, stored)
        left = patches.of_images(_channels_last(x, self.node.operands[0]), places)
        right = im2col(y, Window.pointwise(self.rank), places, patches.groups, stored)
        sums = self._dot(moveaxis(left, 1, 2), moveaxis(right, 1, 2), convolution=True)
        weight = patches.filters_of(moveaxis(padded_channels(sums, 1, filters), 1, 2))
        if count > 1:
            weight = block.summed(reshape(weight, (1, count, self.filters, *weight.shape[2:])), 2)
        return reshape(moveaxis(weight, -1, 2), self.shapes["filter"])

    def _transposed(self, y: Tensor, weight: Tensor) -> Tensor:
        """One convolution has a set of filters for each phase of the result, so no zeros are put between y's elements.

        `weight` is (groups, channels, *taps, filters).
        """
        window, rank, space = self.window, self.rank, self.shapes["x"][2:]
        # A thread stores two neighbours at once, which have to be aligned if they are phases.
        axes = [_Phases.of(window, k, not self.channels_first or k < rank - 1) for k in range(rank)]
        if holes := weight.dtype.is_float and any(len(taps) < axis.taps for axis in axes for taps in axis.used):
            weight = with_negative_zeros(weight)
        for k, axis in reversed(list(enumerate(axes))):
            weight = _by_phase(weight, 2 + k, axis, window.stride[k], window.dilation[k], window.before[k] - axis.crop)
        columns = [*range(3, 2 + 2 * rank, 2)]  # the phases, and the channels where the result's memory has them
        columns.insert(channel := rank - self.channels_first, 1)
        weight = permute_dims(weight, (0, *columns, *range(2, 2 + 2 * rank, 2), 2 + 2 * rank))
        in_columns, weight = weight.shape[: 2 + rank], reshape(weight, (self.groups, -1, *weight.shape[2 + rank :]))

        extra = [self._further_places(k, space[k], y.shape[1 + k], axes[k].crop) for k in range(rank)]
        places = tuple(count + more for count, more in zip(y.shape[1:-1], extra, strict=True))
        counts, _, _, gaps, before, _ = zip(*axes, strict=True)
        after = tuple(more + (a.taps - 1) * a.gap - a.before for more, a in zip(extra, axes, strict=True))
        ordinary = Window(counts, (1,) * rank, gaps, before, after)
        if max(window.stride) == 1:
            x = self._in_blocks(y, weight, ordinary, places)
        else:
            x = self._convolved(y, weight, ordinary, places, _used_taps(axes, channel), holes)

        if any(len(axis.live) < step for axis, step in zip(axes, window.stride, strict=True)):
            x = astype(x, self.rounded)  # a later kernel adds the zeros, so this is stored
        x = moveaxis(reshape(x, (*x.shape[:-1], *in_columns)), 2 + rank + channel, -1)
        interleaved = (axis for k in range(rank) for axis in (1 + k, 2 + rank + k))
        x = permute_dims(x, (0, *interleaved, 1 + rank, 2 + 2 * rank))
        x = framed(x, {2 + 2 * k: (axis.live.start, window.stride[k]) for k, axis in enumerate(axes)})
        whole = (count * step for count, step in zip(places, window.stride, strict=True))
        x = reshape(x, (x.shape[0], *whole, self.groups * self.channels))
        return framed(x, {1 + k: (-axes[k].crop, extent) for k, extent in enumerate(space)})

    def _further_places(self, axis: int, extent: Extent, count: Extent, crop: int) -> int:
        """How many more places than y's `count` it takes to cover `extent` elements of x, at the most."""
        window, step = self.window, self.window.stride[axis]
        beyond = extent - count * step
        if is_dynamic(beyond):
            beyond = window.spans[axis] - window.before[axis] - window.after[axis] - 1
        return -(-(beyond + crop) // step)


def _is_given_channels_first(images: Value) -> bool:
    return images.node.op == "input" and is_row_major(images.shape, images.node.attrs["strides"])


def _channels_last(images: Tensor, source: Value) -> Tensor:
    """A kernel that has to transpose them fills its tiles better if the space is one axis."""
    batch, channels, *space = images.shape
    if not _is_given_channels_first(source):
        return moveaxis(images, 1, -1)
    return reshape(moveaxis(reshape(images, (batch, channels, math.prod(space))), 1, 2), (batch, *space, channels))


def _used_taps(axes: Sequence[_Phases], apart: int) -> tuple[range, ...]:
    """For each phase of the first `apart` axes, the range of row-major taps that it reads in any of the others'."""
    strides = row_major_strides(tuple(axis.taps for axis in axes))
    each = [axis.used if k < apart else (tuple(range(axis.taps)),) for k, axis in enumerate(axes)]

    def tap(extreme: Callable[..., int], phase: Sequence[Sequence[int]]) -> int:
        return sum(extreme(taps, default=0) * stride for taps, stride in zip(phase, strides, strict=True))

    return tuple(range(tap(min, phase), tap(max, phase) + 1) for phase in itertools.product(*each))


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
