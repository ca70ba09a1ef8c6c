"""The kernels of one pass of a radix sort. `fields` are those of its `Radix`, and `shift` picks the digit."""

from __future__ import annotations

from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.sort.items import Order
from flydsl.blocks.sort.radix import DIGITS, RadixTile
from flydsl.dsl.kernel import kernel
from flydsl.dsl.launcher import jit
from flydsl.lower.sort.geometry import Radix


def _tile(g: Radix, shift: Any, x: Any) -> tuple[RadixTile, Any, Any]:
    """The block's tile, its row, and where the counts have this thread's digit of that tile."""
    block = fx.Uint32(fx.block_idx.x)
    row, part = fx.Int64(block // g.parts), fx.Int32(block % g.parts)
    tile = RadixTile(fx.SharedAllocator(), Order(x.dtype, g.descending), shift, part, g.items, g.length)
    return tile, row, row * (DIGITS * g.parts) + fx.Int64(fx.thread_idx.x * g.parts + part)


@kernel
def count_digits_kernel(fields: fx.Constexpr, shift: fx.Int32, x: Any, counts: Any) -> None:
    g = Radix.of(fields)
    tile, row, slot = _tile(g, shift, x)
    fx.get_iter(counts)[slot] = tile.count(tile.load(fx.get_iter(x) + row * g.length))


def _move(g: Radix, shift: Any, starts: Any, x: Any, indices: Any, new_x: Any, new_indices: Any) -> None:
    tile, row, slot = _tile(g, shift, x)
    arrays = [tile.load(fx.get_iter(x) + row * g.length)]
    if new_indices is not None:
        arrays.append(tile.positions if indices is None else tile.load(fx.get_iter(indices) + row * g.length))

    def store(position: Any, entries: list[Any]) -> None:
        for array, entry in zip((new_x, new_indices), entries, strict=False):
            if array is not None:
                (fx.get_iter(array) + row * g.kept)[position] = entry.to(array.dtype)

    def put(position: Any, entries: list[Any]) -> None:
        fx.branch(g.kept == g.length or position < g.kept, partial(store, position, entries))

    tile.move(arrays, fx.get_iter(starts)[slot], put)


@kernel
def move_by_digit_kernel(
    fields: fx.Constexpr, shift: fx.Int32, starts: Any, x: Any, indices: Any, new_x: Any, new_indices: Any
) -> None:
    _move(Radix.of(fields), shift, starts, x, indices, new_x, new_indices)


@jit
def count_digits(fields: fx.Constexpr, rows: Any, shift: fx.Int32, x: Any, counts: Any, stream: Any = None) -> None:
    count_digits_kernel(fields, shift, x, counts).launch(
        grid=rows * Radix.of(fields).parts, block=DIGITS, stream=stream
    )


@jit
def move_by_digit(fields: fx.Constexpr, rows: Any, shift: fx.Int32, *arrays: Any, stream: Any = None) -> None:
    """`arrays` are the running sums of the counts, the elements, any indices that they have, and the results."""
    g, given = Radix.of(fields), iter(arrays)
    slots = [next(given) if has else None for has in (True, True, g.takes_indices, g.has_values, g.has_indices)]
    move_by_digit_kernel(fields, shift, *slots).launch(grid=rows * g.parts, block=DIGITS, stream=stream)
