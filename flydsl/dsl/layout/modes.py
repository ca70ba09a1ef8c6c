"""Picking and regrouping the modes of integer tuples, layouts and tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl.dsl.layout import tuples
from flydsl.dsl.layout.int_tuple import as_nested, wrap
from flydsl.dsl.layout.leaves import show
from flydsl.dsl.layout.tuples import Nested
from flydsl.dsl.layout.types import Layout, as_layout
from flydsl.errors import ArgumentError, BoundsError


def _rearranged(value: Any, function: Callable[[Nested], Nested]) -> Any:
    if isinstance(value, Layout):
        return Layout(function(value.extents), function(value.strides))
    if hasattr(value, "map_layout"):
        return value.map_layout(lambda layout: _rearranged(layout, function))
    return wrap(function(as_nested(value, "int_tuple")))


def _split(value: Nested, begin: int, end: int) -> tuple[Nested, Nested, Nested]:
    entries = tuples.modes(value)
    stop = len(entries) if end == -1 else end
    if not 0 <= begin < stop <= len(entries):
        raise BoundsError(f"begin, end: [{begin}, {end}) is not a range of the {len(entries)} modes of {show(value)}")
    return entries[:begin], entries[begin:stop], entries[stop:]


def get_(int_tuple: Any, mode: Any) -> Any:
    """The mode at an index or a path."""
    return _rearranged(int_tuple, lambda value: tuples.at(value, mode))


def get(int_tuple: Any, mode: Any) -> Any:
    """The older name of `get_`."""
    return get_(int_tuple, mode)


def take(int_tuple: Any, begin: int, end: int) -> Any:
    return _rearranged(int_tuple, lambda value: tuples.unwrap(_split(value, begin, end)[1]))


def select(int_tuple: Any, indices: Any) -> Any:
    return _rearranged(int_tuple, lambda value: tuples.unwrap(tuples.at(value, index) for index in indices))


def group(int_tuple: Any, begin: int, end: int) -> Any:
    """Nests the modes from `begin` up to `end` as one; an `end` of -1 means all the rest."""

    def nest(value: Nested) -> Nested:
        before, middle, after = _split(value, begin, end)
        return (*before, middle, *after)

    return _rearranged(int_tuple, nest)


def _extended(base: Any, elem: Any, n: int | None, *, at_front: bool) -> Any:
    def extend(value: Nested, extra: Nested) -> Nested:
        entries = tuples.modes(value)
        if n is not None and n < len(entries):
            raise ArgumentError(f"n: {n} is below the rank of {show(value)}")
        added = (extra,) * (1 if n is None else n - len(entries))
        return value if not added else added + entries if at_front else entries + added

    if isinstance(base, Layout):
        mode = as_layout(elem, "elem")
        return Layout(extend(base.extents, mode.extents), extend(base.strides, mode.strides))
    if hasattr(base, "map_layout"):
        return base.map_layout(lambda layout: _extended(layout, elem, n, at_front=at_front))
    return wrap(extend(as_nested(base, "base"), as_nested(elem, "elem")))


def append(base: Any, elem: Any, *, n: int | None = None) -> Any:
    """Adds `elem` as one more mode, or as often as it takes to reach rank `n`."""
    return _extended(base, elem, n, at_front=False)


def prepend(base: Any, elem: Any, *, n: int | None = None) -> Any:
    return _extended(base, elem, n, at_front=True)


def slice(src: Any, coord: Any) -> Any:
    """Keeps the modes where `coord` is None. A tensor moves to the other entries; a plain layout drops them."""
    position = as_nested(coord, "coord")
    if hasattr(src, "sliced"):
        return src.sliced(position)
    return wrap(tuples.unwrap(tuples.pieces(as_nested(src, "src"), position, free=True)))


def dice(src: Any, coord: Any) -> Any:
    """Keeps the modes where `coord` is not None."""
    position = as_nested(coord, "coord")
    return _rearranged(src, lambda value: tuples.unwrap(tuples.pieces(value, position, free=False)))
