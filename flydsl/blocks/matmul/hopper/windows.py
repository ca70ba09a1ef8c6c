"""The windows of a convolution as the A of a product on Hopper. TMA's im2col mode finds them, and pads them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.blocks.mma.tma_tiles import SWIZZLE_BYTES
from flydsl.blocks.mma.windows import Windows, digits
from flydsl.expr import nvvm


class TmaWindows(NamedTuple):
    """`atom` comes from `window_atom`."""

    atom: Any
    windows: Windows


def _run(dtype: Any, shape: tuple[int, int], contiguous: int, depth: int) -> int:
    """How many of a tile's terms one load brings. They belong to one tap."""
    return math.gcd(shape[contiguous], depth, 8 * SWIZZLE_BYTES // dtype.width)


def window_atom(tensor: Any, shape: tuple[int, int], depth: int, *, contiguous: int = 1, **walk: Any) -> Any:
    """In a jit function: the atom for tiles of `shape`. `tensor` and `walk` are those of `make_im2col_atom`."""
    box = shape[1 - contiguous], _run(tensor.dtype, shape, contiguous, depth)
    return nvvm.make_im2col_atom(tensor, nvvm.swizzled_layout(box, tensor.dtype), **walk)


class WindowTiles:
    """As `TmaTiles`, for `TmaWindows`."""

    def __init__(self, allocator: Any, source: TmaWindows, shape: tuple[int, int], stages: int) -> None:
        (self.atom, self.windows), self.shape, self.rows = source, shape, shape[0]
        self.dtype, self.contiguous, self.run = self.atom.op.dtype, self.windows.contiguous, self.atom.op.channels
        swizzle = self.run * self.dtype.width // 8
        layout = nvvm.swizzled_layout(shape, self.dtype, contiguous=self.contiguous, swizzle=swizzle, stages=stages)
        self.tensor = nvvm.allocate_tile(allocator, layout, self.dtype)
        self.nbytes = math.prod(shape) * self.dtype.width // 8

    def prefetch_descriptors(self) -> None:
        nvvm.prefetch_descriptor(self.atom)

    def load(self, stage: Value, batch: Value, row: Value, column: Value, mbarrier: Any) -> None:
        w, order = self.windows, 1 if self.contiguous else -1
        (pixels, terms), (pixel, term) = self.shape[::order], (row, column)[::order]
        image, padded = w.corner(fx.Uint32(pixel) * pixels)
        corner = [fx.Int32(start) - zeros for start, zeros in zip(padded, w.before, strict=True)]
        runs = terms // self.run
        for number in range(runs):
            past, *tap, run = digits(fx.Uint32(term) * runs + number, (*w.taps, w.depth // self.run))
            # Terms after the last tap have to be zeros, as those of an image that does not exist are.
            first = fx.where(past == 0, fx.Int32(image), 1 << 30), *corner, batch * w.channels + run * self.run
            tile = fx.local_tile(self.tensor[None, None, stage], (pixels, self.run)[::order], (0, number)[::order])
            nvvm.im2col_load(
                self.atom, first, [t * gap for t, gap in zip(tap, w.dilation, strict=True)], tile, mbarrier
            )
