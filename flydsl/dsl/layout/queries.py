"""Sizes, parts and coordinates of layouts, and arithmetic on integer tuples."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from flydsl.dsl.layout import leaves, tuples
from flydsl.dsl.layout.int_tuple import IntTuple, as_nested, wrap
from flydsl.dsl.layout.leaves import Basis, Leaf, show
from flydsl.dsl.layout.tuples import Nested
from flydsl.dsl.layout.types import ComposedLayout, Layout, Swizzle, Tile, as_layout, layout_of
from flydsl.dsl.numeric import Boolean
from flydsl.errors import ArgumentError


def _extents(value: Any, argument: str) -> Nested:
    """The shape of a layout or a tensor, or an integer tuple itself."""
    layout = getattr(value, "layout", value)
    return layout.extents if isinstance(layout, Layout | ComposedLayout) else as_nested(value, argument)


def rank(int_or_tuple: Any) -> int:
    return int_or_tuple.rank if isinstance(int_or_tuple, Tile) else len(tuples.modes(_extents(int_or_tuple, "value")))


def depth(int_or_tuple: Any) -> int:
    return tuples.depth(_extents(int_or_tuple, "value"))


def has_none(int_tuple: Any) -> bool:
    return tuples.has_none(as_nested(int_tuple, "int_tuple"))


def count(shape: Nested) -> Leaf:
    """The number of coordinates. A product that involves run-time extents is 64-bit, so that it cannot wrap."""
    factors = [extent for extent in tuples.flatten(shape) if not leaves.equals(extent, 1)]
    if tuples.has_none(shape):
        raise ArgumentError(f"int_tuple: {show(shape)} has a free position, and so no size")
    return tuples.product(tuple(map(leaves.widen, factors) if len(factors) > 1 else factors))


def size(int_tuple: Any) -> Any:
    return wrap(count(_extents(int_tuple, "int_tuple")))


def _reach(extent: Leaf, stride: Leaf) -> Leaf:
    if type(stride) is int:
        stride = abs(stride)
    last = leaves.sub(extent, 1)
    return leaves.mul(last if isinstance(stride, Basis) or leaves.equals(stride, 1) else leaves.widen(last), stride)


def _span(layout: Layout | ComposedLayout) -> Nested:
    if isinstance(layout, ComposedLayout):
        return _span(layout.outer if isinstance(layout.inner, Swizzle) else layout.inner)
    pairs = layout.leaves()
    if any(leaves.equals(extent, 0) for extent, _ in pairs):
        return 0
    last = reduce(leaves.add, (_reach(extent, stride) for extent, stride in pairs), 0)
    return tuples.map_leaves(lambda leaf: leaves.add(leaf, 1), last)


def coshape(layout: Any) -> Any:
    """The extent of the layout's results: one integer, or with basis strides one for each coordinate."""
    return wrap(_span(layout_of(layout)))


def cosize(layout: Any) -> Any:
    """One more than the distance between the lowest offset and the highest."""
    return wrap(count(_span(layout_of(layout))))


def coprofile(layout: Any) -> Any:
    """The nesting of the layout's results, with zeros for leaves."""
    return wrap(tuples.map_leaves(lambda _: 0, _span(layout_of(layout))))


def get_shape(layout: Any) -> Any:
    return layout_of(layout).shape


def get_stride(layout: Any) -> Any:
    return layout_of(layout).stride


def get_scalar(int_tuple: Any) -> Any:
    if not isinstance(int_tuple, IntTuple | tuple | list):
        return int_tuple
    flat = tuples.flatten(as_nested(int_tuple, "int_tuple"))
    if len(flat) != 1:
        raise ArgumentError(f"int_tuple: {show(flat)} has {len(flat)} leaves, not one")
    return flat[0]


def get_leaves(input: Any, dynamic_only: bool = False) -> tuple[Leaf, ...]:
    nested = (input.extents, input.strides) if isinstance(input, Layout) else as_nested(input, "input")
    return tuple(leaf for leaf in tuples.flatten(nested) if not (dynamic_only and leaves.is_static(leaf)))


def _composed(value: Any) -> ComposedLayout:
    layout = layout_of(value, "input")
    if not isinstance(layout, ComposedLayout):
        raise ArgumentError(f"input: {layout} is not a composed layout")
    return layout


def composed_get_inner(input: Any) -> Any:
    return _composed(input).inner


def composed_get_offset(input: Any) -> Any:
    return _composed(input).offset


def composed_get_outer(input: Any) -> Any:
    return _composed(input).outer


def crd2idx(crd: Any, layout: Any) -> Any:
    coord = as_nested(crd, "crd")
    return wrap(layout(coord) if isinstance(layout, Swizzle) else layout_of(layout).offset_of(coord))


def idx2crd(index: Any, layout: Any) -> Any:
    """The coordinate whose offset is `index`. A mode of stride 0 gets coordinate 0."""
    return as_layout(layout).get_hier_coord(index)


def get_flat_coord(index: Any, layout: Any) -> Any:
    return as_layout(layout).get_flat_coord(index)


def get_1d_coord(index: Any, layout: Any) -> Any:
    return as_layout(layout).get_1d_coord(index)


def _leafwise(function: Callable[[Leaf, Leaf], Leaf], lhs: Any, rhs: Any) -> Nested:
    a, b = as_nested(lhs, "lhs"), as_nested(rhs, "rhs")
    if tuples.has_none((a, b)):
        raise ArgumentError(f"cannot compute with the free positions of {show(a)} and {show(b)}")
    return tuples.zip_leaves(function, a, b)


def int_tuple_add(lhs: Any, rhs: Any) -> Any:
    return wrap(_leafwise(leaves.add, lhs, rhs))


def int_tuple_sub(lhs: Any, rhs: Any) -> Any:
    return wrap(_leafwise(leaves.sub, lhs, rhs))


def int_tuple_mul(lhs: Any, rhs: Any) -> Any:
    return wrap(_leafwise(leaves.mul, lhs, rhs))


def int_tuple_div(lhs: Any, rhs: Any) -> Any:
    return wrap(_leafwise(leaves.div, lhs, rhs))


def int_tuple_mod(lhs: Any, rhs: Any) -> Any:
    return wrap(_leafwise(leaves.mod, lhs, rhs))


def int_tuple_product(int_tuple: Any) -> Any:
    return size(int_tuple)


def int_tuple_product_each(int_tuple: Any) -> Any:
    nested = as_nested(int_tuple, "int_tuple")
    return wrap(tuple(map(count, nested)) if isinstance(nested, tuple) else nested)


def int_tuple_product_like(lhs: Any, rhs: Any) -> Any:
    """Multiplies out the parts of `lhs` that face a leaf of `rhs`."""
    nested, guide = as_nested(lhs, "lhs"), as_nested(rhs, "rhs")
    free = tuples.map_leaves(lambda _: None, guide)
    return wrap(tuples.unflatten(map(count, tuples.pieces(nested, free, free=True)), guide))


def _divide_shape(a: Nested, b: Nested, divide: Callable[[Leaf, Leaf], Leaf]) -> Nested:
    """A tuple is divided mode by mode by a tuple, and from its first mode on by an integer."""
    if not isinstance(a, tuple):
        return divide(a, tuples.product(b))
    if isinstance(b, tuple):
        if len(b) > len(a):
            raise ArgumentError(f"rhs {show(b)} has rank {len(b)}, but lhs {show(a)} has only rank {len(a)}")
        return tuple(_divide_shape(x, y, divide) for x, y in zip(a, b, strict=False)) + a[len(b) :]
    quotients = []
    for mode in a:
        quotients.append(_divide_shape(mode, b, divide))
        b = divide(b, tuples.product(mode))
    return tuple(quotients)


def ceil_div(lhs: Any, rhs: Any) -> Any:
    return wrap(_divide_shape(as_nested(lhs, "lhs"), as_nested(rhs, "rhs"), leaves.ceil_div))


def shape_div(lhs: Any, rhs: Any) -> Any:
    """Like `ceil_div`, for extents of which one divides the other."""

    def divide(a: Leaf, b: Leaf) -> Leaf:
        if type(a) is int and type(b) is int and a and b and a % b and b % a:
            raise ArgumentError(f"shape_div: neither of {a} and {b} divides the other")
        return leaves.ceil_div(a, b)

    return wrap(_divide_shape(as_nested(lhs, "lhs"), as_nested(rhs, "rhs"), divide))


def _holds_everywhere(compare: Callable[[Leaf, Leaf], Any], lhs: Any, rhs: Any) -> Any:
    answers = tuples.flatten(_leafwise(compare, lhs, rhs))
    undecided = [answer for answer in answers if not isinstance(answer, bool)]
    if any(answer is False for answer in answers) or not undecided:
        return Boolean(all(answer is True for answer in answers))
    return reduce(operator.and_, undecided)


def elem_less(lhs: Any, rhs: Any) -> Any:
    """One Boolean: whether every leaf of `lhs` is below its leaf of `rhs`."""
    return _holds_everywhere(operator.lt, lhs, rhs)


def equal(lhs: Any, rhs: Any) -> Any:
    return _holds_everywhere(operator.eq, lhs, rhs)
