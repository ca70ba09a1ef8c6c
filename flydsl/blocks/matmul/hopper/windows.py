"""The windows of a convolution as the A of a product on Hopper. TMA's im2col mode finds them, and pads them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.tma_tiles import SWIZZLE_BYTES
from flydsl.expr import nvvm


@dataclass(frozen=True)
class Windows:
    """A matrix with a line for each pixel of the result, which has `depth` terms for each tap.

    `atom` comes from `window_atom`. A group of the batch has `channels` channels, and an image has `positions` along
    each axis. The lines are the rows if `contiguous` is 1, and else the columns, as for the gradient of a filter.
    """

    atom: Any
    positions: tuple[int | Extent, ...]
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    channels: int
    depth: int
    contiguous: int = 1


def _run(dtype: Any, shape: tuple[int, int], contiguous: int, depth: int) -> int:
    """How many of a tile's terms one load brings. They belong to one tap."""
    return math.gcd(shape[contiguous], depth, 8 * SWIZZLE_BYTES // dtype.width)


def window_atom(tensor: Any, shape: tuple[int, int], depth: int, *, contiguous: int = 1, **walk: Sequence[int]) -> Any:
    """In a jit function: the atom for tiles of `shape`. `tensor` and `walk` are those of `make_im2col_atom`."""
    box = shape[1 - contiguous], _run(tensor.dtype, shape, contiguous, depth)
    return nvvm.make_im2col_atom(tensor, nvvm.swizzled_layout(box, tensor.dtype), **walk)


def _digits(number: Value, extents: Sequence[Any]) -> list[Value]:
    """Row-major, with one more in front that has no limit."""
    digits: list[Value] = []
    for extent in reversed(extents):
        number, digit = divmod(number, extent)
        digits.insert(0, digit)
    return [number, *digits]


class WindowTiles:
    """As `TmaTiles`, for one `Windows`."""

    def __init__(self, allocator: Any, windows: Windows, shape: tuple[int, int], stages: int) -> None:
        self.windows, self.shape, self.rows = windows, shape, shape[0]
        self.dtype, self.contiguous, self.run = windows.atom.op.dtype, windows.contiguous, windows.atom.op.channels
        swizzle = self.run * self.dtype.width // 8
        layout = nvvm.swizzled_layout(shape, self.dtype, contiguous=self.contiguous, swizzle=swizzle, stages=stages)
        self.tensor = nvvm.allocate_tile(allocator, layout, self.dtype)
        self.nbytes = math.prod(shape) * self.dtype.width // 8

    def prefetch_descriptors(self) -> None:
        nvvm.prefetch_descriptor(self.windows.atom)

    def load(self, stage: Value, batch: Value, row: Value, column: Value, mbarrier: Any) -> None:
        w, order = self.windows, 1 if self.contiguous else -1
        (pixels, terms), (pixel, term) = self.shape[::order], (row, column)[::order]
        image, *position = _digits(fx.Uint32(pixel) * pixels, [Extent.of(n).to(fx.Uint32) for n in w.positions])
        corner = [fx.Int32(p) * step - zeros for p, step, zeros in zip(position, w.stride, w.before, strict=True)]
        runs = terms // self.run
        for number in range(runs):
            past, *tap, run = _digits(fx.Uint32(term) * runs + number, (*w.taps, w.depth // self.run))
            # Terms after the last tap have to be zeros, as those of an image that does not exist are.
            first = fx.where(past == 0, fx.Int32(image), 1 << 30), *corner, batch * w.channels + run * self.run
            tile = fx.local_tile(self.tensor[None, None, stage], (pixels, self.run)[::order], (0, number)[::order])
            nvvm.im2col_load(w.atom, first, [t * gap for t, gap in zip(tap, w.dilation, strict=True)], tile, mbarrier)
