"""How a block learns the reduction of all the parts of a row before its own, within one launch.

Parts are numbered in digits of a fixed radix. Every part publishes its own total, and the last of each run of
`radix`, `radix`**2, ... parts publishes that run's. What precedes a part is then, for each digit, the totals of the
runs with a smaller digit. No chain of waits is longer than the number of digits, and the order of the combinations
depends on no timing, so float results repeat bit for bit.

A total travels in 64-bit words, each 32 bits of data under a flag, so that no fence is needed on any memory model.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.access import Value, element, join, shared_array, splat
from flydsl.blocks.reducers import Reducer, State, tree
from flydsl.blocks.team import Team

PATIENCE = 200  # nanoseconds between two looks at a total that is not there yet
_FLAG = 1 << 32
_RELAXED: dict[str, Any] = {"memory_order": fx.AtomicOrdering.Monotonic, "syncscope": "agent"}


def take_ticket(allocator: Any, counter: Any) -> Value:
    """Numbers the blocks in the order in which they start, so that a block only waits for ones that are running."""
    slot = shared_array(allocator, fx.Uint64, 1)
    fx.branch(fx.thread_idx.x == 0, lambda: slot.store(fx.atomic_add(counter, 1, syncscope="agent")))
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
        radix, team = self.radix, self.team
        firsts = [0, *itertools.accumulate(self.counts)]
        numbers = [self.part // radix**digit for digit in range(len(self.counts))]
        # For each digit, the slots of the earlier runs that share this part's higher digits.
        spans = [(first + n - n % radix, n % radix) for first, n in zip(firsts, numbers, strict=False)]

        def publish(digit: int, total: State) -> None:
            fx.branch(team.leads, partial(self._publish, firsts[digit] + numbers[digit], total))
            if digit + 1 < len(spans):
                fx.branch(
                    spans[digit][1] == radix - 1,
                    lambda: publish(digit + 1, self.reducer.combine(self._gather(spans[digit : digit + 1]), total)),
                )

        publish(0, total)
        return self._gather(spans[::-1])

    def _publish(self, slot: Value, total: State) -> None:
        words = _words(total, self.width)
        for k, word in enumerate(words):
            fx.generic_store(self.words + (slot * len(words) + k), word, **_RELAXED)

    def _gather(self, spans: Sequence[tuple[Value, Value]]) -> State:
        """Waits for the totals in some (first slot, count) spans, all at once, and reduces them in order."""
        identity = tuple(splat(value, self.width) for value in self.reducer.identity)
        absent = _words(identity, self.width)
        each = -(-len(spans) * (self.radix - 1) // self.team.lanes)
        wanted = []
        for k in range(each):
            span, within = divmod(self.team.lane * each + k, self.radix - 1)
            first, count = spans[0][0], spans[0][1] * 0
            for number, (other_first, other_count) in enumerate(spans):
                first, count = (
                    fx.where(span == number, other_first, first),
                    fx.where(span == number, other_count, count),
                )
            wanted.append((self.words + (first + within) * len(absent), within < count))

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
