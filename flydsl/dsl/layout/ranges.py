"""Python's `start:stop:step` on the modes of a tensor."""

from __future__ import annotations

from typing import Any

from flydsl.dsl.layout import leaves
from flydsl.dsl.layout.algebra import coalesce
from flydsl.dsl.layout.int_tuple import as_nested
from flydsl.dsl.layout.leaves import Leaf
from flydsl.dsl.layout.types import Layout, plain_layout_of
from flydsl.errors import ArgumentError


def _choose(condition: Any, a: Leaf, b: Leaf) -> Leaf:
    return (a if condition else b) if isinstance(condition, bool) else condition.select(a, b)


def _clamped(value: Leaf, low: Leaf, high: Leaf) -> Leaf:
    return leaves.minimum(_choose(value < low, low, value), high)


def _bounds(span: slice, extent: Leaf) -> tuple[Leaf, Leaf, int]:
    """The first coordinate, the count and the step, by Python's rules."""
    start, stop, step = as_nested((span.start, span.stop, 1 if span.step is None else span.step), "index")
    if type(step) is not int or step == 0:
        raise ArgumentError(f"index: the step of a slice must be a static, non-zero integer, not {leaves.show(step)}")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def bound(value: Leaf, default: Leaf) -> Leaf:
        return default if value is None else _clamped(_choose(value < 0, value + extent, value), low, high)

    start, stop = (bound(start, low), bound(stop, high)) if step > 0 else (bound(start, high), bound(stop, low))
    distance = leaves.sub(stop, start) if step > 0 else leaves.sub(start, stop)
    return start, leaves.ceil_div(_choose(distance < 0, 0, distance), abs(step)), step


def apply_ranges(tensor: Any, entries: tuple[Any, ...]) -> Any:
    """The view for an index with a slice or `...` in it. Missing modes are kept whole."""
    modes = list(plain_layout_of(tensor))
    at = next((place for place, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    before, after = entries[:at], entries[at + 1 :]
    if len(before) + len(after) > len(modes):
        raise ArgumentError(f"index: it has rank {len(before) + len(after)}, but {tensor} has rank {len(modes)}")
    entries = (*before, *[None] * (len(modes) - len(before) - len(after)), *after)

    # A cut mode becomes (kept part, whole mode). Slicing then keeps the first and moves along the second.
    parts, coord = [], []
    for mode, entry in zip(modes, entries, strict=True):
        if not isinstance(entry, slice) or (entry.start is None and entry.stop is None and entry.step is None):
            parts.append(mode)
            coord.append(None if isinstance(entry, slice) else as_nested(entry, "index"))
            continue
        line = mode if mode.is_leaf else coalesce(mode)
        if not line.is_leaf:
            raise ArgumentError(f"index: a part of the mode {mode.notation()} is not a layout; use logical_divide")
        start, count, step = _bounds(entry, line.extents)
        parts.append(Layout.of_modes([Layout(count, leaves.mul(line.strides, step)), line]))
        coord.append((None, start))

    def cut(layout: Any) -> Any:
        return Layout.of_modes(parts) if isinstance(layout, Layout) else layout.map_layout(cut)

    return cut(tensor).sliced(tuple(coord))
