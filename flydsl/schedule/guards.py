"""Guards: conditions on coordinates, each an index that must not be negative."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from flydsl.schedule.index import Index

Guards = tuple[Index, ...]


@lru_cache(maxsize=4096)
def within(coordinate: Index, start: int, stop: int) -> Guards | None:
    """Guards for start <= coordinate < stop, or None if that never holds."""
    conditions = (coordinate - start, coordinate * -1 + (stop - 1))
    if start >= stop or any(condition.bounds[1] < 0 for condition in conditions):
        return None
    return tuple(condition for condition in conditions if condition.bounds[0] < 0)


@lru_cache(maxsize=4096)
def together(first: Guards, second: Guards) -> Guards | None:
    """The tightest of both sets of guards, or None if they contradict each other."""
    if any((a + b).bounds[1] < 0 for a in first for b in second):
        return None
    tightest = {guard.terms: guard for guard in sorted(first + second, key=lambda guard: -guard.constant)}
    return tuple(sorted(tightest.values(), key=str))


def in_bounds(coordinates: Sequence[Index], shape: Sequence[int]) -> Guards | None:
    guards: Guards = ()
    for coordinate, extent in zip(coordinates, shape, strict=True):
        if (inside := within(coordinate, 0, extent)) is None:
            return None
        guards += inside
    return guards
