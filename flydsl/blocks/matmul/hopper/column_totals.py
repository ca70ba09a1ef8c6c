"""A reduction down the columns that stays in registers, for blocks whose tiles all lie one above another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, splat
from flydsl.blocks.mma.fragments import BAND, PAIR, QUAD, WARP
from flydsl.blocks.reduce.reducers import Combine, Moments, Reducer, State
from flydsl.blocks.reduce.team import warp_reduce


def _halved(items: Sequence[State], join: Callable[[State, State, int], State]) -> State:
    """Eight lanes hold each column of a band. In each round a lane keeps half of its pairs, until it has one.

    `join(kept, given, distance)` makes one state of two, where the lane so far away keeps the one that is given.
    """
    distance = QUAD
    while len(items) > 1:
        is_odd, halved = (fx.lane_id() & distance) != 0, []
        for even, odd in zip(items[::2], items[1::2], strict=True):
            kept = tuple(fx.where(is_odd, b, a) for a, b in zip(even, odd, strict=True))
            halved.append(join(kept, tuple(fx.where(is_odd, a, b) for a, b in zip(even, odd, strict=True)), distance))
        items, distance = halved, 2 * distance
    return items[0]


def _traded(states: Sequence[State], combine: Combine) -> State:
    def join(kept: State, given: State, distance: int) -> State:
        return combine(kept, tuple(fx.shuffle_xor(value, distance, WARP) for value in given))

    return _halved(states, join)


def _add(left: State, right: State) -> State:
    return tuple(a + b for a, b in zip(left, right, strict=True))


class ColumnTotals:
    """A warp's totals for `chunks` runs of columns, in each of which a thread has `pairs` pairs."""

    def __init__(self, reducer: Reducer, chunks: int, pairs: int) -> None:
        self.reducer, self.pairs = reducer, pairs
        self._own: dict[int, State] = {}  # of the thread's rows so far, for each pair of the present chunk
        self._totals = [[fx.make_rmem_tensor(PAIR, i.dtype) for i in reducer.identity] for _ in range(chunks)]
        for chunk in range(chunks):
            self._write(chunk, tuple(splat(i, PAIR) for i in reducer.identity))

    @staticmethod
    def of(reducer: Reducer, chunks: int, pairs: int) -> ColumnTotals:
        return (ColumnMoments if isinstance(reducer, Moments) else ColumnTotals)(reducer, chunks, pairs)

    def _read(self, chunk: int) -> State:
        return tuple(total.load() for total in self._totals[chunk])

    def _write(self, chunk: int, state: State) -> None:
        for total, value in zip(self._totals[chunk], state, strict=True):
            total.store(value)

    def take(self, pair: int, terms: Sequence[Value], live: Live) -> None:
        """One of the thread's rows, in one pair of the present chunk. The first row comes first."""
        state = tuple(live.select(x, splat(i, PAIR)) for x, i in zip(terms, self.reducer.identity, strict=True))
        self._own[pair] = self.reducer.combine(self._own[pair], state) if pair in self._own else state

    def settle(self, chunk: int) -> None:
        """Adds what has been taken to the totals."""
        self._write(chunk, self.reducer.combine(self._read(chunk), self._joined(list(self._own.values()))))
        self._own.clear()

    def _joined(self, own: Sequence[State]) -> State:
        return _traded(own, self.reducer.combine)

    def results(self) -> Iterator[tuple[Value, Value, State]]:
        """For each chunk: the lane's pair in the tile, whether the lane is the one to store it, and its total."""
        lane, lanes = fx.Uint32(fx.lane_id()), QUAD * self.pairs
        for chunk in range(len(self._totals)):
            state = warp_reduce(self._read(chunk), self.reducer, BAND // 2 // self.pairs, lanes)
            yield lane % lanes + chunk * lanes, lane < lanes, state


class ColumnMoments(ColumnTotals):
    """For terms of single values. A warp's few rows are measured from the first of them, so plain sums lose little."""

    def take(self, pair: int, terms: Sequence[Value], live: Live) -> None:
        x, zeros = terms[1], splat(fx.Float32(0.0), PAIR)
        first = (
            self._own[pair][0]
            if pair in self._own
            else fx.shuffle_idx(live.select(x, zeros), fx.lane_id() % QUAD, WARP)
        )
        gap, one = live.select(x - first, zeros), 1.0 if live.mask is True else fx.Float32(live.mask)
        if pair not in self._own:
            self._own[pair] = first, gap, gap * gap, one
        else:
            _, gaps, squares, count = self._own[pair]
            self._own[pair] = first, gaps + gap, fx.fma(gap, gap, squares), count + one

    def _joined(self, own: Sequence[State]) -> State:
        (first,) = _halved([state[:1] for state in own], lambda kept, given, distance: kept)
        (gaps, squares), count = _traded([state[1:3] for state in own], _add), own[0][3]
        if isinstance(count, float):
            count = fx.Float32(count * self.pairs)
        else:
            (count,) = warp_reduce((count,), Reducer(_add, (fx.Float32(0.0),)), self.pairs, QUAD)
        shift = gaps * fx.reciprocal(fx.max(count, 1.0))
        return splat(count, PAIR), first + shift, fx.max(fx.fma(-shift, gaps, squares), 0.0)
