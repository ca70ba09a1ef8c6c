"""TMA's im2col mode: loads of one filter tap for a run of output pixels, with zeros for the padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from flydsl.dsl import trace
from flydsl.dsl.copies.atom import CopyAtom, CopyOp, as_atom
from flydsl.dsl.layout.types import as_layout, layout_of, plain_layout_of
from flydsl.dsl.numeric import Int16, Int64, Numeric, as_numeric
from flydsl.dsl.nvvm.operands import execute, integer, mbarrier_pointer, pointer_in, require, static_integer
from flydsl.dsl.nvvm.tiles import PLAIN, SharedTile, item_size, row_bytes
from flydsl.dsl.nvvm.tma import coordinate, descriptor_of, nan_type
from flydsl.dsl.pointer import AddressSpace, ptrtoint
from flydsl.dsl.tensor import Tensor, as_tensor
from flydsl.errors import ArgumentError, TraceError
from flydsl.isa.nvidia_tensor_map import IM2COL_BITS, MAX_BOX, MAX_TRAVERSAL_STRIDE

MAX_PIXELS = 1024


@dataclass(frozen=True, repr=False)
class Im2col(CopyOp):
    """One instruction loads `channels` channels of `pixels` pixels, from images with `axes` spatial axes."""

    dtype: type[Numeric]
    axes: int
    pixels: int
    channels: int
    width: int  # of the swizzle

    bit_size = 128
    fields: ClassVar[Mapping[str, Any]] = {"descriptor": None}

    def __repr__(self) -> str:
        return f"Im2col({self.dtype}, {self.pixels} pixels of {self.channels} channels)"

    def copy(self, atom: CopyAtom, src: Tensor, dst: Tensor, pred: Any) -> None:
        raise ArgumentError(f"copy_atom: {self} has no tile of coordinates; use fx.nvvm.im2col_load")


def make_im2col_atom(
    tensor: Any,
    tile_layout: Any,
    *,
    lower: Sequence[int],
    upper: Sequence[int],
    strides: Sequence[int],
    tf32: bool = False,
) -> CopyAtom:
    """In a jit function: an atom for `im2col_load` from a `tensor` of (images, 1 to 3 spatial axes, channels).

    Along an axis of n elements, the windows start at `range(lower, n + upper, stride)`. `tile_layout` is that of one
    load in shared memory: (pixels, channels), with rows as wide as its swizzle. `tf32` is that of `make_tma_atom`.
    """
    host = trace.current()
    if host.is_kernel:
        raise TraceError("make_im2col_atom describes a tensor on the host; call it in the jit function")
    require("make_im2col_atom", "tma_im2col.3d", host.target)
    tensor, tile = as_tensor(tensor, "tensor"), plain_layout_of(tile_layout, "tile_layout")
    address, size = ptrtoint(pointer_in(AddressSpace.Global, tensor.iter, "tensor")), item_size(tensor.dtype)
    pairs = as_layout(tensor.layout, "tensor").leaves()
    if len(pairs) != tensor.layout.rank or (axes := len(pairs) - 2) not in IM2COL_BITS:
        raise ArgumentError(f"tensor: expected (images, 1 to 3 spatial axes, channels), unlike {tensor}")
    if not len(lower) == len(upper) == len(strides) == axes:
        raise ArgumentError(f"lower, upper, strides: each needs a number for each of {axes} spatial axes")
    width = row_bytes(layout_of(tile_layout), size, "tile_layout")
    extents = [extent for extent, _ in tile.leaves()] if tile.is_static else []
    if len(extents) != 2 or extents[0] > MAX_PIXELS or extents[1] > MAX_BOX or extents[1] * size != width:
        raise ArgumentError(f"tile_layout: expected up to {MAX_PIXELS} rows of {width} bytes, but found {tile}")

    pixels, channels = extents
    numbers = [address, size, 0 if width == PLAIN else width, nan_type(0, tensor.dtype, tf32)]
    for mode, (extent, stride) in enumerate(reversed(pairs)):
        numbers += [extent, Int64(stride) * size, 1 if mode else channels]
    reach = 1 << IM2COL_BITS[axes] - 1
    for axis in reversed(range(axes)):
        numbers.append(static_integer(lower[axis], "lower", -reach, reach - 1))
        numbers.append(integer(upper[axis], "upper", -reach, reach - 1))
        numbers.append(static_integer(strides[axis], "strides", 1, MAX_TRAVERSAL_STRIDE))
    descriptor = host.state["launcher"].tensor_map([as_numeric(n).to(Int64).ir_value() for n in (*numbers, pixels)])
    return CopyAtom(Im2col(tensor.dtype, axes, pixels, channels, width), 8 * size, {"descriptor": descriptor})


def im2col_load(atom: Any, corner: Sequence[Any], tap: Sequence[Any], tile: Any, mbarrier: Any) -> None:
    """In one thread: starts to fill `tile` with what lies at the offsets `tap` in each of a run of windows.

    `corner` is the first window's (image, start along each axis, channel). The run goes on along the last axis, and
    then into the next lines and images. What is outside the tensor arrives as zeros.
    """
    atom = as_atom(atom, "atom")
    if not isinstance(op := atom.op, Im2col):
        raise ArgumentError(f"atom: expected one from fx.nvvm.make_im2col_atom, but found {atom}")
    if (len(corner), len(tap)) != (op.axes + 2, op.axes):
        raise ArgumentError(f"corner, tap: expected {op.axes + 2} and {op.axes} numbers")
    memory = SharedTile.of(tile := as_tensor(tile, "tile"), "tile")
    is_dense = np.array_equal(np.sort(memory.offsets), np.arange(op.pixels * op.channels))
    if tile.dtype is not op.dtype or memory.width != op.width or not is_dense:
        raise ArgumentError(f"tile: {tile} does not have the layout of {op}")
    offsets = (integer(offset, "tap", 0, (1 << IM2COL_BITS[op.axes]) - 1).to(Int16).ir_value() for offset in tap[::-1])
    places = (memory.base + memory.origin).ir_value(), descriptor_of(atom), mbarrier_pointer(mbarrier).ir_value()
    execute("im2col_load", f"tma_im2col.{op.axes + 2}d", *places, *map(coordinate, corner[::-1]), *offsets)
