"""Sorting networks over a thread's registers, and the top-k of a row that is made of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, choose
from flydsl.blocks.sort.items import Item, Row, precedes

Pair = tuple[int, int]


def _odd_even_merge_sort(count: int) -> Iterator[Pair]:
    """Batcher's network, for any count."""
    for run in (1 << k for k in range((count - 1).bit_length())):
        for gap in (run >> k for k in range(run.bit_length())):
            for first in range(gap % run, count - gap, 2 * gap):
                lows = range(first, min(first + gap, count - gap))
                yield from ((low, low + gap) for low in lows if low // (2 * run) == (low + gap) // (2 * run))


def _bitonic_merge(count: int) -> Iterator[Pair]:
    for gap in (count >> k for k in range(1, count.bit_length())):
        yield from ((low, low + gap) for low in range(count) if not low & gap)


def _exchanged(items: Sequence[Item], pairs: Iterable[Pair]) -> list[Item]:
    items = list(items)
    for low, high in pairs:
        a, b = items[low], items[high]
        swaps = precedes(b, a)
        items[low], items[high] = choose(swaps, b, a), choose(swaps, a, b)
    return items


def sort_registers(items: Sequence[Item]) -> list[Item]:
    return _exchanged(items, _odd_even_merge_sort(len(items)))


def _first_half(left: Sequence[Item], right: Sequence[Item]) -> list[Item]:
    """The first half, in order, of two sorted lists whose one length is a power of two."""
    firsts = [choose(precedes(b, a), b, a) for a, b in zip(left, reversed(right), strict=True)]
    return _exchanged(firsts, _bitonic_merge(len(firsts)))


def warp_top_k(row: Row, lane: Value, lanes: int, width: int) -> None:
    """`lanes` neighbours in a warp take `width` candidates each in turn, and keep the best in registers.

    Both numbers are powers of two, and `width` is at least the row's count.
    """
    kept, wave = 1 << (row.count - 1).bit_length(), fx.num_warp_threads()

    def take(turn: Value, best: list[Item] | None) -> list[Item]:
        items = row.take((turn * lanes + lane) * width, width)
        for first in range(0, width, kept):
            run = sort_registers(items[first : first + kept])
            best = _first_half(best, run) if best else run
        return best or []

    def exchange(step: Value, best: list[Item]) -> list[Item]:
        distance = fx.Int32(1) << step
        return _first_half(best, [tuple(fx.shuffle_xor(word, distance, wave) for word in item) for item in best])

    best, turns = take(0, None), -(-row.candidates // (lanes * width))
    if turns > 1:
        best = fx.loop(1, turns, 1, take, best, unroll=1)
    if lanes > 1:
        best = fx.loop(0, lanes.bit_length() - 1, 1, exchange, best, unroll=1)
    for first in range(0, row.count, lanes):
        mine = best[first]
        for k, item in enumerate(best[first + 1 : min(first + lanes, row.count)], 1):
            mine = choose(lane == k, item, mine)
        row.put(lane + first, mine)
