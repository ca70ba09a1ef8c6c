"""How a tile lies in a block's registers: coordinates, as sums of the bits of a thread's number, for each register.

Two values are laid out alike wherever their coordinates are equal expressions. Nothing else compares layouts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from flydsl.schedule.ir.guards import Guards, in_bounds, together
from flydsl.schedule.ir.index import ZERO, Index, Variable

Coordinates = tuple[Index, ...]
LONGEST_VECTOR = 8
# Where operands are laid out differently, the one of the highest rank decides, and the others are converted.
OF_MEMORY, OF_REDUCTION, OF_STATE, OF_DOT = range(4)


def bit_name(position: int) -> str:
    return f"bit{position}"


def number(positions: Iterable[int]) -> Index:
    """The number that has these bits of the thread's, the lowest first."""
    return Index.of((Variable(bit_name(position), 2), 1 << k) for k, position in enumerate(positions))


def bits_in(indices: Iterable[Index]) -> set[int]:
    names = {v.name for index in indices for v in index.variables}
    return {int(name.removeprefix("bit")) for name in names if name.startswith("bit")}


def log2(n: int) -> int:
    """Rounded up."""
    return (n - 1).bit_length()


class Point(NamedTuple):
    """One register. It holds nothing where its guards fail."""

    at: Coordinates
    guards: Guards


@dataclass(frozen=True, eq=False)
class Layout:
    points: tuple[Point, ...]
    rank: int

    @staticmethod
    def of(coordinates: Iterable[Coordinates], shape: Sequence[int], rank: int) -> Layout:
        """Leaves out what is past the shape in every thread."""
        pairs = ((at, in_bounds(at, shape)) for at in coordinates)
        return Layout(tuple(Point(at, together(guards, ()) or ()) for at, guards in pairs if guards is not None), rank)

    @cached_property
    def _by_coordinates(self) -> dict[Coordinates, Point]:
        return {point.at: point for point in self.points}

    @cached_property
    def numbers(self) -> dict[Point, int]:
        return {point: k for k, point in enumerate(self.points)}

    def find(self, at: Coordinates, guards: Guards) -> Point | None:
        """The register that has this element wherever the guards hold."""
        point = self._by_coordinates.get(at)
        is_held = point and all(
            any(g.terms == own.terms and (own - g).least >= 0 for g in guards) for own in point.guards
        )
        return point if is_held else None

    def moved(self, move: Callable[[Coordinates], Coordinates]) -> Layout:
        return replace(self, points=tuple(Point(move(at), guards) for at, guards in self.points))

    def writers(self, threads: int) -> Guards:
        """Of the threads that hold the same elements, this picks one."""
        used = bits_in(index for at, guards in self.points for index in (*at, *guards))
        idle = [position for position in range(log2(threads)) if position not in used]
        return (number(idle) * -1,) if idle else ()

    def fastest_axis(self) -> int | None:
        """The axis along which a thread's first elements lie side by side, or else those of neighbouring threads."""
        first, *others = (point.at for point in self.points[:2])
        steps = [[(b - a).constant for a, b in zip(first, at, strict=True)] for at in others]
        steps.append([c.step(bit_name(0)) for c in first])
        return next((step.index(1) for step in steps if 1 in step), None)

    def run(self, offset: Callable[[Coordinates], Index], wave: int) -> int:
        """How many neighbouring elements of a memory one access of a wave covers."""
        first, length = offset(self.points[0].at), 1
        while length < len(self.points) and offset(self.points[length].at) == first + length:
            length += 1
        steps = {first.step(bit_name(position)) for position in range(log2(wave))}
        while length in steps:
            length *= 2
        return length


def _share_bits(extents: Sequence[int], bits: int, first_most: int) -> list[int]:
    """How many bits each axis takes, the fastest first. Padding is the last resort."""
    taken = [0] * len(extents)
    for waste, cap in ((1.0, first_most), (1.0, bits), (1.25, bits), (2.0, bits)):
        for k, extent in enumerate(extents):
            for wanted in range(min(log2(extent), taken[k] + bits - sum(taken), bits if k else cap), taken[k], -1):
                if -(-extent >> wanted) << wanted <= waste * extent:
                    taken[k] = wanted
                    break
    return taken


def spread(
    shape: Sequence[int], order: Sequence[int], bits: Sequence[int], width: int = 1, first_most: int = 10
) -> list[Coordinates]:
    """Deals vectors of `width` along the last axis in `order` to the threads that `bits` number."""
    axes = [axis for axis in reversed(order) if shape[axis] > 1]
    units = [shape[axis] // (width if axis == axes[0] else 1) for axis in axes]
    ranges: list[list[Index]] = []
    used = 0
    for k, (count, taken) in enumerate(zip(units, _share_bits(units, len(bits), first_most), strict=True)):
        own, length = number(bits[used : used + taken]), 1 if k else width
        ranges.append([(own + first) * length + e for first in range(0, count, 1 << taken) for e in range(length)])
        used += taken
    along = (dict(zip(axes[::-1], at, strict=True)) for at in itertools.product(*ranges[::-1]))
    return [tuple(at.get(axis, ZERO) for axis in range(len(shape))) for at in along]


def vector_width(extent: int, share: int, longest: int = LONGEST_VECTOR) -> int:
    """For an axis of `extent`, where a thread has about `share` elements in all."""
    return math.gcd(extent, longest, 1 << max(share, 1).bit_length() - 1)


def in_memory_order(shape: Sequence[int], order: Sequence[int], threads: int, rank: int = OF_MEMORY) -> Layout:
    fastest = next((shape[axis] for axis in reversed(order) if shape[axis] > 1), 1)
    width = vector_width(fastest, math.prod(shape) // threads)
    return Layout.of(spread(shape, order, range(log2(threads)), width), shape, rank)
