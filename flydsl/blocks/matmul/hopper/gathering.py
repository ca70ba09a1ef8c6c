"""A product on Hopper whose A is rows that an index picks. TMA cannot gather, so the producer's warps copy them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.matmul.hopper.epilogue import FragmentEpilogue
from flydsl.blocks.matmul.hopper.product import HopperProduct, HopperTiling
from flydsl.blocks.memory.access import Live, Value, element
from flydsl.blocks.mma.ring import WARPGROUP, specialize
from flydsl.blocks.mma.tma_tiles import SWIZZLE_BYTES, Matrices
from flydsl.errors import ArgumentError
from flydsl.expr import nvvm

WARP, CHUNK_BYTES = 32, 16
WARPS, CHUNKS = WARPGROUP // WARP, SWIZZLE_BYTES // CHUNK_BYTES  # that copy, and in a row of a tile


class GatheredRows(NamedTuple):
    """`pick(batch, row, live)` gives, for `live.width` rows of A from `row` on, the Int32 numbers of rows in memory.

    Those begin `stride` elements apart, on 16 bytes. A negative number stands for zeros, and reads nothing.
    """

    pointer: Any
    stride: int
    pick: Callable[[Value, Value, Live], Value]
    contiguous: int = 1

    @property
    def dtype(self) -> Any:
        return self.pointer.dtype


class GatheringProduct(HopperProduct):
    """Each of the producer's four warps fills one of four stages, so that none waits for another's loads."""

    def __init__(self, allocator: Any, tiling: HopperTiling, left: GatheredRows, rights: Sequence[Matrices]) -> None:
        t, self.rows, self.width = tiling, left, 8 * CHUNK_BYTES // left.dtype.width
        if (t.stages, t.tile[2], t.cluster, t.splits, t.sweep, t.resident) != (WARPS, CHUNKS * self.width, 1, 1, 1, 0):
            raise ArgumentError(
                f"tiling: gathering takes {WARPS} stages of {SWIZZLE_BYTES} bytes a row, "
                "and no cluster, splits, sweep or resident tiles"
            )
        if t.shape[1] % t.tile[0] or t.shape[3] % self.width:
            raise ArgumentError(f"tiling: gathering takes whole tiles of rows, each a multiple of {CHUNK_BYTES} bytes")
        super().__init__(allocator, tiling, left, rights)  # type: ignore[arg-type]

    def run(self, epilogue: FragmentEpilogue) -> None:
        if epilogue.inlets:
            raise ArgumentError("epilogue: gathering fills no inlets; let the epilogue load its own inputs")
        t = self.tiling
        specialize(self._gather, lambda group: self._consume(group, epilogue), t.consumers, producers=WARPGROUP)

    def _gather(self) -> None:
        t, lane, each = self.tiling, fx.Uint32(fx.lane_id()), self.tiling.tile[0] // WARP
        warp = nvvm.warp_uniform(fx.Uint32(fx.thread_idx.x) // WARP)
        fx.branch(fx.thread_idx.x == 0, self.right.prefetch_descriptors)

        def one_tile(serial: Value, batch: Value, row: Value, column: Value) -> None:
            picked = self.rows.pick(batch, row * t.tile[0] + lane * each, Live(each))
            first = fx.Uint32(serial) * t.steps

            def step(k: Value, nothing: tuple[()]) -> tuple[()]:
                landed = self.ring.claim(first + k)

                def start_right() -> None:
                    nvvm.mbarrier_expect_tx(landed, self.right.nbytes)
                    self.right.load(fx.Int32(warp), batch, column, k, landed)

                fx.branch(lane == 0, start_right)
                self._copy(warp, picked, k)
                nvvm.cp_async_commit()
                nvvm.cp_async_wait()
                nvvm.fence_proxy_async()
                fx.wave_barrier()
                fx.branch(lane == 0, lambda: nvvm.mbarrier_arrive(landed))
                return nothing

            fx.loop((warp - first) % WARPS, fx.Uint32(t.steps), fx.Uint32(WARPS), step, (), unroll=1)

        t.order.run(one_tile)

    def _copy(self, stage: Value, picked: Value, step: Value) -> None:
        """Eight lanes take one row at a time, of the rows whose numbers those lanes have `picked`."""
        (bm, _, bk), depth, width = self.tiling.tile, self.tiling.shape[3], self.width
        (team, chunk), each = divmod(fx.Uint32(fx.lane_id()), CHUNKS), bm // WARP
        atom = fx.make_copy_atom(nvvm.CpAsync(8 * CHUNK_BYTES, zero_fill=True), self.rows.dtype)
        column = step * bk + chunk * width
        source = self.rows.pointer + fx.min(step * CHUNKS + chunk, depth // width - 1) * width
        tile = fx.get_iter(self.left.tensor) + (stage * bm + team * (CHUNKS * each)) * bk
        for row in range(CHUNKS * each):
            number = fx.shuffle_idx(element(picked, row % each), row // each, CHUNKS)
            places = (
                source + fx.Uint64(fx.Uint32(fx.max(number, 0))) * self.rows.stride,
                tile + (chunk ^ row % CHUNKS) * width + row * bk,
            )
            exists = (number >= 0) & (column < depth) if depth % bk else number >= 0
            fx.copy(atom, *(fx.make_view(place, fx.make_layout(width)) for place in places), pred=exists)
