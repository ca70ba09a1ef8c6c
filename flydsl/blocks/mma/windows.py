"""The windows of a convolution as a matrix, and where its elements lie in images that have their channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Truth, Value, both
from flydsl.blocks.memory.extents import Extent

MOST_PIXELS_IN_A_ROW = 1 << 15  # of one picture; the error of a fraction in `Images.meets` then stays below a pixel


def digits(number: Value, extents: Sequence[Any]) -> list[Value]:
    """Row-major, with one more in front that has no limit."""
    found: list[Value] = []
    for extent in reversed(extents):
        number, digit = divmod(number, extent)
        found.insert(0, digit)
    return [number, *found]


@dataclass(frozen=True)
class Windows:
    """A matrix with a line for each pixel of the result, which has `depth` terms for each tap.

    An image has `positions` along each axis. A group of the batch has `channels` channels, and zeros make up the rest
    of the depth. The lines are the rows if `contiguous` is 1, and else the columns, as for the gradient of a filter.
    """

    positions: tuple[int | Extent, ...]
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    channels: int
    depth: int
    contiguous: int = 1

    def corner(self, pixel: Value) -> tuple[Value, list[Value]]:
        """A pixel's image, and where its window starts, counted from the start of the padding."""
        image, *position = digits(fx.Uint32(pixel), [Extent.of(n).to(fx.Uint32) for n in self.positions])
        return image, [p * step for p, step in zip(position, self.stride, strict=True)]


@dataclass(frozen=True)
class Images:
    """Memory of (images, *space, channels), whose channels are contiguous, with its `windows`.

    `strides` are those of the images and of `space`. Offsets count from `origin`, so that none is negative.
    """

    pointer: Any
    space: tuple[int | Extent, ...]
    strides: tuple[int | Extent, ...]
    windows: Windows

    @property
    def origin(self) -> Any:
        """Where the padding of the first image would start."""
        axes = zip(self.windows.before, self.strides[1:], strict=True)
        return self.pointer + -sum(zeros * Extent.of(stride).to(fx.Int32) for zeros, stride in axes)

    def pixel_offset(self, group: Value, pixel: Value) -> Value:
        image, corner = self.windows.corner(pixel)
        places = zip((image, *corner), self.strides, strict=True)
        return fx.Uint32(group) * self.windows.channels + sum(c * Extent.of(n).to(fx.Uint32) for c, n in places)

    def term_offset(self, term: Value) -> Value:
        """Counts as if all the taps lay side by side, and adds the gap at the end of each run of them."""
        w, offset = self.windows, term
        terms, covered = w.depth, w.depth
        for taps, gap, stride in reversed(list(zip(w.taps, w.dilation, self.strides[1:], strict=True))):
            step = gap * Extent.of(stride).to(fx.Uint32)
            if taps > 1:
                offset += term // terms * fx.Uint32(fx.Int32(step) - fx.Int32(covered))  # which may wrap
                terms, covered = terms * taps, step * taps
        return offset

    def is_inside(self, pixel: Value, tap: Sequence[Value]) -> Truth:
        """Whether a tap of the pixel's window meets the image rather than the padding."""
        w, inside = self.windows, True
        for axis, (start, t) in enumerate(zip(w.corner(pixel)[1], tap, strict=True)):
            extent, count = Extent.of(self.space[axis]), Extent.of(w.positions[axis])
            end = (count.most - 1) * w.stride[axis] + (w.taps[axis] - 1) * w.dilation[axis] - w.before[axis]
            if w.before[axis] > 0 or end >= extent.least:
                place = fx.Uint32(fx.Int32(start + t * w.dilation[axis]) - w.before[axis])  # a negative one wraps
                inside = both(inside, place < extent.to(fx.Uint32))
        return inside

    @property
    def are_pixels_in_a_row(self) -> bool:
        """Whether all windows lie evenly apart, as when the padding keeps a picture's size. `meets` needs that."""
        w, numbers = self.windows, (*self.space, *self.strides, *self.windows.positions)
        if not all(isinstance(n, int) for n in numbers) or w.positions != self.space or max(w.stride) > 1:
            return False
        space, strides = ([Extent.of(n).most for n in each] for each in (self.space, self.strides))
        is_dense = all(outer == n * inner for outer, n, inner in zip(strides, space, strides[1:], strict=False))
        is_short = all((taps - 1) * gap < n for taps, gap, n in zip(w.taps, w.dilation, space, strict=True))
        return is_dense and is_short and math.prod(space) <= MOST_PIXELS_IN_A_ROW

    def meets(self, first: Value, pixel: Value, tap: Sequence[Value], pixels: int) -> Truth:
        """`is_inside` for a small `pixel` that counts from `first`, with one addition and one comparison an axis.

        A place along an axis is held as a 32-bit fraction of its period, so it wraps around by itself.
        """
        w, inside, space = self.windows, True, [Extent.of(n).most for n in self.space]
        if (pixels + (picture := math.prod(space))) * picture >= 1 << 32:  # the errors of so many would add up to one
            first %= picture
        for axis, extent in enumerate(space):
            if w.taps[axis] > 1:
                line = math.prod(space[axis + 1 :])
                unit = -(-(1 << 32) // (extent * line))
                shift = fx.Int32(tap[axis] * w.dilation[axis]) - w.before[axis]
                low, skipped = (fx.Uint32(fx.max(n, 0)) * line for n in (-shift, shift))
                high = fx.where(skipped == 0, fx.Uint32((1 << 32) - 1), (extent * line - skipped) * unit - 1)
                inside = both(inside, first * unit + (pixel - low) * unit <= high - low * unit)
        return inside

    def padded_taps(self, pixel: Value) -> Value:
        """Has bit 31 - t set if tap t meets the padding, for windows of up to 32 taps."""
        bits, taps = fx.Uint32(0), self.windows.taps
        for number in range(math.prod(taps)):
            if (inside := self.is_inside(pixel, digits(number, taps)[1:])) is not True:
                bits |= fx.where(inside, fx.Uint32(0), fx.Uint32(1 << 31 - number))
        return bits
