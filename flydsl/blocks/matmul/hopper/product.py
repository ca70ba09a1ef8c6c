"""Matrix products on Hopper: one thread feeds a ring of stages by TMA, and warpgroups multiply with `wgmma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.hopper.epilogue import FragmentEpilogue, Patch
from flydsl.blocks.matmul.hopper.holes import without_holes
from flydsl.blocks.matmul.hopper.inlets import Inlets
from flydsl.blocks.matmul.hopper.tile_order import TileOrder
from flydsl.blocks.matmul.hopper.windows import TmaWindows, WindowTiles
from flydsl.blocks.memory.access import Value, join
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.ring import WARPGROUP, Ring, Turns, specialize
from flydsl.blocks.mma.tiling import span_of
from flydsl.blocks.mma.tma_tiles import Matrices, TmaTiles
from flydsl.expr import nvvm

ROWS = 64  # of one wgmma
DEPTH_BITS = 256

# From a patch and a step along K: a float32 scale for each of `patch.rows`, and one for the whole tile.
Scales = Callable[[Patch, Value], tuple[Sequence[Value], Value]]


@dataclass(frozen=True)
class HopperTiling:
    """Products of `shape` (batch, M, N, K), in tiles of `tile` (M, N, K).

    `groups` warpgroups share a tile's rows, or `turns` of them each take whole tiles. A block takes `sweep` tiles of
    one row in a run. With `resident`, that many runs' tiles of A stay in shared memory, with all of their K.
    `spans` are those of `Tiling`, and exclude `sweep` and `resident`.
    """

    shape: tuple[Any, Any, Any, Any]  # each an int or an Extent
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
    spans: tuple[tuple[int, int], ...] = ()

    @property
    def _steps(self) -> Extent:
        return Extent.of(self.shape[3]).pieces(self.tile[2] * self.splits)

    @property
    def steps(self) -> Value:
        """Along K, in each split. What lies past the end arrives as zeros."""
        return self._steps.to(fx.Int32)

    @property
    def most_steps(self) -> int:
        return self._steps.most

    @property
    def last_terms(self) -> int:
        """The most terms that a last step has."""
        k, bk = Extent.of(self.shape[3]), self.tile[2]
        return (k.most - 1) % bk + 1 if k.is_static and self.splits == 1 and not self.spans else bk

    @property
    def consumers(self) -> int:
        return self.groups * self.turns

    @property
    def is_staggered(self) -> bool:
        """Groups that share a tile can take turns too, if the ring holds all that one is ahead of the next."""
        return self.turns > 1 or (self.groups > 1 and self.most_steps <= self.stages)

    @property
    def order(self) -> TileOrder:
        batches, m, n, _ = map(Extent.of, self.shape)
        grid = batches * self.splits, m.pieces(self.tile[0]), n.pieces(self.tile[1] * self.sweep)
        layers, down, across = (count.plain for count in grid)
        return TileOrder(layers, down, across, self.blocks, self.band, self.cluster)


class _Fills:
    """Numbers the fills of the ring, for one role. With `spans`, tiles differ in their steps, so it has to count."""

    def __init__(self, tiling: HopperTiling) -> None:
        self.tiling = tiling
        if tiling.spans:
            self._count = fx.make_rmem_tensor(1, fx.Int32)
            self._count[0] = fx.Int32(0)

    def take(self, number: Value, column: Value) -> tuple[Value, Value, Value]:
        """The first fill of the block's tile with this number, its first step along K, and how many it has."""
        if not self.tiling.spans:
            return number * self.tiling.steps, 0, self.tiling.steps
        fill, (first, count) = self._count[0], map(fx.Int32, span_of(self.tiling.spans, column))
        self._count[0] = fill + count
        return fill, first, count

    def skip(self, serial: Value, when: Value) -> None:
        """With `spans`: counts a tile that another warpgroup takes."""
        count = fx.Int32(span_of(self.tiling.spans, self.tiling.order.place(serial)[2])[1])
        self._count[0] = self._count[0] + fx.where(when, count, 0)

    @property
    def total(self) -> Value:
        """In the producer, after its last tile."""
        t = self.tiling
        return self._count[0] if t.spans else t.order.count * (t.sweep * t.steps)


class HopperProduct:
    """Multiplies `left`, which is (M, K), by each of `rights`, which are (N, K). One `wgmma` spans all of those.

    Each step's sums are multiplied by its `scales`, which are asked for a step ahead.
    """

    def __init__(
        self,
        allocator: Any,
        tiling: HopperTiling,
        left: Matrices | TmaWindows,
        rights: Sequence[Matrices],
        scales: Scales | None = None,
    ) -> None:
        t = self.tiling = tiling
        self.scales = scales
        bm, bn, bk = t.tile
        stages = t.resident * t.most_steps or t.stages
        self.left = (
            WindowTiles(allocator, left, (bm, bk), stages)
            if isinstance(left, TmaWindows)
            else TmaTiles(allocator, [left], (bm, bk), stages)
        )
        self.right = TmaTiles(allocator, rights, (bn, bk), t.stages, t.cluster)
        self.ring = Ring(allocator, t.stages, t.groups, t.cluster)
        self.held = Ring(allocator, t.resident, t.groups) if t.resident else None
        self.turns = Turns(allocator, t.consumers) if t.is_staggered else None

        dtype = self.left.dtype
        wgmma = nvvm.WGMMA(ROWS, self.right.rows, DEPTH_BITS // dtype.width, dtype, elem_ty_b=self.right.dtype)
        self.mma = fx.make_tiled_mma(fx.make_mma_atom(wgmma), fx.make_layout((t.groups, 1, 1)))
        # The tensor cores keep only about 14 bits of a sum of FP8 products, so each step's is added separately.
        self.adds_steps = scales is not None or (dtype.is_float and dtype.width == 8)

    def run(self, epilogue: FragmentEpilogue) -> None:
        """The whole kernel."""
        t = self.tiling
        produce, consume = partial(self._produce, epilogue.inlets), partial(self._consume, epilogue=epilogue)
        specialize(produce, consume, t.consumers, t.cluster)

    def _produce(self, inlets: Inlets | None) -> None:
        t, fills = self.tiling, _Fills(self.tiling)
        self.left.prefetch_descriptors()
        self.right.prefetch_descriptors()

        def run_of_tiles(serial: Value, layer: Value, row: Value, run: Value) -> None:
            batch, split = divmod(layer, t.splits)
            if self.held:
                landed, first = self.held.acquire(serial, t.steps * self.left.nbytes), self.held.stage(serial) * t.steps
                _repeat(t.steps, lambda k: self.left.load(first + k, batch, row, split * t.steps + k, landed))

            def one_tile(tile: Value) -> None:
                if inlets:
                    inlets.load(serial * t.sweep + tile, batch, row, run * t.sweep + tile)
                first, start, steps = fills.take(serial * t.sweep + tile, run)

                def step(k: Value) -> None:
                    fill, terms = first + k, split * t.steps + start + k
                    landed = self.ring.acquire(fill, self.right.nbytes + (0 if self.held else self.left.nbytes))
                    if not self.held:
                        self.left.load(self.ring.stage(fill), batch, row, terms, landed)
                    self.right.load(self.ring.stage(fill), batch, run * t.sweep + tile, terms, landed)

                _repeat(steps, step)

            _repeat(t.sweep, one_tile)

        t.order.run(run_of_tiles)
        if t.cluster > 1:
            self.ring.drain(fills.total)

    def _consume(self, group: Value, epilogue: FragmentEpilogue) -> None:
        t, bm, fills = self.tiling, self.tiling.tile[0], _Fills(self.tiling)
        in_tile = group if t.groups > 1 else 0
        warp = nvvm.warp_uniform(fx.Uint32(fx.thread_idx.x) // fx.num_warp_threads())
        first_row = fx.Uint32(in_tile) * ROWS + warp % 4 * 16

        def bands(row: Value) -> list[Value]:
            return [row * bm + first_row + k for k in range(0, bm, ROWS * t.groups)]

        def ask(serial: Value, tile: Value) -> None:
            if epilogue.early:
                ends, tile = divmod(fx.Uint32(tile) + 1, t.sweep)
                serial += fx.Int32(ends) * t.turns
            layer, row, run = t.order.place(serial)
            place = layer // t.splits, bands(row), run * t.sweep + fx.Uint32(tile)
            fx.branch(serial < t.order.count, lambda: epilogue.ask(*place))

        def run_of_tiles(serial: Value, layer: Value, row: Value, run: Value) -> None:
            (batch, split), rows = divmod(layer, t.splits), bands(row)
            held = self.held.wait(serial) * t.steps if self.held else None

            def one_tile(tile: Value, states: Any) -> Any:
                number = serial * t.sweep + tile
                patch = epilogue.patch(batch, split, rows, run * t.sweep + fx.Uint32(tile), number)
                if epilogue.inputs:
                    ask(serial, tile)
                for back in range(t.turns - 1, 0, -1) if t.spans else ():
                    fills.skip(fx.max(serial - back, 0), serial >= back)
                first, _, steps = fills.take(number, run)
                sums = self._multiply(group, in_tile, number, (first, steps), held, patch)
                if self.adds_steps:
                    patch.prefetch(self.right.rows // 4)  # into half of the registers that a step's sums had
                sums = self._by_product(sums, len(rows))
                if holes := epilogue.epilogue.holes:
                    column, each = (run * t.sweep + fx.Uint32(tile)) * t.tile[1], fx.Uint32(t.steps) * t.tile[2]
                    terms = split * each, (split + 1) * each
                    sums = without_holes(holes, epilogue.index(batch), rows, column, terms, sums)
                if epilogue.tile_totals:
                    epilogue.begin()
                states = epilogue.run(patch, sums, states, warp - 4)
                if epilogue.tile_totals:
                    epilogue.leave_totals(run, row, (warp - 4) % (4 * t.groups), 4 * t.groups)
                return states

            states = epilogue.start(len(rows))
            states = fx.loop(0, t.sweep, 1, one_tile, states, unroll=1) if t.sweep > 1 else one_tile(0, states)
            if self.held:
                self.held.release(serial)
            epilogue.finish(batch, rows, run, states)

        epilogue.begin()
        t.order.run(run_of_tiles, group if t.turns > 1 else 0, t.turns)
        if epilogue.keeps_totals and not epilogue.tile_totals:
            epilogue.leave_totals(*t.order.column(), warp - 4)
        epilogue.drain()

    def _multiply(
        self, group: Value, in_tile: Value, number: Value, fills: tuple[Value, Value], held: Value | None, patch: Patch
    ) -> Any:
        """The group's sums for the block's tile with this number. `fills` are its first, and their count."""
        t, mine = self.tiling, self.mma.get_slice(in_tile * WARPGROUP)
        left, right = mine.partition_A(self.left.tensor), mine.partition_B(self.right.tensor)
        sums = self.mma.make_fragment_C(fx.make_layout((self.left.rows, self.right.rows)))
        sums.fill(0)
        (first, steps), pending = fills, int(t.stages > 1 and not self.adds_steps)

        def landed(k: Value) -> tuple[Any, Any]:
            stage = self.ring.wait(first + k)
            return left[None, None, None, stage if held is None else held + k], right[None, None, None, stage]

        def step(k: Value, terms: int = t.tile[2]) -> None:
            a, b = landed(k)
            nvvm.wgmma_fence(sums)
            for part in self._slices(terms):
                fx.gemm(self.mma, sums, a[None, None, part], b[None, None, part], sums, accumulate=True)
            nvvm.wgmma_commit()
            nvvm.wgmma_wait(pending, sums)
            self.ring.release(first + k - pending, k >= pending)

        def scales(k: Value) -> Any:
            return self.scales(patch, fx.min(k, t.steps - 1)) if self.scales else ()

        def added_step(k: Value, now: Any) -> Any:
            following = scales(k + 1)
            self._add_step(sums, *landed(k), first + k, [scale * now[1] for scale in now[0]] if now else [])
            return following

        if self.turns:
            self.turns.take(group, fx.Int32(fx.Uint32(number) // t.turns))
        if self.adds_steps:
            fx.loop(0, steps, 1, added_step, scales(fx.Int32(0)), unroll=1)
        elif self._slices(t.last_terms) != self._slices(t.tile[2]):
            _repeat(t.steps - 1, step)
            step(fx.Int32(t.steps - 1), t.last_terms)
        else:
            _repeat(steps, step)
        if self.turns:
            self.turns.hand_on(group)
        if pending:
            nvvm.wgmma_wait(0, sums)
            self.ring.release(first + steps - 1)
        return sums

    def _slices(self, terms: int) -> range:
        """The instructions along K that cover so many terms."""
        return range(-(-terms * self.left.dtype.width // DEPTH_BITS))

    def _add_step(self, totals: Any, a: Any, b: Any, fill: Value, factors: Sequence[Value]) -> None:
        """The repeats of the rows take turns at one set of registers, so that tiles can be as large as in 16 bits."""
        rows = ROWS * self.tiling.groups
        sums, repeats = self.mma.make_fragment_C(fx.make_layout((rows, self.right.rows))), self.left.rows // rows
        for repeat in range(repeats):
            nvvm.wgmma_fence(sums)
            for k in self._slices(self.tiling.tile[2]):
                fx.gemm(self.mma, sums, a[None, repeat, k], b[None, 0, k], sums, accumulate=k > 0)
            nvvm.wgmma_commit()
            nvvm.wgmma_wait(0, sums)
            if repeat == repeats - 1:
                self.ring.release(fill)
            total, terms = totals[None, repeat, 0], sums[None, 0, 0].load()
            if factors:  # a thread's values alternate, in pairs, between its two rows
                by_value = join([factors[2 * repeat + k // 2 % 2] for k in range(len(terms))])
                total.store(fx.fma(join(list(terms)), by_value, join(list(total.load()))))
            else:
                total.store(total.load() + terms)

    def _by_product(self, sums: Any, repeats: int) -> list[list[Value]]:
        """For each repeat of the rows, the thread's sums of each product."""
        count = self.tiling.tile[1] // 2
        vectors = [sums[None, k, 0].load() for k in range(repeats)]
        return [[vector[first : first + count] for first in range(0, len(vector), count)] for vector in vectors]


def _repeat(count: Value, body: Callable[[Value], None]) -> None:
    def once(k: Value, nothing: tuple[()]) -> tuple[()]:
        body(k)
        return nothing

    if isinstance(count, int) and count == 1:
        body(fx.Int32(0))
    else:
        fx.loop(0, count, 1, once, (), unroll=1)
