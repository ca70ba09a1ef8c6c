"""One pass of a radix sort: a block counts the digits of its tile, and later moves each element to its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Truth, Value, shared_array
from flydsl.blocks.reduce.reducers import Reducer
from flydsl.blocks.reduce.scan import warp_scan
from flydsl.blocks.reduce.team import Team
from flydsl.blocks.sort.items import Order

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS  # and so many threads in a block, each in charge of one
_IN_BLOCK: dict[str, Any] = {"syncscope": fx.rocdl.SyncScope.Workgroup}
ADDING = Reducer(lambda a, b: (a[0] + b[0],), (fx.Int32(0),))


class RadixTile:
    """Tile number `part` of a row of `length` elements. Each warp has one stretch of it, and each thread `items`."""

    def __init__(self, allocator: Any, order: Order, shift: Value, part: Value, items: int, length: int) -> None:
        self._allocator, self._order, self._shift, self._wave = allocator, order, shift, fx.num_warp_threads()
        self._items, self._size, self._thread = items, items * DIGITS, fx.thread_idx.x
        self._first, self._length = part * self._size, length
        self._warp, self._lane = self._thread >> (self._wave.bit_length() - 1), self._thread & (self._wave - 1)
        self._places = [self._warp * (items * self._wave) + self._lane + k * self._wave for k in range(items)]
        self.positions = [self._first + place for place in self._places]

    def load(self, row: Any) -> list[Value]:
        return [row[fx.where(self._exists(place), self._first + place, 0)] for place in self._places]

    def count(self, values: Sequence[Value]) -> Value:
        """How many of the tile's elements have this thread's digit."""
        counts = self._zeros(fx.Int32, 1)
        fx.barrier()
        for place, value in zip(self._places, values, strict=True):
            fx.branch(self._exists(place), partial(increment, counts + self._digit(value)))
        fx.barrier()
        return counts[self._thread]

    def move(self, arrays: Sequence[Sequence[Value]], start: Value, put: Callable[[Value, list[Value]], None]) -> None:
        """Calls `put` with each element's new position, and its entries in `arrays`, of which the first has the values.

        The tile's elements with this thread's digit go to `start` and on. They pass through shared memory in their
        new order, so that neighbours store to neighbouring addresses.
        """
        pairs = zip(self._places, arrays[0], strict=True)
        digits = [fx.where(self._exists(place), self._digit(value), DIGITS - 1) for place, value in pairs]
        places, before = self._new_places(digits)
        shifts = shared_array(self._allocator, fx.Int32, DIGITS)
        stages = [shared_array(self._allocator, array[0].dtype, self._size) for array in arrays]
        shifts[self._thread] = start - before
        for stage, array in zip(stages, arrays, strict=True):
            for place, entry in zip(places, array, strict=True):
                stage[place] = entry
        fx.barrier()
        for place in (self._thread + k * DIGITS for k in range(self._items)):
            entries = [stage[place] for stage in stages]
            fx.branch(self._exists(place), partial(put, shifts[self._digit(entries[0])] + place, entries))

    def _exists(self, place: Value) -> Truth:
        return self._length % self._size == 0 or place < self._length - self._first

    def _digit(self, value: Value) -> Value:
        key = self._order.key(value)
        return fx.Int32(key >> self._shift.to(key.dtype) & (DIGITS - 1))

    def _zeros(self, dtype: Any, copies: int) -> Any:
        array = shared_array(self._allocator, dtype, copies * DIGITS)
        for copy in range(copies):
            array[self._thread + copy * DIGITS] = dtype(0)
        return array

    def _new_places(self, digits: Sequence[Value]) -> tuple[list[Value], Value]:
        """Each element's place in the tile once that is sorted by digit, and where this thread's digit starts there."""
        warps, own = DIGITS // self._wave, self._warp * DIGITS
        counts, masks = self._zeros(fx.Int32, warps), self._zeros(getattr(fx, f"Uint{self._wave}"), warps)
        fx.barrier()
        ranks = [_rank_in_warp(counts + (own + digit), masks + (own + digit)) for digit in digits]
        fx.barrier()

        in_warps = [counts[self._thread + warp * DIGITS] for warp in range(warps)]
        (in_warp,), total = warp_scan((sum(in_warps[1:], in_warps[0]),), ADDING, self._wave)
        start = before = in_warp + Team(self._allocator, 1, DIGITS).prefix(total, ADDING)[0][0]
        for warp, count in enumerate(in_warps):
            counts[self._thread + warp * DIGITS] = start
            start += count
        fx.barrier()
        return [counts[own + digit] + rank for digit, rank in zip(digits, ranks, strict=True)], before


def increment(count: Any) -> None:
    fx.atomic_add(count, 1, **_IN_BLOCK)


def lanes_below(mask: Value) -> Value:
    """How many of the mask's lanes come before this one."""
    return fx.Int32(fx.ctpop(mask & ((mask.dtype(1) << fx.lane_id().to(mask.dtype)) - 1)))


def _rank_in_warp(count: Any, mask: Any) -> Value:
    """How many of the warp's earlier elements have this one's digit. The lanes that share it meet in `mask`."""
    fx.atomic_or(mask, mask.dtype(1) << fx.lane_id().to(mask.dtype), **_IN_BLOCK)
    fx.wave_barrier()
    peers, earlier = mask.load(), count.load()
    below = lanes_below(peers)
    fx.wave_barrier()

    def advance() -> None:
        count.store(earlier + fx.Int32(fx.ctpop(peers)))
        mask.store(peers.dtype(0))

    fx.branch(below == 0, advance)
    fx.wave_barrier()
    return earlier + below
