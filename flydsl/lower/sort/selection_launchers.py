"""The kernel of a radix selection, with a block for each row."""

from __future__ import annotations

from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, store
from flydsl.blocks.sort.items import Order
from flydsl.blocks.sort.selection import Selection
from flydsl.dsl.kernel import kernel
from flydsl.dsl.launcher import jit


def _select(fields: Any, rank: Value, x: Any, positions: Any) -> None:
    (length, kept, descending), threads = fields
    row, order = fx.Int64(fx.block_idx.x), Order(x.dtype, descending)
    selection = Selection(fx.SharedAllocator(), order, fx.get_iter(x) + row * length, length, threads)

    def put(place: Value, position: Value, is_last: Value) -> None:
        live = Live().where(kept > 1 or is_last)
        store(fx.get_iter(positions) + row * kept, place if kept > 1 else 0, position, live)

    selection.take(*selection.key_at(rank), put)


@kernel
def select_kernel(fields: fx.Constexpr, rank: fx.Int32, x: Any, positions: Any) -> None:
    _select(fields, rank, x, positions)


@jit
def select_in_rows(
    fields: fx.Constexpr, threads: fx.Constexpr, rows: Any, rank: Any, *arrays: Any, stream: Any = None
) -> None:
    """Gives the rising positions of the elements that sort to the places up to `rank`, or else that of the last alone.

    `fields` are the rows' length, the number of positions for each, and whether the order is descending.
    """
    select_kernel((fields, threads), fx.Int32(rank), *arrays).launch(grid=rows, block=threads, stream=stream)
