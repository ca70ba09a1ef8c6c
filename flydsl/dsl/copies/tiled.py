"""A copy atom repeated over the threads and values of a tile."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

from flydsl.dsl.copies.atom import CopyAtom, as_atom
from flydsl.dsl.layout import (
    coalesce,
    composition,
    cosize,
    leaves,
    logical_product,
    make_layout,
    make_layout_tv,
    make_tile,
    modes,
    right_inverse,
    tuples,
    zipped_divide,
)
from flydsl.dsl.layout.svg import draw_ownership
from flydsl.dsl.layout.types import Layout, Tile, as_layout, layout_of, lifted
from flydsl.dsl.pointer import as_offset
from flydsl.errors import ArgumentError


def _tile_extents(tile: Tile) -> tuple[int, ...]:
    def extent(entry: Any) -> Any:
        if isinstance(entry, Tile):
            return tuples.product(_tile_extents(entry))
        return tuples.product(entry.extents) if isinstance(entry, Layout) else entry

    return tuple(map(extent, tile.entries))


@functools.lru_cache(maxsize=256)
def _tiled_for(layout_tv: Layout, reference: Layout, side: Layout) -> Layout:
    """From (thread, (value of a call, call)) on one side of the atom to a position in the tile."""
    by_atom = zipped_divide(layout_tv, tuple(tuples.product(mode.extents) for mode in reference))
    within = composition(by_atom[0], composition(right_inverse(reference), side))
    threads, values = (Layout.of_modes(pair) for pair in zip(within, by_atom[1], strict=True))
    return Layout.of_modes([coalesce(threads), coalesce(values, (1, 1))])


def _without_steps_below(layout: Layout, step: int) -> Layout:
    """Divides a layout's results by `step`, dropping the parts of its modes that move less than that."""
    pairs = [
        (-(-extent // -(-step // stride)), -(-stride // step)) if stride else (extent, 0)
        for extent, stride in layout.leaves()
    ]
    return Layout(*(tuples.unflatten(part, layout.extents) for part in zip(*pairs, strict=True)))


@dataclass(frozen=True, eq=False, repr=False)
class TiledCopy:
    """`layout_tv_tiled` maps (thread, value) to a position in the tile `tile_mn`, counted first mode fastest."""

    copy_atom: CopyAtom
    layout_tv_tiled: Layout
    tile_mn: Tile

    @property
    def layout_src_tv_tiled(self) -> Layout:
        return _tiled_for(self.layout_tv_tiled, self.copy_atom.layout_ref_tv, self.copy_atom.layout_src_tv)

    @property
    def layout_dst_tv_tiled(self) -> Layout:
        return _tiled_for(self.layout_tv_tiled, self.copy_atom.layout_ref_tv, self.copy_atom.layout_dst_tv)

    def get_slice(self, thr_idx: Any) -> ThrCopy:
        return ThrCopy(self.copy_atom, self.layout_tv_tiled, self.tile_mn, as_offset(thr_idx))

    thr_slice = get_slice

    def set_value(self, field: Any, value: Any = None) -> Self:
        return replace(self, copy_atom=self.copy_atom.set_value(field, value))

    def _check_rank(self, tensor: Any, extra: int, argument: str) -> None:
        if layout_of(tensor, argument).rank < self.tile_mn.rank + extra:
            raise ArgumentError(f"{argument}: {tensor} has too few modes for the tile {self.tile_mn}")

    def _partition(self, tensor: Any, layout_tv: Layout, thread: Any, argument: str) -> Any:
        self._check_rank(tensor, 0, argument)
        tiles = composition(zipped_divide(tensor, self.tile_mn), (layout_tv, None))
        return modes.slice(tiles, ((as_offset(thread), None), (None,) * tiles.shape[1].rank))

    def retile(self, t: Any) -> Any:
        """A fragment (values, M, N, ...) of the tile's owner, as ((values of a call, calls), M', N', ...)."""
        self._check_rank(t, 1, "t")
        return lifted(self._retiled)(t)

    def _retiled(self, fragment: Layout) -> Layout:
        values = tuples.product(fragment.extents[0])
        threads = tuples.product(self.layout_tv_tiled.extents[0])
        owners = composition(right_inverse(self.layout_tv_tiled), make_layout(_tile_extents(self.tile_mn)))
        # Which of the fragment's groups of `values` lie at each place in one tile, then the other way round.
        groups = _without_steps_below(owners, threads * values)
        order = logical_product(Layout(values, 1), right_inverse(groups))
        by_call = zipped_divide(order, tuples.product(self.copy_atom.layout_ref_tv.extents[1]))
        tiles = zipped_divide(fragment, (values, *(tuples.product(mode.extents) for mode in groups)))
        return Layout.of_modes([coalesce(composition(tiles[0], by_call), (1, 1)), *list(tiles[1])[1:]])

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.copy_atom}, {self.layout_tv_tiled.notation()}, {self.tile_mn.notation()}>"

    def _repr_svg_(self) -> str | None:
        return draw_ownership(self.layout_tv_tiled.notation(), self.layout_tv_tiled, _tile_extents(self.tile_mn))


@dataclass(frozen=True, eq=False, repr=False)
class ThrCopy(TiledCopy):
    """One thread's view of a tiled copy."""

    thr_idx: Any

    def partition_S(self, src: Any) -> Any:
        """This thread's part of (M, N, ...), as ((values of a call, calls), M / tile, N / tile, ...)."""
        return tiled_copy_partition_src(self, src, self.thr_idx)

    def partition_D(self, dst: Any) -> Any:
        return tiled_copy_partition_dst(self, dst, self.thr_idx)


def make_tiled_copy(copy_atom: Any, layout_thr_val: Any, tile_mn: Any) -> TiledCopy:
    atom, layout = as_atom(copy_atom), as_layout(layout_thr_val, "layout_thr_val")
    tile = (
        tile_mn
        if isinstance(tile_mn, Tile)
        else make_tile(*tuples.modes(tuple(tile_mn) if isinstance(tile_mn, list) else tile_mn))
    )
    if layout.rank != 2 or not layout.is_static:
        raise ArgumentError(f"layout_thr_val: {layout.notation()} must be static, with the two modes (thread, value)")
    extents = _tile_extents(tile)
    if not all(type(extent) is int for extent in extents) or cosize(layout) > tuples.product(extents):
        raise ArgumentError(f"tile_mn: {leaves.show(extents)} is not a static tile that holds {layout.notation()}")
    for what, mode, needed in zip(("threads", "values"), layout, atom.layout_ref_tv, strict=True):
        have, need = tuples.product(mode.extents), tuples.product(needed.extents)
        if have % need:
            raise ArgumentError(f"layout_thr_val: it has {have} {what}, but {atom} takes {need} at a time")
    return TiledCopy(atom, layout, tile)


def make_tiled_copy_tv(atom: Any, thr_layout: Any, val_layout: Any) -> TiledCopy:
    """Each thread owns one block of values. The layouts map a coordinate to a thread's or a value's number."""
    tile, layout_tv = make_layout_tv(thr_layout, val_layout)
    return make_tiled_copy(atom, layout_tv, tile)


def _mma_tile(tiled_mma: Any, axes: tuple[int, int]) -> tuple[int, ...]:
    if not hasattr(tiled_mma, "tile_size_mnk"):
        raise ArgumentError(f"tiled_mma: expected the result of fx.make_tiled_mma, but found {tiled_mma!r}")
    return tuple(tiled_mma.tile_size_mnk[axis] for axis in axes)


def make_tiled_copy_A(copy_atom: Any, tiled_mma: Any) -> TiledCopy:
    tile = _mma_tile(tiled_mma, (0, 2))
    return make_tiled_copy(copy_atom, tiled_mma.tv_layout_A_tiled, tile)


def make_tiled_copy_B(copy_atom: Any, tiled_mma: Any) -> TiledCopy:
    tile = _mma_tile(tiled_mma, (1, 2))
    return make_tiled_copy(copy_atom, tiled_mma.tv_layout_B_tiled, tile)


def make_tiled_copy_C(copy_atom: Any, tiled_mma: Any) -> TiledCopy:
    tile = _mma_tile(tiled_mma, (0, 1))
    return make_tiled_copy(copy_atom, tiled_mma.tv_layout_C_tiled, tile)


def tiled_copy_partition_src(tiled_copy: TiledCopy, src: Any, thr_int_tuple: Any) -> Any:
    return tiled_copy._partition(src, tiled_copy.layout_src_tv_tiled, thr_int_tuple, "src")


def tiled_copy_partition_dst(tiled_copy: TiledCopy, dst: Any, thr_int_tuple: Any) -> Any:
    return tiled_copy._partition(dst, tiled_copy.layout_dst_tv_tiled, thr_int_tuple, "dst")


def tiled_copy_retile(tiled_copy: TiledCopy, t: Any) -> Any:
    return tiled_copy.retile(t)
