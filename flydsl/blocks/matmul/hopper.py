"""Matrix products on Hopper: one thread feeds a ring of stages by TMA, and warpgroups multiply with `wgmma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.access import Value
from flydsl.blocks.matmul.hopper_epilogue import FragmentEpilogue
from flydsl.blocks.matmul.ring import WARPGROUP, Ring, Turns, specialize
from flydsl.blocks.matmul.tile_order import TileOrder
from flydsl.blocks.matmul.tma_tiles import Matrices, TmaTiles
from flydsl.expr import nvvm

ROWS = 64  # of one wgmma
DEPTH_BITS = 256


@dataclass(frozen=True)
class HopperTiling:
    """Products of `shape` (batch, M, N, K), in tiles of `tile` (M, N, K).

    `groups` warpgroups share a tile's rows, or `turns` of them each take whole tiles. A block takes `sweep` tiles of
    one row in a run. With `resident`, that many runs' tiles of A stay in shared memory, with all of their K.
    """

    shape: tuple[int, int, int, int]
    tile: tuple[int, int, int]
    stages: int
    blocks: int
    groups: int = 1
    turns: int = 1
    cluster: int = 1
    splits: int = 1
    band: int = 1
    sweep: int = 1
    resident: int = 0

    @property
    def steps(self) -> int:
        """Along K, in each split. What lies past the end arrives as zeros."""
        return -(-self.shape[3] // (self.tile[2] * self.splits))

    @property
    def consumers(self) -> int:
        return self.groups * self.turns

    @property
    def is_staggered(self) -> bool:
        """Groups that share a tile can take turns too, if the ring holds all that one is ahead of the next."""
        return self.turns > 1 or (self.groups > 1 and self.steps <= self.stages)

    @property
    def order(self) -> TileOrder:
        batches, m, n, _ = self.shape
        down, across = -(-m // self.tile[0]), -(-n // (self.tile[1] * self.sweep))
        return TileOrder(batches * self.splits, down, across, self.blocks, self.band, self.cluster)


class HopperProduct:
    """Multiplies `left`, which is (M, K), by each of `rights`, which are (N, K). One `wgmma` spans all of those."""

    def __init__(self, allocator: Any, tiling: HopperTiling, left: Matrices, rights: Sequence[Matrices]) -> None:
        t = self.tiling = tiling
        bm, bn, bk = t.tile
        self.left = TmaTiles(allocator, [left], (bm, bk), t.resident * t.steps or t.stages)
        self.right = TmaTiles(allocator, rights, (bn, bk), t.stages, t.cluster)
        self.ring = Ring(allocator, t.stages, t.groups, t.cluster)
        self.held = Ring(allocator, t.resident, t.groups) if t.resident else None
        self.turns = Turns(allocator, t.consumers) if t.is_staggered else None

        dtype = self.left.dtype
        wgmma = nvvm.WGMMA(ROWS, self.right.rows, DEPTH_BITS // dtype.width, dtype, elem_ty_b=self.right.dtype)
        self.mma = fx.make_tiled_mma(fx.make_mma_atom(wgmma), fx.make_layout((t.groups, 1, 1)))
        # The tensor cores keep only about 14 bits of a sum of FP8 products, so each step's is added separately.
        self.adds_steps = dtype.is_float and dtype.width == 8

    def run(self, epilogue: FragmentEpilogue) -> None:
        """The whole kernel."""
        t = self.tiling
        specialize(self._produce, lambda group: self._consume(group, epilogue), t.consumers, t.cluster)

    def _produce(self) -> None:
        t = self.tiling
        self.left.prefetch_descriptors()
        self.right.prefetch_descriptors()

        def run_of_tiles(serial: Value, layer: Value, row: Value, run: Value) -> None:
            batch, split = divmod(layer, t.splits)
            if self.held:
                landed, first = self.held.acquire(serial, t.steps * self.left.nbytes), self.held.stage(serial) * t.steps
                _repeat(t.steps, lambda k: self.left.load(first + k, batch, row, split * t.steps + k, landed))

            def step(tile: Value, k: Value) -> None:
                fill = (serial * t.sweep + tile) * t.steps + k
                landed = self.ring.acquire(fill, self.right.nbytes + (0 if self.held else self.left.nbytes))
                if not self.held:
                    self.left.load(self.ring.stage(fill), batch, row, split * t.steps + k, landed)
                self.right.load(self.ring.stage(fill), batch, run * t.sweep + tile, split * t.steps + k, landed)

            _repeat(t.sweep, lambda tile: _repeat(t.steps, lambda k: step(tile, k)))

        t.order.run(run_of_tiles)
        if t.cluster > 1:
            self.ring.drain(t.order.count * (t.sweep * t.steps))

    def _consume(self, group: Value, epilogue: FragmentEpilogue) -> None:
        t, bm = self.tiling, self.tiling.tile[0]
        in_tile = group if t.groups > 1 else 0
        warp = nvvm.warp_uniform(fx.Uint32(fx.thread_idx.x) // fx.num_warp_threads())
        first_row = fx.Uint32(in_tile) * ROWS + warp % 4 * 16

        def run_of_tiles(serial: Value, layer: Value, row: Value, run: Value) -> None:
            batch, split = divmod(layer, t.splits)
            rows = [row * bm + first_row + k for k in range(0, bm, ROWS * t.groups)]
            held = self.held.wait(serial) * t.steps if self.held else None

            def one_tile(tile: Value, states: Any) -> Any:
                patch = epilogue.patch(batch, split, rows, run * t.sweep + fx.Uint32(tile))
                sums = self._multiply(group, in_tile, serial * t.sweep + tile, held)
                return epilogue.run(patch, self._by_product(sums, len(rows)), states, warp - 4)

            states = epilogue.start(len(rows))
            states = fx.loop(0, t.sweep, 1, one_tile, states, unroll=1) if t.sweep > 1 else one_tile(0, states)
            if self.held:
                self.held.release(serial)
            epilogue.finish(batch, rows, run, states)

        t.order.run(run_of_tiles, group if t.turns > 1 else 0, t.turns)
        epilogue.drain()

    def _multiply(self, group: Value, in_tile: Value, number: Value, held: Value | None) -> Any:
        """The group's sums for the block's tile with this number."""
        t, mine = self.tiling, self.mma.get_slice(in_tile * WARPGROUP)
        left, right = mine.partition_A(self.left.tensor), mine.partition_B(self.right.tensor)
        whole = fx.make_layout((self.left.rows, self.right.rows))
        sums = self.mma.make_fragment_C(whole)
        totals = self.mma.make_fragment_C(whole) if self.adds_steps else sums
        sums.fill(0)
        totals.fill(0)
        first, pending = number * t.steps, int(t.stages > 1 and not self.adds_steps)

        def step(k: Value) -> None:
            stage = self.ring.wait(first + k)
            a, b = left[None, None, None, stage if held is None else held + k], right[None, None, None, stage]
            nvvm.wgmma_fence(sums)
            fx.gemm(self.mma, sums, a, b, sums, accumulate=not self.adds_steps)
            nvvm.wgmma_commit()
            nvvm.wgmma_wait(pending, sums)
            self.ring.release(first + k - pending, k >= pending)
            if self.adds_steps:
                totals.store(totals.load() + sums.load())

        if self.turns:
            self.turns.take(group, fx.Int32(fx.Uint32(number) // t.turns))
        _repeat(t.steps, step)
        if self.turns:
            self.turns.hand_on(group)
        if pending:
            nvvm.wgmma_wait(0, sums)
            self.ring.release(first + t.steps - 1)
        return totals

    def _by_product(self, sums: Any, repeats: int) -> list[list[Value]]:
        """For each repeat of the rows, the thread's sums of each product."""
        count = self.tiling.tile[1] // 2
        vectors = [sums[None, k, 0].load() for k in range(repeats)]
        return [[vector[first : first + count] for first in range(0, len(vector), count)] for vector in vectors]


def _repeat(count: int, body: Callable[[Value], None]) -> None:
    def once(k: Value, nothing: tuple[()]) -> tuple[()]:
        body(k)
        return nothing

    if count == 1:
        body(fx.Int32(0))
    else:
        fx.loop(0, count, 1, once, (), unroll=1)
