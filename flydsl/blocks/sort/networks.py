"""Sorting networks over a thread's registers, and the reducer that is made of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import choose
from flydsl.blocks.reduce.reducers import Reducer, State
from flydsl.blocks.sort.items import Item, precedes

Pair = tuple[int, int]


def _odd_even_merge_sort(count: int) -> Iterator[Pair]:
    """Batcher's network, for any count."""
    for run in (1 << k for k in range((count - 1).bit_length())):
        for gap in (run >> k for k in range(run.bit_length())):
            for first in range(gap % run, count - gap, 2 * gap):
                lows = range(first, min(first + gap, count - gap))
                yield from ((low, low + gap) for low in lows if low // (2 * run) == (low + gap) // (2 * run))


def _bitonic_merge(count: int) -> Iterator[Pair]:
    """Sorts what rises and then falls, as if the least item filled the places before it, up to a power of two."""
    whole = 1 << (count - 1).bit_length()
    for gap in (whole >> k for k in range(1, whole.bit_length())):
        yield from ((low, low + gap) for low in range(count) if not (low + whole - count) & gap)


def _in_order(a: Item, b: Item) -> tuple[Item, Item]:
    if len(a) == 1 and a[0].dtype.width == 64:  # a minimum and a maximum would each compare the two words
        first = fx.min(a[0], b[0])
        return (first,), (a[0] ^ b[0] ^ first,)
    swaps = precedes(b, a)
    return choose(swaps, b, a), choose(swaps, a, b)


def _exchanged(items: Sequence[Item], pairs: Iterable[Pair]) -> list[Item]:
    items = list(items)
    for low, high in pairs:
        items[low], items[high] = _in_order(items[low], items[high])
    return items


def sort_registers(items: Sequence[Item]) -> list[Item]:
    return _exchanged(items, _odd_even_merge_sort(len(items)))


class Smallest(Reducer):
    """Reduces unsigned words to the `count` smallest, in order. A term is a word, and then the identity's others.

    With `lists`, each term is a whole state.
    """

    def __init__(self, dtype: Any, count: int, *, lists: bool = False) -> None:
        super().__init__(self._merged, (dtype((1 << dtype.width) - 1),) * count)
        self._lists = lists

    def _merged(self, left: State, right: State) -> State:
        """`right` may be the shorter."""
        firsts = list(left)
        for place, word in enumerate(right, 1):
            firsts[-place] = fx.min(firsts[-place], word)
        return tuple(word for (word,) in _exchanged([(word,) for word in firsts], _bitonic_merge(len(firsts))))

    def absorb(self, state: State, chunks: Sequence[State], along: bool) -> State:
        if self._lists:
            return super().absorb(state, chunks, along)
        terms, count = [chunk[0] for chunk in chunks], len(state)
        words = [word for term in terms for word in (term if along and isinstance(term, fx.Vector) else [term])]
        for first in range(0, len(words), count):
            run = tuple(word for (word,) in sort_registers([(word,) for word in words[first : first + count]]))
            state = (*run, *state[len(run) :]) if state[0] is self.identity[0] else self._merged(state, run)
        return state
