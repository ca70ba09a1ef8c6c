"""Scans: inside a vector, among the lanes of a warp, and over a team's whole row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import flydsl.expr as fx
from flydsl.blocks.access import Value, join, splat
from flydsl.blocks.reducers import Reducer, State
from flydsl.blocks.team import Team


def _choose(condition: Value, chosen: State, otherwise: State) -> State:
    return tuple(fx.where(condition, a, b) for a, b in zip(chosen, otherwise, strict=True))


def warp_scan(state: State, reducer: Reducer, lanes: int, stride: int = 1) -> tuple[State, State]:
    """Among `lanes` threads, `stride` apart in one warp: the reduction of the states before each, and of them all."""
    if lanes == 1:
        return reducer.identity, state
    span = lanes * stride
    place = fx.Uint32(fx.lane_id()) % span

    def from_below(values: State, distance: int) -> State:
        return tuple(fx.shuffle_up(value, distance, span) for value in values)

    for distance in (stride << k for k in range(lanes.bit_length() - 1)):
        state = _choose(place >= distance, reducer.combine(from_below(state, distance), state), state)
    last = fx.Int32(place % stride + (span - stride))
    before = _choose(place >= stride, from_below(state, stride), reducer.identity)
    return before, tuple(fx.shuffle_idx(value, last, span) for value in state)


class Carry:
    """The `carry` of a team that takes a row's parts in turn. `after` is the next part's `before`."""

    def __init__(self, reducer: Reducer, before: State) -> None:
        self.reducer, self.before, self.after = reducer, tuple(before), tuple(before)

    @staticmethod
    def start(reducer: Reducer, width: int = 1) -> State:
        return tuple(splat(value, width) for value in reducer.identity)

    def __call__(self, total: State) -> State:
        self.after = self.reducer.combine(self.before, total)
        return self.before


def scan_layout(team: Team, steps: int, blocks: int = 1) -> Value:
    """The (thread, step) layout that `team_scan` expects of a row that `blocks` blocks share.

    A warp takes one run of the row, and its lanes take neighbouring vectors at each step. In an
    interleaved team neighbouring threads have other rows, so there each thread takes a run of its own.
    """
    lanes = team.shuffled if team.stride == 1 else 1
    return fx.make_layout(((lanes, team.lanes * blocks // lanes), steps), ((1, lanes * steps), lanes))


def team_scan(
    team: Team, chunks: Sequence[State], reducer: Reducer, along: bool, carry: Callable[[State], State] | None = None
) -> tuple[list[State], list[State]]:
    """The inclusive and the exclusive scan of a thread's chunks, one for each step of `scan_layout`.

    With `along`, a vector's elements follow each other in one scan. `carry` takes the reduction of the team's
    chunks and returns that of everything before them.
    """
    combine = reducer.combine
    width = len(chunks[0][0]) if along else 1
    elements = [state for chunk in chunks for state in (zip(*chunk, strict=True) if along else [chunk])]
    length = width if team.stride == 1 and team.shuffled > 1 else len(elements)
    runs = [list(itertools.accumulate(elements[k : k + length], combine)) for k in range(0, len(elements), length)]

    offsets: list[State] = []
    warp_total = None
    for run in runs:
        before, total = warp_scan(run[-1], reducer, team.shuffled, team.stride)
        offsets.append(before if warp_total is None else combine(warp_total, before))
        warp_total = total if warp_total is None else combine(warp_total, total)
    start, team_total = team.prefix(warp_total or reducer.identity, reducer)
    if carry:
        start = combine(carry(team_total), start)

    inclusive: list[State] = []
    exclusive: list[State] = []
    for run, offset in zip(runs, offsets, strict=True):
        first = combine(start, offset)
        states = [combine(first, state) for state in run]
        inclusive += states
        exclusive += [first, *states[:-1]]

    def by_step(states: list[State]) -> list[State]:
        return [tuple(map(join, zip(*states[k : k + width], strict=True))) for k in range(0, len(states), width)]

    return by_step(inclusive), by_step(exclusive)
