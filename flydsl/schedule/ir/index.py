"""Integer index expressions: sums of variables, floor quotients and remainders, simplified by their ranges.

Every view of a tensor folds into one of these, and the plans read contiguity and alignment off them. Extents, scales
and divisors may be dynamic sizes; bounds are then sizes too, and only what holds for all of them simplifies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

from flydsl.schedule.ir.interning import Interned
from flydsl.sizes import Extent, common_factor, gcd, is_dynamic, lower_bound, magnitude, provably_le, upper_bound

if TYPE_CHECKING:
    from flydsl.schedule.ir.scalar import Expr

_remembered = lru_cache(maxsize=1 << 14)  # fusion builds each region many times over, from the same indices


class Variable(Interned):
    """Takes the values 0 to `extent` - 1. With a `source`, it is a gather's index and that expression gives it."""

    name: str
    extent: Extent
    source: Expr | None

    def __new__(cls, name: str, extent: Extent, source: Expr | None = None) -> Self:
        return cls.intern(name, extent, source)

    @property
    def key(self) -> str:
        return self.name

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1


class Division(Interned):
    """The floor quotient or the remainder of an operand that is never negative."""

    operand: Index
    divisor: Extent
    remainder: bool

    def __new__(cls, operand: Index, divisor: Extent, remainder: bool) -> Self:
        return cls.intern(operand, divisor, remainder)

    @cached_property
    def key(self) -> str:
        return f"({self.operand}){'%' if self.remainder else '//'}{self.divisor}"

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = self.operand.bounds
        return (0, self.divisor - 1) if self.remainder else (low // self.divisor, high // self.divisor)


class Ramp(Interned):
    """max(operand, 0), or if `mirrored` its absolute value. Clamped and reflected coordinates are made of these."""

    operand: Index
    mirrored: bool

    def __new__(cls, operand: Index, mirrored: bool) -> Self:
        return cls.intern(operand, mirrored)

    @cached_property
    def key(self) -> str:
        return f"{'abs' if self.mirrored else 'ramp'}({self.operand})"

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = self.operand.bounds
        ends = high, -low if self.mirrored else 0
        return 0, next((a for a, b in (ends, ends[::-1]) if provably_le(b, a)), max(map(upper_bound, ends)))


Atom = Variable | Division | Ramp
Lookup = Callable[[Variable], "Index | None"]


class Index(Interned):
    terms: tuple[tuple[Atom, Extent], ...]
    constant: Extent

    def __new__(cls, terms: tuple[tuple[Atom, Extent], ...] = (), constant: Extent = 0) -> Self:
        return cls.intern(terms, constant)

    @staticmethod
    def of(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Index:
        merged: dict[Atom, int] = {}
        for atom, scale in terms:
            merged[atom] = merged.get(atom, 0) + scale
        ordered = sorted(merged.items(), key=lambda term: (-magnitude(term[1]), term[0].key))
        return Index(tuple(term for term in ordered if term[1]), constant)

    def __str__(self) -> str:
        return "+".join([*(f"{atom.key}*{scale}" for atom, scale in self.terms), str(self.constant)])

    def __add__(self, other: Index | int) -> Index:
        return _sum(self, other)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return _scaled(self, factor)

    def __floordiv__(self, divisor: int) -> Index:
        return divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divide(self, divisor)[1]

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for atom, scale in self.terms:
            first, last = atom.bounds
            low += scale * (first if scale > 0 else last)
            high += scale * (last if scale > 0 else first)
        return low, high

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        found = (
            v for atom, _ in self.terms for v in ((atom,) if isinstance(atom, Variable) else atom.operand.variables)
        )
        return tuple(dict.fromkeys(found))

    @cached_property
    def weight(self) -> int:
        """How much arithmetic it takes."""
        return sum(1 if isinstance(atom, Variable) else 2 + atom.operand.weight for atom, _ in self.terms)

    @property
    def least(self) -> int:
        return lower_bound(self.bounds[0])

    @property
    def most(self) -> int:
        return upper_bound(self.bounds[1])

    @property
    def multiple_of(self) -> int:
        """Every value is a multiple of this; 0 when the index is always 0."""
        return gcd(self.constant, *(scale for _, scale in self.terms))

    def substitute(self, lookup: Lookup) -> Index:
        """Replaces each variable for which `lookup` gives an index."""
        return _substituted(self, tuple(map(lookup, self.variables)))

    def evaluate(self, values: dict[str, int]) -> int:
        """The value at one point; variables that are not given are 0."""
        total = self.constant
        for atom, scale in self.terms:
            if isinstance(atom, Variable):
                total += scale * values.get(atom.name, 0)
            elif isinstance(atom, Ramp):
                total += scale * max(inner := atom.operand.evaluate(values), -inner if atom.mirrored else 0)
            else:
                total += scale * divmod(atom.operand.evaluate(values), atom.divisor)[atom.remainder]
        return total

    def step(self, name: str, distance: int = 1) -> int:
        """How far the index moves when the variable goes from 0 to `distance`."""
        return self.evaluate({name: distance}) - self.evaluate({})


ZERO = Index()


@_remembered
def _sum(a: Index, b: Index | int) -> Index:
    if not isinstance(b, Index):
        return Index(a.terms, a.constant + b) if b else a
    if not (a.terms and b.terms):
        return a + b.constant if a.terms else b + a.constant
    return Index.of(a.terms + b.terms, a.constant + b.constant)


@_remembered
def _scaled(index: Index, factor: int) -> Index:
    if factor in (0, 1):
        return index if factor else ZERO
    return Index(tuple((atom, scale * factor) for atom, scale in index.terms), index.constant * factor)


@_remembered
def _substituted(index: Index, values: tuple[Index | None, ...]) -> Index:
    total, lookup = Index((), index.constant), dict(zip(index.variables, values, strict=True)).get
    for atom, scale in index.terms:
        if isinstance(atom, Variable):
            part = lookup(atom) or Index(((atom, 1),))
        elif isinstance(atom, Ramp):
            part = ramp(atom.operand.substitute(lookup), atom.mirrored)
        else:
            part = divide(atom.operand.substitute(lookup), atom.divisor)[atom.remainder]
        total += part * scale
    return recombine(total)


@_remembered
def variable(name: str, extent: int, source: Expr | None = None) -> Index:
    return ZERO if extent == 1 else Index(((Variable(name, extent, source), 1),))


def ramp(index: Index, mirrored: bool = False) -> Index:
    if index.least >= 0:
        return index
    if index.most <= 0:
        return index * -1 if mirrored else ZERO
    return Index(((Ramp(index, mirrored), 1),))


def split_constant(index: Index) -> tuple[Index, int]:
    """The index without its static addend, and that addend. Indices a static distance apart share the first."""
    constant = index.constant
    static = constant.expr.constant if is_dynamic(constant) else constant
    return Index(index.terms, constant - static), static


def _split(index: Index, factor: int, constant: int) -> tuple[Index, Index]:
    """(a, b) with index = a * factor + b, where a takes each term that `factor` divides and b has `constant`."""
    whole = tuple((atom, scale // factor) for atom, scale in index.terms if scale % factor == 0)
    rest = tuple(term for term in index.terms if term[1] % factor)
    return Index(whole, (index.constant - constant) // factor), Index(rest, constant)


def _split_low(index: Index, factor: int) -> tuple[Index, Index]:
    """Like `_split`, with the least value of b between 0 and `factor` - 1."""
    low = _split(index, factor, index.constant)[1].bounds[0]
    if is_dynamic(low % factor) and not provably_le(low % factor + 1, factor):  # then b only has to stay above 0
        return _split(index, factor, index.constant - min(lower_bound(low), 0) // max(lower_bound(factor), 1) * factor)
    return _split(index, factor, index.constant - low // factor * factor)


@_remembered
def divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """The floor quotient and the remainder."""
    whole, rest = _split_low(index, divisor)
    if provably_le(rest.bounds[1] + 1, divisor):
        return whole, rest
    if not rest.terms:
        return whole + rest.constant // divisor, ZERO + rest.constant % divisor

    # A small part that never carries, such as the position in a vector, stays outside the division.
    factor = divisor
    for _, scale in rest.terms:
        factor = common_factor(factor, scale)
        if factor == 1:
            break
        large, small = _split_low(rest, factor)
        if provably_le(small.bounds[1] + 1, factor):
            quotient, remainder = divide(large, divisor // factor)
            return whole + quotient, remainder * factor + small

    quotient = Index(((Division(rest, divisor, False), 1),))
    remainder = Index(((Division(rest, divisor, True), 1),))
    (inner, scale), *others = rest.terms
    if isinstance(inner, Division) and scale == 1 and not others and rest.constant == 0:
        if not inner.remainder:
            quotient = inner.operand // (inner.divisor * divisor)
        elif inner.divisor % divisor == 0:
            quotient, remainder = divide(inner.operand, divisor)
            quotient %= inner.divisor // divisor
    return whole + quotient, remainder


def _rejoined(index: Index) -> Iterator[Index]:
    """Equal indices in which one remainder has been joined to what may be its quotient."""
    remainders = [(atom, scale) for atom, scale in index.terms if isinstance(atom, Division) and atom.remainder]
    for low, scale in remainders:
        without = index - Index(((low, scale),))
        yield without + (low.operand - low.operand // low.divisor * low.divisor) * scale
        for high, high_scale in remainders:
            if high_scale == scale * low.divisor:
                joined = recombine(high.operand * low.divisor + Index(((low, 1),)))
                yield without - Index(((high, high_scale),)) + joined % (high.divisor * low.divisor) * scale


def _is_signed(index: Index) -> bool:
    """Whether the sign of each scale is known, as bounds need. That of `width - 3` may not be."""
    return all(lower_bound(scale) > 0 or upper_bound(scale) < 0 for _, scale in index.terms)


@_remembered
def recombine(index: Index) -> Index:
    """Undoes splits such as x // 8 * 8 + x % 8, which is what a reshape of contiguous data leaves."""
    while True:
        lighter = next((other for other in _rejoined(index) if other.weight < index.weight and _is_signed(other)), None)
        if lighter is None:
            return index
        index = lighter


def dot(coordinates: Sequence[Index], strides: Sequence[int]) -> Index:
    return _dot(tuple(coordinates), tuple(strides))


@_remembered
def _dot(coordinates: tuple[Index, ...], strides: tuple[int, ...]) -> Index:
    total = ZERO
    for coordinate, stride in zip(coordinates, strides, strict=True):
        total += coordinate * stride
    return recombine(total)


def unflatten(index: Index, shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """The coordinates of a position in `shape`, whose axes run from slowest to fastest in `order`."""
    coordinates = [ZERO] * len(shape)
    axes = [axis for axis in (range(len(shape)) if order is None else order) if shape[axis] != 1]
    for axis in reversed(axes[1:]):
        index, coordinates[axis] = divide(index, shape[axis])
    if axes:
        coordinates[axes[0]] = index
    return tuple(coordinates)


def reshape(coordinates: Sequence[Index], shape: Sequence[int], new_shape: Sequence[int]) -> tuple[Index, ...]:
    """The same row-major position in another shape of equal size. Runs of axes with equal sizes map separately."""
    return _reshape(tuple(coordinates), tuple(shape), tuple(new_shape))


@_remembered
def _reshape(coordinates: tuple[Index, ...], shape: tuple[int, ...], new_shape: tuple[int, ...]) -> tuple[Index, ...]:
    result: list[Index] = []
    flat, size = ZERO, 1
    for coordinate, extent in zip(coordinates, shape, strict=True):
        if extent != 1:
            flat, size = flat * extent + coordinate, size * extent
        runs = (new_shape[len(result) : stop] for stop in range(len(result), len(new_shape) + 1))
        if (run := next((run for run in runs if math.prod(run) == size), None)) is not None:
            result += unflatten(recombine(flat), run)
            flat, size = ZERO, 1
    return (*result, *[ZERO] * (len(new_shape) - len(result)))
