"""How a block learns the reduction of all the parts of a row before its own, within one launch.

Parts are numbered in digits of a fixed radix. Every part publishes its own total, and the last of each run of
`radix`, `radix`**2, ... parts publishes that run's. What precedes a part is then, for each digit, the totals of the
runs with a smaller digit. No chain of waits is longer than the number of digits, and the order of the combinations
depends on no timing, so float results repeat bit for bit.

A total travels in 64-bit words, each 32 bits of data under a flag, so that no fence is needed on any memory model.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, element, join, shared_array, splat
from flydsl.blocks.reduce.reducers import Reducer, State, tree
from flydsl.blocks.reduce.team import Team

PATIENCE = 100  # nanoseconds between two looks at a total that is not there yet
_FLAG = 1 << 32
_RELAXED: dict[str, Any] = {"memory_order": fx.AtomicOrdering.Monotonic, "syncscope": "agent"}


@dataclass(frozen=True)
class Span:
    """`count` slots from `first` on. The count is never above `most`."""

    first: Value
    count: Value
    most: int


def take_ticket(allocator: Any, counter: Any, meanwhile: Callable[[], object] | None = None) -> Value:
    """Numbers the blocks in the order in which they start, so that a block only waits for ones that are running.

    `meanwhile()` runs after the number has been asked for, and before it is needed.
    """
    slot, leads = shared_array(allocator, fx.Uint64, 1), fx.thread_idx.x == 0
    ticket = fx.branch(leads, lambda: fx.atomic_add(counter, 1, syncscope="agent"), lambda: counter.dtype(0))
    if meanwhile:
        meanwhile()
    fx.branch(leads, lambda: slot.store(ticket))
    fx.barrier()
    return slot.load()


def _words(state: State, width: int) -> list[Value]:
    words = []
    for value in (element(values, k) for values in state for k in range(width)):
        bits = value if value.dtype is fx.Boolean else value.bitcast(_unsigned(value.dtype))
        words += [bits.to(fx.Uint64) >> shift & (_FLAG - 1) | _FLAG for shift in range(0, value.dtype.width, 32)]
    return words


def _state(words: Sequence[Value], like: State, width: int) -> State:
    pieces = iter(words)

    def one(dtype: Any) -> Value:
        bits = next(pieces) & (_FLAG - 1)
        if dtype.width > 32:
            bits = bits | next(pieces) << 32
        return bits != 0 if dtype is fx.Boolean else bits.to(_unsigned(dtype)).bitcast(dtype)

    return tuple(join([one(value.dtype) for _ in range(width)]) for value in like)


def _unsigned(dtype: Any) -> Any:
    return getattr(fx, f"Uint{dtype.width}")


class LookBack:
    """For part `part` of `parts`. `words` points at the zeroed memory of this team's row, or `width` rows.

    That memory has `counts[d]` totals for digit d, end to end. `counts[0]` is the number of parts, and each later
    one is the one before divided by `radix` and rounded up.
    """

    def __init__(
        self, team: Team, reducer: Reducer, words: Any, part: Value, counts: Sequence[int], radix: int, width: int = 1
    ) -> None:
        self.team, self.reducer, self.words, self.part = team, reducer, words, part
        self.counts, self.radix, self.width = counts, radix, width

    def __call__(self, total: State) -> State:
        self.publish(total)
        return self.before()

    def _earlier(self, part: Value) -> list[Span]:
        """For each digit, the earlier runs that share the part's higher digits."""
        radix, firsts = self.radix, [0, *itertools.accumulate(self.counts)]
        numbers = [part // radix**digit for digit in range(len(self.counts))]
        return [Span(first + n - n % radix, n % radix, radix - 1) for first, n in zip(firsts, numbers, strict=False)]

    def publish(self, total: State) -> None:
        """Gives the part's total to the later parts."""
        radix, team, spans = self.radix, self.team, self._earlier(self.part)

        def publish(digit: int, total: State) -> None:
            fx.branch(team.leads, partial(self._publish, spans[digit].first + spans[digit].count, total))
            if digit + 1 < len(spans):
                fx.branch(
                    spans[digit].count == radix - 1,
                    lambda: publish(digit + 1, self.reducer.combine(self._gather(spans[digit : digit + 1]), total)),
                )

        publish(0, total)

    def before(self) -> State:
        """Waits for the reduction of all the earlier parts."""
        radix = self.radix
        if len(self.counts) == 1 or self.team.stride > 1:
            return self._gather(self._earlier(self.part)[::-1])
        # The last run's total is two exchanges away, so its parts' own totals are read instead.
        start = (fx.max(self.part // radix, 1) - 1) * radix
        return self._gather([*self._earlier(start)[:0:-1], Span(start, self.part - start, 2 * radix - 1)])

    def _publish(self, slot: Value, total: State) -> None:
        words = _words(total, self.width)
        for k, word in enumerate(words):
            fx.generic_store(self.words + (slot * len(words) + k), word, **_RELAXED)

    def _gather(self, spans: Sequence[Span]) -> State:
        """Waits for the totals in the spans, all at once, and reduces them in order."""
        identity = tuple(splat(value, self.width) for value in self.reducer.identity)
        absent = _words(identity, self.width)
        edges = [0, *itertools.accumulate(span.most for span in spans)]
        each = -(-edges[-1] // self.team.lanes)
        wanted = []
        for k in range(each):
            number = self.team.lane * each + k
            slot, needed = spans[0].first + number, number < spans[0].count
            for span, edge in zip(spans[1:], edges[1:], strict=False):
                slot = fx.where(number >= edge, span.first + number - edge, slot)
                needed = fx.where(number >= edge, number < span.count + edge, needed)
            wanted.append((self.words + slot * len(absent), needed))

        def fetch(pointer: Any) -> list[Value]:
            return [fx.generic_load(pointer + k, **_RELAXED) for k in range(len(absent))]

        def read() -> list[list[Value]]:
            return [fx.branch(needed, partial(fetch, pointer), lambda: absent) for pointer, needed in wanted]

        def again(_: object) -> list[list[Value]]:
            fx.sleep(PATIENCE)
            return read()

        slots = fx.loop_while(lambda slots: (reduce(and_, itertools.chain(*slots)) & _FLAG) == 0, again, read())
        states = [_state(words, identity, self.width) for words in slots]
        return self.team.reduce(tree(states, self.reducer.combine), self.reducer)
