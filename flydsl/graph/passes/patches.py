"""Lays out the two operands of a dense convolution as the matrices that a target multiplies fastest."""

from __future__ import annotations

import math
from dataclasses import replace

from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Shape
from flydsl.graph.ops.checks import replaced
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import where
from flydsl.graph.ops.indexing import gather
from flydsl.graph.ops.manipulation import broadcast_to, expand_dims, reshape
from flydsl.graph.ops.windows import framed
from flydsl.graph.tracing.tensor import Tensor
from flydsl.targets import Target

VECTOR_BYTES, LINE_BYTES = 16, 128
MAX_JOINED_FILTERS = 128
# What a byte costs, by how many bytes of a pixel TMA loads at a time.
TMA_COSTS = {128: 1.0, 64: 1.15, 32: 1.8, 16: 3.5}


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def im2col(x: Tensor, window: Window, places: Shape, groups: int, depth: int) -> Tensor:
    shape = (groups, x.shape[0] * math.prod(places), math.prod(window.taps) * depth)
    return x.graph.emit("im2col", (x,), shape, x.dtype, window=window, positions=places, depth=depth)


def padded_channels(x: Tensor, groups: int, count: int) -> Tensor:
    """With `count` channels in each group. The channels are the last axis."""
    if (channels := x.shape[-1] // groups) == count:
        return x
    by_group = x if groups == 1 else reshape(x, (*x.shape[:-1], groups, channels))
    return reshape(framed(by_group, {by_group.ndim - 1: (0, count)}), (*x.shape[:-1], groups * count))


class Patches:
    """For images of (batch, *space, groups * channels), and filters of (groups, filters, *taps, channels).

    Three things make a tap's channels a run of whole vectors:

    - `joined` small groups become one, whose filter is block diagonal.
    - Each group gets zeros, up to `stored` channels in memory and `depth` in the matrix.
    - If the patches are `folded`, the taps along the last axis count as channels: they lie side by side in memory.
    """

    def __init__(
        self, window: Window, groups: int, filters: int, channels: int, size: int, is_matrix: bool, target: Target
    ) -> None:
        """Elements have `size` bytes, and `is_matrix` says whether the matrix units multiply them."""
        self.window, self.filters, self.channels = window, filters, channels
        self.vector, uses_tma = VECTOR_BYTES // size, is_matrix and target.matrix == "wgmma"
        widest = (LINE_BYTES if uses_tma else LINE_BYTES // 2) // size if is_matrix else 0
        fitting = (n for n in range(2, widest // channels + 1) if n * filters <= MAX_JOINED_FILTERS)
        self.joined = max((n for n in fitting if groups % n == 0), default=1)
        self.groups, channels = groups // self.joined, channels * self.joined

        def cheapest(count: int) -> tuple[float, int]:
            depths = {_round_up(count, nbytes // size): cost for nbytes, cost in reversed(TMA_COSTS.items())}
            return min((cost * depth, depth) for depth, cost in depths.items())

        is_worth_it = is_matrix or 2 * channels > self.vector
        self.stored = self.depth = _round_up(channels, self.vector) if is_worth_it else channels
        self.folded = False
        if not uses_tma or window == Window.pointwise(len(window.taps)):
            return
        cost, self.depth = cheapest(channels)
        if self.groups > 1:  # TMA gives zeros only after the last group
            self.stored = self.depth
        elif window.dilation[-1] == 1 and window.before[-1] >= 0 and channels * size <= 2 * VECTOR_BYTES:
            stored = _round_up(channels, self.vector // math.gcd(self.vector, window.stride[-1]))
            folded_cost, depth = cheapest(window.taps[-1] * stored)
            if folded_cost < 0.75 * cost * window.taps[-1]:  # it takes a padded copy of the images
                self.folded, self.stored, self.depth = True, stored, depth

    def of_images(self, x: Tensor, places: Shape) -> Tensor:
        """(groups, batch * places, terms)."""
        x, window = padded_channels(x, self.groups, self.stored), self.window
        if self.folded:
            taps, step, rank = window.taps[-1], window.stride[-1], len(places)
            reach = _round_up(taps, self.vector // math.gcd(self.vector, self.stored))
            x, none = framed(x, {rank: (window.before[-1], places[-1] * step + reach)}), Window.pointwise(rank)
            along = replace(none, taps=(*none.taps[1:], taps), stride=(*none.stride[1:], step))
            lines = (*x.shape[1:rank], places[-1])
            x = reshape(im2col(x, along, lines, 1, self.stored), (x.shape[0], *lines, taps * self.stored))
            window = Window(*((*mine[:-1], one[-1]) for mine, one in zip(*map(_fields, (window, none)), strict=True)))
        return im2col(x, window, places, self.groups, self.depth)

    def of_filters(self, weight: Tensor) -> Tensor:
        """(groups, filters, terms)."""
        taps, joined = self.window.taps, self.joined
        if joined > 1:
            shape = (self.groups, joined, self.filters, *taps, joined, self.channels)
            blocks = broadcast_to(expand_dims(reshape(weight, (*shape[:-2], self.channels)), -2), shape)
            is_diagonal = positions(weight.graph, shape, 1) == positions(weight.graph, shape, len(shape) - 2)
            weight = where(is_diagonal, blocks, weight.graph.constant(0, shape, weight.dtype))
        weight = reshape(weight, (self.groups, joined * self.filters, *taps, joined * self.channels))
        if self.folded:
            weight = reshape(padded_channels(weight, 1, self.stored), (*weight.shape[:-2], -1))
        return reshape(padded_channels(weight, 1, self.depth), (*weight.shape[:2], -1))

    def filters_of(self, matrix: Tensor) -> Tensor:
        """Undoes `of_filters`."""
        taps, joined, lines = self.window.taps, self.joined, matrix.shape[:2]
        if self.folded:
            matrix = padded_channels(reshape(matrix, (*lines, -1, self.depth)), 1, taps[-1] * self.stored)
        weight = padded_channels(reshape(matrix, (*lines, *taps, -1)), 1, joined * self.channels)
        shape = (self.groups, joined, self.filters, *taps, self.channels)
        if joined > 1:
            at = [positions(matrix.graph, shape, axis) for axis in range(len(shape))]
            blocks = reshape(weight, (*shape[:-1], joined, self.channels))
            weight = gather(blocks, [*at[:-1], at[1], at[-1]], shape)
        return reshape(weight, replaced(shape[1:], 0, self.groups * joined))


def _fields(window: Window) -> tuple[tuple[int, ...], ...]:
    return window.taps, window.stride, window.dilation, window.before, window.after
