"""Loaders for the windows of a convolution. They test the padding with a bit, and have no branches.

What depends on a thread's pixels is worked out once. If a step lies within one tap, the rest is the same for all lanes.
"""

from __future__ import annotations

import math
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, both
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.loaders import AsyncCopier, BufferLoader, LdsCopier, Loader, Piece, vector_at
from flydsl.blocks.mma.operands import Operand
from flydsl.blocks.mma.staging import Staged
from flydsl.blocks.mma.tiling import Tiling
from flydsl.blocks.mma.windows import Images, digits
from flydsl.errors import ArgumentError

_TOP_BIT = 1 << 31
MAX_MASKED_TAPS = 32


def _locate(loader: Loader, piece: Piece, step: Value) -> tuple[Images, Value, Value, Value]:
    """A vector's offset, as the lane's part and the wave's part.

    Then a Boolean that says whether it is inside the images, or a word whose top bit says that it is padding.
    """
    if (images := loader.operand.images) is None:
        raise ArgumentError("operand: this loader needs one that has `images`")
    w, at = images.windows, loader.spot(piece, loader.tiling.index(0), masked=False)
    row, k, first = fx.Uint32(at.row) * loader.down, fx.Uint32(at.col) * loader.across, fx.Uint32(step) * loader.bk
    if not w.contiguous and w.channels == w.depth and images.are_pixels_in_a_row:
        pitch = Extent.of(images.strides[-1]).most
        lane = fx.Uint32(at.batch) * w.channels + k * pitch + images.term_offset(row)
        inside = images.meets(first, k, digits(row // w.depth, w.taps)[1:], loader.tiling.extents[3].most)
        return images, lane, first * pitch, fx.Boolean(inside)
    pixel, term = (row, first + k) if w.contiguous else (first + k, row)
    lane, wave = images.pixel_offset(at.batch, pixel), fx.Uint32(0)
    if w.contiguous and w.depth % loader.bk == 0:
        lane, wave, tap = lane + k, images.term_offset(first), fx.Uint32(step) // (w.depth // loader.bk)
    else:
        lane, tap = lane + images.term_offset(term), term // w.depth
    if w.contiguous and math.prod(w.taps) <= MAX_MASKED_TAPS and w.channels == w.depth:
        return images, lane, wave, images.padded_taps(pixel) << tap
    inside = both(
        images.is_inside(pixel, digits(tap, w.taps)[1:]), w.channels == w.depth or term % w.depth < w.channels
    )
    return images, lane, wave, fx.Boolean(inside)


class WindowBufferLoader(BufferLoader):
    """The padding gets an offset outside the buffer, where the hardware reads zeros."""

    def source(self, piece: Piece, step: Value) -> tuple[Any, Value]:
        images, lane, wave, mask = _locate(self, piece, step)
        dtype = self.operand.dtype
        buffer = fx.rocdl.make_buffer_ptr(fx.recast_iter(fx.Uint8, images.origin), _TOP_BIT)
        offset, outside = lane * (dtype.width // 8), fx.Uint32(_TOP_BIT)
        offset = fx.where(mask, offset, outside) if mask.dtype is fx.Boolean else offset | mask & outside
        return vector_at(fx.recast_iter(dtype, buffer + offset), self.operand.width), wave


class WindowLdsCopier(LdsCopier, WindowBufferLoader):
    pass


class WindowAsyncCopier(AsyncCopier):
    def copy(self, step: Value, slot: Value) -> None:
        dtype, width = self.operand.dtype, self.operand.width
        atom = fx.make_copy_atom(fx.nvvm.CpAsync(width * dtype.width, zero_fill=True), dtype)
        start = self.staged.pointer + slot * self.staged.size
        for piece in self.pieces:
            images, lane, wave, mask = _locate(self, piece, step)
            places = images.origin + (lane + wave), start + self.staged.offset(piece.row, piece.k)
            inside = mask if mask.dtype is fx.Boolean else mask < fx.Uint32(_TOP_BIT)
            fx.copy(atom, *(vector_at(place, width) for place in places), pred=inside)


def window_loader(
    operand: Operand, staged: Staged, tiling: Tiling, side: int, threads: int, stages: int
) -> type[Loader]:
    """As `best_loader`, for an operand with `images`."""
    target, is_even = fx.current_target(), staged.size % (threads * operand.width) == 0
    is_copy = is_even and stages > 1 and operand.along == staged.along and operand.dtype is staged.pointer.dtype
    if target.vendor == "nvidia":
        return WindowAsyncCopier if is_copy else Loader
    return WindowLdsCopier if target.isa == "gfx950" and is_copy else WindowBufferLoader
