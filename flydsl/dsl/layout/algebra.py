"""Coalescing, composition, complements, inverses and recasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from flydsl.dsl.layout import leaves, tuples
from flydsl.dsl.layout.int_tuple import as_nested
from flydsl.dsl.layout.leaves import Basis, Leaf, show
from flydsl.dsl.layout.make import as_shape, as_tiler
from flydsl.dsl.layout.queries import count
from flydsl.dsl.layout.types import ComposedLayout, Layout, Swizzle, Tile, as_layout, lifted
from flydsl.errors import ArgumentError

Pairs = list[tuple[Leaf, Leaf]]


def by_mode(function: Callable[[Layout, Any], Layout], layout: Layout, entries: tuple[Any, ...], what: str) -> Layout:
    """Applies `function` to each mode and its entry. Further modes are kept as they are."""
    parts = list(layout)
    if len(entries) > len(parts):
        raise ArgumentError(f"{what} has rank {len(entries)}, but the layout {layout.notation()} has rank {len(parts)}")
    return Layout.of_modes([*map(function, parts, entries), *parts[len(entries) :]])


def _merged(pairs: Pairs) -> Pairs:
    merged: Pairs = []
    for extent, stride in pairs:
        if leaves.equals(extent, 1):
            continue
        if merged and tuples.is_static(merged[-1]) and leaves.same(leaves.mul(*merged[-1]), stride):
            merged[-1] = (leaves.mul(merged[-1][0], extent), merged[-1][1])
        else:
            merged.append((extent, stride))
    return merged


@lifted
def coalesce(layout: Layout, pattern: Any = None) -> Layout:
    """The same function with the fewest leaves. A tuple `pattern` treats each mode separately."""
    profile = as_nested(pattern, "pattern")
    if isinstance(profile, tuple):
        return by_mode(coalesce, layout, profile, f"pattern: {show(profile)}")
    return Layout.of_leaves(_merged(layout.leaves()))


class _Radix:
    """A layout read as a mixed-radix number system, for composing with the leaves of another.

    Composition can go leaf by leaf only if adding the leaves' indices never carries from one digit to the next,
    so `used` adds up the largest value that each leaf puts in each digit. The last digit is unbounded.
    """

    def __init__(self, layout: Layout, tiler: Layout) -> None:
        # A mode of extent 1 keeps its stride, so that a coordinate tensor still counts past its edge.
        self.pairs = _merged(layout.leaves()) or layout.leaves()[-1:] or [(1, 0)]
        self.used = [0] * (len(self.pairs) - 1)
        self.refusal = f"the composition of {layout.notation()} with {tiler.notation()} is not a layout"

    def compose(self, extent: Leaf, step: Leaf) -> Layout:
        if leaves.equals(step, 0) or leaves.equals(extent, 1):
            return Layout(extent, 0)
        if len(self.pairs) == 1:
            return Layout(extent, leaves.mul(step, self.pairs[0][1]))
        if tuples.is_static((extent, step, *(radix for radix, _ in self.pairs[:-1]))):
            return Layout.of_leaves(self._static(extent, step))
        return Layout.of_leaves(self._at_run_time(extent, step))

    def _static(self, extent: int, step: int) -> Pairs:
        radices = tuple(radix for radix, _ in self.pairs)
        leaves.require(step > 0, f"{self.refusal}: the stride {step} is negative")
        result: Pairs = []
        while True:
            digits = tuples.natural(step, radices)
            room = [-(-radix // digit) for radix, digit in zip(radices[:-1], digits, strict=False) if digit]
            taken = min([extent, *room])
            self.used = [used + (taken - 1) * digit for used, digit in zip(self.used, digits, strict=False)]
            carries = any(used >= radix for used, radix in zip(self.used, radices, strict=False))
            leaves.require(
                not carries and (taken == extent or extent % taken == 0), f"{self.refusal}: extents do not divide"
            )
            terms = [leaves.mul(digit, stride) for digit, (_, stride) in zip(digits, self.pairs, strict=True) if digit]
            leaves.require(len(terms) == 1 or not any(isinstance(term, Basis) for term in terms), self.refusal)
            result.append((taken, sum(terms[1:], terms[0])))
            if taken == extent:
                return result
            extent, step = extent // taken, step * taken

    def _at_run_time(self, extent: Leaf, step: Leaf) -> Pairs:
        result: Pairs = []
        for radix, stride in self.pairs[:-1]:
            taken = leaves.minimum(leaves.ceil_div(radix, step), extent)
            aligned = (leaves.mod(radix, step) == 0) | (leaves.mod(step, radix) == 0) | (extent == 1)
            leaves.require(aligned & (leaves.mod(extent, taken) == 0), f"{self.refusal}: extents do not divide")
            result.append((taken, leaves.mul(step, stride)))
            extent, step = leaves.div(extent, taken), leaves.ceil_div(step, radix)
        result.append((extent, leaves.mul(step, self.pairs[-1][1])))
        return [pair for pair in result if not leaves.equals(pair[0], 1)]


@lifted
def _compose(layout: Layout, tiler: Any) -> Layout:
    inner = as_tiler(tiler)
    if inner is None:
        return layout
    if isinstance(inner, Tile):
        return by_mode(_compose, layout, inner.entries, f"tiler: {inner}")
    systems: dict[tuple[int, ...], _Radix] = {}
    parts = []
    for extent, step in inner.leaves():
        path, step = (step.modes, step.value) if isinstance(step, Basis) else ((), step)
        if path not in systems:
            systems[path] = _Radix(layout[path], inner)
        parts.append(systems[path].compose(extent, step))
    extents = tuples.unflatten((part.extents for part in parts), inner.extents)
    return Layout(extents, tuples.unflatten((part.strides for part in parts), inner.extents))


def composition(layout: Any, tiler: Any) -> Any:
    """The layout of c -> layout(tiler(c)). A tile or a tuple composes mode by mode."""
    if isinstance(layout, Swizzle):
        return ComposedLayout(layout, 0, as_layout(tiler, "tiler"))
    return _compose(layout, tiler)


def _by_stride(layout: Layout, operation: str) -> list[tuple[Leaf, Leaf, Leaf]]:
    """(stride, extent, step of the 1-D coordinate) of the leaves that move, in order of stride."""
    pairs = _merged(layout.leaves())
    steps = tuples.compact_strides(tuple(extent for extent, _ in pairs))
    moving = [(d, n, step) for (n, d), step in zip(pairs, steps, strict=True) if not leaves.equals(d, 0)]
    for stride, _, _ in moving:
        if isinstance(stride, Basis) or (stride < 0 if type(stride) is int else len(moving) > 1):
            raise ArgumentError(f"layout: {operation} needs static, non-negative strides, not {layout.notation()}")
    return sorted(moving, key=lambda leaf: leaf[0])


def complement(layout: Any, codomain_size: Any = None) -> Layout:
    """The ordered layout of the offsets at which copies of `layout` fill `codomain_size`, rounded up."""
    gaps: Pairs = []
    covered: Leaf = 1
    for stride, extent, _ in _by_stride(as_layout(layout), "complement"):
        message = f"layout: {layout.notation()} has no complement, since it overlaps itself or leaves uneven gaps"
        leaves.require(leaves.mod(stride, covered) == 0, message)
        gaps.append((leaves.div(stride, covered), covered))
        covered = leaves.mul(extent, stride)
    if codomain_size is not None:
        gaps.append((leaves.ceil_div(count(as_shape(codomain_size, "codomain_size")), covered), covered))
    return Layout.of_leaves(_merged(gaps))


def right_inverse(layout: Any) -> Layout:
    """The largest R for which layout(R(i)) == i."""
    pairs = _merged(as_layout(layout).leaves())
    steps = tuples.compact_strides(tuple(extent for extent, _ in pairs))
    by_stride = {d: (n, step) for (n, d), step in reversed(list(zip(pairs, steps, strict=True))) if type(d) is int}
    result: Pairs = []
    covered: Leaf = 1
    while type(covered) is int and covered and covered in by_stride:
        result.append(by_stride[covered])
        covered = leaves.mul(covered, result[-1][0])
    return Layout.of_leaves(_merged(result))


def left_inverse(layout: Any) -> Layout:
    """An L for which L(layout(i)) == i; gaps get stride 0. Modes of stride 0 come back as coordinate 0."""
    result: Pairs = []
    previous: tuple[Leaf, Leaf, Leaf] = (1, 1, 0)
    for leaf in _by_stride(as_layout(layout), "left_inverse"):
        ratio = leaves.div(leaf[0], previous[0])
        message = f"layout: {layout.notation()} has no left inverse, since it overlaps or its strides do not divide"
        leaves.require((leaves.mod(leaf[0], previous[0]) == 0) & (ratio >= previous[1]), message)
        result.append((ratio, previous[2]))
        previous = leaf
    return Layout.of_leaves(_merged([*result, previous[1:]]))


def _bits(value: Any, argument: str) -> int:
    bits = value if isinstance(value, int) else getattr(value, "width", None)
    if not isinstance(bits, int) or bits < 1:
        raise ArgumentError(f"{argument}: expected a bit count or a scalar type, but found {value!r}")
    return bits


def recast_layout(layout: Any, old_type_bits: Any, new_type_bits: Any) -> Layout:
    """The layout of the same bytes in another element type: the stride-1 extent and the other strides rescale."""
    old, new = _bits(old_type_bits, "old_type_bits"), _bits(new_type_bits, "new_type_bits")
    more, fewer = old // math.gcd(old, new), new // math.gcd(old, new)
    pairs = as_layout(layout).leaves()
    if old == new:
        return layout
    refusal = f"layout: {layout.notation()} cannot be recast from {old} to {new} bits"
    units = [leaf for leaf, (_, stride) in enumerate(pairs) if leaves.equals(stride, 1)]
    leaves.require(bool(units), f"{refusal}, since no mode has stride 1")
    unit = next((leaf for leaf in units if not leaves.equals(pairs[leaf][0], 1)), units[0])

    def rescaled(value: Leaf) -> Leaf:
        scaled = leaves.mul(value, more)
        leaves.require(leaves.mod(scaled, fewer) == 0, f"{refusal}, since {show(value)} is not a whole number of them")
        return leaves.div(scaled, fewer)

    extents = [rescaled(extent) if leaf == unit else extent for leaf, (extent, _) in enumerate(pairs)]
    strides = [
        1 if leaf == unit else 0 if leaves.equals(extent, 1) else rescaled(stride)
        for leaf, (extent, stride) in enumerate(pairs)
    ]
    return Layout(tuples.unflatten(extents, layout.extents), tuples.unflatten(strides, layout.extents))
