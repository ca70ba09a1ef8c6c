"""Several kernels, each of which depends on those before it, as the phases of one.

The blocks of all phases are numbered in one sequence, and a running block takes the next number whenever it is free.
It then waits only for lower numbers, each of which a running block has taken already. So the kernel ends however few
of its blocks are resident, and needs no cooperative launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.loops.dispatch import dispatch
from flydsl.blocks.memory.access import Value, shared_array

FINISHED = 16  # where the second counter lies: in another line of the cache, since waiting blocks keep reading it
PATIENCE = 50  # nanoseconds between two looks at it
_AGENT: dict[str, Any] = {"syncscope": "agent"}


def run_phases(counters: Any, phases: Sequence[Callable[[], None]], counts: Sequence[Any]) -> None:
    """Phase k has `counts[k]` blocks, and calls `fx.wait_for_dependencies` in all threads before it needs the others.

    `counters` points at `2 * FINISHED` zeroed 64-bit integers.
    """
    slot, leads = shared_array(fx.SharedAllocator(), fx.Int64, 1), fx.thread_idx.x == 0
    *starts, total = (fx.Int64(count) for count in itertools.accumulate(counts, initial=0))
    lengths: list[Any] = [fx.Int64(count) for count in counts]

    def take_number() -> Value:
        fx.branch(leads, lambda: slot.store(fx.atomic_add(counters, 1, **_AGENT)))
        fx.barrier()
        return slot.load()

    def finished() -> Value:
        return fx.generic_load(counters + FINISHED, memory_order=fx.AtomicOrdering.Acquire, **_AGENT)

    def look_again(_: Value) -> Value:
        fx.sleep(PATIENCE)
        return finished()

    def wait(start: Value) -> None:
        # No block of a later phase ends before all of the earlier ones have, so one count serves every phase.
        def poll() -> None:
            fx.loop_while(lambda count: count < start, look_again, finished())

        fx.branch(leads, poll)
        fx.barrier()

    def run(body: Callable[[], None], start: Value, block: Value) -> None:
        with fx.phase(block, partial(wait, start)):
            body()

    def report() -> None:
        fx.atomic_add(counters + FINISHED, 1, ordering=fx.AtomicOrdering.Release, **_AGENT)

    def turn(number: Value) -> Value:
        dispatch(number, [partial(run, *each) for each in zip(phases, starts, strict=True)], lengths)
        fx.barrier()
        fx.branch(leads, report)
        return take_number()

    fx.loop_while(lambda number: number < total, turn, take_number())
