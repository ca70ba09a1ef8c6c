"""Bounds inference: the box of each func that one box of results needs. Halos follow from it.

A box is symbolic. Its corner is written in the variables of the enclosing loops, and its extents are static.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from flydsl.schedule.ir.funcs import Fold, Func
from flydsl.schedule.ir.index import ZERO, Index, Ramp, Variable, split_constant, unflatten, variable
from flydsl.sizes import Extent, gcd, is_dynamic, upper_bound

LOCAL = "~"  # starts the name of a variable that runs inside a box
NEAR = 32  # spans with a wider gap between them stay apart, as the two ends of a `roll` do
MAX_SPANS = 32


class Unbounded(Exception):
    """A func is read at too many unrelated places."""


class Span(NamedTuple):
    """The coordinates `base + low`, `base + low + step` and so on, up to `base + high`.

    A coordinate that is not affine, such as a clamped one, leaves local variables in the base.
    """

    base: Index
    low: int
    high: int
    step: int = 1

    @property
    def length(self) -> int:
        return self.high - self.low + 1

    @property
    def is_affine(self) -> bool:
        return not _locals(self.base)

    @property
    def size(self) -> int:
        return _size(self)

    def coordinate(self, name: str) -> Index:
        return self.base + variable(LOCAL + name, (self.high - self.low) // self.step + 1) * self.step + self.low

    def slope(self, name: str) -> int | None:
        """How far the span moves with one step of this variable. None if that is not a static distance."""
        slope = 0
        for atom, scale in self.base.terms:
            if isinstance(atom, Variable):
                slope = scale if atom.name == name else slope
            elif any(v.name == name for v in atom.operand.variables):
                return None
        return None if is_dynamic(slope) else slope


Box = tuple[tuple[Span, ...], ...]  # for each axis, the spans that it takes


@lru_cache(maxsize=4096)
def _locals(index: Index) -> tuple[Variable, ...]:
    return tuple(v for v in index.variables if v.name.startswith(LOCAL))


@lru_cache(maxsize=1 << 14)
def _size(span: Span) -> int:
    return ((span.high - span.low) // span.step + 1) * math.prod(upper_bound(v.extent) for v in _locals(span.base))


@lru_cache(maxsize=1 << 14)
def _count(spans: tuple[Span, ...]) -> int:
    return sum(span.size for span in spans)


def counts(box: Box) -> list[int]:
    return list(map(_count, box))


def span_of(index: Index) -> Span:
    base, constant = split_constant(index)
    inside = [
        (atom, scale)
        for atom, scale in base.terms
        if all(v.name.startswith(LOCAL) for v in Index(((atom, 1),)).variables)
        and not is_dynamic(scale, *atom.bounds)
        and not isinstance(atom, Ramp)
    ]
    low, high = Index(tuple(inside), constant).bounds
    outside = Index(tuple(term for term in base.terms if term not in inside), base.constant)
    return Span(outside, low, high, gcd(*(scale for _, scale in inside)) or 1)


@lru_cache(maxsize=1 << 14)
def _span_at(index: Index, values: tuple[Index, ...]) -> Span:
    given = dict(zip(index.variables, values, strict=True))
    return span_of(index.substitute(given.get))


def _joined(spans: tuple[Span, ...], new: Span) -> tuple[Span, ...]:
    for k, old in enumerate(spans):
        if old.base == new.base and max(old.low, new.low) - min(old.high, new.high) <= NEAR:
            steps = (span.step for span in (old, new) if span.length > 1)
            hull = Span(old.base, min(old.low, new.low), max(old.high, new.high), gcd(old.low - new.low, *steps) or 1)
            return (*spans[:k], hull, *spans[k + 1 :])
    if len(spans) >= MAX_SPANS:
        raise Unbounded
    return (*spans, new)


class Unrolling(NamedTuple):
    """How a reduction runs: `counter`, if any, counts its steps, and `term` the terms that each step unrolls."""

    counter: Variable | None
    terms: int
    outer: tuple[Index, ...]  # each variable's part that the counter gives
    inner: tuple[int, ...]  # and the extent of its unrolled part


def unrolling(fold: Fold, terms: int, counter: str) -> Unrolling:
    """The innermost axes unroll whole, and then as large a factor of the next as keeps within `terms`."""
    inner: list[int] = []
    for v in reversed(fold.over):
        inner.insert(0, next(n for n in range(min(terms, gcd(v.extent)), 0, -1) if gcd(v.extent) % n == 0))
        terms = terms // inner[0] if inner[0] == v.extent else 1
    steps: list[Extent] = [v.extent // n for v, n in zip(fold.over, inner, strict=True)]
    count = math.prod(steps)
    outer = tuple(step * n for step, n in zip(unflatten(variable(counter, count), steps), inner, strict=True))
    return Unrolling(None if count == 1 else Variable(counter, count), math.prod(inner), outer, tuple(inner))


def fold_terms(unrollings: Mapping[Fold, Unrolling]) -> dict[str, Index]:
    """The values that the reductions' variables take within one step of their loops."""
    return {
        v.name: outer + variable(LOCAL + v.name, inner)
        for fold, how in unrollings.items()
        for v, outer, inner in zip(fold.over, how.outer, how.inner, strict=True)
    }


def infer(
    funcs: Sequence[Func],
    seeds: Mapping[Func, Box],
    terms: Mapping[str, Index],
    stored: Collection[Func] = (),
    computed: Callable[[Func, Box], Box] | None = None,
) -> dict[Func, Box]:
    """The box that is read of each func behind the `seeds`, which have their own boxes.

    Nothing is inferred behind a `stored` func. `computed(func, box)` gives the box over which a func is evaluated
    when `box` is read of it: less if it slides, more if it is rounded up.
    """
    boxes = dict(seeds)
    for func in reversed(funcs):
        if func not in boxes or not func.reads or (func in stored and func not in seeds):
            continue
        box = computed(func, boxes[func]) if computed else boxes[func]
        options = {name: _coordinates(func, axis, box[axis]) for axis, name in enumerate(func.axes)}
        for source, axes in _indices(func).items():
            wanted = boxes.get(source) or [()] * len(axes)
            boxes[source] = tuple(
                _widened(spans, indices, tuple(options.get(v.name) or (terms[v.name],) for v in variables))
                for spans, (indices, variables) in zip(wanted, axes, strict=True)
            )
    return boxes


# A search infers much the same boxes for each plan that it tries, so the steps below remember their results.


@lru_cache(maxsize=1024)
def _indices(func: Func) -> dict[Func, list[tuple[tuple[Index, ...], tuple[Variable, ...]]]]:
    """For each axis of each func that it reads, the different indices, and their variables."""
    reads: dict[Func, list[tuple[Index, ...]]] = {}
    for read in func.reads:
        reads.setdefault(read.func, []).append(read.indices)
    return {
        source: [(tuple(dict.fromkeys(axis)), _variables(axis)) for axis in zip(*places, strict=True)]
        for source, places in reads.items()
    }


def _variables(indices: Sequence[Index]) -> tuple[Variable, ...]:
    return tuple(dict.fromkeys(v for index in indices for v in index.variables))


@lru_cache(maxsize=4096)
def _coordinates(func: Func, axis: int, spans: tuple[Span, ...]) -> tuple[Index, ...]:
    return tuple(func.inside(axis, span.coordinate(func.axes[axis])) for span in spans)


@lru_cache(maxsize=1 << 14)
def _widened(
    spans: tuple[Span, ...], indices: tuple[Index, ...], options: tuple[tuple[Index, ...], ...]
) -> tuple[Span, ...]:
    """With all that the indices reach, if each of their variables takes each of its `options`."""
    choices = dict(zip(_variables(indices), options, strict=True))
    for index in indices:
        base, shift = split_constant(index)
        for values in itertools.product(*map(choices.__getitem__, base.variables)):
            span = _span_at(base, values)
            spans = _joined(spans, Span(span.base, span.low + shift, span.high + shift, span.step))
    return spans


def box_at(origin: Sequence[Index], extents: Sequence[int]) -> Box:
    corners = map(split_constant, origin)
    return tuple((Span(base, low, low + n - 1),) for (base, low), n in zip(corners, extents, strict=True))


def whole(extent: int) -> Span:
    return Span(ZERO, 0, extent - 1)
