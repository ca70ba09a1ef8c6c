"""A matrix atom repeated over the waves of a block."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from flydsl.dsl.layout import (
    composition,
    leaves,
    logical_divide,
    make_fragment_layout_like,
    make_layout,
    make_tile,
    modes,
    right_inverse,
    tiled_product,
    tuples,
)
from flydsl.dsl.layout.int_tuple import wrap
from flydsl.dsl.layout.svg import draw_ownership, side_by_side
from flydsl.dsl.layout.types import Layout, Tile, as_layout, layout_of, lifted, plain_layout_of
from flydsl.dsl.mma.atom import MmaAtom, MmaOperand, as_mma_atom
from flydsl.dsl.pointer import as_offset
from flydsl.dsl.tensor import make_rmem_tensor
from flydsl.errors import ArgumentError


def _size(layout: Layout) -> Any:
    return tuples.product(layout.extents)


def _as_operand(value: Any) -> MmaOperand:
    if not isinstance(value, MmaOperand):
        raise ArgumentError(f"operand_id: {value!r} is not an fx.MmaOperand")
    return value


@dataclass(frozen=True, eq=False, repr=False)
class TiledMma:
    """`atom_layout` maps an (M, N, K) position to the number of the wave that works there.

    A wave here is the threads of one atom: a single thread for `UniversalFMA`, and four warps for `wgmma`.
    """

    mma_atom: MmaAtom
    atom_layout: Layout
    permutation_mnk: Tile

    def _atom_extent(self, axis: int) -> int:
        return (self.mma_atom.op.m, self.mma_atom.op.n, self.mma_atom.op.k)[axis]

    def _tile_extent(self, axis: int) -> int:
        entry = self.permutation_mnk.entries[axis]
        if entry is None:
            return self._atom_extent(axis) * _size(self.atom_layout[axis])
        return _size(entry) if isinstance(entry, Layout) else entry

    @property
    def tile_size_mnk(self) -> Any:
        return wrap(tuple(map(self._tile_extent, range(3))))

    @property
    def thr_layout_vmnk(self) -> Layout:
        """From (lane, the wave's place in M, N and K) to a thread."""
        return tiled_product(self.mma_atom.thr_layout, self.atom_layout)

    @property
    def tv_layout_A_tiled(self) -> Layout:
        return self._tv_layout(MmaOperand.A)

    @property
    def tv_layout_B_tiled(self) -> Layout:
        return self._tv_layout(MmaOperand.B)

    @property
    def tv_layout_C_tiled(self) -> Layout:
        return self._tv_layout(MmaOperand.C)

    def _split(self, layout: Layout, operand: MmaOperand) -> Layout:
        """(rows, columns, ...) as ((lane, wave in M, N, K), values, row repeats, column repeats, ...)."""
        waves = [Layout(_size(mode), 0) for mode in self.atom_layout]
        within, repeats = [], []
        for mode, axis in zip(layout, operand.axes, strict=False):
            permuted = logical_divide(mode, self.permutation_mnk.entries[axis] or self._tile_extent(axis))
            one_atom, atoms = logical_divide(permuted, self._atom_extent(axis))
            waves[axis], again = logical_divide(atoms, _size(waves[axis]))
            within.append(one_atom)
            repeats.append(again)
        lanes, values = composition(Layout.of_modes(within), self.mma_atom.op.operand(operand).layout_tv)
        return Layout.of_modes([Layout.of_modes([lanes, *waves]), values, *repeats, *list(layout)[2:]])

    def _tile(self, operand: MmaOperand) -> tuple[int, ...]:
        return tuple(map(self._tile_extent, operand.axes))

    def _tv_layout(self, operand: MmaOperand) -> Layout:
        """From (thread, (values, repeats)) to a position in the operand's tile."""
        threads, values, *repeats = self._split(make_layout(self._tile(operand)), operand)
        by_number = composition(threads, right_inverse(self.thr_layout_vmnk))
        return Layout.of_modes([by_number, Layout.of_modes([values, Layout.of_modes(repeats)])])

    def _partition(self, operand: MmaOperand, tensor: Any, thread: Any) -> Any:
        argument = operand.name.lower()
        if layout_of(tensor, argument).rank < 2:
            raise ArgumentError(f"{argument}: {tensor} needs at least two modes, for its rows and its columns")
        split = lifted(self._split)(tensor, operand)
        lanes, thread = _size(self.mma_atom.thr_layout), as_offset(thread)
        wave = leaves.div(thread, lanes)
        place = (leaves.mod(thread, lanes), *(mode.get_1d_coord(wave) for mode in self.atom_layout))
        return modes.slice(split, (place, *[None] * (layout_of(split).rank - 1)))

    def _fragment(self, operand: MmaOperand, tensor: Any, stages: int | None) -> Any:
        spec, argument = self.mma_atom.op.operand(operand), operand.name.lower()
        if spec.in_shared:
            raise ArgumentError(
                f"{argument}: {self.mma_atom.op} reads it from shared memory, so it has no registers; "
                f"pass get_slice(thread).partition_{operand.name}({argument}) to fx.gemm"
            )
        if stages is not None and (type(stages) is not int or stages < 1):
            raise ArgumentError(f"stages: {stages!r} is not a positive static integer")
        part = self._partition(operand, plain_layout_of(tensor, argument), 0)
        layout = make_fragment_layout_like(part if stages is None else modes.take(part, 0, 3))
        if not layout.is_static:
            raise ArgumentError(f"{argument}: registers need a static shape, which {tensor} does not have")
        if stages is not None:
            layout = modes.append(layout, Layout(stages, _size(layout)))
        return make_rmem_tensor(layout, spec.dtype)

    def make_fragment_A(self, a: Any, *, stages: int | None = None) -> Any:
        """Registers for one thread's part of the whole tile `a`. `stages` replaces any further modes."""
        return self._fragment(MmaOperand.A, a, stages)

    def make_fragment_B(self, b: Any, *, stages: int | None = None) -> Any:
        return self._fragment(MmaOperand.B, b, stages)

    def make_fragment_C(self, c: Any, *, stages: int | None = None) -> Any:
        return self._fragment(MmaOperand.C, c, stages)

    def get_slice(self, thr_idx: Any) -> ThrMma:
        return ThrMma(self.mma_atom, self.atom_layout, self.permutation_mnk, as_offset(thr_idx))

    thr_slice = get_slice

    def set_value(self, field: Any, value: Any = None) -> Self:
        return replace(self, mma_atom=self.mma_atom.set_value(field, value))

    def __repr__(self) -> str:
        parts = f"{self.mma_atom}, {self.atom_layout.notation()}, {self.permutation_mnk.notation()}"
        return f"{type(self).__name__}<{parts}>"

    def _repr_svg_(self) -> str | None:
        titles = {MmaOperand.A: "A (M, K)", MmaOperand.B: "B (N, K)", MmaOperand.C: "C (M, N)"}
        pictures = [
            draw_ownership(title, self._tv_layout(operand), self._tile(operand)) for operand, title in titles.items()
        ]
        return side_by_side([picture for picture in pictures if picture])


@dataclass(frozen=True, eq=False, repr=False)
class ThrMma(TiledMma):
    """One thread's view of a tiled MMA."""

    thr_idx: Any

    def partition_A(self, a: Any) -> Any:
        """This thread's part of (M, K, ...), as (values of a call, repeats in M, repeats in K, ...)."""
        return self._partition(MmaOperand.A, a, self.thr_idx)

    def partition_B(self, b: Any) -> Any:
        return self._partition(MmaOperand.B, b, self.thr_idx)

    def partition_C(self, c: Any) -> Any:
        return self._partition(MmaOperand.C, c, self.thr_idx)


def _is_numbering(layout: Layout) -> bool:
    return layout.is_static and _size(right_inverse(layout)) == _size(layout)


def _as_permutation(permutation: Any) -> Tile:
    if permutation is None:
        return Tile((None, None, None))
    tile = make_tile(*permutation) if isinstance(permutation, tuple | list) else permutation
    if not isinstance(tile, Tile) or tile.rank != 3:
        raise ArgumentError(f"permutation: {permutation!r} is not a tile with an entry for each of M, N and K")
    for entry in tile.entries:
        if not (entry is None or type(entry) is int or (isinstance(entry, Layout) and _is_numbering(entry))):
            raise ArgumentError(f"permutation: {entry!r} is not None, a static extent or a layout that reorders one")
    return tile


def make_tiled_mma(mma_atom: Any, atom_layout: Any, permutation: Any = None) -> TiledMma:
    """An entry of `permutation` sets the tile's extent in M, N or K and, if it is a layout, reorders that axis."""
    waves = as_layout(atom_layout, "atom_layout")
    if waves.rank > 3 or not _is_numbering(waves):
        raise ArgumentError(f"atom_layout: {waves.notation()} must give each wave's number once, from (M, N, K)")
    tiled = TiledMma(as_mma_atom(mma_atom), modes.append(waves, Layout(1, 0), n=3), _as_permutation(permutation))
    for axis, name in enumerate("MNK"):
        extent, step = tiled._tile_extent(axis), tiled._atom_extent(axis) * _size(tiled.atom_layout[axis])
        if extent % step:
            raise ArgumentError(f"permutation: its {name} extent is {extent}, but the waves cover {step} at a time")
    return tiled


def _as_tiled_mma(value: Any) -> TiledMma:
    if not isinstance(value, TiledMma):
        raise ArgumentError(f"tiled_mma: expected the result of fx.make_tiled_mma, but found {value!r}")
    return value


def tiled_mma_partition(operand_id: Any, tiled_mma: Any, t: Any, coord: Any) -> Any:
    """The part of `t` that the thread `coord` owns."""
    return _as_tiled_mma(tiled_mma)._partition(_as_operand(operand_id), t, coord)


def tiled_mma_partition_shape(operand_id: Any, tiled_mma: Any, shape: Any) -> Any:
    return tiled_mma_partition(operand_id, tiled_mma, make_layout(shape), 0).shape


def mma_make_fragment(operand_id: Any, tiled_mma: Any, input: Any, *, stages: int | None = None) -> Any:
    return _as_tiled_mma(tiled_mma)._fragment(_as_operand(operand_id), input, stages)
