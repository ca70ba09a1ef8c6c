"""Stages of matrix tiles in shared memory, which TMA fills and `wgmma` reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.blocks.mma.fragments import BAND, PAIR
from flydsl.expr import nvvm

SWIZZLE_BYTES = 128


class Matrices(NamedTuple):
    """A TMA atom over (outer modes..., rows, columns). `outer(batch, split)` gives the outer coordinates.

    If the matrix is folded into more modes, `place(batch, row, column)` gives all the coordinates of a tile's corner.
    """

    atom: Any
    outer: Callable[[Value, Value], tuple[Value, ...]] = lambda batch, split: ()
    place: Callable[[Value, Value, Value], tuple[Value, ...]] | None = None

    @property
    def dtype(self) -> Any:
        return self.atom.op.dtype

    @property
    def contiguous(self) -> int:
        """0 if neighbouring rows are neighbours in memory, and 1 if columns are."""
        return int(self.atom.op.modes[0] == len(self.atom.op.modes) - 1)

    def tile(self, batch: Value, corner: tuple[Value, Value], shape: tuple[int, int], split: Value = 0) -> Any:
        place = self.place(batch, *map(fx.Uint32, corner)) if self.place else (*self.outer(batch, split), *corner)
        first = fx.make_coord(*map(fx.Int32, place))
        return fx.make_view(first, fx.make_identity_layout((1,) * (len(place) - 2) + shape))


def tile_layout(shape: tuple[int, int], dtype: Any, contiguous: int, like: tuple[int, int], stages: int | None) -> Any:
    """A tile with the widest swizzle that one of the shape `like` can have."""
    swizzle = math.gcd(like[contiguous] * dtype.width // 8, SWIZZLE_BYTES)
    return nvvm.swizzled_layout(shape, dtype, contiguous=contiguous, swizzle=swizzle, stages=stages)


def band_copy(matrices: Any, dtype: Any, columns: int) -> tuple[Any, Any]:
    """How a warp moves a band between shared memory and registers that lie like its sums; and such registers.

    `matrices` is `nvvm.LdMatrix` or `nvvm.StMatrix`, which serve for 16-bit elements.
    """
    like_sums = fx.make_mma_atom(nvvm.MmaSync(BAND, 8, 16, fx.Float16))
    mma = fx.make_tiled_mma(like_sums, fx.make_layout((1, 1, 1)), (BAND, 16, 16))
    operation = matrices(4) if dtype.width == 16 else fx.UniversalCopy(PAIR * dtype.width)
    copy = fx.make_tiled_copy_C(fx.make_copy_atom(operation, dtype), mma).get_slice(fx.lane_id())
    return copy, fx.make_fragment_like(mma.make_fragment_C(fx.make_layout((BAND, columns))), dtype)


def _share(shape: tuple[int, int], contiguous: int, cluster: int) -> tuple[int, int]:
    """What each block of a cluster fetches of a tile: whole lines of memory."""
    return (shape[0] // cluster, shape[1]) if contiguous else (shape[0], shape[1] // cluster)


def tma_atom(tensor: Any, shape: tuple[int, int], *, contiguous: int = 1, cluster: int = 1, tf32: bool = False) -> Any:
    """In a jit function: the atom that moves tiles of `shape` of the tensor's last two modes."""
    layout = tile_layout(_share(shape, contiguous, cluster), tensor.dtype, contiguous, shape, None)
    return nvvm.make_tma_atom(tensor, layout, tf32=tf32)[0]


class TmaTiles:
    """Each of `stages` holds a tile of `shape` from each source, one under another, as a single matrix.

    The blocks of a `cluster` all want the same tiles, and each fetches its share for everyone.
    With `stage_bytes`, the stages lie so far apart in memory that others use too, and `allocator` points to the first.
    """

    def __init__(
        self,
        allocator: Any,
        sources: Sequence[Matrices],
        shape: tuple[int, int],
        stages: int,
        cluster: int = 1,
        *,
        stage_bytes: int = 0,
    ) -> None:
        self.sources, self.shape, self.cluster = sources, shape, cluster
        self.dtype, self.contiguous = sources[0].dtype, sources[0].contiguous
        self.rows = len(sources) * shape[0]
        layout = tile_layout((self.rows, shape[1]), self.dtype, self.contiguous, shape, None if stage_bytes else stages)
        if stage_bytes:
            spread = fx.append(layout.outer, fx.make_layout(stages, stage_bytes * 8 // self.dtype.width))
            pointer = fx.recast_iter(self.dtype, allocator)
            self.tensor = fx.make_view(pointer, fx.make_composed_layout(layout.inner, spread))
        else:
            self.tensor = nvvm.allocate_tile(allocator, layout, self.dtype)
        self.nbytes = self.rows * shape[1] * self.dtype.width // 8  # of one stage

    def prefetch_descriptors(self) -> None:
        for source in self.sources:
            nvvm.prefetch_descriptor(source.atom)

    def load(self, stage: Value, batch: Value, row: Value, column: Value, mbarrier: Any) -> None:
        """In one thread: starts to fetch the tiles at this place, which counts tiles."""
        share = _share(self.shape, self.contiguous, self.cluster)
        rank = fx.cluster_rank() if self.cluster > 1 else 0
        down, across = (rank, 0) if self.contiguous else (0, rank)
        corner = row * self.shape[0] + down * share[0], column * self.shape[1] + across * share[1]
        everyone = (1 << self.cluster) - 1 if self.cluster > 1 else None
        for number, source in enumerate(self.sources):
            place = number * self.shape[0] // share[0] + down, across
            part = fx.local_tile(self.tensor[None, None, stage], share, place)
            fx.copy(source.atom, source.tile(batch, corner, share), part, mbarrier=mbarrier, multicast=everyone)
