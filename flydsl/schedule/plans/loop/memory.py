"""A block's loads and stores: single elements joined into vectors, the barriers between them, and room for tiles."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.guards import Guards
from flydsl.schedule.ir.index import ZERO, Index, split_constant
from flydsl.schedule.ir.scalar import Expr, Holds, Part
from flydsl.schedule.ir.tiles import Barrier, Fetch, Loop, Memory, SharedTile, Statement, Write
from flydsl.sizes import gcd

VECTOR_BYTES = 16
LINE_PADDING = 8  # elements, after which `ldmatrix` and a matrix instruction's results meet in no bank


def shared_tile(name: str, dtype: DType, shape: Sequence[int], fastest: int | None) -> SharedTile:
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    axes.sort(key=lambda axis: axis != fastest)
    strides, stride = [0] * len(shape), 1
    for axis in axes:
        strides[axis], stride = stride, stride * shape[axis]
        if axis == axes[0] and stride % (2 * LINE_PADDING) == 0:
            stride += max(LINE_PADDING, VECTOR_BYTES // dtype.itemsize)
    return SharedTile(name, dtype, (ZERO,) * len(shape), tuple(shape), tuple(strides))


def _coarse(guard: Index) -> Index:
    """The same condition, in the form that all the elements of a vector have in common."""
    step = gcd(*(scale for _, scale in guard.terms))
    return Index(guard.terms, guard.constant - guard.constant % step) if type(guard.constant) is int and step else guard


def _runs(memory: Memory, base: Index, offsets: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The starts and widths of the fewest aligned accesses that cover just these offsets from `base`."""
    size, wanted = memory.dtype.itemsize, set(offsets)
    start, alignment = (base - memory.origin, memory.alignment) if isinstance(memory, Buffer) else (base, VECTOR_BYTES)
    shift = start.constant if type(start.constant) is int else 0
    widest = 1 if memory.dtype == dtypes.bool_ else math.gcd((start - shift).multiple_of, max(alignment // size, 1))
    for first in sorted(wanted):
        if first in wanted:
            width = math.gcd(widest, first + shift)
            while not wanted.issuperset(range(first, first + width)):
                width //= 2
            wanted.difference_update(range(first, first + width))
            yield first, width


class Accesses:
    """Makes loads an element at a time. `join` then turns those that are still needed into parts of vectors."""

    def __init__(self) -> None:
        self._conditions: dict[Index, Expr] = {}
        self._loads: dict[tuple[Memory, Index, tuple[Expr, ...], object], dict[int, Part]] = defaultdict(dict)

    def conditions(self, guards: Guards) -> tuple[Expr, ...]:
        each = dict.fromkeys(_coarse(guard) for guard in guards if guard.least < 0)
        return tuple(self._conditions.setdefault(g, Holds(dtype=dtypes.bool_, indices=(g,))) for g in each)

    def load(self, memory: Memory, offset: Index, guards: Guards, user: object = None) -> Expr:
        """Loads for different `user`s are not shared, so that no register holds one in between."""
        (base, distance), conditions = split_constant(offset), self.conditions(guards)
        known = self._loads[memory, base, conditions, user]
        if distance not in known:
            alone = Fetch(dtype=memory.dtype, operands=conditions, indices=(offset,), memory=memory, width=1)
            known[distance] = Part(dtype=memory.dtype, operands=(alone,), position=0)
        return known[distance]

    def join(self, needed: set[Expr]) -> None:
        for (memory, base, conditions, _), parts in self._loads.items():
            for first, width in _runs(memory, base, (distance for distance, part in parts.items() if part in needed)):
                whole = Fetch(
                    dtype=memory.dtype, operands=conditions, indices=(base + first,), memory=memory, width=width
                )
                for k in range(width):
                    take_from(parts[first + k], whole, k)

    def writes(self, memory: Memory, elements: Iterable[tuple[Index, Guards, Expr]]) -> list[Expr]:
        groups: dict[tuple[Index, tuple[Expr, ...]], dict[int, Expr]] = defaultdict(dict)
        for offset, guards, value in elements:
            base, distance = split_constant(offset)
            groups[base, self.conditions(guards)][distance] = value
        found: list[Expr] = []
        for (base, conditions), values in groups.items():
            for first, width in _runs(memory, base, values):
                operands = (*(values[first + k] for k in range(width)), *conditions)
                found.append(
                    Write(dtype=memory.dtype, operands=operands, indices=(base + first,), memory=memory, width=width)
                )
        return found


def take_from(part: Part, source: Expr, position: int) -> None:
    part.operands = part.inputs = (source,)
    part.position = position


def tiles_touched(statement: Statement) -> Iterator[tuple[SharedTile, bool]]:
    """Each with whether it is written."""
    if isinstance(statement, Loop):
        yield from (found for inner in statement.body for found in tiles_touched(inner))
    elif isinstance(statement, Fetch | Write) and isinstance(statement.memory, SharedTile):
        yield statement.memory, isinstance(statement, Write)


def with_barriers(statements: Sequence[Statement], repeats: bool) -> tuple[list[Statement], dict[SharedTile, set[int]]]:
    """Puts a barrier before a read of what was written since the last one.

    It also returns the intervals between barriers in which each tile that is written here is in use. If the statements
    repeat, the last interval and the first are one, unless some tile is in use in both.
    """
    ordered: list[Statement] = []
    spans: dict[SharedTile, list[int]] = {}
    interval, unseen = 0, set[SharedTile]()
    for statement in statements:
        for tile, is_written in tiles_touched(statement):
            if is_written:
                spans.setdefault(tile, [interval, interval])
                unseen.add(tile)
            elif tile in unseen:
                ordered.append(Barrier())
                interval, unseen = interval + 1, set()
            if tile in spans:
                spans[tile][1] = interval
        ordered.append(statement)
    if repeats and any(span == [0, interval] for span in spans.values()):
        first = next(k for k, each in enumerate(ordered) if any(is_written for _, is_written in tiles_touched(each)))
        ordered.insert(first, Barrier())
        repeats = False
    wrap = max(interval, 1) if repeats else interval + 1
    return ordered, {tile: {k % wrap for k in range(first, last + 1)} for tile, (first, last) in spans.items()}


def allocate(lives: dict[SharedTile, set[int]]) -> dict[SharedTile, int]:
    """Tiles that are never in use together share memory. The largest are placed first."""
    places: dict[SharedTile, int] = {}
    for tile in sorted(lives, key=lambda tile: -tile.size):
        rivals = [other for other in places if other.dtype == tile.dtype and lives[other] & lives[tile]]
        start, unit = 0, VECTOR_BYTES // tile.dtype.itemsize
        for other in sorted(rivals, key=places.__getitem__):
            if start + tile.size > places[other]:
                start = max(start, -(-(places[other] + other.size) // unit) * unit)
        places[tile] = start
    return places
