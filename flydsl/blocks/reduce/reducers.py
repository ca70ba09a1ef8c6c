"""Reducers: how values fold into a state, and how two states combine. States are tuples of scalars or of vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.blocks.reduce.rescaling import shift_for

State = tuple[Value, ...]
Combine = Callable[[State, State], State]
Meet = Callable[[State, "Reducer"], State]


def fold(values: State, combine: Combine) -> State:
    """Reduces vectors to scalars by joining neighbours, so the elements keep their order."""
    while isinstance(values[0], fx.Vector):
        width = len(values[0])
        if width == 2:
            return combine(tuple(v[0] for v in values), tuple(v[1] for v in values))
        left, right = (tuple(v.shuffle(v, list(range(first, width, 2))) for v in values) for first in (0, 1))
        values = combine(left, right)
    return values


def tree(states: Sequence[State], combine: Combine) -> State:
    """Combines states pairwise, in order."""
    while len(states) > 1:
        pairs = [combine(states[k], states[k + 1]) for k in range(0, len(states) - 1, 2)]
        states = [*pairs, *states[2 * len(pairs) :]]
    return states[0]


class Reducer:
    """An associative `combine(left, right)` over tuples, with its `identity`."""

    def __init__(self, combine: Combine, identity: State, *, commutative: bool = True) -> None:
        self.combine, self.identity, self.commutative = combine, identity, commutative

    def absorb(self, state: State, chunks: Sequence[State], along: bool) -> State:
        """Adds chunks to a state. With `along`, a vector's elements are terms of one reduction, not of several."""
        if along and not self.commutative:
            chunks = [fold(chunk, self.combine) for chunk in chunks]
        total = tree(chunks, self.combine)
        return self.combine(state, fold(total, self.combine) if along else total)

    def among(self, state: State, meet: Meet) -> State:
        """The reduction of several threads' states. `meet(state, reducer)` makes one by `combine` alone."""
        return meet(state, self)


class Joint(Reducer):
    """Several reducers as one, whose state is theirs end to end, so that they share their barriers."""

    def __init__(self, *parts: Reducer) -> None:
        edges = [0, *itertools.accumulate(len(part.identity) for part in parts)]
        self.parts = [(part, slice(*span)) for part, span in zip(parts, itertools.pairwise(edges), strict=True)]
        identity = tuple(value for part in parts for value in part.identity)
        super().__init__(self._combine, identity, commutative=all(part.commutative for part in parts))

    def _combine(self, left: State, right: State) -> State:
        return tuple(value for part, span in self.parts for value in part.combine(left[span], right[span]))

    def absorb(self, state: State, chunks: Sequence[State], along: bool) -> State:
        states = (part.absorb(state[span], [chunk[span] for chunk in chunks], along) for part, span in self.parts)
        return tuple(itertools.chain.from_iterable(states))

    def among(self, state: State, meet: Meet) -> State:
        return tuple(value for part, span in self.parts for value in part.among(state[span], meet))


class OnlineSoftmax(Reducer):
    """Reduces float32 pairs (x, weight) to max x and the sum of weight * exp(x - max x), in one pass.

    A chunk finds its maximum first, so each element costs one exponential. Elements of -inf add nothing.

    With `slopes`, there is a weight and a sum of weight * exp(slope * (x - max x)) for each. None stands for the sum
    before it with the further factor x - max x, and one element's share of that is 0.
    """

    def __init__(self, slopes: Sequence[float | None] = (1.0,)) -> None:
        super().__init__(self._combine, (fx.Float32(-math.inf), *[fx.Float32(0.0)] * len(slopes)))
        self._row_max, self._total = Reducer(_larger, self.identity[:1]), Reducer(_sum, self.identity[1:])
        self._slopes = slopes

    def _combine(self, left: State, right: State) -> State:
        return self.absorb(left, [right], along=False)

    def absorb(self, state: State, chunks: Sequence[State], along: bool) -> State:
        (row_max,) = self._row_max.absorb(state[:1], [chunk[:1] for chunk in chunks], along)
        first, *terms = self._terms([state, *chunks], row_max)
        return row_max, *self._total.absorb(first, terms, along)

    def among(self, state: State, meet: Meet) -> State:
        (row_max,) = meet(state[:1], self._row_max)
        return row_max, *meet(self._terms([state], row_max)[0], self._total)

    def _terms(self, chunks: Sequence[State], row_max: Value) -> list[State]:
        base = shift_for(row_max)
        return [self._rescaled(x - base, sums) for x, *sums in chunks]

    def _rescaled(self, distance: Value, sums: Sequence[Value]) -> State:
        # The product's rounding grows with the distance from the peak, but the term's share of the sum falls faster.
        powers = {slope: fx.exp2(distance * (slope * math.log2(math.e))) for slope in self._slopes if slope}
        terms, power = [], None
        for k, (slope, total) in enumerate(zip(self._slopes, sums, strict=True)):
            if slope is None:
                total = fx.where(sums[k - 1] == 0.0, total, total + distance * sums[k - 1])
            else:
                power = powers.get(slope)
            terms.append(total if power is None else total * power)
        return tuple(terms)


class Moments(Reducer):
    """Reduces float32 triples of (count, mean, sum of squared deviations), by Chan's formula. One value is (1, x, 0).

    Chunks find their joint mean first, so there is one division for all of them.
    """

    def __init__(self) -> None:
        super().__init__(lambda left, right: self.absorb(left, [right], along=False), (fx.Float32(0.0),) * 3)

    def absorb(self, state: State, chunks: Sequence[State], along: bool) -> State:
        def total(first: Value, terms: Sequence[Value]) -> Value:
            return Reducer(_sum, self.identity[:1]).absorb((first,), [(term,) for term in terms], along)[0]

        count = total(state[0], [n for n, _, _ in chunks])
        moved = total(state[0] * 0.0, [n * (x - state[1]) for n, x, _ in chunks])
        mean = state[1] + fx.quotient(moved, fx.max(count, 1.0))
        return count, mean, total(_squares(state, mean), [_squares(chunk, mean) for chunk in chunks])

    def among(self, state: State, meet: Meet) -> State:
        def total(value: Value) -> Value:
            return meet((value,), Reducer(_sum, self.identity[:1]))[0]

        count = total(state[0])
        mean = total(fx.quotient(state[0], fx.max(count, 1.0)) * state[1])
        return count, mean, total(_squares(state, mean))


def _squares(moments: State, mean: Value) -> Value:
    """The sum of squared deviations from another mean."""
    count, deviation = moments[0], moments[1] - mean
    return fx.fma(count * deviation, deviation, moments[2])  # in this order an empty part cannot overflow


def _larger(left: State, right: State) -> State:
    return (fx.max(left[0], right[0]),)


def _sum(left: State, right: State) -> State:
    return tuple(a + b for a, b in zip(left, right, strict=True))
