"""Constructors of integer tuples, layouts and tiles."""

from __future__ import annotations

from typing import Any

from flydsl.dsl.layout import leaves, tuples
from flydsl.dsl.layout.int_tuple import IntTuple, as_nested, wrap
from flydsl.dsl.layout.leaves import Basis, Leaf, show
from flydsl.dsl.layout.tuples import Nested
from flydsl.dsl.layout.types import ComposedLayout, Layout, Swizzle, Tile, plain_layout_of
from flydsl.errors import ArgumentError


def make_int_tuple(elems: Any) -> Any:
    return wrap(as_nested(elems, "elems"))


def make_shape(*shape: Any) -> Any:
    return wrap(as_shape(shape))


def make_stride(*stride: Any) -> Any:
    return wrap(as_nested(stride, "stride"))


def make_coord(*coord: Any) -> Any:
    return wrap(as_nested(coord, "coord"))


def as_shape(value: Any, argument: str = "shape") -> Nested:
    shape = as_nested(value, argument)
    for extent in tuples.flatten(shape):
        if extent is None or isinstance(extent, Basis) or (type(extent) is int and extent < 0):
            raise ArgumentError(f"{argument}: {show(shape)} has the extent {show(extent)}, which is not a count")
    return shape


def make_layout(shape: Any, stride: Any = None) -> Layout:
    """Without `stride`, the compact layout whose first mode is fastest."""
    extents = as_shape(shape)
    strides = tuples.compact_strides(extents) if stride is None else as_nested(stride, "stride")
    if not tuples.congruent(extents, strides) or tuples.has_none(strides):
        raise ArgumentError(f"stride: {show(strides)} does not have one integer for each extent of {show(extents)}")
    return Layout(extents, strides)


def _compact_in_order(shape: Nested, keys: list[Any]) -> Layout:
    """A compact layout in which leaves with lower keys are faster. A key of None gets stride 0."""
    extents = tuples.flatten(shape)
    order = sorted((leaf for leaf, key in enumerate(keys) if key is not None), key=keys.__getitem__)
    strides = dict(zip(order, tuples.compact_strides(tuple(extents[leaf] for leaf in order)), strict=True))
    return Layout(shape, tuples.unflatten((strides.get(leaf, 0) for leaf in range(len(extents))), shape))


def _order_keys(shape: Nested, order: Nested) -> list[int]:
    if type(order) is int:
        return [order] * len(tuples.flatten(shape))
    if not isinstance(order, tuple) or len(order) != len(tuples.modes(shape)):
        raise ArgumentError(f"order: {show(order)} does not have a static integer for each mode of {show(shape)}")
    return [key for mode, entry in zip(tuples.modes(shape), order, strict=True) for key in _order_keys(mode, entry)]


def make_ordered_layout(shape: Any, order: Any) -> Layout:
    """A compact layout whose mode with the lowest `order` is fastest."""
    extents = as_shape(shape)
    return _compact_in_order(extents, _order_keys(extents, as_nested(order, "order")))


def make_identity_layout(shape: Any) -> Layout:
    """The layout that maps each coordinate to itself."""

    def strides(mode: Nested, path: tuple[int, ...]) -> Nested:
        if isinstance(mode, tuple):
            return tuple(strides(entry, (*path, index)) for index, entry in enumerate(mode))
        return Basis(1, path) if path else 1

    extents = as_shape(shape)
    return Layout(extents, strides(extents, ()))


def _stride_key(stride: Leaf) -> tuple[int, int]:
    """Static strides by size, then the others as they come."""
    return (1, abs(stride)) if type(stride) is int else (2, 0)


def make_layout_like(ref: Any) -> Layout:
    """A compact layout in the stride order of `ref`. A stride of 0 stays 0."""
    layout = plain_layout_of(ref, "ref")
    keys = [None if leaves.equals(stride, 0) else _stride_key(stride) for _, stride in layout.leaves()]
    return _compact_in_order(layout.extents, keys)


def make_fragment_layout_like(tensor: Any) -> Layout:
    """A layout for registers: mode 0 is fastest, and the others follow in stride order. No two elements overlap."""
    layout = plain_layout_of(tensor, "tensor")
    first = len(tuples.flatten(tuples.modes(layout.extents)[:1]))
    keys = [
        None if leaves.equals(extent, 1) else (0, 0) if leaf < first else _stride_key(stride)
        for leaf, (extent, stride) in enumerate(layout.leaves())
    ]
    return _compact_in_order(layout.extents, keys)


def _tile_entry(entry: Any) -> Any:
    if entry is None or isinstance(entry, Layout | Tile):
        return entry
    if isinstance(entry, tuple | list):
        return make_tile(*entry)
    extent = as_nested(entry, "tile")
    if isinstance(extent, Basis) or (type(extent) is int and extent < 1):
        raise ArgumentError(f"tile: the extent {show(extent)} is not positive")
    return extent


def make_tile(*args: Any) -> Tile:
    return Tile(tuple(map(_tile_entry, args)))


def as_tiler(value: Any) -> Layout | Tile | None:
    """A layout acts on the whole, and a tile by mode. An extent n means n:1, and a tuple means a tile."""
    entry = _tile_entry(value)
    return entry if entry is None or isinstance(entry, Layout | Tile) else Layout(entry, 1)


def make_composed_layout(inner: Any, offset: Any = 0, outer: Any = None) -> ComposedLayout:
    """Takes `(inner, outer)` or `(inner, offset, outer)`."""
    if outer is None:
        offset, outer = 0, offset
    if not isinstance(inner, Swizzle) and not hasattr(inner, "offset_of"):
        raise ArgumentError(f"inner: expected a swizzle or a layout, but found {inner!r}")
    if not isinstance(outer, Layout | ComposedLayout):
        raise ArgumentError(f"outer: expected a layout, but found {outer!r}")
    return ComposedLayout(inner, as_nested(offset, "offset"), outer)


def static(result_type: Any) -> Any:
    """The value that a static type stands for. Swizzles, layouts and tiles are their own types."""
    if not isinstance(result_type, Swizzle | Tile | IntTuple) and not hasattr(result_type, "offset_of"):
        raise ArgumentError(f"result_type: expected a swizzle, a layout or a tile, but found {result_type!r}")
    return result_type
