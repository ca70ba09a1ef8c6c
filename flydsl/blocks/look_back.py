"""How a block learns the reduction of all the parts of a row before its own, within one launch.

Parts are numbered in digits of a fixed radix. Every part publishes its own total, and the last of each run of
`radix`, `radix`**2, ... parts publishes that run's. What precedes a part is then, for each digit, the totals of the
runs with a smaller digit. No chain of waits is longer than the number of digits, and the order of the combinations
depends on no timing, so float results repeat bit for bit.

A total travels in 64-bit words, each 32 bits of data under a flag, so that no fence is needed on any memory model.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.access import Value, both, element, join, shared_array, splat
from flydsl.blocks.reducers import Reducer, State
from flydsl.blocks.team import Team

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
    one is the one before divided by `radix` and rounded up. The radix cannot exceed the team's lanes.
    """

    def __init__(
        self, team: Team, reducer: Reducer, words: Any, part: Value, counts: Sequence[int], radix: int, width: int = 1
    ) -> None:
        self.team, self.reducer, self.words, self.part = team, reducer, words, part
        self.counts, self.radix, self.width = counts, radix, width

    def __call__(self, total: State) -> State:
        reducer, team, radix = self.reducer, self.team, self.radix
        identity = tuple(splat(value, self.width) for value in reducer.identity)
        size = len(_words(identity, self.width))
        prefix, number, ends_run, first = identity, self.part, True, 0
        for count in self.counts:
            digit = number % radix
            mine, theirs = (self.words + (n + first) * size for n in (number, number - digit + team.lane))
            fx.branch(both(ends_run, team.leads), partial(self._publish, mine, total))
            earlier = fx.branch(team.lane < digit, partial(self._await, theirs, size), lambda: identity)
            earlier = team.reduce(earlier, reducer)
            prefix, total = reducer.combine(earlier, prefix), reducer.combine(earlier, total)
            number, ends_run, first = number // radix, both(ends_run, digit == radix - 1), first + count
        return prefix

    def _publish(self, pointer: Any, total: State) -> None:
        for k, word in enumerate(_words(total, self.width)):
            fx.generic_store(pointer + k, word, **_RELAXED)

    def _await(self, pointer: Any, size: int) -> State:
        def read(_: object = None) -> list[Value]:
            return [fx.generic_load(pointer + k, **_RELAXED) for k in range(size)]

        words = fx.loop_while(lambda words: fx.min(words, fx.Uint64(_FLAG)) < _FLAG, read, read())
        return _state(words, self.reducer.identity, self.width)
