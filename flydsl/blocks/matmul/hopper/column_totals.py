"""A reduction down the columns that stays in registers, for blocks whose tiles all lie one above another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, splat
from flydsl.blocks.mma.fragments import BAND, PAIR, QUAD, WARP
from flydsl.blocks.reduce.reducers import Reducer, State
from flydsl.blocks.reduce.team import warp_reduce


class ColumnTotals:
    """A warp's totals for `chunks` runs of columns, in each of which a thread has `pairs` pairs.

    Eight lanes hold each column of a band. They trade halves of their pairs until each has one to add to its total.
    """

    def __init__(self, reducer: Reducer, chunks: int, pairs: int) -> None:
        self.reducer, self.pairs = reducer, pairs
        self._totals = [[fx.make_rmem_tensor(PAIR, i.dtype) for i in reducer.identity] for _ in range(chunks)]
        for chunk in range(chunks):
            self._write(chunk, tuple(splat(i, PAIR) for i in reducer.identity))

    def _read(self, chunk: int) -> State:
        return tuple(total.load() for total in self._totals[chunk])

    def _write(self, chunk: int, state: State) -> None:
        for total, value in zip(self._totals[chunk], state, strict=True):
            total.store(value)

    def add(self, chunk: int, states: Sequence[State]) -> None:
        """Takes the thread's state for each of its pairs."""
        distance = QUAD
        while len(states) > 1:
            states = [self._trade(even, odd, distance) for even, odd in zip(states[::2], states[1::2], strict=True)]
            distance *= 2
        self._write(chunk, self.reducer.combine(self._read(chunk), states[0]))

    def _trade(self, even: State, odd: State, distance: int) -> State:
        is_odd = (fx.lane_id() & distance) != 0
        kept = tuple(fx.where(is_odd, b, a) for a, b in zip(even, odd, strict=True))
        given = (fx.where(is_odd, a, b) for a, b in zip(even, odd, strict=True))
        return self.reducer.combine(kept, tuple(fx.shuffle_xor(value, distance, WARP) for value in given))

    def results(self) -> Iterator[tuple[Value, Value, State]]:
        """For each chunk: the lane's pair in the tile, whether the lane is the one to store it, and its total."""
        lane, lanes = fx.Uint32(fx.lane_id()), QUAD * self.pairs
        for chunk in range(len(self._totals)):
            state = warp_reduce(self._read(chunk), self.reducer, BAND // 2 // self.pairs, lanes)
            yield lane % lanes + chunk * lanes, lane < lanes, state
