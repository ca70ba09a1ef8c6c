"""What can be said of ints and sizes without adding a guard."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from flydsl.sizes.size import Extent, Size

if TYPE_CHECKING:
    from flydsl.sizes.domain import Domain


def upper_bound(extent: Extent) -> int:
    """An upper bound. Capacities go by it, and so do heuristics."""
    return extent.bounds[1] if type(extent) is Size else extent


def lower_bound(extent: Extent) -> int:
    return extent.bounds[0] if type(extent) is Size else extent


def example(extent: Extent) -> int:
    """Its value in the call that is being compiled."""
    return extent.example if type(extent) is Size else extent


def magnitude(extent: Extent) -> int:
    """An upper bound on the absolute value."""
    return max(map(abs, extent.bounds)) if type(extent) is Size else abs(extent)


def provably_le(low: Extent, high: Extent) -> bool:
    """Whether `low <= high` is known for all sizes."""
    return lower_bound(high - low) >= 0


def same(a: Any, b: Any) -> bool:
    """Whether two extents, or two tuples of them, are equal for all sizes."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or (Size not in (type(a), type(b)) and a == b)


def gcd(*extents: Extent) -> int:
    """The greatest int that is known to divide them all."""
    return math.gcd(*[extent.multiple if type(extent) is Size else extent for extent in extents])


def common_factor(a: Extent, b: Extent) -> Extent:
    """Like `gcd`, and it may be a size. It is positive."""
    if type(a) is Size and type(b) is Size:
        factor = a.domain.apply("gcd", a, b)
        if lower_bound(factor) > 0:
            return factor
    return gcd(a, b)


def is_dynamic(*extents: Extent) -> bool:
    return Size in map(type, extents)


def at(extents: Iterable[Extent], values: Mapping[str, Extent]) -> tuple[Extent, ...]:
    return tuple([extent.at(values) if type(extent) is Size else extent for extent in extents])


def domain_of(extents: Iterable[Extent]) -> Domain | None:
    return next((extent.domain for extent in extents if type(extent) is Size), None)


def symbols_in(extents: Iterable[Extent]) -> frozenset[str]:
    return functools.reduce(frozenset.union, (x.names for x in extents if type(x) is Size), frozenset())
