"""All three gradients of attention from five products on Hopper, as in FlashAttention-3.

A block keeps 128 keys and walks over the queries, which gives the gradients of k and v. The scores' gradients also go
into shared memory, where they meet the keys again. That product is this block's share of the gradient of q, and TMA
adds it to global memory. It runs one step late, so that neither warpgroup has to wait for the other.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.hopper import ROWS, STRIP, Hopper, Item, transposed
from flydsl.blocks.attention.rows import span
from flydsl.blocks.attention.tiling import Step
from flydsl.blocks.memory.access import Live, Value, join, store
from flydsl.blocks.mma.fragments import BAND, PAIR
from flydsl.blocks.mma.ring import WARPGROUP
from flydsl.blocks.mma.tma_tiles import band_copy, tile_layout
from flydsl.expr import nvvm

_BUFFERS = 2


class HopperBackward(Hopper):
    """As `Hopper`, for two warpgroups. A step's queries times the stored features are 8192, 64 x 64 for each.

    The weights of sum number `of_keys` are the scores' gradients. Their products with the keys are added to
    `of_queries`, which is Float32 of (layers, queries / 16, stored features / 8, 16, 8), padded to whole steps.
    """

    def __init__(self, *arguments: Any, of_keys: int, of_queries: Any, **options: Any) -> None:
        self.of_keys, self.of_queries = of_keys, of_queries
        super().__init__(*arguments, **options)
        self.written = nvvm.allocate_mbarriers(self.allocator, _BUFFERS)
        warps = self.groups * WARPGROUP // fx.num_warp_threads()
        for k in range(_BUFFERS):
            fx.branch(fx.thread_idx.x == 0, partial(nvvm.mbarrier_init, self.written + k, warps))

    def _allocate_tiles(self) -> None:
        shape, dtype = self.tiling.tile, self.own[0].dtype
        self.of_scores = nvvm.allocate_tile(self.allocator, tile_layout(shape, dtype, 1, shape, _BUFFERS), dtype)
        outgoing = nvvm.allocate_tile(self.allocator, fx.make_layout(self.groups * ROWS * STRIP), fx.Float32)
        self.outgoing = fx.get_iter(outgoing)

    def _item(self, *arguments: Any) -> Item:
        return _Item(self, *arguments)

    def _end(self) -> None:
        fx.branch(fx.lane_id() == 0, lambda: nvvm.bulk_wait(0, read=True))


class _Item(Item):
    """A warp says that it has written step n only once it has finished reading step n - 1, so two buffers do."""

    kernel: HopperBackward

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.warp = nvvm.warp_uniform(fx.Int32(fx.Uint32(fx.thread_idx.x) // fx.num_warp_threads()) - 4)
        self.stored = self.kernel.own[0].shape[1]
        # The warpgroup's 64 x 64 part of a step's gradient, counted in such parts.
        self.down: Value = 0 if self.stored > STRIP else self.group
        self.across: Value = self.group if self.stored > STRIP else 0

    def _keep(self, strips: Any) -> None:
        """Keys past the end are zeros, but their weights need not be finite."""
        k, exist = self.kernel.of_keys, self.rows.exist
        of_scores = [
            row if exists is True else fx.where(exists, row, 0.0) for row, exists in zip(strips[k], exist, strict=True)
        ]
        super()._keep([*strips[:k], of_scores, *strips[k + 1 :]])

    def _buffer(self, number: Value) -> Value:
        return fx.Int32(fx.Uint32(self.fill + number) % _BUFFERS)

    def _write_scores(self, number: Value) -> None:
        copy, like = band_copy(nvvm.StMatrix, self.dtype, self.columns)
        registers = fx.make_view(fx.get_iter(self.weights[self.kernel.of_keys]), like.layout)
        tile = self.kernel.of_scores[None, None, self._buffer(number)]
        fx.copy(
            copy, copy.retile(registers), copy.partition_D(fx.local_tile(tile, (BAND, self.columns), (self.warp, 0)))
        )

    def _start_queries(self, number: Value) -> Any:
        kernel, keys = self.kernel, self.kernel.tiling.tile[0]
        nvvm.mbarrier_wait(kernel.written + self._buffer(number), fx.Uint32(self.fill + number) // _BUFFERS & 1)
        a = fx.get_iter(kernel.of_scores) + (self._buffer(number) * (self.columns // STRIP) + self.down) * (
            keys * STRIP
        )
        b = fx.get_iter(kernel.own[0].tensor) + (self._own_stage(number) * (self.stored // STRIP) + self.across) * (
            keys * STRIP
        )
        mma, sums = self._mma(STRIP, in_registers=False, is_shared=True), self._accumulators(STRIP)
        nvvm.wgmma_fence(sums)
        a, b = mma.partition_A(transposed(a, (keys, STRIP))), mma.partition_B(transposed(b, (keys, STRIP)))
        fx.gemm(mma, sums, a, b, sums, accumulate=False)
        nvvm.wgmma_commit()
        return sums

    def _publish(self, written: Value | None, added: Step | None = None, sums: Any = None) -> None:
        """Says that the scores of step `written` are there, and adds the `sums` of step `added` to global memory."""
        kernel, walk, t = self.kernel, self.rows.walk, self.kernel.tiling
        lane, mine = fx.Uint32(fx.lane_id()), kernel.outgoing + self.warp * (BAND * STRIP)
        if added is not None:
            fx.branch(lane == 0, lambda: nvvm.bulk_wait(0, read=True))
            fx.wave_barrier()
            for k in range(0, STRIP // 2, PAIR):
                pair = join(list(span(sums, k, PAIR).load()))
                store(mine + lane * PAIR, k * fx.num_warp_threads(), pair, Live(PAIR))
            tile, repeat, _ = added
            step = fx.Uint64(walk.layer * t.repeats + repeat) * fx.Uint64(t.counts[1]) + fx.Uint64(tile)
            band = self.down * (ROWS // BAND) + (self.warp & 3)
            place = step * (self.columns * self.stored) + fx.Uint64((band * self.stored + self.across * STRIP) * BAND)
        nvvm.fence_proxy_async()
        fx.wave_barrier()

        def signal() -> None:
            if written is not None:
                nvvm.mbarrier_arrive(kernel.written + self._buffer(written))
            if added is not None:
                counts = True if walk.is_void is False else ~walk.is_void
                fx.branch(counts, lambda: nvvm.bulk_add(mine, kernel.of_queries + place, BAND * STRIP))
                nvvm.bulk_commit()

        fx.branch(lane == 0, signal)

    def _stages(self, number: Value) -> list[Value]:
        return [self.kernel.rings[k].stage(self.fill + number) for k in self.kernel.summed]

    def _take(self, number: Value, before: Step) -> Step:
        step = self._first_weights(number)
        sums = self._start_queries(number - 1)
        self._start_sums(number, self._stages(number))
        self._write_scores(number)
        nvvm.wgmma_wait(1, sums)
        self._publish(number, before, sums)
        self._end_sums(number)
        return step

    def run(self) -> list[Any]:
        walk, zero = self.rows.walk, fx.Uint32(0)
        step = self._first_weights(zero)
        self._start_sums(zero, self._stages(zero))
        self._write_scores(zero)
        self._publish(zero)
        self._end_sums(zero)
        step = fx.loop(fx.Uint32(1), walk.count, 1, self._take, step, unroll=1)
        sums = self._start_queries(walk.count - 1)
        nvvm.wgmma_wait(0, sums)
        self.kernel.held.release(self.serial)
        self._publish(None, step, sums)
        return self.sums
