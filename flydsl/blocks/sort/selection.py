"""Radix selection: one block finds the first elements of a row without sorting it, a digit of their keys at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, shared_array, store
from flydsl.blocks.reduce.reducers import Reducer
from flydsl.blocks.reduce.scan import warp_scan
from flydsl.blocks.reduce.team import Team, warp_reduce
from flydsl.blocks.sort.items import Order
from flydsl.blocks.sort.radix import ADDING, DIGIT_BITS, DIGITS, increment, lanes_below

IN_FLIGHT = 8  # loads of each thread


class Selection:
    """For a row of `length` elements, and a block of at least `DIGITS` threads. Each warp has a stretch of it."""

    def __init__(self, allocator: Any, order: Order, row: Any, length: int, threads: int) -> None:
        self._allocator, self._order, self._row, self._length = allocator, order, row, length
        self._team, self._wave, self._thread = Team(allocator, 1, threads), fx.num_warp_threads(), fx.thread_idx.x
        self._turns = -(-length // (threads * IN_FLIGHT))
        self._first = fx.Int32(self._team.warp) * (self._turns * IN_FLIGHT * self._wave) + fx.lane_id()

    def _walk(self, visit: Callable[[Value, Value, Value, Any], Any], state: Any) -> Any:
        """Calls `visit(key, position, exists, state)` for the thread's elements, in order."""

        def some(turn: Value, state: Any) -> Any:
            positions = [self._first + (turn * IN_FLIGHT + k) * self._wave for k in range(IN_FLIGHT)]
            elements = [self._row[fx.min(position, self._length - 1)] for position in positions]
            for position, element in zip(positions, elements, strict=True):
                state = visit(self._order.key(element), position, position < self._length, state)
            return state

        return fx.loop(0, self._turns, 1, some, state, unroll=1)

    def key_at(self, rank: Value) -> tuple[Value, Value]:
        """The key that sorts to the place `rank`, and how many equal keys come before it."""
        found = self._order.key(self._order.dtype(0)) * 0
        for shift in reversed(range(0, self._order.dtype.width, DIGIT_BITS)):
            digit, rank = self._digit(found, shift, rank)
            found |= digit.to(found.dtype) << shift
        return found, rank

    def _digit(self, found: Value, shift: int, rank: Value) -> tuple[Value, Value]:
        """Among the keys whose higher digits are those `found`."""
        counts, chosen = (shared_array(self._allocator, fx.Int32, size) for size in (DIGITS, 2))
        has_digit = self._thread < DIGITS
        store(counts, self._thread, fx.Int32(0), Live().where(has_digit))
        fx.barrier()

        def count(key: Value, position: Value, exists: Value, nothing: tuple[()]) -> tuple[()]:
            digit = (key ^ found) >> shift
            fx.branch(exists & (digit < DIGITS), partial(increment, counts + fx.Int32(digit & (DIGITS - 1))))
            return nothing

        self._walk(count, ())
        fx.barrier()
        mine = fx.where(has_digit, counts[self._thread & (DIGITS - 1)], 0)
        (in_warp,), total = warp_scan((mine,), ADDING, self._wave)
        rest = rank - in_warp - self._team.prefix(total, ADDING)[0][0]
        for place, value in enumerate((fx.Int32(self._thread), rest)):
            store(chosen, place, value, Live().where((rest >= 0) & (rest < mine)))
        fx.barrier()
        return chosen[0], chosen[1]

    def take(self, last: Value, ties: Value, put: Callable[[Value, Value, Value], None]) -> None:
        """Calls `put(place, position, is_last)` for what `key_at` found and all before it, in the row's order."""

        def kinds(key: Value, exists: Value) -> tuple[Value, Value]:
            return exists & (key < last), exists & (key == last)

        def count(key: Value, position: Value, exists: Value, counts: Any) -> Any:
            return tuple(n + fx.Int32(is_one) for n, is_one in zip(counts, kinds(key, exists), strict=True))

        def place(key: Value, position: Value, exists: Value, counts: Any) -> Any:
            is_less, is_equal = kinds(key, exists)
            masks = _ballot(is_less), _ballot(is_equal)
            less, equal = (n + lanes_below(mask) for n, mask in zip(counts, masks, strict=True))
            taken = partial(put, less + fx.min(equal, ties + 1), position, is_equal & (equal == ties))
            fx.branch(is_less | (is_equal & (equal <= ties)), taken)
            return tuple(n + fx.Int32(fx.ctpop(mask)) for n, mask in zip(counts, masks, strict=True))

        both = Reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), (fx.Int32(0),) * 2)
        in_warp = warp_reduce(tuple(self._walk(count, both.identity)), both, self._wave)
        self._walk(place, self._team.prefix(in_warp, both)[0])


def _ballot(condition: Value) -> Value:
    """A bit for each lane of the warp in which the condition holds."""
    if fx.current_target().vendor == "nvidia":
        return fx.nvvm.ballot(condition)
    return fx.rocdl.ballot(getattr(fx, f"Uint{fx.num_warp_threads()}"), condition)
