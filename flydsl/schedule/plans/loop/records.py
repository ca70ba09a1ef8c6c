"""The plan record of loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from flydsl.errors import ScheduleError
from flydsl.schedule.plans.records import Plan


@dataclass(frozen=True, kw_only=True)
class StateLoop(Plan):
    """A block of `threads` takes all the steps of a loop for one `tile` of its state, which stays in registers.

    `tile` has an extent for each axis of the largest part of the state. A loop without state has a block for each step,
    and its tile is one of the largest `y`. With `prefetch`, a step's inputs are loaded during the step before.
    """

    PRINTER: ClassVar[str] = "state_loop.expand"
    OPTIONAL: ClassVar[tuple[str, ...]] = ()

    threads: int | None = None
    tile: tuple[int, ...] | None = None
    prefetch: bool | None = None

    def __post_init__(self) -> None:
        is_tile = isinstance(self.tile, tuple) and all(type(n) is int and n > 0 for n in self.tile)
        expected = {
            "threads": (type(self.threads) is int and self.threads > 0, "a positive integer"),
            "tile": (is_tile, "a tuple with a positive integer for each axis"),
            "prefetch": (type(self.prefetch) is bool, "True or False"),
        }
        for name, value in self.pinned().items():
            if not expected[name][0]:
                raise ScheduleError(f"StateLoop({name}={value!r}): {name} must be {expected[name][1]}")
