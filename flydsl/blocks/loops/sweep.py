"""A thread's walk along one axis: a vector at each step, with several loads in flight and the ragged ends masked."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, counting, load, shared_array, splat, store
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.reduce.reducers import Reducer, State
from flydsl.blocks.reduce.scan import parking, team_scan, team_scan_total_first
from flydsl.blocks.reduce.team import Team


@dataclass(frozen=True)
class Step:
    """`col` counts vectors along the axis. `inside` masks the axis's ends, and `live` also a missing row."""

    number: Value
    col: Value
    inside: Live
    live: Live


Source = Callable[[Step], Value]
Body = Callable[..., Any]
Visit = Callable[[list[Step], State], State]


def prefetch(pointer: Any, offset: Value, live: Live, *, align: int | None = None) -> None:
    """Asks for what `load` would read, if that is one whole vector."""
    if not isinstance(offset, fx.Vector):
        fx.branch(live.whole, lambda: fx.prefetch(pointer + offset))


@dataclass(frozen=True)
class Deferred:
    """The arguments of a `load` that has not been made. `Sweep.keep_shared` and `scan` take it for a value."""

    pointer: Any
    offset: Value
    live: Live
    align: int | None = None

    @property
    def is_direct(self) -> bool:
        """Whether the target can copy the whole vector into shared memory, without a register or a wait."""
        if isinstance(self.offset, fx.Vector) or self.live.whole is False or self.align:
            return False
        return fx.current_target().vendor == "nvidia" and self.pointer.dtype.width >= 8 and self._bits >= 32

    @property
    def _bits(self) -> int:
        return min(self.live.width * self.pointer.dtype.width, 128)

    def start(self, destination: Any) -> None:
        """Starts that copy, in the threads whose vector is whole."""
        dtype = self.pointer.dtype
        piece = self._bits // dtype.width
        layout = fx.make_layout((piece, self.live.width // piece), (1, piece))
        views = fx.make_view(self.pointer + self.offset, layout), fx.make_view(destination, layout)
        fx.branch(self.live.whole, lambda: fx.copy(fx.make_copy_atom(fx.nvvm.CpAsync(self._bits), dtype), *views))

    def finish(self, destination: Any) -> None:
        """Moves the other threads' vectors, with zeros for what they lack."""
        live = self.live

        def move() -> None:
            rest = replace(live, whole=False)
            store(destination, 0, load(self.pointer, self.offset, rest), Live(live.width))

        if live.whole is not True:
            fx.branch(~live.whole, move)

    def load(self) -> Value:
        return load(self.pointer, self.offset, self.live, align=self.align)


def _source(values: Sequence[Value]) -> Source:
    return lambda step: values[step.number]


class Sweep:
    """Visits `length` elements. `layout` maps (thread, step) to a vector's number, and `thread` is this thread's.

    `row` says which of the thread's rows exist. If it has a width, vectors hold rows, and each step is one column.
    Otherwise a vector holds `width` columns, and the row begins `shift` elements into its first vector.
    With `head_last` that vector is the last to be visited, so the early steps need no masks; a run-time length then
    needs `whole`.
    `unroll` steps make one turn of a run-time loop; with None all steps are unrolled, and the loads of `batch`
    steps, by default all, are issued together. For a run-time length the layout has the steps of the longest.
    If its stride is a run-time number too, `whole` counts the first steps in which no thread passes the end.
    """

    def __init__(
        self,
        length: int | Extent,
        layout: Any,
        thread: Any,
        *,
        width: int = 1,
        unroll: int | None = None,
        batch: int | None = None,
        row: Live | None = None,
        shift: Value = None,
        head_last: bool = False,
        whole: int | None = None,
        index: Any = fx.Uint32,
    ) -> None:
        self.length, self.width, self.shift, self.index = Extent.of(length), width, shift, index
        self.row = row or Live()
        self._is_ragged = width > 1 and (shift is not None or self.length.is_ragged(width))
        self.steps = int(fx.size(layout[1]))
        self.stride = int(layout[1].stride) if whole is None else index(fx.get_scalar(layout[1].stride))
        self.unroll = unroll or self.steps
        self.batch = unroll or batch or self.steps
        self.first = index(fx.get_scalar(fx.crd2idx(thread, layout[0])))
        # In steps `_whole` every thread has a whole vector, and they need no masks.
        self._spread = int(fx.cosize(layout[0]))
        self._head = None  # the number that stands for vector 0
        if head_last:
            self._head = int(fx.cosize(layout)) if whole is None else self.steps * self.stride
        if whole is None:
            beyond = self.length.least // width - self._spread - head_last
            whole = 0 if beyond < 0 else min(self.steps, beyond // max(self.stride, 1) + 1)
        self._whole = range(0 if shift is None or head_last else min(1, whole), whole)

    def step(self, number: Value, whole: bool | None = None) -> Step:
        col = self.first + number * self.stride
        if self._head is not None:
            col += 1
        if number in self._whole if whole is None else whole:
            inside = Live(self.width)
        elif self._is_ragged and self._head is None and isinstance(ahead := number * self.stride, int) and ahead:
            inside = self._before_the_end(ahead * self.width)
        else:
            if self._head is not None:
                col = fx.where(col == self._head, self.index(0), col)
            inside = Live.of(col, self.width, self.length, self.shift)
        live = self.row.where(inside.some) if self.row.width > 1 else inside.where(self.row.some)
        return Step(number, col, inside, live)

    def _before_the_end(self, distance: int) -> Live:
        """The mask of a later step. All such steps compare one register with constants, and so hold no others."""
        signed = fx.Int64 if self.index.width > 32 or self.length.most + distance >= 1 << 31 else fx.Int32
        room = (
            self.length.to(signed) + signed(0 if self.shift is None else self.shift) - signed(self.first) * self.width
        )
        each = counting(self.width, signed) + distance < room
        return Live(self.width, room > distance, room >= distance + self.width, each)

    def keep(self, *sources: Source) -> list[Source]:
        """Loads the whole row now, and returns sources that take it from registers. Needs `unroll=None`."""
        return self.kept(self.fetch(*sources))

    def fetch(self, *sources: Source) -> list[State]:
        """Loads the whole row now, and returns each source's values, which a loop can carry to its next turn."""
        steps = [self.step(number) for number in range(self.steps)]
        return list(zip(*([source(step) for source in sources] for step in steps), strict=True))

    @staticmethod
    def kept(fetched: Sequence[State]) -> list[Source]:
        """Sources for what `fetch` returned."""
        return list(map(_source, fetched))

    def keep_shared(self, allocator: Any, dtypes: Sequence[Any], *sources: Source) -> list[Source]:
        """Like `keep`, in shared memory. A thread reads only what it wrote, so no barrier is needed."""
        threads, whole = fx.known_block_size()[0], Live(self.width * self.row.width)
        arrays = [shared_array(allocator, dtype, self.steps * threads * whole.width) for dtype in dtypes]

        def offset(step: Step) -> Value:
            return (fx.Uint32(step.number) * threads + fx.Uint32(fx.thread_idx.x)) * whole.width

        def loaded(source: Source, step: Step) -> Value:
            value = source(step)
            return value.load() if isinstance(value, Deferred) and not value.is_direct else value

        copied = set()

        def stash(step: Step, *values: Value) -> None:
            for k, value in enumerate(values):
                if isinstance(value, Deferred):
                    value.start(arrays[k] + offset(step))
                    copied.add(k)
                else:
                    store(arrays[k], offset(step), value, whole)

        def finish(step: Step) -> None:
            for k in sorted(copied):
                sources[k](step).finish(arrays[k] + offset(step))

        self.run(stash, [functools.partial(loaded, source) for source in sources])
        if copied:
            fx.nvvm.cp_async_commit()
            self.run(finish, [])  # these loads make their thread wait, so they come last
            fx.nvvm.cp_async_wait()
        return [lambda step, array=array: load(array, offset(step), whole) for array in arrays]  # type: ignore[misc]

    def run(self, body: Body, sources: Sequence[Source]) -> None:
        """Calls `body(step, *values)` at each step, with a value from each source."""

        def visit(steps: list[Step], state: State) -> State:
            self._apply(body, sources, steps)
            return state

        self._walk(visit, ())

    def reduce(self, body: Body, sources: Sequence[Source], reducer: Reducer) -> State:
        """Like `run`, and returns this thread's reduction of the tuples that `body` gives."""

        def visit(steps: list[Step], state: State) -> State:
            return reducer.absorb(state, self._terms(body, sources, steps, reducer), along=self.width > 1)

        return self._walk(visit, tuple(splat(value, self.row.width) for value in reducer.identity))

    def scan(
        self,
        body: Body,
        sources: Sequence[Source],
        reducer: Reducer,
        team: Team,
        exclusive: Sequence[bool],
        carry: Callable[[State], State] | None = None,
        parked: int = 0,
        total_first: bool = False,
    ) -> list[Source]:
        """Scans the tuples that `body` gives, and returns a source for each place in them. Needs `scan_layout`.

        The results of the first `parked` steps wait for `carry` in shared memory. Sources may then be `Deferred`.
        With `total_first`, `carry` is a `LookBack`, and gets the team's total before the scan is made.
        """
        width = self.width * self.row.width
        places = parking(team, reducer, width, parked) if parked else []
        sources = self._copied_ahead(sources, places) if parked else sources
        batches = (self._terms(body, sources, steps, reducer) for steps in self._batches(0, self.steps))
        chunks = itertools.chain.from_iterable(batches)
        scan: Callable[..., list[Callable[[], State]]] = team_scan_total_first if total_first else team_scan
        results = scan(team, chunks, reducer, self.width > 1, exclusive, carry, parked, places)
        results = list(map(functools.cache, results))
        if parked and self._is_ragged:
            # A shuffle hides that it is the same number, or every step's masks and addresses would stay in registers.
            self.first = fx.shuffle_idx(self.first, fx.lane_id(), fx.num_warp_threads())
        return [lambda step, k=k: splat(results[step.number]()[k], width) for k in range(len(exclusive))]  # type: ignore[misc]

    def _copied_ahead(self, sources: Sequence[Source], places: Sequence[Sequence[Any]]) -> list[Source]:
        """Copies vectors straight to the `places` that their results will take, so that all are in flight at once."""
        steps, whole = [self.step(number) for number in range(self.steps)], Live(self.width * self.row.width)
        known: dict[tuple[int, int], Value] = {(k, 0): source(steps[0]) for k, source in enumerate(sources)}
        free, copies = dict(enumerate(places[0])), {}
        for k, source in enumerate(sources):
            if not (isinstance(first := known[k, 0], Deferred) and first.is_direct):
                continue
            dtype = first.pointer.dtype
            if (room := next((r for r, at in free.items() if at.dtype.width >= dtype.width), None)) is not None:
                del free[room]
                for step, place in zip(steps, places, strict=False):
                    copies[k, step.number] = deferred, destination = source(step), fx.recast_iter(dtype, place[room])
                    deferred.start(destination)
                known |= {(k, step.number): source(step).load() for step in steps[len(places) :]}
        if copies:
            fx.nvvm.cp_async_commit()
            for deferred, destination in copies.values():
                deferred.finish(destination)
            fx.nvvm.cp_async_wait()

        def value(k: int, step: Step) -> Value:
            if (k, step.number) in copies:
                return load(copies[k, step.number][1], 0, whole)
            found = known[k, step.number] if (k, step.number) in known else sources[k](step)
            return found.load() if isinstance(found, Deferred) else found

        return [functools.partial(value, k) for k in range(len(sources))]

    def _terms(self, body: Body, sources: Sequence[Source], steps: list[Step], reducer: Reducer) -> list[State]:
        """What `body` gives, with the identity past the row's ends."""
        width = self.width * self.row.width
        return [
            tuple(step.inside.select(splat(v, width), i) for v, i in zip(values, reducer.identity, strict=True))
            for step, values in zip(steps, self._apply(body, sources, steps), strict=True)
        ]

    def start(self, reducer: Reducer) -> list[State]:
        """Empty states for `accumulate`."""
        return [tuple(splat(value, self.width) for value in reducer.identity) for _ in range(self.steps)]

    def accumulate(
        self, body: Body, sources: Sequence[Source], reducer: Reducer, states: Sequence[State]
    ) -> list[State]:
        """Adds this row to `states`, which hold a reduction down each of the thread's columns."""
        results = self._apply(body, sources, [self.step(number) for number in range(self.steps)])
        return [
            reducer.combine(state, tuple(self.row.select(v, i) for v, i in zip(values, reducer.identity, strict=True)))
            for state, values in zip(states, results, strict=True)
        ]

    @staticmethod
    def _apply(body: Body, sources: Sequence[Source], steps: list[Step]) -> list[Any]:
        loaded = [[source(step) for source in sources] for step in steps]
        return [body(step, *values) for step, values in zip(steps, loaded, strict=True)]

    def _walk(self, visit: Visit, state: State) -> State:
        """Runs long stretches as loops, the unmasked one apart from the masked, and the steps between unrolled."""
        if not self.length.is_static and self.steps > 2 * self.unroll:
            return self._walk_to_the_end(visit, state)
        done = 0
        for start, stop, whole in ((self._whole.start, self._whole.stop, True), (self._whole.stop, self.steps, False)):
            turns = (stop - start) // self.unroll
            if turns < 2:
                continue
            state = self._unrolled(visit, state, done, start)
            done = start + turns * self.unroll
            state = self._loop(visit, state, start, done, whole)
        return self._unrolled(visit, state, done, self.steps)

    def _walk_to_the_end(self, visit: Visit, state: State) -> State:
        """The same for a run-time length, which says where each loop ends."""
        start, index, stride = int(self.shift is not None), self.index, max(self.stride, 1)
        last = start + (self.steps - start) // self.unroll * self.unroll
        filled = index(self.length.value) // self.width
        whole = (fx.max(filled + stride, index(self._spread)) - self._spread) // stride
        middle = fx.min((fx.max(whole, index(start)) - start) // self.unroll * self.unroll + start, index(last))
        needed = (filled + start + stride) // stride
        state = self._unrolled(visit, state, 0, start)
        state = self._loop(visit, state, index(start), middle, whole=True)
        state = self._loop(visit, state, middle, fx.min(needed, index(last)), whole=False)
        return self._unrolled(visit, state, last, self.steps)

    def _loop(self, visit: Visit, state: State, start: Value, stop: Value, whole: bool) -> State:
        def turn(first: Value, state: State) -> State:
            return visit([self.step(self.index(first) + k, whole) for k in range(self.unroll)], state)

        return tuple(fx.loop(start, stop, self.unroll, turn, state, unroll=1))

    def _unrolled(self, visit: Visit, state: State, start: int, stop: int) -> State:
        for steps in self._batches(start, stop):
            state = visit(steps, state)
        return state

    def _batches(self, start: int, stop: int) -> Iterator[list[Step]]:
        for first in range(start, stop, self.batch):
            yield [self.step(number) for number in range(first, min(first + self.batch, stop))]
