"""Tiles in shared memory, laid out in the ways that TMA writes and `wgmma` reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flydsl.dsl.elements import stored_bits
from flydsl.dsl.layout import cosize, leaves, tuples
from flydsl.dsl.layout.make import as_shape
from flydsl.dsl.layout.types import AnyLayout, ComposedLayout, Layout, Swizzle, layout_of, plain_layout_of
from flydsl.dsl.numeric import Int64, Numeric, as_numeric_type
from flydsl.dsl.nvvm.operands import pointer_in, static_integer
from flydsl.dsl.pointer import AddressSpace, Pointer
from flydsl.dsl.shared import Arena
from flydsl.dsl.storage import Array
from flydsl.dsl.tensor import Tensor, make_view
from flydsl.errors import ArgumentError

PLAIN = 16  # the bytes in a row that is not swizzled
_WIDTHS = (128, 64, 32, PLAIN)


def item_size(dtype: type[Numeric]) -> int:
    if stored_bits(dtype) not in (8, 16, 32, 64):
        raise ArgumentError(f"dtype: a tile's elements have 1, 2, 4 or 8 bytes, unlike {dtype}")
    return stored_bits(dtype) // 8


def _swizzle(width: int, size: int) -> Swizzle:
    return Swizzle((width // PLAIN).bit_length() - 1, (PLAIN // size).bit_length() - 1, 3)


def swizzled_layout(
    shape: Any, dtype: Any, *, contiguous: int = 1, swizzle: int | None = None, stages: int | None = None
) -> AnyLayout:
    """A tile of two modes, cut along the `contiguous` one into strips that are `swizzle` bytes wide.

    `swizzle` is 128, 64, 32, or 16 for none; by default, the widest that fits. `stages` adds a third mode.
    """
    extents, size = tuples.modes(as_shape(shape)), item_size(as_numeric_type(dtype))
    if len(extents) != 2 or not all(type(extent) is int and extent > 0 for extent in extents):
        raise ArgumentError(f"shape: expected two static extents, but found {leaves.show(extents)}")
    contiguous = static_integer(contiguous, "contiguous", 0, 1)
    length, rows = extents[contiguous], extents[1 - contiguous]
    fitting = [width for width in _WIDTHS if length * size % width == 0]
    if rows % 8 or not fitting:
        raise ArgumentError(f"shape: {extents} of {dtype} is not a multiple of 8 rows, each a multiple of 16 bytes")
    width = fitting[0] if swizzle is None else swizzle
    if width not in fitting:
        raise ArgumentError(f"swizzle: rows of {length * size} bytes take one of {fitting}, not {swizzle!r}")
    strip = width // size
    along = Layout(strip, 1) if strip == length else Layout((strip, length // strip), (1, strip * rows))
    parts = [Layout(rows, strip), along] if contiguous else [along, Layout(rows, strip)]
    if stages is not None:
        parts.append(Layout(static_integer(stages, "stages", 1, 1024), rows * length))
    layout = Layout.of_modes(parts)
    return layout if width == PLAIN else ComposedLayout(_swizzle(width, size), 0, layout)


def _allocate(allocator: Any, dtype: type[Numeric], count: int, alignment: int) -> Pointer:
    if not isinstance(allocator, Arena):
        raise ArgumentError(f"allocator: expected an fx.SharedAllocator, but found {allocator!r}")
    return allocator.allocate(Array[dtype, count, alignment]).peek().ptr  # type: ignore[misc]


def allocate_tile(allocator: Any, layout: Any, dtype: Any) -> Tensor:
    """A tensor in shared memory, aligned as its swizzle and TMA need."""
    dtype, plain = as_numeric_type(dtype), plain_layout_of(layout)
    if not plain.is_static:
        raise ArgumentError(f"layout: shared memory needs a static layout, not {plain.notation()}")
    period = 8 * row_bytes(layout_of(layout), item_size(dtype), "layout")
    count = cosize(plain)
    return make_view(_allocate(allocator, dtype, count + -count % (period // item_size(dtype)), period), layout)


def allocate_mbarriers(allocator: Any, count: int = 1) -> Pointer:
    """A pointer to the first of `count` mbarriers, which are not yet initialised."""
    return _allocate(allocator, Int64, static_integer(count, "count", 1, 2**14), 8)


def row_bytes(layout: AnyLayout, size: int, argument: str) -> int:
    """Which of the hardware's swizzles a layout has."""
    if isinstance(layout, Layout):
        return PLAIN
    if isinstance(layout.inner, Swizzle) and isinstance(layout.outer, Layout):
        for width in _WIDTHS:
            if layout.inner == _swizzle(width, size) or (width == PLAIN and not layout.inner.mask):
                return width
    known = ", ".join(str(_swizzle(width, size)) for width in _WIDTHS[:-1])
    raise ArgumentError(f"{argument}: the hardware swizzles {size}-byte elements by {known}, unlike {layout}")


def tabulate(pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """The offset of each 1-D coordinate, from static (extent, stride) pairs."""
    table = np.zeros(1, np.int64)
    for extent, stride in pairs:
        table = (table + stride * np.arange(extent)[:, None]).ravel()
    return table


class SharedTile(NamedTuple):
    """A tensor as the hardware takes it: unswizzled offsets from `base + origin`, and the width of the swizzle."""

    base: Pointer
    origin: Any
    offsets: np.ndarray
    width: int
    size: int  # of an element

    @classmethod
    def of(cls, tensor: Tensor, argument: str) -> SharedTile:
        base, layout = pointer_in(AddressSpace.Shared, tensor.iter, argument), plain_layout_of(tensor)
        size = item_size(base.dtype)
        width = row_bytes(tensor.layout, size, argument)
        if not layout.is_static:
            raise ArgumentError(f"{argument}: a tile in shared memory needs a static layout, unlike {tensor}")
        # The hardware swizzles addresses and a layout swizzles offsets, which agree only from such a base.
        needed = PLAIN if width == PLAIN else 8 * width
        if base.alignment < needed:
            raise ArgumentError(
                f"{argument}: {tensor} is not known to be aligned to {needed} bytes; "
                "use fx.nvvm.allocate_tile, and choose a stage by indexing a mode"
            )
        origin = tensor.layout.origin if isinstance(tensor.layout, ComposedLayout) else 0
        return cls(base, origin, tabulate(layout.leaves()), width, size)
