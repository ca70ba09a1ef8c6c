"""Divides, which cut a layout into tiles, and products, which repeat one."""

from __future__ import annotations

from typing import Any

from flydsl.dsl.layout import leaves, modes, tuples
from flydsl.dsl.layout.algebra import by_mode, complement, composition, right_inverse
from flydsl.dsl.layout.int_tuple import as_nested
from flydsl.dsl.layout.make import as_shape, as_tiler, make_layout, make_ordered_layout
from flydsl.dsl.layout.queries import cosize, count
from flydsl.dsl.layout.types import Layout, Tile, as_layout, lifted
from flydsl.errors import ArgumentError

_UNIT = Layout(1, 0)


@lifted
def logical_divide(layout: Layout, divisor: Any) -> Layout:
    """Splits into (within a tile, which tile): the whole for a layout, each mode for a tile. Edge tiles overhang."""
    tiler = as_tiler(divisor)
    if tiler is None:
        return layout
    if isinstance(tiler, Tile):
        return by_mode(logical_divide, layout, tiler.entries, f"divisor: {tiler}")
    return composition(layout, Layout.of_modes([tiler, complement(tiler, layout.extents)]))


def _unzipped(split: Layout, tiler: Any) -> Layout:
    """Gathers the first halves of by-mode pairs, and the second. An untouched mode is all in the second."""
    if tiler is None:
        return Layout.of_modes([_UNIT, split])
    if not isinstance(tiler, Tile):
        return split
    parts = list(split)
    pairs = list(map(_unzipped, parts, tiler.entries))
    firsts, seconds = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return Layout.of_modes([Layout.of_modes(firsts), Layout.of_modes(seconds + parts[len(pairs) :])])


@lifted
def zipped_divide(layout: Layout, divisor: Any) -> Layout:
    """((tile modes), (rest modes))"""
    return _unzipped(logical_divide(layout, divisor), as_tiler(divisor))


def _tiled(zipped: Layout) -> Layout:
    return Layout.of_modes([zipped[0], *zipped[1]])


def _flat(zipped: Layout) -> Layout:
    return Layout.of_modes([*zipped[0], *zipped[1]])


@lifted
def tiled_divide(layout: Layout, divisor: Any) -> Layout:
    """((tile modes), rest modes...)"""
    return _tiled(zipped_divide(layout, divisor))


@lifted
def flat_divide(layout: Layout, divisor: Any) -> Layout:
    """(tile modes..., rest modes...)"""
    return _flat(zipped_divide(layout, divisor))


@lifted
def logical_product(layout: Layout, tiler: Any) -> Layout:
    """(layout, its copies arranged as `tiler`): of the whole for a layout, of each mode for a tile."""
    repeats = as_tiler(tiler)
    if repeats is None:
        return layout
    if isinstance(repeats, Tile):
        return by_mode(logical_product, layout, repeats.entries, f"tiler: {repeats}")
    room = leaves.mul(count(layout.extents), cosize(repeats).unpack())
    return Layout.of_modes([layout, composition(complement(layout, room), repeats)])


@lifted
def zipped_product(layout: Layout, tiler: Any) -> Layout:
    return _unzipped(logical_product(layout, tiler), as_tiler(tiler))


@lifted
def tiled_product(layout: Layout, tiler: Any) -> Layout:
    return _tiled(zipped_product(layout, tiler))


@lifted
def flat_product(layout: Layout, tiler: Any) -> Layout:
    return _flat(zipped_product(layout, tiler))


def _blocks_and_repeats(layout: Layout, tiler: Any) -> list[tuple[Layout, Layout]]:
    rank = max(layout.rank, as_layout(tiler, "tiler").rank)
    block, repeats = (Layout.of_modes([*part, *[_UNIT] * (rank - part.rank)]) for part in (layout, tiler))
    return list(zip(block, logical_product(block, repeats)[1], strict=True))


@lifted
def blocked_product(layout: Layout, tiler: Any) -> Layout:
    """Each mode is (block, repeat): whole blocks side by side."""
    return Layout.of_modes(map(Layout.of_modes, _blocks_and_repeats(layout, tiler)))


@lifted
def raked_product(layout: Layout, tiler: Any) -> Layout:
    """Each mode is (repeat, block): the blocks interleaved."""
    return Layout.of_modes(Layout.of_modes(pair[::-1]) for pair in _blocks_and_repeats(layout, tiler))


def tile_to_shape(block: Any, trg_shape: Any, ord_shape: Any) -> Any:
    """Repeats `block` until it covers `trg_shape`, the mode with the lowest `ord_shape` first."""
    if hasattr(block, "map_layout"):
        return block.map_layout(lambda outer: tile_to_shape(outer, trg_shape, ord_shape))
    target = tuples.modes(as_shape(trg_shape, "trg_shape"))
    if as_layout(block, "block").rank > len(target):
        raise ArgumentError(f"trg_shape: {leaves.show(target)} has fewer modes than the block {block.notation()}")
    padded = modes.append(block, _UNIT, n=len(target))
    repeats = tuple(map(leaves.ceil_div, map(count, target), (count(mode.extents) for mode in padded)))
    return blocked_product(padded, make_ordered_layout(repeats, ord_shape))


def make_layout_tv(thr_layout: Any, val_layout: Any) -> tuple[tuple[int, ...], Layout]:
    """The tile in which each thread owns one block of values, and the layout from (thread, value) to its positions."""
    for argument, layout in (("thr_layout", thr_layout), ("val_layout", val_layout)):
        if not as_layout(layout, argument).is_static or count(right_inverse(layout).extents) != count(layout.extents):
            raise ArgumentError(f"{argument}: {layout.notation()} must be static, and give each number from 0 once")
    owners = raked_product(thr_layout, val_layout)
    numbering = make_layout((count(thr_layout.extents), count(val_layout.extents)))
    return tuple(count(mode.extents) for mode in owners), composition(right_inverse(owners), numbering)


def local_tile(tensor: Any, tiler: Any, coord: Any) -> Any:
    """The tile at `coord`, as (tile modes..., the modes that `coord` leaves free or out...)."""
    tiles = zipped_divide(tensor, tiler)
    within, which = (tuples.modes(part) for part in tiles.shape.unpack())
    position = as_nested(coord, "coord")
    if isinstance(position, tuple):
        position += (None,) * (len(which) - len(position))
    return modes.slice(tiles, ((None,) * len(within), position))


def local_partition(tensor: Any, thr_layout: Any, index: Any) -> Any:
    """What thread `index` owns when `thr_layout`, from tile coordinates to threads, repeats over the tensor."""
    threads = as_layout(thr_layout, "thr_layout")
    tiles = zipped_divide(tensor, tuple(count(mode.extents) for mode in threads))
    position = tuple(mode.get_1d_coord(index) for mode in threads)
    return modes.slice(tiles, (position, (None,) * tiles.shape[1].rank))
