"""Turns graph values into a region's scalar expressions, folding every view into the loads' indices.

The builder asks for a value at given coordinates and recomputes whatever is not in memory, so any group of
values that builds at all builds correctly. Whether the result is fast is the cost model's question.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flydsl import dtypes
from flydsl.graph.ir import Number, Value
from flydsl.schedule.buffers import Buffer, slowest_first
from flydsl.schedule.index import ZERO, Index, dot, reshape, unflatten, variable
from flydsl.schedule.region import Frame, Placement, Region, Store
from flydsl.schedule.scalar import (
    COL,
    FINAL,
    ROW,
    Apply,
    Checked,
    Constant,
    Expr,
    Guards,
    Holds,
    IndexValue,
    Load,
    Reduced,
    Reduction,
    in_order,
)

MAX_EXPRS = 400
MAX_INDEX_WEIGHT = 100

Coordinates = tuple[Index, ...]
Request = tuple[Value, Coordinates, Guards]
Building = Generator[Request, Expr, Expr]
E = TypeVar("E", bound=Expr)


class Unfusable(Exception):
    """These values cannot share a kernel; the message says why."""


@dataclass(frozen=True)
class Home:
    """Where a value lies in memory. The strides are for the value's shape, which may differ from the buffer's."""

    buffer: Buffer
    strides: tuple[int, ...]

    def offset(self, coordinates: Coordinates) -> Index:
        return dot(coordinates, self.strides) + self.buffer.origin


def within(coordinate: Index, start: int, stop: int) -> Guards | None:
    """Guards for start <= coordinate < stop, or None if that never holds."""
    conditions = (coordinate - start, coordinate * -1 + (stop - 1))
    if start >= stop or any(condition.bounds[1] < 0 for condition in conditions):
        return None
    return tuple(condition for condition in conditions if condition.bounds[0] < 0)


def _depends_on(coordinates: Iterable[Index]) -> set[str]:
    return {name for c in coordinates for v in c.variables for name in (v.source.free if v.source else [v.name])}


class Builder:
    """`home_of` says where to load a value from, or None to compute it. A `bounded` one gives up on large regions."""

    def __init__(self, frame: Frame, home_of: Callable[[Value], Home | None], bounded: bool = False) -> None:
        self.bounded = bounded
        self.frame = frame
        self.home_of = home_of
        self.stores: list[Store] = []
        self._built: dict[Request, Expr] = {}
        self._shared: dict[Any, Any] = {}
        self._gathers: dict[Expr, str] = {}

    def region(self) -> Region:
        return Region(self.frame, tuple(self.stores))

    def store(self, value: Value, home: Home) -> None:
        """Adds a store of `value`, laid over the frame in the way that needs the least new loading."""
        known = set(in_order(store.value for store in self.stores))
        options, problem = [], Unfusable(f"{value.name} has another size than the kernel's other results")
        for placement, coordinates in dict.fromkeys(self._placements(value, home)):
            try:
                expr = self._run(self._compute(value, coordinates, ()))
            except Unfusable as error:
                problem = error
                continue
            if (FINAL in expr.free) != (placement == "column") or (placement == "column" and ROW in expr.free):
                continue
            new = sum(isinstance(e, Load | Reduction) for e in in_order([expr], known.__contains__))
            options.append((new, len(options), Store(home.buffer, home.offset(coordinates), expr, placement)))
        if not options:
            raise problem
        self.stores.append(min(options)[-1])

    def _placements(self, value: Value, home: Home) -> Iterable[tuple[Placement, Coordinates]]:
        frame, size, order = self.frame, math.prod(value.shape), slowest_first(home.strides)
        row, col = variable(ROW, frame.rows), variable(COL, frame.cols)
        if size == frame.rows * frame.cols:
            yield "element", reshape(frame.coordinates, frame.shape, value.shape)
            yield "element", unflatten(row * frame.cols + col, value.shape, order)
        if size == frame.rows != frame.rows * frame.cols:
            yield "row", reshape(*frame.part(ROW), value.shape)
            yield "row", unflatten(row, value.shape, order)
        if size == frame.cols and frame.rows > 1:
            yield "column", reshape(*frame.part(COL), value.shape)

    def _run(self, building: Building) -> Expr:
        """Drives the generators with a stack of its own, since a graph can be deeper than Python's."""
        stack: list[tuple[Request | None, Building]] = [(None, building)]
        result: Any = None
        while stack:
            try:
                request = stack[-1][1].send(result)
            except StopIteration as stop:
                result = stop.value
                if finished := stack.pop()[0]:
                    self._built[finished] = result
                continue
            result = self._built.get(request) or self._load(*request)
            if self.bounded and len(self._shared) > MAX_EXPRS:
                raise Unfusable("one kernel for both would be too large")
            if result is None:
                stack.append((request, self._compute(*request)))
        return result

    def _make(self, kind: type[E], **fields: Any) -> E:
        # The text of a constant tells 0.0 from -0.0 and makes NaN equal to itself.
        key = (kind, *(repr(value) if name == "value" else value for name, value in fields.items()))
        if key not in self._shared:
            self._shared[key] = kind(**fields)
        return self._shared[key]

    def _number(self, number: Number, dtype: dtypes.DType) -> Expr:
        return self._make(Constant, dtype=dtype, value=number)

    def _select(self, guards: Guards, chosen: Expr, otherwise: Expr) -> Expr:
        if not guards:
            return chosen
        condition = self._make(Holds, dtype=dtypes.bool_, indices=guards)
        return self._make(Apply, dtype=chosen.dtype, operands=(condition, chosen, otherwise), function="where")

    def _load(self, value: Value, at: Coordinates, guards: Guards) -> Expr | None:
        if 0 in value.shape:  # only a position that is masked off, or a gather that is out of range, asks
            return self._number(0, value.dtype)
        if (home := self.home_of(value)) is None:
            return None
        return self._make(Load, dtype=value.dtype, indices=(home.offset(at), *guards), buffer=home.buffer)

    def _compute(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        """The coordinates are in range wherever the guards hold."""
        expr = yield from getattr(self, f"_{value.node.op}")(value, at, guards)
        if value.named and expr.label is None:
            expr.label = value.name
        return expr

    def _all(
        self, values: Sequence[Value], at: Coordinates, guards: Guards
    ) -> Generator[Request, Expr, tuple[Expr, ...]]:
        exprs = []
        for value in values:
            exprs.append((yield value, at, guards))
        return tuple(exprs)

    def _constant(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        yield from ()
        return self._number(value.node.attrs["value"], value.dtype)

    def _iota(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        yield from ()
        return self._make(IndexValue, dtype=value.dtype, indices=(at[value.node.attrs["axis"]],))

    def _elementwise(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        operands = yield from self._all(value.node.operands, at, guards)
        return self._make(Apply, dtype=value.dtype, operands=operands, function=value.node.attrs["function"])

    def _reshape(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        (x,) = value.node.operands
        moved = reshape(at, value.shape, x.shape)
        if self.bounded and sum(coordinate.weight for coordinate in moved) > MAX_INDEX_WEIGHT:
            raise Unfusable("the index arithmetic of one kernel for both would be too long")
        return (yield x, moved, guards)

    def _transpose(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        axes = value.node.attrs["axes"]
        return (yield value.node.operands[0], tuple(at[axes.index(axis)] for axis in range(len(at))), guards)

    def _broadcast(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        (x,) = value.node.operands
        return (yield x, tuple(ZERO if extent == 1 else c for c, extent in zip(at, x.shape, strict=True)), guards)

    def _slice(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        attrs = value.node.attrs
        moved = tuple(c * step + start for c, start, step in zip(at, attrs["starts"], attrs["steps"], strict=True))
        return (yield value.node.operands[0], moved, guards)

    def _concat(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        axis, operands = value.node.attrs["axis"], value.node.operands
        edges = [0, *itertools.accumulate(x.shape[axis] for x in operands)]
        result = None
        for x, (start, stop) in zip(operands, itertools.pairwise(edges), strict=True):
            inside = within(at[axis], start, stop)
            if inside is not None and (narrowed := _together(guards, inside)) is not None:
                moved = (*at[:axis], at[axis] - start, *at[axis + 1 :])
                piece = yield x, moved, narrowed
                result = piece if result is None else self._select(inside, piece, result)
        return result or self._number(0, value.dtype)

    def _pad(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        (x,), before = value.node.operands, value.node.attrs["before"]
        padding = self._number(value.node.attrs["value"], value.dtype)
        moved = tuple(c - start for c, start in zip(at, before, strict=True))
        inside = _in_bounds(moved, x.shape)
        if inside is None or (narrowed := _together(guards, inside)) is None:
            return padding
        return self._select(inside, (yield x, moved, narrowed), padding)

    def _gather(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        x, *indices = value.node.operands
        coordinates = []
        for expr, extent in zip((yield from self._all(indices, at, guards)), x.shape, strict=True):
            if isinstance(expr, IndexValue) and _counts_exactly(expr, extent):
                coordinates.append(expr.indices[0])
            elif isinstance(expr, Constant) and -extent <= expr.value < extent:
                coordinates.append(ZERO + int(expr.value) % extent)
            else:
                checked = self._make(Checked, dtype=dtypes.uint64, operands=(expr,), indices=guards, extent=extent)
                name = self._gathers.setdefault(checked, f"gather{len(self._gathers)}")
                # An extent of 2 at least keeps the variable, and with it the check of the index.
                coordinates.append(variable(name, max(extent, 2), checked))
        return (yield x, tuple(coordinates), guards)

    def _reduce(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        node, frame = value.node, self.frame
        axes, combiner, shape = node.attrs["axes"], node.attrs["combiner"], node.operands[0].shape
        extents = tuple(shape[axis] for axis in axes)
        length, needs = math.prod(extents), _depends_on(at)
        if length == 0:
            return self._number(combiner.identity[value.position], value.dtype)
        if length == frame.cols and needs <= {ROW}:
            over = COL
        elif length == frame.rows > 1 and needs == {COL} and combiner.commutative:
            over = ROW
        else:
            raise Unfusable(f"{value.name} reduces along other axes than the kernel's rows and columns")

        along, frame_extents = frame.part(over)
        if frame_extents != extents or not combiner.commutative:
            along = unflatten(variable(over, length), extents)
        kept, reduced = iter(at), iter(along)
        inner = tuple(next(reduced) if axis in axes else next(kept) for axis in range(len(shape)))
        # The caller's guards may vary along the reduced axis, so they are made anew from the coordinates.
        if (inside := _in_bounds(at, value.shape)) is None:
            return self._number(0, value.dtype)
        operands = yield from self._all(node.operands, inner, inside)
        if any(FINAL in e.free for e in operands):
            raise Unfusable(f"{value.name} needs a reduction over all rows to have ended")
        reduction = self._make(Reduction, dtype=operands[0].dtype, operands=operands, combiner=combiner, over=over)
        return self._make(Reduced, dtype=value.dtype, operands=(reduction,), position=value.position)


def _together(first: Guards, second: Guards) -> Guards | None:
    """The tightest of both sets of guards, or None if they contradict each other."""
    if any((a + b).bounds[1] < 0 for a in first for b in second):
        return None
    tightest = {guard.terms: guard for guard in sorted(first + second, key=lambda guard: -guard.constant)}
    return tuple(sorted(tightest.values(), key=str))


def _in_bounds(coordinates: Coordinates, shape: Sequence[int]) -> Guards | None:
    guards: Guards = ()
    for coordinate, extent in zip(coordinates, shape, strict=True):
        if (inside := within(coordinate, 0, extent)) is None:
            return None
        guards += inside
    return guards


def _counts_exactly(expr: IndexValue, extent: int) -> bool:
    """Whether an iota is in range as a gather's index, and does not wrap in its own dtype."""
    low, high = expr.indices[0].bounds
    return low >= 0 and high < min(extent, 1 << (expr.dtype.bits - 1))
