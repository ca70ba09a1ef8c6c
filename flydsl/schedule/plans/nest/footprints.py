"""What one result of a pipeline needs of each func. It shows the windows, and which stages are worth keeping."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from flydsl.schedule.ir.funcs import Func, Pipeline, own_coordinates
from flydsl.schedule.ir.index import Index, split_constant
from flydsl.schedule.plans.nest.bounds import NEAR, Box, Span, box_at, fold_terms, infer, unrolling
from flydsl.sizes import gcd, magnitude, upper_bound

ALL_TERMS = 1 << 30
SHIFTED_READS = 3  # fewer reads of an input, as in a difference of neighbours, are no stencil


@dataclass(frozen=True)
class Footprints:
    funcs: list[Func]
    boxes: dict[Func, Box]
    terms: dict[str, Index]  # every term of every reduction

    @property
    def root(self) -> Func:
        return self.funcs[-1]

    @cached_property
    def lineage(self) -> dict[Func, tuple[tuple[int, ...], ...]]:
        """For each axis of each func, the axes of the results that it moves with."""
        number = {name: axis for axis, name in enumerate(self.root.axes)}
        return {
            func: tuple(
                tuple(sorted({number[v.name] for span in spans for v in span.base.variables if v.name in number}))
                for spans in box
            )
            for func, box in self.boxes.items()
        }

    @cached_property
    def halos(self) -> dict[int, int]:
        """For each axis of the results whose neighbours share data, how much of it they share at the most."""
        found: dict[int, int] = {}
        for func, box in self.boxes.items():
            for spans, axes in zip(box, self.lineage[func], strict=True):
                for span in spans:
                    for axis in axes:
                        found[axis] = max(found.get(axis, 0), self._shared(span, axis))
        return {axis: halo for axis, halo in found.items() if halo > 0}

    def overlapping(self, axis: int) -> set[str]:
        """The names of the funcs of which neighbouring results along the axis need the same elements."""
        spans = ((func, span) for func, box in self.boxes.items() for each in box for span in each)
        return {func.name for func, span in spans if self._shared(span, axis) > 0 and span.size > 1}

    def _shared(self, span: Span, axis: int) -> int:
        slope = span.slope(self.root.axes[axis])
        return span.size if slope is None else span.length - abs(slope) if slope else 0

    @cached_property
    def spanned(self) -> list[int]:
        """The axes of the results along which each of them needs all of a computed func, as after a reduction."""
        return sorted(
            {
                axis
                for func, box in self.boxes.items()
                for spans, axes in zip(box, self.lineage[func], strict=True)
                if any(not span.base.variables and span.length > 1 for span in spans)
                for axis in axes
            }
        )

    @cached_property
    def reused(self) -> list[Func]:
        """The funcs of which several points of one reader want the same element, seen through padding."""
        found = {func for reader in self.funcs for func in _reused_by(reader)}
        for func in reversed(self.funcs):
            if func in found and func.only_selects and not func.load:
                found.remove(func)
                found.update(read.func for read in func.reads)
        return [func for func in self.funcs if func in found]

    @cached_property
    def windowed(self) -> set[Func]:
        """The funcs that are read at neighbouring places, and what they read in turn."""
        found = {func for reader in self.funcs for func in _shifted_by(reader, 2)}
        for func in reversed(self.funcs):
            if func in found and func.only_selects:
                found.update(read.func for read in func.reads)
        return found

    @cached_property
    def has_windows(self) -> bool:
        """Whether the region is a stencil, a filter or a pooling, which only a nest runs well."""
        if any(not func.only_selects for func in self.windowed):
            return True
        if any(_shifted_by(reader, SHIFTED_READS) for reader in self.funcs):
            return True
        spans = [span for func, box in self.boxes.items() if func.load for each in box for span in each]
        windows = [span for span in spans if self._is_window(span)]
        return len(windows) > (0 if any(func.folds for func in self.funcs) else 1)

    def _is_window(self, span: Span) -> bool:
        """Whether it is several coordinates that move with a result, and that a result near it needs too."""
        if span.size == 1 or not span.is_affine or span.step > NEAR:
            return False
        slopes = (
            (abs(span.slope(name) or 0), upper_bound(n))
            for name, n in zip(self.root.axes, self.root.shape, strict=True)
        )
        return any(0 < slope < span.length and slope * n > 2 * span.step for slope, n in slopes)


def _shifted_by(reader: Func, least: int) -> set[Func]:
    """The funcs that are read through a window, or at `least` small shifts."""
    found: set[Func] = set()
    terms = {v.name for fold in reader.folds for v in fold.over}
    shifts: dict[tuple[Func, tuple[Index, ...]], set[tuple[int, ...]]] = {}
    for read in reader.reads:
        if any(_overlaps(index, terms) for index in read.indices):
            found.add(read.func)
        elif read.indices:
            bases, constants = zip(*map(split_constant, read.indices), strict=True)
            shifts.setdefault((read.func, bases), set()).add(constants)
    for (func, bases), places in shifts.items():
        pairs = ((a, b) for a in places for b in places if a < b)
        if len(places) >= least and any(all(map(_is_near, bases, a, b)) for a, b in pairs):
            found.add(func)
    return found


def _is_near(base: Index, a: int, b: int) -> bool:
    """Whether two shifts of an index meet the same elements in most of their range, unlike halves or odd and even."""
    is_short = abs(a - b) <= min(NEAR, (base.most - base.least) // 2)
    return a == b or (is_short and (a - b) % max(gcd(*(scale for _, scale in base.terms)), 1) == 0)


def _overlaps(index: Index, terms: Collection[str]) -> bool:
    """Whether different results' reductions meet the same element, unlike the rows of a reshaped tensor."""
    if len({v.name in terms for v in index.variables}) < 2:
        return False
    reach = 0
    for step, extent in sorted((magnitude(index.step(v.name)), upper_bound(v.extent)) for v in index.variables):
        if 0 < step <= reach:
            return True
        reach += step * (extent - 1)
    return False


def _reused_by(reader: Func) -> set[Func]:
    moving = {name for name, extent in zip(reader.axes, reader.shape, strict=True) if extent != 1}
    return _shifted_by(reader, 2) | {read.func for read in reader.reads if not moving <= read.free}


_known: WeakKeyDictionary[Pipeline, Footprints] = WeakKeyDictionary()


def footprints(pipeline: Pipeline) -> Footprints:
    """Raises `Unbounded`."""
    if pipeline not in _known:
        root = pipeline.root
        looped = {fold: unrolling(fold, ALL_TERMS, f"{fold.over[0].name}.step") for fold in pipeline.folds}
        terms, corner = fold_terms(looped), own_coordinates(root.name, root.shape)
        boxes = infer(pipeline.funcs, {root: box_at(corner, [1] * len(corner))}, terms)
        _known[pipeline] = Footprints(pipeline.funcs, boxes, terms)
    return _known[pipeline]
