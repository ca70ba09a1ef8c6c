"""A block's own copies of a small array, which take its atomic updates on chip."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, shared_array


class Bins:
    """Stands for the `size` elements at `memory`. Neighbouring threads update different copies, through `pointer`.

    `identity` is what `atomic` leaves any element unchanged by. Every thread of the block has to call `flush`.
    """

    def __init__(
        self, allocator: Any, memory: Any, size: int, copies: int, atomic: Callable[..., Any], identity: Value
    ) -> None:
        self._memory, self._size, self._copies, self._atomic, self._identity = memory, size, copies, atomic, identity
        self._stride = size | 1  # so that the copies of one element lie in different banks
        self._shared = shared_array(allocator, memory.dtype, copies * self._stride)
        self.pointer = self._shared + fx.Int32(fx.Uint32(fx.thread_idx.x) % copies) * self._stride
        self._for_each(copies * self._stride, lambda place: (self._shared + place).store(identity))
        fx.barrier()

    def flush(self, combine: Callable[[Value, Value], Value]) -> None:
        """Combines the copies into `memory`, with one update for each element that has changed."""
        bits = getattr(fx, f"Uint{self._memory.dtype.width}")

        def flush_one(place: Value) -> None:
            total = self._shared[place]
            for copy in range(1, self._copies):
                total = combine(total, self._shared[place + copy * self._stride])
            has_changed = total.bitcast(bits) != self._identity.bitcast(bits)
            fx.branch(has_changed, lambda: update(place, total))

        def update(place: Value, total: Value) -> None:
            self._atomic(self._memory + place, total, syncscope="agent")

        fx.barrier()
        self._for_each(self._size, flush_one)

    def _for_each(self, count: int, body: Callable[[Value], None]) -> None:
        fx.loop(fx.thread_idx.x, count, fx.known_block_size()[0], lambda place, _: body(place))
