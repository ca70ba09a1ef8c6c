"""Layouts, tiles, swizzles and composed layouts: immutable values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce, wraps
from typing import Any

from flydsl.dsl.layout import leaves, tuples
from flydsl.dsl.layout.int_tuple import as_nested, wrap
from flydsl.dsl.layout.leaves import Basis, Leaf, show
from flydsl.dsl.layout.svg import draw_layout
from flydsl.dsl.layout.tuples import Nested
from flydsl.dsl.numeric import Numeric
from flydsl.errors import ArgumentError

INT32_LIMIT = 2**31


class Layout:
    """A function from coordinates to offsets: the sum of each coordinate times its stride.

    `extents` and `strides` are plain nested tuples; `shape` and `stride` are the same as `IntTuple`s.
    """

    __slots__ = ("extents", "strides")

    def __init__(self, extents: Nested, strides: Nested) -> None:
        self.extents = extents
        self.strides = strides

    @classmethod
    def of_modes(cls, modes: Iterable[Layout]) -> Layout:
        parts = list(modes)
        return cls(tuple(part.extents for part in parts), tuple(part.strides for part in parts))

    @classmethod
    def of_leaves(cls, pairs: list[tuple[Leaf, Leaf]]) -> Layout:
        """A flat layout from (extent, stride) pairs: a leaf for one pair, and 1:0 for none."""
        extents, strides = zip(*(pairs or [(1, 0)]), strict=True)
        return cls(tuples.unwrap(extents), tuples.unwrap(strides))

    @property
    def shape(self) -> Any:
        return wrap(self.extents)

    @property
    def stride(self) -> Any:
        return wrap(self.strides)

    @property
    def rank(self) -> int:
        return len(tuples.modes(self.extents))

    @property
    def depth(self) -> int:
        return tuples.depth(self.extents)

    @property
    def is_leaf(self) -> bool:
        return not isinstance(self.extents, tuple)

    @property
    def is_static_shape(self) -> bool:
        return tuples.is_static(self.extents)

    @property
    def is_static_stride(self) -> bool:
        return tuples.is_static(self.strides)

    @property
    def is_static(self) -> bool:
        return self.is_static_shape and self.is_static_stride

    def leaves(self) -> list[tuple[Leaf, Leaf]]:
        return list(zip(tuples.flatten(self.extents), tuples.flatten(self.strides), strict=True))

    def __getitem__(self, mode: Any) -> Layout:
        return Layout(tuples.at(self.extents, mode), tuples.at(self.strides, mode))

    def __iter__(self) -> Iterator[Layout]:
        return map(Layout, tuples.modes(self.extents), tuples.modes(self.strides))

    def __call__(self, *coord: Any) -> Any:
        return _call(self, coord)

    def offset_of(self, coord: Nested, *, wide: bool = False) -> Nested:
        """The offset of `coord`, in which None counts as 0.

        Run-time arithmetic is 64-bit if static sizes need it, or, with `wide`, if run-time sizes might.
        """
        pairs = self.leaves()
        digits = tuples.natural(coord, self.extents)
        if not all(type(digit) is int for digit in digits) and _may_wrap(pairs, digits, wide and not self.is_static):
            digits = [leaves.widen(digit) for digit in digits]
        if wide:
            pairs = [(extent, leaves.widen(stride)) for extent, stride in pairs]
        terms = [leaves.mul(digit, stride) for digit, (_, stride) in zip(digits, pairs, strict=True)]
        return reduce(leaves.add, terms, 0)

    def offset_multiple(self, coord: Nested) -> int:
        """A number of which the offset of `coord` is known to be a multiple."""
        moving = tuples.flatten(tuple(tuples.pieces(self.strides, coord, free=False)))
        return math.gcd(*map(leaves.divisibility, moving))

    def sliced(self, coord: Nested) -> Layout:
        """The modes where `coord` is None."""
        extents, strides = (tuples.pieces(part, coord, free=True) for part in (self.extents, self.strides))
        return Layout(tuples.unwrap(extents), tuples.unwrap(strides))

    def _flat_coord_of(self, index: Any) -> list[Leaf]:
        offset = as_nested(index, "index")
        return [_digit(offset, extent, stride) for extent, stride in self.leaves()]

    def get_hier_coord(self, index: Any) -> Any:
        """The coordinate whose offset is `index`, nested like the shape."""
        return wrap(tuples.unflatten(self._flat_coord_of(index), self.extents))

    def get_flat_coord(self, index: Any) -> Any:
        digits = self._flat_coord_of(index)
        return wrap(digits[0] if self.is_leaf else tuple(digits))

    def get_1d_coord(self, index: Any) -> Any:
        flat = tuples.flatten(self.extents)
        return wrap(Layout(flat, tuples.compact_strides(flat)).offset_of(tuple(self._flat_coord_of(index))))

    def __fly_flatten__(self) -> tuple[Nested, tuple[int, ...]]:
        parts = (self.extents, self.strides)
        return parts, tuple(map(leaves.divisibility, tuples.flatten(parts)))

    @classmethod
    def __fly_unflatten__(cls, static: tuple[int, ...], children: list[Any]) -> Layout:
        for leaf, divisibility in zip(tuples.flatten(tuple(children)), static, strict=True):
            if isinstance(leaf, Numeric):
                leaves.multiple_of(leaf, divisibility)
        return cls(*children)

    def __fly_carried__(self) -> Layout:
        def plain(leaf: Leaf) -> Leaf:
            return leaf.with_value(leaf.ir_value()) if hasattr(leaf, "divisibility") else leaf

        return Layout(*tuples.map_leaves(plain, (self.extents, self.strides)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return tuples.same((self.extents, self.strides), (other.extents, other.strides))

    def __hash__(self) -> int:
        return hash(self.notation())

    def notation(self) -> str:
        return f"{show(self.extents)}:{show(self.strides)}"

    def __repr__(self) -> str:
        return f"Layout<{self.notation()}>"

    def _repr_svg_(self) -> str | None:
        return draw_layout(self)


def _may_wrap(pairs: list[tuple[Leaf, Leaf]], digits: list[Leaf], is_unbounded: bool) -> bool:
    """Whether 32-bit arithmetic could get the sum of the digits times their strides wrong."""
    if len(pairs) == 1 and leaves.equals(pairs[0][1], 1):
        return False
    known = [(extent if type(extent) is int else 2, stride) for extent, stride in pairs if type(stride) is int]
    if is_unbounded or sum(abs(stride) * (extent - 1) for extent, stride in known) >= INT32_LIMIT:
        return True
    is_unsigned = any(type(digit) is not int and not digit.dtype.signed for digit in digits)
    return is_unsigned and any(stride < 0 for _, stride in known)


def _digit(offset: Nested, extent: Leaf, stride: Leaf) -> Leaf:
    if isinstance(stride, Basis):
        offset, stride = tuples.at(offset, stride.modes), stride.value
    if isinstance(offset, tuple) or offset is None:
        raise ArgumentError(f"index: {show(offset)} is not a single integer")
    if leaves.equals(stride, 0) or leaves.equals(extent, 1):
        return 0
    return leaves.mod(leaves.div(offset, stride), extent)


def _call(layout: AnyLayout, arguments: tuple[Any, ...]) -> Any:
    coord = as_nested(tuples.unwrap(arguments), "coord")
    if isinstance(coord, tuple) and len(arguments) == 1 and layout.rank == 1 and len(coord) != 1:
        coord = (coord,)
    return layout.sliced(coord) if tuples.has_none(coord) else wrap(layout.offset_of(coord))


@dataclass(frozen=True, repr=False)
class Swizzle:
    """XORs the `mask` bits that start at bit `base` with the bits `shift` places above them."""

    mask: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        if not all(isinstance(field, int) and field >= 0 for field in (self.mask, self.base, self.shift)):
            raise ArgumentError(f"swizzle: mask, base and shift must be non-negative ints, but it is {self}")
        if self.mask and not self.shift:
            raise ArgumentError(f"swizzle: {self} has a shift of 0, which would map several offsets to one")

    @classmethod
    def get(cls, mask: int, base: int, shift: int) -> Swizzle:
        return cls(mask, base, shift)

    @property
    def period(self) -> int:
        """Adding a multiple of this commutes with the swizzle."""
        return 1 << (self.mask + self.base + self.shift)

    def __call__(self, offset: Leaf) -> Leaf:
        return offset ^ ((offset >> self.shift) & (((1 << self.mask) - 1) << self.base)) if self.mask else offset

    def notation(self) -> str:
        return f"S<{self.mask},{self.base},{self.shift}>"

    def __repr__(self) -> str:
        return self.notation()


@dataclass(frozen=True, eq=False, repr=False)
class ComposedLayout:
    """Maps a coordinate c to `inner(offset + outer(c))`. It has the shape of `outer`, and no strides."""

    inner: Swizzle | AnyLayout
    origin: Nested
    outer: AnyLayout

    @property
    def offset(self) -> Any:
        return wrap(self.origin)

    @property
    def extents(self) -> Nested:
        return self.outer.extents

    @property
    def shape(self) -> Any:
        return self.outer.shape

    @property
    def stride(self) -> Any:
        raise ArgumentError(f"{self} has no strides; those of its `outer` layout may be what you want")

    @property
    def rank(self) -> int:
        return self.outer.rank

    @property
    def depth(self) -> int:
        return self.outer.depth

    @property
    def is_leaf(self) -> bool:
        return self.outer.is_leaf

    @property
    def is_static_shape(self) -> bool:
        return self.outer.is_static_shape

    @property
    def is_static(self) -> bool:
        inner_is_static = isinstance(self.inner, Swizzle) or self.inner.is_static
        return inner_is_static and tuples.is_static(self.origin) and self.outer.is_static

    def map_layout(self, function: Callable[[Any], Any]) -> ComposedLayout:
        return ComposedLayout(self.inner, self.origin, function(self.outer))

    def __getitem__(self, mode: Any) -> ComposedLayout:
        return self.map_layout(lambda outer: outer[mode])

    def __call__(self, *coord: Any) -> Any:
        return _call(self, coord)

    def offset_of(self, coord: Nested, *, wide: bool = False) -> Nested:
        step = self.outer.offset_of(coord, wide=wide)
        if not isinstance(self.inner, Swizzle):
            return self.inner.offset_of(leaves.add(self.origin, step), wide=wide)
        # Whole periods stay outside the XOR, where they become the immediate offsets of instructions.
        periods = step - step % self.inner.period if type(step) is int else 0
        return leaves.add(self.inner(leaves.add(self.origin, leaves.sub(step, periods))), periods)

    def sliced(self, coord: Nested) -> ComposedLayout:
        if isinstance(self.outer, ComposedLayout):
            return self.map_layout(lambda outer: outer.sliced(coord))
        origin = leaves.add(self.origin, self.outer.offset_of(coord))
        return ComposedLayout(self.inner, origin, self.outer.sliced(coord))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ComposedLayout):
            return NotImplemented
        return self.inner == other.inner and tuples.same(self.origin, other.origin) and self.outer == other.outer

    def __hash__(self) -> int:
        return hash(self.notation())

    def notation(self) -> str:
        return f"{self.inner.notation()} o {show(self.origin)} o {self.outer.notation()}"

    def __repr__(self) -> str:
        return f"ComposedLayout<{self.notation()}>"

    def _repr_svg_(self) -> str | None:
        return draw_layout(self)


AnyLayout = Layout | ComposedLayout


@dataclass(frozen=True, repr=False)
class Tile:
    """A tiler for each mode: an extent, a layout, another tile, or None to leave the mode alone."""

    entries: tuple[Any, ...]

    @property
    def rank(self) -> int:
        return len(self.entries)

    def unpack(self) -> tuple[Any, ...]:
        return tuple(entry.unpack() if isinstance(entry, Tile) else entry for entry in self.entries)

    def notation(self) -> str:
        parts = (entry.notation() if isinstance(entry, Layout | Tile) else show(entry) for entry in self.entries)
        return "[" + "|".join(parts) + "]"

    def __repr__(self) -> str:
        return f"Tile<{self.notation()}>"


def as_layout(value: Any, argument: str = "layout") -> Layout:
    if not isinstance(value, Layout):
        raise ArgumentError(f"{argument}: expected a layout with strides, but found {value!r}")
    return value


def layout_of(value: Any, argument: str = "layout") -> AnyLayout:
    """A layout itself, or a tensor's."""
    layout = getattr(value, "layout", value)
    if not isinstance(layout, Layout | ComposedLayout):
        raise ArgumentError(f"{argument}: expected a layout or a tensor, but found {value!r}")
    return layout


def plain_layout_of(value: Any, argument: str = "layout") -> Layout:
    """The layout that takes the coordinates of a layout, a composed layout or a tensor."""
    layout = layout_of(value, argument)
    return layout if isinstance(layout, Layout) else plain_layout_of(layout.outer)


def lifted(function: Callable[..., Layout]) -> Callable[..., Any]:
    """Extends a function of a layout to composed layouts and tensors, which keep all else."""

    @wraps(function)
    def apply(layout: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(layout, "map_layout"):
            return layout.map_layout(lambda inside: apply(inside, *args, **kwargs))
        return function(as_layout(layout), *args, **kwargs)

    return apply
