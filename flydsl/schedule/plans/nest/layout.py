"""Lays a pipeline out as a plan says: the block's tiles in shared memory, and the phases that fill and read them.

A phase computes one func over a box, a smaller box for each thread. All that it needs and that is not in shared memory
it computes in registers. Sliding and shuffling are one idea: a thread *owns* a window of a func that is as long as the
distance to its neighbour, the next step or the next lane, and takes the rest of what it needs from there.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from flydsl.schedule.ir.funcs import Fold, Func, Pipeline
from flydsl.schedule.ir.index import ZERO, Index, Variable, variable
from flydsl.schedule.ir.tiles import SharedTile, shared_sizes
from flydsl.schedule.plans.nest.arrays import Array
from flydsl.schedule.plans.nest.bounds import Box, Span, Unrolling, box_at, fold_terms, infer, unrolling, whole
from flydsl.schedule.plans.nest.footprints import footprints
from flydsl.schedule.plans.nest.records import LoopNest
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import Extent, is_dynamic, upper_bound
from flydsl.targets import Target

STEP, TURN = "step", "turn"
# A loop starts below 0 to warm up, and so do the lanes of a halo, but by how much follows only from bounds inference.
# Until then such a variable is an open one, which is far from both ends of its range.
_OPEN = 1 << 40


class Impossible(Exception):
    """No nest is laid out so. The message says why, and `fields` are those of the plan that cause it."""

    def __init__(self, message: str, *fields: str) -> None:
        super().__init__(message)
        self.fields = fields


def open_name(name: str) -> str:
    return f"^{name}"


def _open(name: str) -> Index:
    return variable(open_name(name), 2 * _OPEN) - _OPEN


def _closed(name: str, extent: Extent, before: int) -> dict[str, Index]:
    return {open_name(name): variable(name, extent) + (_OPEN - before)}


class Window(NamedTuple):
    """The coordinates from `base + first` on that are a thread's or a block's own, along one axis of a func."""

    axis: int
    base: Index
    first: int
    size: int

    def applied(self, box: Box) -> Box:
        own = Span(self.base, self.first, self.first + self.size - 1)
        return (*box[: self.axis], (own,), *box[self.axis + 1 :])


def _moving(box: Box, name: str) -> tuple[int, Span, int] | None:
    """The one axis of a box that moves with an open variable, with its span and slope, if it moves plainly."""
    slopes = [(axis, span, span.slope(open_name(name))) for axis, spans in enumerate(box) for span in spans]
    moving = [(axis, span, slope) for axis, span, slope in slopes if slope != 0]
    if len(moving) != 1:
        return None
    axis, span, slope = moving[0]
    return (axis, span, slope) if slope and slope > 0 and span.is_affine and len(box[axis]) == 1 else None


def _behind(window: Window, box: Box) -> int:
    """How many steps or lanes back the start of the box lies."""
    return max(ceil_div(window.first - box[window.axis][0].low, window.size), 0)


def _ahead(window: Window, box: Box) -> int:
    return max((box[window.axis][0].high - window.first) // window.size, 0)


@dataclass(eq=False)
class Phase:
    """Computes `func` over `extents` from `origin` on. `stored` are the funcs that it finds in shared memory."""

    pipeline: Pipeline
    func: Func
    origin: tuple[Index, ...]
    extents: tuple[Extent, ...]
    box: tuple[int, ...]
    order: tuple[int, ...]
    stored: Collection[Func]
    unrollings: Mapping[Fold, Unrolling]
    axis: int | None = None
    steps: int = 1
    sliding: Collection[str] = ()
    prefetch: bool = False
    shuffle: bool = False

    def __post_init__(self) -> None:
        self.lane_axis = self.order[-1] if self.shuffle else None
        self.strips = [n * (self.steps if axis == self.axis else 1) for axis, n in enumerate(self.box)]
        self.counts = [ceil_div(extent, n) for extent, n in zip(self.extents, self.strips, strict=True)]
        self.corner = tuple(map(self._corner, range(len(self.box))))
        funcs, terms = self.pipeline.funcs, fold_terms(self.unrollings)
        seeds = {self.func: box_at(self.corner, self.box)}
        self.full = infer(funcs, seeds, terms, self.stored)
        self.slides = self._slides() if self.steps > 1 else {}
        self.lanes = self._lanes() if self.shuffle else {}
        if (self.slides or self.lanes) and any(self.unrollings[f].counter for func in self.full for f in func.folds):
            raise Impossible("a reduction that is not unrolled can neither slide nor shuffle", "terms", "steps")
        self.read = infer(funcs, seeds, terms, self.stored, self.owned) if self.slides or self.lanes else self.full
        self.warm_up = max((_behind(window, self.full[func]) for func, window in self.slides.items()), default=0)
        sides = [(_behind(w, self.full[func]), _ahead(w, self.full[func])) for func, w in self.lanes.items()]
        self.halo = (max(a for a, _ in sides), max(b for _, b in sides)) if sides else (0, 0)

    def _corner(self, axis: int) -> Index:
        name = f"thread{axis}"
        thread = _open(name) if axis == self.lane_axis else variable(name, self.counts[axis])
        step = _open(STEP) * self.box[axis] if axis == self.axis and self.steps > 1 else ZERO
        return self.origin[axis] + thread * self.strips[axis] + step

    def _slides(self) -> dict[Func, Window]:
        found = {}
        for func, box in self.full.items():
            early = self.prefetch and func.is_source
            if func is not self.func and (early or func.name in self.sliding) and (moving := _moving(box, STEP)):
                axis, span, slope = moving
                if early or span.length > slope:
                    found[func] = Window(axis, span.base, span.high + 1 - (0 if early else slope), slope)
        return found

    def _lanes(self) -> dict[Func, Window]:
        found = {}
        for func, box in self.full.items():
            if (moving := _moving(box, f"thread{self.lane_axis}")) and moving[1].length > moving[2]:
                axis, span, slope = moving
                first = (span.low + span.high + 1 - slope) // 2
                # An input's own window is an aligned vector.
                found[func] = Window(
                    axis, span.base, (first + slope // 2) // slope * slope if func.is_source else first, slope
                )
        return found

    def owned(self, func: Func, box: Box) -> Box:
        """What a thread computes or loads of a func in one step, of the `box` that it reads."""
        for windows in (self.slides, self.lanes):
            box = windows[func].applied(box) if func in windows else box
        return box

    def streams(self, func: Func) -> bool:
        """Whether each step and each part of the thread's box reads new elements of it, unlike a filter's weights."""
        moving = {v.name for spans in self.full[func] for span in spans for v in span.base.variables}
        wanted = (c.variables for c, n in zip(self.corner, self.strips, strict=True) if n > 1)
        return all(v.name in moving for each in wanted for v in each[-1:])

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        """Of the loop over threads."""
        extents = [n + (sum(self.halo) if axis == self.lane_axis else 0) for axis, n in enumerate(self.counts)]
        return tuple(Variable(f"thread{axis}", extents[axis]) for axis in self.order if extents[axis] != 1)

    @property
    def count(self) -> Extent:
        return math.prod(v.extent for v in self.variables)

    @cached_property
    def closed(self) -> dict[str, Index]:
        """The open variables in terms of the loops' own."""
        closed = _closed(STEP, self.steps + self.warm_up, self.warm_up)
        if (axis := self.lane_axis) is not None:
            closed |= _closed(f"thread{axis}", self.counts[axis] + sum(self.halo), self.halo[0])
        return closed


@dataclass(eq=False)
class Layout:
    """Raises `Impossible` or `Unbounded`."""

    pipeline: Pipeline
    plan: LoopNest
    target: Target
    tiles: dict[Func, SharedTile] = field(default_factory=dict)
    phases: list[Phase] = field(default_factory=list)
    variables: tuple[Variable, ...] = ()  # of the loop over blocks, if they have tiles
    warm_up: int = 0

    def __post_init__(self) -> None:
        pipeline, fields, root = self.pipeline, self.plan.pinned(), self.pipeline.root
        self.threads, self.turns, self.box, self.order = (fields[k] for k in ("threads", "turns", "box", "order"))
        self.shared = [func for func in pipeline.funcs if func.name in fields["shared"]]
        counters = ((fold, f"term{k}") for k, fold in enumerate(pipeline.folds))
        self.unrollings = {fold: unrolling(fold, fields["terms"], counter) for fold, counter in counters}
        origin, extents = (ZERO,) * len(root.shape), root.shape
        if tile := self.plan.tile:
            origin, extents = self._tile_origin(tile), tile
            self._place_stages(box_at(origin, tile))
        loops: dict[str, Any] = {name: fields.get(name) for name in ("axis", "steps", "sliding", "prefetch", "shuffle")}
        self.phases.append(
            Phase(pipeline, root, origin, extents, self.box, self.order, self.tiles, self.unrollings, **loops)
        )
        if 2 * sum(self.phases[-1].halo) > self.target.wave:
            raise Impossible("the halo would take more than half of a wave's lanes", "shuffle", "box")

    def _tile_origin(self, tile: Sequence[int]) -> tuple[Index, ...]:
        axis = self.plan.axis if self.turns > 1 else None
        strips = [n * (self.turns if k == axis else 1) for k, n in enumerate(tile)]
        counts = [ceil_div(extent, n) for extent, n in zip(self.pipeline.root.shape, strips, strict=True)]
        self.variables = tuple(Variable(f"block{k}", counts[k]) for k in self.order if counts[k] != 1)
        return tuple(
            variable(f"block{k}", counts[k]) * strips[k] + (_open(TURN) * n if k == axis else ZERO)
            for k, n in enumerate(tile)
        )

    def _place_stages(self, tile: Box) -> None:
        if not self.shared:
            return
        pipeline, terms = self.pipeline, footprints(self.pipeline).terms
        rings: dict[Func, Window] = {}

        def rounded(func: Func, box: Box) -> Box:
            if func not in self.shared:
                return box
            hull = tuple((_hull(func, axis, spans),) for axis, spans in enumerate(box))
            moving = _moving(hull, TURN) if func.name in (self.plan.sliding or ()) else None
            if moving and moving[1].length > moving[2] and moving[0] != self._order_of(func)[-1]:
                axis, span, slope = moving
                rings.setdefault(func, Window(axis, span.base, span.high + 1 - slope, slope))
            sizes = zip(hull, self._box_of(func, hull, rings.get(func)), strict=True)
            return tuple((span._replace(high=span.high + -span.length % n),) for (span,), n in sizes)

        def owned(func: Func, box: Box) -> Box:
            return rings[func].applied(rounded(func, box)) if func in rings else rounded(func, box)

        full = infer(pipeline.funcs, {pipeline.root: tile}, terms, (), rounded)
        full = {func: rounded(func, box) for func, box in full.items()}
        read = infer(pipeline.funcs, {pipeline.root: tile}, terms, (), owned) if rings else full
        self.warm_up = max((_behind(window, full[func]) for func, window in rings.items()), default=0)
        for func in self.shared:
            computed, ring = owned(func, read[func]), rings.get(func)
            origin = tuple(span.base + span.low for (span,) in computed)
            extents = [span.length for (span,) in computed]
            box, order = self._box_of(func, computed, ring), self._order_of(func)
            self.phases.append(Phase(pipeline, func, origin, tuple(extents), box, order, self.tiles, self.unrollings))
            if ring:
                extents[ring.axis] = max(ring.first + ring.size - read[func][ring.axis][0].low, ring.size)
            strides = self._strides(func, extents, order)
            closed = tuple(c.substitute(lambda v: self.closed.get(v.name)) for c in origin)
            self.tiles[func] = SharedTile(func.name, func.dtype, closed, tuple(extents), strides, ring and ring.axis)

    def _order_of(self, func: Func) -> tuple[int, ...]:
        """A stage's axes follow the results' axes that they move with. The others come first."""
        ranks = [max(map(self.order.index, axes), default=-1) for axes in footprints(self.pipeline).lineage[func]]
        return tuple(sorted(range(len(ranks)), key=ranks.__getitem__))

    def _box_of(self, func: Func, hull: Box, ring: Window | None) -> tuple[int, ...]:
        box = [
            self.box[max(axes, key=self.order.index)] if axes else 1 for axes in footprints(self.pipeline).lineage[func]
        ]
        box = [min(n, span.length) for n, (span,) in zip(box, hull, strict=True)]
        if ring:
            box[ring.axis] = 1
        return tuple(box)

    def _strides(self, func: Func, extents: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
        """Lines are an odd number of vectors apart, so that threads on different lines meet in no bank."""
        strides, stride = [0] * len(extents), 1
        for axis in reversed([axis for axis in order if extents[axis] > 1]):
            strides[axis], stride = stride, stride * extents[axis]
            vector = self.target.access_bytes // func.dtype.itemsize
            if strides[axis] == 1 and stride % (2 * vector) == 0:
                stride += vector
        return tuple(strides)

    @property
    def closed(self) -> dict[str, Index]:
        return _closed(TURN, self.turns + self.warm_up, self.warm_up)

    def array(self, func: Func) -> Array | None:
        """Where a func is read from, if it is in memory."""
        if func in self.tiles:
            return Array.of_tile(func, self.tiles[func])
        return Array.of_input(func) if func.load else None

    def results(self, phase: Phase) -> list[Array]:
        """Where each value of a phase's func goes."""
        func = phase.func
        if func in self.tiles:
            return [Array.of_tile(func, self.tiles[func])]
        return [Array(store.buffer, store.offset, func.axes, func.shape) for store in self.pipeline.stores]

    @cached_property
    def blocks(self) -> Extent:
        if self.plan.tile:
            return math.prod(v.extent for v in self.variables)
        phase, wave = self.phases[-1], self.target.wave
        lanes = sum(phase.halo)
        if not lanes:
            return ceil_div(phase.count, self.threads)
        return ceil_div(ceil_div(phase.count - lanes, wave - lanes), self.threads // wave)

    @cached_property
    def places(self) -> dict[SharedTile, int]:
        """Liveness: a tile takes the lowest place that no tile holds which a phase to come still reads."""
        last_read = {func: k for k, phase in enumerate(self.phases) for func in phase.full if func in self.tiles}
        places: dict[SharedTile, int] = {}
        rings = [func for func, tile in self.tiles.items() if tile.ring is not None]
        for func in dict.fromkeys([*rings, *self.tiles]):
            tile, born = self.tiles[func], self.shared.index(func)
            live = [t for f, t in self.tiles.items() if t in places and (f in rings or last_read[f] >= born)]
            start, vector = 0, self.target.access_bytes // tile.dtype.itemsize
            for other in sorted((t for t in live if t.dtype == tile.dtype), key=places.__getitem__):
                if start + tile.size > places[other]:
                    start = max(start, ceil_div(places[other] + other.size, vector) * vector)
            places[tile] = start
        return places

    @property
    def shared_bytes(self) -> int:
        return sum(ceil_div(n * dtype.itemsize, 16) * 16 for dtype, n in shared_sizes(self.places).items())


def _hull(func: Func, axis: int, spans: Sequence[Span]) -> Span:
    """One dense span that holds all that is read inside the func's shape."""
    extent, span = func.shape[axis], spans[0]
    if len(spans) == 1 and span.is_affine:
        low, high = span.low, span.high
        if span.base == ZERO and not func.continues and low < upper_bound(extent) and high >= 0:
            low, high = max(low, 0), min(high, upper_bound(extent) - 1)
        return Span(span.base, low, high)
    if is_dynamic(extent) or func.continues:
        raise Impossible(f"a tile reads {func.name} at places that no box of a fixed size holds", "shared")
    return whole(extent)
