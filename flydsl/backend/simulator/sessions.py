"""Options for the launches inside a `with` block, and the counts that they leave."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from flydsl.backend.simulator.counters import Counters, LineCounts
from flydsl.errors import ArgumentError, Location


@dataclasses.dataclass(frozen=True)
class Session:
    sanitize: bool | None = None
    random: np.random.Generator | None = None
    resident_blocks: int | None = None
    counters: Counters | None = None
    memory: tuple[Any, ...] = ()  # arrays that kernels reach by address

    @property
    def lines(self) -> dict[Location | None, LineCounts]:
        """The counts of every source line that has touched shared or global memory."""
        return dict(self.counters.lines) if self.counters else {}

    @property
    def total(self) -> LineCounts:
        return LineCounts(*map(sum, zip(*map(dataclasses.astuple, self.lines.values()), strict=True)))

    def report(self) -> str:
        """The counts as a table."""
        rows = [["line", *(field.name.replace("_", " ") for field in dataclasses.fields(LineCounts))]]
        for line, counts in sorted(self.lines.items(), key=lambda item: item[0] or ()):
            rows.append([str(line or "unknown"), *map(str, dataclasses.astuple(counts))])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


_current: ContextVar[Session | None] = ContextVar("session", default=None)


def current_session() -> Session:
    return _current.get() or Session()


@contextlib.contextmanager
def session(
    *,
    sanitize: bool | None = None,
    seed: int | None = None,
    resident_blocks: int | None = None,
    count: bool = True,
    memory: Iterable[Any] = (),
) -> Iterator[Session]:
    """Steers the simulated launches inside it, and counts their bank conflicts and uncoalesced accesses.

    `sanitize` overrides the default. With a `seed`, blocks start in a shuffled order. `resident_blocks` limits how many
    blocks run at once, which is otherwise what the target's usual card would hold. `memory` lists arrays that are
    no arguments, but that a jit function's kernels reach through their addresses.
    """
    for name, value, least in ("seed", seed, 0), ("resident_blocks", resident_blocks, 1):
        if value is not None and (not isinstance(value, int | np.integer) or value < least):
            raise ArgumentError(f"{name}: {value!r} is not an integer of at least {least}")
    random = None if seed is None else np.random.default_rng(seed)
    state = Session(sanitize, random, resident_blocks, Counters() if count else None, tuple(memory))
    token = _current.set(state)
    try:
        yield state
    finally:
        _current.reset(token)


def sanitize_default(hand_written: bool) -> bool:
    """FLYDSL_SANITIZE decides if it is set. Otherwise only hand-written kernels are checked."""
    setting = os.environ.get("FLYDSL_SANITIZE", "")
    if setting not in ("", "0", "1"):
        raise ArgumentError(f"FLYDSL_SANITIZE: {setting!r} is neither 0 nor 1")
    return setting == "1" if setting else hand_written
