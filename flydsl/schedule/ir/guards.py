"""Guards: conditions on coordinates, each an index that must not be negative."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from flydsl.schedule.ir.index import Division, Index
from flydsl.sizes import provably_le, upper_bound

Guards = tuple[Index, ...]


@lru_cache(maxsize=4096)
def within(coordinate: Index, start: int, stop: int) -> Guards | None:
    """Guards for start <= coordinate < stop, or None if that never holds."""
    conditions = (coordinate - start, coordinate * -1 + (stop - 1))
    if provably_le(stop, start) or any(condition.most < 0 for condition in conditions):
        return None
    return tuple(condition for condition in conditions if condition.least < 0)


@lru_cache(maxsize=4096)
def together(first: Guards, second: Guards) -> Guards | None:
    """The tightest of both sets of guards, or None if they contradict each other."""
    if any((a + b).most < 0 for a in first for b in second):
        return None
    kept: list[Index] = []
    for guard in sorted(first + second, key=lambda guard: upper_bound(guard.constant)):
        if not any(other.terms == guard.terms and provably_le(other.constant, guard.constant) for other in kept):
            kept.append(guard)
    return tuple(sorted(kept, key=str))


def undivided(guard: Index) -> Index:
    """A guard on one quotient as the same guard on its dividend, which shows where along a vector it can flip."""
    if len(guard.terms) != 1 or not isinstance(atom := guard.terms[0][0], Division) or guard.terms[0][1] not in (1, -1):
        return guard
    sign, inner = guard.terms[0][1], atom.operand.terms[0][0]
    if not atom.remainder:
        dividend, divisor = atom.operand, atom.divisor
    elif isinstance(inner, Division) and not inner.remainder and atom.operand == Index(((inner, 1),)):
        dividend, divisor = inner.operand % (inner.divisor * atom.divisor), inner.divisor
    else:
        return guard
    return dividend * sign + (guard.constant * divisor + (divisor - 1 if sign < 0 else 0))


def in_bounds(coordinates: Sequence[Index], shape: Sequence[int]) -> Guards | None:
    guards: Guards = ()
    for coordinate, extent in zip(coordinates, shape, strict=True):
        if (inside := within(coordinate, 0, extent)) is None:
            return None
        guards += inside
    return guards
