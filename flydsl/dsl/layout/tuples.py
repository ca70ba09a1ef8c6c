"""Pure functions over nested Python tuples of leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

from flydsl.dsl.layout import leaves
from flydsl.dsl.layout.leaves import Leaf, show
from flydsl.errors import ArgumentError, BoundsError

Nested = Any


def modes(value: Nested) -> tuple[Nested, ...]:
    """The top-level entries; a leaf is its own single mode."""
    return value if isinstance(value, tuple) else (value,)


def flatten(value: Nested) -> tuple[Leaf, ...]:
    if not isinstance(value, tuple):
        return (value,)
    return tuple(leaf for mode in value for leaf in flatten(mode))


def unflatten(flat: Iterable[Nested], like: Nested) -> Nested:
    remaining: Iterator[Nested] = iter(flat)
    return map_leaves(lambda _: next(remaining), like)


def map_leaves(function: Callable[[Leaf], Nested], value: Nested) -> Nested:
    return tuple(map_leaves(function, mode) for mode in value) if isinstance(value, tuple) else function(value)


def zip_leaves(function: Callable[[Leaf, Leaf], Leaf], a: Nested, b: Nested) -> Nested:
    """Combines leaf by leaf. A leaf that faces a tuple is combined with each of its leaves."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        if len(a) != len(b):
            raise ArgumentError(f"lhs {show(a)} has rank {len(a)}, but rhs {show(b)} has rank {len(b)}")
        return tuple(zip_leaves(function, x, y) for x, y in zip(a, b, strict=True))
    if isinstance(a, tuple):
        return map_leaves(lambda leaf: function(leaf, b), a)
    return map_leaves(lambda leaf: function(a, leaf), b)


def unwrap(items: Iterable[Nested]) -> Nested:
    """A tuple of the items, or the item itself if there is just one."""
    collected = tuple(items)
    return collected[0] if len(collected) == 1 else collected


def depth(value: Nested) -> int:
    return 1 + max(map(depth, value), default=0) if isinstance(value, tuple) else 0


def product(value: Nested) -> Leaf:
    if not isinstance(value, tuple):
        return value
    return reduce(leaves.mul, flatten(value), 1)


def is_static(value: Nested) -> bool:
    return all(map(is_static, value)) if isinstance(value, tuple) else leaves.is_static(value)


def has_none(value: Nested) -> bool:
    return any(map(has_none, value)) if isinstance(value, tuple) else value is None


def congruent(a: Nested, b: Nested) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(congruent, a, b))
    return not isinstance(a, tuple) and not isinstance(b, tuple)


def same(a: Nested, b: Nested) -> bool:
    return congruent(a, b) and all(map(leaves.same, flatten(a), flatten(b)))


def at(value: Nested, path: Any) -> Nested:
    """The mode at an index, or at a path of indices."""
    for index in path if isinstance(path, tuple | list) else (path,):
        entries = modes(value)
        if not hasattr(index, "__index__"):
            raise ArgumentError(f"mode: {index!r} is not a static integer")
        if not -len(entries) <= int(index) < len(entries):
            raise BoundsError(f"mode: {index} is out of range for {show(value)}, which has rank {len(entries)}")
        value = entries[int(index)]
    return value


def compact_strides(shape: Nested) -> Nested:
    """The strides that lay `shape` out first mode fastest."""
    strides: list[Leaf] = [1]
    for extent in flatten(shape)[:-1]:
        strides.append(leaves.mul(strides[-1], extent))
    return unflatten(strides, shape)


def _paired(coord: tuple[Nested, ...], shape: Nested) -> Iterator[tuple[Nested, Nested]]:
    if len(coord) != len(modes(shape)):
        raise ArgumentError(
            f"the coordinate {show(coord)} has rank {len(coord)}, "
            f"but the shape {show(shape)} has rank {len(modes(shape))}"
        )
    return zip(coord, modes(shape), strict=True)


def natural(coord: Nested, shape: Nested) -> list[Leaf]:
    """One entry for each leaf of `shape`. An integer is split first mode fastest, and its last entry may overhang."""
    if isinstance(coord, tuple):
        return [leaf for entry, mode in _paired(coord, shape) for leaf in natural(entry, mode)]
    extents = flatten(shape)
    rest, digits = 0 if coord is None else coord, []
    for extent in extents[:-1]:
        extent = 1 if leaves.equals(extent, 0) else extent  # an empty shape has no coordinates to get wrong
        digits.append(leaves.mod(rest, extent))
        rest = leaves.div(rest, extent)
    return [*digits, rest] if extents else []


def pieces(value: Nested, coord: Nested, *, free: bool) -> list[Nested]:
    """The modes of `value` where `coord` is None (`free`), or where it is not."""
    if isinstance(coord, tuple):
        return [piece for entry, mode in _paired(coord, value) for piece in pieces(mode, entry, free=free)]
    return [value] if (coord is None) == free else []
