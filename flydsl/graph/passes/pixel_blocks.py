"""A block of neighbouring results of a convolution, as one result of a convolution with a larger window and stride.

Each pixel of the block has its own copy of the filters, with holes at the taps that only the others meet. The pixels
then share what is fetched, and pay for that with the products of the holes.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Shape
from flydsl.graph.ops.elementwise import where
from flydsl.graph.ops.manipulation import sliced, unstack
from flydsl.graph.ops.windows import framed, spaced
from flydsl.graph.tracing.tensor import Tensor


def with_negative_zeros(weight: Tensor) -> Tensor:
    """Then any +0 that its layout adds is a *hole*, whose term a dot with the attribute `holes` leaves out."""
    return where(weight == 0, weight.graph.constant(-0.0, weight.shape, weight.dtype), weight)


@dataclass(frozen=True)
class PixelBlock:
    """`shape` neighbouring places of the window `single`."""

    single: Window
    shape: tuple[int, ...]

    @functools.cached_property
    def window(self) -> Window:
        """For places that are rounded down to whole blocks."""
        one, taps, gaps = self.single, [], []
        for span, step, gap, count in zip(one.spans, one.stride, one.dilation, self.shape, strict=True):
            gaps.append(gap if count == 1 else math.gcd(step, gap if span > 1 else 0))
            taps.append((span - 1 + (count - 1) * step) // gaps[-1] + 1)
        stride = tuple(step * count for step, count in zip(one.stride, self.shape, strict=True))
        return Window(tuple(taps), stride, tuple(gaps), one.before, one.after)

    def covering(self, places: Shape) -> tuple[Window, Shape]:
        """The window and its places, with a ragged last block along each axis that needs one."""
        one, blocks = self.single, tuple((n + count - 1) // count for n, count in zip(places, self.shape, strict=True))
        axes = zip(one.after, one.stride, self.shape, strict=True)
        after = tuple(zeros + (count - 1) * step for zeros, step, count in axes)
        return Window(self.window.taps, self.window.stride, self.window.dilation, one.before, after), blocks

    @property
    def pixels(self) -> list[tuple[int, ...]]:
        """In row-major order."""
        return list(itertools.product(*map(range, self.shape)))

    def filters(self, weight: Tensor, first_axis: int, pixel: Sequence[int]) -> Tensor:
        """The copy for one pixel. The taps of `weight` are its axes from `first_axis` on."""
        one, block = self.single, self.window
        for k, offset in enumerate(pixel):
            if self.shape[k] > 1:
                axis, gap, apart = first_axis + k, block.dilation[k], max(one.dilation[k] // block.dilation[k], 1)
                line = sliced(spaced(weight, {axis: apart}), {axis: slice((one.taps[k] - 1) * apart + 1)})
                weight = framed(line, {axis: (offset * one.stride[k] // gap, block.taps[k])})
        return weight

    def summed(self, copies: Tensor, first_axis: int) -> Tensor:
        """The transpose of `filters`, for gradients whose axis 1 has the `pixels`."""
        one, block, parts = self.single, self.window, []
        for copy, pixel in zip(unstack(copies, 1), self.pixels, strict=True):
            taps = {}
            for k, offset in enumerate(pixel):
                first, apart = offset * one.stride[k] // block.dilation[k], max(one.dilation[k] // block.dilation[k], 1)
                taps[first_axis + k] = slice(first, first + (one.taps[k] - 1) * apart + 1, apart)
            parts.append(sliced(copy, taps))
        return functools.reduce(operator.add, parts)
