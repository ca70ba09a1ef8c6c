"""Scans: inside a vector, among the lanes of a warp, and over a team's whole row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, choose, join, load, shared_array, splat, store
from flydsl.blocks.reduce.look_back import LookBack
from flydsl.blocks.reduce.reducers import Reducer, State, fold, tree
from flydsl.blocks.reduce.team import Team, warp_reduce
from flydsl.errors import ArgumentError


def warp_scan(state: State, reducer: Reducer, lanes: int, stride: int = 1) -> tuple[State, State]:
    """Among `lanes` threads, `stride` apart in one warp: the reduction of the states before each, and of them all."""
    if lanes == 1:
        return reducer.identity, state
    span = lanes * stride
    place = fx.Uint32(fx.lane_id()) % span

    def from_below(values: State, distance: int) -> State:
        return tuple(fx.shuffle_up(value, distance, span) for value in values)

    for distance in (stride << k for k in range(lanes.bit_length() - 1)):
        state = choose(place >= distance, reducer.combine(from_below(state, distance), state), state)
    last = fx.Int32(place % stride + (span - stride))
    before = choose(place >= stride, from_below(state, stride), reducer.identity)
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
    team: Team,
    chunks: Iterable[State],
    reducer: Reducer,
    along: bool,
    exclusive: Sequence[bool],
    carry: Callable[[State], State] | None = None,
    parked: int = 0,
    places: Sequence[Sequence[Any]] = (),
) -> list[Callable[[], State]]:
    """Scans a thread's chunks, one for each step of `scan_layout`. Returns a function for each, that gives its result.

    With `along`, a vector's elements follow each other in one scan. `exclusive` has a flag for each place in a state.
    `carry` takes the reduction of the team's chunks and returns that of everything before them. While it waits, the
    first `parked` chunks stay in shared memory, so that a block can hold more than its registers. `places` is their
    `parking`, if the caller has made it.
    """
    combine, striped = reducer.combine, team.stride == 1
    hold = _Holder(team, reducer, parked, places)
    held, so_far = _scan_in_warp(team, chunks, reducer, along, exclusive, hold)
    before, warp_total = warp_scan(so_far, reducer, 1 if striped else team.shuffled, team.stride)
    start, team_total = team.prefix(warp_total, reducer)
    if not striped:
        start = combine(start, before)
    if carry:
        start = combine(carry(team_total), start)
    return [partial(lambda local: combine(start, local()), local) for local in held]


def team_scan_total_first(
    team: Team,
    chunks: Iterable[State],
    reducer: Reducer,
    along: bool,
    exclusive: Sequence[bool],
    carry: LookBack,
    parked: int = 0,
    places: Sequence[Sequence[Any]] = (),
) -> list[Callable[[], State]]:
    """As `team_scan`, for a reducer that commutes and a team that is not interleaved.

    A total is quicker to make than a scan. The team publishes its own first, and scans while the others' arrive.
    """
    if not reducer.commutative or team.stride > 1:
        raise ArgumentError("total_first needs a reducer that commutes, and a team that is not interleaved")
    hold, terms = _Holder(team, reducer, parked, places), []

    def totals() -> Iterator[State]:
        for number, chunk in enumerate(chunks):
            terms.append(hold(number, chunk))
            yield fold(chunk, reducer.combine) if along else chunk

    start, team_total = team.prefix(_run_total(totals(), reducer, team.shuffled), reducer)
    carry.publish(team_total)
    held, _ = _scan_in_warp(team, (chunk() for chunk in terms), reducer, along, exclusive, hold)
    start = reducer.combine(carry.before(), start)
    return [partial(lambda local: reducer.combine(start, local()), local) for local in held]


def _run_total(steps: Iterable[State], reducer: Reducer, lanes: int) -> State:
    """The reduction of a warp's run, from each lane's state at each step, in little more than a shuffle a step.

    Only neighbouring stretches are combined, as in a scan: every 32nd factor alone could overflow where no prefix does.
    A state of `span` steps is spread over that many lanes: each has one step, reduced over those lanes.
    """
    pending: list[tuple[int, State]] = []

    def finished(span: int, state: State) -> State:
        return warp_reduce(warp_reduce(state, reducer, lanes // span, span), reducer, span)

    for state in steps:
        span = 1
        while pending and pending[-1][0] == span < lanes:
            earlier, takes_later = pending.pop()[1], (fx.lane_id() & span) != 0
            given = choose(takes_later, earlier, state)
            taken = tuple(fx.shuffle_xor(value, span, fx.num_warp_threads()) for value in given)
            span, state = 2 * span, reducer.combine(choose(takes_later, state, earlier), taken)
        pending.append((span, state))
    return tree([finished(*each) for each in pending], reducer.combine)


def _scan_in_warp(
    team: Team, chunks: Iterable[State], reducer: Reducer, along: bool, exclusive: Sequence[bool], hold: _Holder
) -> tuple[list[Callable[[], State]], State]:
    """The scan of the warp's run, and its total. In an interleaved team, those of the thread's run."""
    combine, lanes = reducer.combine, team.shuffled if team.stride == 1 else 1
    so_far, held = reducer.identity, []
    for number, chunk in enumerate(chunks):
        run = list(itertools.accumulate(zip(*chunk, strict=True) if along else [chunk], combine))
        before, total = warp_scan(run[-1], reducer, lanes)
        states = [combine(so_far, before) if lanes > 1 else so_far]
        states += [combine(states[0], state) for state in run]
        so_far = combine(so_far, total)
        columns = zip(zip(*states, strict=True), exclusive, chunk, strict=True)
        local = tuple(splat(join(c[:-1] if flag else c[1:]), _width(like)) for c, flag, like in columns)
        held.append(hold(number, local))
    return held, so_far


@dataclass
class _Holder:
    """Keeps a state for each step, the first `parked` of them in shared memory."""

    team: Team
    reducer: Reducer
    parked: int
    places: Sequence[Sequence[Any]]

    def __call__(self, number: int, state: State) -> Callable[[], State]:
        if number >= self.parked:
            return lambda: state
        whole = Live(_width(state[0]))
        self.places = self.places or parking(self.team, self.reducer, whole.width, self.parked)
        for pointer, value in zip(self.places[number], state, strict=True):
            store(pointer, 0, value, whole)
        return lambda: tuple(load(pointer, 0, whole) for pointer in self.places[number])


def _width(value: Value) -> int:
    return len(value) if isinstance(value, fx.Vector) else 1


def parking(team: Team, reducer: Reducer, width: int, count: int) -> list[list[Any]]:
    """This thread's shared memory for `count` states of vectors. No other thread uses it, so it needs no barrier."""
    size, offset = team.rows * team.lanes * width, fx.Uint32(fx.thread_idx.x) * width
    arrays = [shared_array(team.allocator, value.dtype, count * size) + offset for value in reducer.identity]
    return [[array + number * size for array in arrays] for number in range(count)]
