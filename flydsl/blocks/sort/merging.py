"""Merge sort. A thread finds its stretch of two sorted runs by a search along the merge path, and merges it alone.

In shared memory the second run lies backwards behind the first. The next item is then always at one end of what is
left, so a merge tests for the end of neither run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, choose, shared_array
from flydsl.blocks.reduce.reducers import Reducer
from flydsl.blocks.reduce.team import Team, warp_reduce
from flydsl.blocks.sort.items import Item, padding, precedes, read, write
from flydsl.blocks.sort.networks import sort_registers

PROBES = 8  # threads that search global memory together, since each step waits for a load
Fetch = Callable[[Value], Item]


class MergeTile:
    """The shared memory of a team whose threads have `items` each, made of words of `types`.

    The team's lanes are a power of two. An odd number of `items` keeps neighbours in different banks.
    """

    def __init__(self, team: Team, types: Sequence[Any], items: int) -> None:
        self.allocator, self.types, self.items, self.size = team.allocator, types, items, team.lanes * items
        self.lanes, self.lane, self._is_in_warp = team.lanes, fx.Int32(team.lane), team.warps == 1
        pitch = self.size + (team.stride > 1)  # neighbours in an interleaved team have the same lane of other rows
        self._words = [shared_array(self.allocator, t, team.rows * pitch) + fx.Int32(team.row) * pitch for t in types]

    @property
    def places(self) -> list[Value]:
        """Where in the tile this thread's results belong. Neighbours have neighbouring places."""
        return [self.lane + k * self.lanes for k in range(self.items)]

    def sort(self, items: Sequence[Item]) -> list[Item]:
        """Sorts the items of all the threads, and gives each its stretch of them."""

        def double(step: Value, items: list[Item]) -> list[Item]:
            threads = fx.Int32(1) << step
            within, run = self.lane & (2 * threads - 1), threads * self.items
            first, done, is_second = (self.lane - within) * self.items, within * self.items, within >= threads
            start, direction = first + fx.where(is_second, 3 * run - 1 - done, done), fx.where(is_second, -1, 1)
            self._share([start + direction * k for k in range(self.items)], items)
            return self._merge(first, run, 2 * run, done)

        ordered = sort_registers(items)
        if self.lanes == 1:
            return ordered
        return list(fx.loop(0, self.lanes.bit_length() - 1, 1, double, ordered, unroll=1))

    def merge(self, fetch: Fetch, start: Value, run: Value, length: int) -> list[Item]:
        """Of `length` items in sorted runs, merged in pairs: those from `start` on. The tile is a whole block."""
        first = start - start % (2 * run)
        left = fx.min(run, length - first)
        right, second = fx.min(run, length - first - left), first + left
        ends, thread = shared_array(self.allocator, fx.Int32, 2), fx.thread_idx.x
        done, after = start - first, fx.min(start - first + self.size, left + right)

        def find_ends() -> None:
            end = thread // PROBES
            taken = _search_together(fetch, first, left, right, fx.where(end == 0, done, after))
            fx.branch((end < 2) & (thread % PROBES == 0), lambda: (ends + end).store(taken))

        fx.branch(thread < fx.num_warp_threads(), find_ends)
        fx.barrier()
        taken, count = ends[0], ends[1] - ends[0]
        items = []
        for place in self.places:
            back = self.size - 1 - place
            exists = (place < count) | (back < after - done - count)
            position = fx.where(place < count, first + taken + place, second + (done - taken) + back)
            items.append(choose(exists, fetch(fx.where(exists, position, first)), padding(self.types)))
        self._share(self.places, items)
        return self._merge(fx.Int32(0), count, self.size, self.lane * self.items)

    def _share(self, places: Sequence[Value], items: Sequence[Item]) -> None:
        wait = fx.wave_barrier if self._is_in_warp else fx.barrier
        wait()
        for place, item in zip(places, items, strict=True):
            write(self._words, place, item)
        wait()

    def share(self, items: Sequence[Item]) -> None:
        """Puts each thread's stretch where all can `read` it."""
        self._share([self.lane * self.items + k for k in range(self.items)], items)

    def read(self, place: Value) -> Item:
        return read(self._words, place)

    def _merge(self, first: Value, left: Value, total: Value, done: Value) -> list[Item]:
        """The items that follow the `done` smallest, of the `total` at `first`. The first run has `left` of them."""
        words, rest = self._words, total - done

        def halve(bounds: tuple[Value, Value]) -> tuple[Value, Value]:
            middle = (bounds[0] + bounds[1]) >> 1
            is_past = precedes(read(words, middle + rest), read(words, middle))
            return fx.where(is_past, bounds[0], middle + 1), fx.where(is_past, middle, bounds[1])

        bounds = first + fx.max(left - rest, 0), first + fx.min(done, left)
        low = fx.loop_while(lambda bounds: bounds[0] < bounds[1], halve, bounds)[0]
        a, b, merged = read(words, low), read(words, low + (rest - 1)), []
        for k in range(1, self.items + 1):
            from_right = precedes(b, a)
            merged.append(choose(from_right, b, a))
            if k < self.items:
                following = read(words, low + fx.where(from_right, rest - 1 - k, 1))
                low = fx.where(from_right, low, low + 1)
                a, b = choose(from_right, a, following), choose(from_right, following, b)
        return merged


def _search_together(fetch: Fetch, first: Value, left: Value, right: Value, done: Value) -> Value:
    """How many of the `done` smallest items of two neighbouring runs are the first run's. A whole warp calls it."""
    probe, adding = fx.thread_idx.x % PROBES + 1, Reducer(lambda a, b: (a[0] + b[0],), (fx.Int32(0),))

    def narrow(state: tuple[Value, Value]) -> tuple[Value, Value]:
        low, span = state
        step = (span + PROBES) // (PROBES + 1)
        taken = low + probe * step

        def is_reached() -> Value:
            return fx.Int32(precedes(fetch(first + taken - 1), fetch(first + left + (done - taken))))

        is_wanted = (taken <= fx.min(done, left)) & (fx.thread_idx.x < 2 * PROBES)
        (reached,) = warp_reduce((fx.branch(is_wanted, is_reached, lambda: fx.Int32(0)),), adding, PROBES)
        return low + reached * step, step

    start = fx.max(done - right, 0), fx.min(left, right) + 1
    return fx.loop_while(lambda state: state[1] > 1, narrow, start)[0]
