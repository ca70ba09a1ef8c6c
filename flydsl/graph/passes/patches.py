"""Lays out the two operands of a dense convolution as the matrices that a target multiplies fastest."""

from __future__ import annotations

import math
from dataclasses import astuple

from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Node, Shape
from flydsl.graph.ops.checks import replaced
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import where
from flydsl.graph.ops.indexing import gather
from flydsl.graph.ops.manipulation import broadcast_to, expand_dims, moveaxis, reshape
from flydsl.graph.ops.windows import framed
from flydsl.graph.tracing.tensor import Tensor
from flydsl.targets import Target

VECTOR_BYTES, SECTOR_BYTES, LINE_BYTES = 16, 32, 128
MAX_JOINED_FILTERS = 128
TMA_FILTERS = 32  # a tile has a multiple of so many, and TMA is slow to fill in those that do not exist
# What a byte costs, by how many bytes of a pixel TMA loads at a time.
TMA_COSTS = {128: 1.0, 64: 1.2, 32: 2.0, 16: 4.0}
PADDING_READS = 3  # TMA is half as fast for pixels that do not start on sectors; from so many reads on, a copy pays
FOLDING_GAIN = 0.75  # folding takes a padded copy of the images, so it has to bring the cost down to this share


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _reads(window: Window) -> float:
    """Of each pixel."""
    return math.prod(window.taps) / math.prod(window.stride)


def is_for_matrix_units(convolution: Node) -> bool:
    dtype = convolution.operands[0].dtype
    return convolution.attrs["tf32"] or dtype.itemsize == 1 or (dtype.itemsize == 2 and dtype.is_float)


def im2col(
    x: Tensor, window: Window, places: Shape, groups: int, depth: int, used: tuple[range, ...] = (), loose: bool = False
) -> Tensor:
    shape = (groups, x.shape[0] * math.prod(places), math.prod(window.taps) * depth)
    return x.graph.emit(
        "im2col", (x,), shape, x.dtype, window=window, positions=places, depth=depth, used=used, loose=loose
    )


def padded_channels(x: Tensor, groups: int, count: int) -> Tensor:
    """With `count` channels in each group. The channels are the last axis."""
    if (channels := x.shape[-1] // groups) == count:
        return x
    by_group = x if groups == 1 else reshape(x, (*x.shape[:-1], groups, channels))
    return reshape(framed(by_group, {by_group.ndim - 1: (0, count)}), (*x.shape[:-1], groups * count))


class Patches:
    """For images of (batch, *space, groups * channels), and filters of (groups, filters, *taps, channels).

    Four things make a tap's channels a run of whole vectors:

    - `joined` small groups become one, whose filter is block diagonal.
    - With a stride along the axis before the last, `stacked` neighbours along it count as channels of one pixel.
    - Each group gets zeros, up to `stored` channels in memory and `depth` in the matrix. If it
      `overreads`, the matrix may have the next group's channels instead, which meet holes.
    - If the patches are `folded`, the taps along the last axis count as channels: they lie side by side in memory.
    """

    def __init__(
        self, window: Window, groups: int, filters: int, channels: int, size: int, is_matrix: bool, target: Target
    ) -> None:
        """Elements have `size` bytes, and `is_matrix` says whether the matrix units multiply them."""
        self.window, self.filters, self.channels = window, filters, channels
        self.vector, uses_tma = VECTOR_BYTES // size, is_matrix and target.matrix == "wgmma"
        widest = LINE_BYTES // (1 if uses_tma else 2 if is_matrix else 4) // size
        self.whole_filters = TMA_FILTERS if uses_tma else 1
        fitting = (n for n in range(2, widest // channels + 1) if n * filters <= MAX_JOINED_FILTERS)
        self.joined = max((n for n in fitting if groups % n == 0), default=1)
        self.groups, channels = groups // self.joined, channels * self.joined

        is_worth_it = is_matrix or 2 * channels > self.vector
        self.stored = self.depth = _round_up(channels, self.vector) if is_worth_it else channels
        self.stacked, self.folded, self.overreads = 1, False, False
        if uses_tma and window != Window.pointwise(len(window.taps)):
            self._suit_tma(channels, size)

    def _suit_tma(self, channels: int, size: int) -> None:
        def cheapest(count: int) -> tuple[float, int]:
            depths = {_round_up(count, nbytes // size): cost for nbytes, cost in reversed(TMA_COSTS.items())}
            return min((cost * depth, depth) for depth, cost in depths.items())

        window, (cost, self.depth) = self.window, cheapest(channels)
        if self.groups > 1:  # TMA gives zeros only after the last group
            self.overreads = self.stored == channels < self.depth and channels * size % SECTOR_BYTES == 0
            self.stored = channels if self.overreads else self.depth
        elif self.stored > self.vector and self.stored * size % SECTOR_BYTES and _reads(window) >= PADDING_READS:
            self.stored = self.depth if self.depth * size <= LINE_BYTES else self.stored + self.vector
            self.depth = max(self.depth, self.stored)
        if self.groups > 1 or window.dilation[-1] > 1 or min(window.before) < 0 or channels * size > 2 * VECTOR_BYTES:
            return
        *others, last = window.taps
        best = FOLDING_GAIN * cost * last * math.prod(others[-1:])
        for stacked in (1, *(window.stride[-2:-1] if window.dilation[-2:-1] == (1,) else ())):
            stored = _round_up(stacked * channels, self.vector // math.gcd(self.vector, window.stride[-1]))
            cost, depth = cheapest(last * stored)
            if (cost := cost * -(-math.prod(others[-1:]) // stacked)) < best:
                best, self.stacked, self.folded, self.stored, self.depth = cost, stacked, True, stored, depth

    @property
    def terms(self) -> int:
        *others, rows, last = (1, *self.window.taps)
        return math.prod(others) * -(-rows // self.stacked) * (1 if self.folded else last) * self.depth

    @property
    def has_holes(self) -> bool:
        """Whether `of_filters` adds zeros that meet elements of the images."""
        return self.joined > 1 or self.overreads or (self.stacked > 1 and self.window.taps[-2] % self.stacked > 0)

    def of_images(self, x: Tensor, places: Shape, used: tuple[range, ...] = ()) -> Tensor:
        """(groups, batch * places, terms). `used` is that of an `im2col`, for one group's filters."""
        window = self.window
        if self.stacked > 1:
            axis, taps = len(places) - 1, -(-window.taps[-2] // self.stacked)
            x = self._stack(framed(x, {axis: (window.before[-2], (places[-2] + taps - 1) * self.stacked)}))
            window = _with_axis(window, -2, taps)
        x = padded_channels(x, self.groups, self.stored)
        if self.folded:
            taps, step, rank = window.taps[-1], window.stride[-1], len(places)
            reach = _round_up(taps, self.vector // math.gcd(self.vector, self.stored))
            x = framed(x, {rank: (window.before[-1], places[-1] * step + reach)})
            along = _with_axis(Window.pointwise(rank), -1, taps, step)
            lines = (*x.shape[1:rank], places[-1])
            x = reshape(im2col(x, along, lines, 1, self.stored), (x.shape[0], *lines, taps * self.stored))
            window = _with_axis(window, -1, 1)
        used = () if self.folded else used * self.joined
        return im2col(x, window, places, self.groups, self.depth, used, self.overreads)

    def of_filters(self, weight: Tensor) -> Tensor:
        """(groups, filters, terms), which may be the first rows of a larger matrix."""
        taps, joined = self.window.taps, self.joined
        if joined > 1:
            shape = (self.groups, joined, self.filters, *taps, joined, self.channels)
            blocks = broadcast_to(expand_dims(reshape(weight, (*shape[:-2], self.channels)), -2), shape)
            is_diagonal = positions(weight.graph, shape, 1) == positions(weight.graph, shape, len(shape) - 2)
            weight = where(is_diagonal, blocks, weight.graph.constant(0, shape, weight.dtype))
        weight = reshape(weight, (self.groups, joined * self.filters, *taps, joined * self.channels))
        if self.stacked > 1:
            weight = self._stack(framed(weight, {len(taps): (0, _round_up(taps[-2], self.stacked))}))
        if self.folded:
            weight = reshape(padded_channels(weight, 1, self.stored), (*weight.shape[:-2], -1))
        matrix, count = reshape(padded_channels(weight, 1, self.depth), (*weight.shape[:2], -1)), weight.shape[1]
        if math.prod(taps) == 1:
            return matrix
        return framed(framed(matrix, {1: (0, _round_up(count, self.whole_filters))}), {1: (0, count)})

    def filters_of(self, matrix: Tensor) -> Tensor:
        """Undoes `of_filters`."""
        taps, joined, lines = self.window.taps, self.joined, matrix.shape[:2]
        if self.folded:
            matrix = padded_channels(reshape(matrix, (*lines, -1, self.depth)), 1, taps[-1] * self.stored)
        if self.stacked > 1:
            stacks = reshape(matrix, (*lines, *taps[:-2], -1, taps[-1], self.stored))
            stacks = padded_channels(stacks, 1, self.stacked * joined * self.channels)
            rows = moveaxis(reshape(stacks, (*stacks.shape[:-1], self.stacked, -1)), -2, -3)
            matrix = framed(reshape(rows, (*rows.shape[:-4], -1, *rows.shape[-2:])), {len(taps): (0, taps[-2])})
        weight = padded_channels(reshape(matrix, (*lines, *taps, -1)), 1, joined * self.channels)
        shape = (self.groups, joined, self.filters, *taps, self.channels)
        if joined > 1:
            at = [positions(matrix.graph, shape, axis) for axis in range(len(shape))]
            blocks = reshape(weight, (*shape[:-1], joined, self.channels))
            weight = gather(blocks, [*at[:-1], at[1], at[-1]], shape)
        return reshape(weight, replaced(shape[1:], 0, self.groups * joined))

    def _stack(self, x: Tensor) -> Tensor:
        """From (..., rows, columns, channels) to (..., rows / stacked, columns, stacked * channels)."""
        *outer, rows, columns, channels = x.shape
        stacks = moveaxis(reshape(x, (*outer, rows // self.stacked, self.stacked, columns, channels)), -3, -2)
        return reshape(stacks, (*stacks.shape[:-2], self.stacked * channels))


def _with_axis(window: Window, axis: int, taps: int, stride: int = 1) -> Window:
    """With no padding and no dilation along one axis."""
    fields = zip(astuple(window), (taps, stride, 1, 0, 0), strict=True)
    return Window(*(replaced(old, axis % len(old), new) for old, new in fields))
