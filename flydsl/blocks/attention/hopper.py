"""Attention on Hopper: one thread feeds rings of tiles by TMA, and warpgroups take 64 own rows each by `wgmma`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.columns import Columns
from flydsl.blocks.attention.pages import Pages, load_pieces
from flydsl.blocks.attention.rows import FragmentRows, Results, Rows, Rule, Strip, span
from flydsl.blocks.attention.tiling import Step, Tiling, Walk
from flydsl.blocks.memory.access import Value, join, shared_array
from flydsl.blocks.mma.fragments import PAIR, QUAD
from flydsl.blocks.mma.ring import WARPGROUP, Ring, Turns, specialize
from flydsl.blocks.mma.tma_tiles import SWIZZLE_BYTES, Matrices, TmaTiles, tile_layout
from flydsl.expr import nvvm

ROWS, DEPTH = 64, 16  # of one wgmma
STRIP = 64  # the elements in a row of the widest swizzle

Source = tuple[Matrices, int, int]  # with its features, and the columns of its tiles, a multiple of DEPTH


def _rows_of(sums: Any) -> list[Any]:
    """A thread's two rows of `wgmma`'s accumulators."""
    layout = fx.make_layout((PAIR, sums.static_size("wgmma") // (2 * PAIR)), (1, 2 * PAIR))
    return [fx.make_view(fx.get_iter(sums) + half * PAIR, layout) for half in range(2)]


def _read(row: Any) -> Value:
    return join(list(row.load()))


def _write(sums: Any, strip: Strip) -> None:
    elements = [row[k + e] for k in range(0, len(strip[0]), PAIR) for row in strip for e in range(PAIR)]
    span(sums, 0, len(elements)).store(join(elements).to(sums.dtype))


def tile_at(pointer: Any, shape: tuple[int, int], contiguous: int) -> Any:
    """A tile that starts a whole swizzle pattern. Its descriptors are then one address plus constants."""
    period = 8 * math.gcd(shape[contiguous] * pointer.dtype.width // 8, SWIZZLE_BYTES)
    aligned = fx.recast_iter(fx.PointerType.get(pointer.dtype, fx.AddressSpace.Shared, period), pointer)
    return fx.make_view(aligned, tile_layout(shape, pointer.dtype, contiguous, shape, None))


def transposed(pointer: Any, shape: tuple[int, int], contiguous: int = 1) -> Any:
    """As `tile_at`, for a product whose depth is the tile's rows."""
    return tile_at(pointer, shape[::-1], 1 - contiguous)


def _stage_of(tiles: TmaTiles, stage: Value) -> Any:
    return fx.get_iter(tiles.tensor) + stage * math.prod(tiles.shape)


class Hopper:
    """`own[k]` is multiplied by `others[paired[k]]`, and sum k adds up `others[summed[k]]`.

    A matrix's outer coordinate is (batch * heads + head) * repeats + repeat. `blocks` blocks take the tiling's items
    in turn, or as they come free if `tickets` points to an Int32 that starts at 0. `resident` tiles of own rows are in
    shared memory, so that with two the next item's arrive early. With `pingpong` the warpgroups take turns at the
    tensor cores. With `overlap` a step's scores start before the sums of the step before. Several `slices` are
    warpgroups that have the same own rows, and each a part of the sums' features. Other matrices may lie in `pages`.

    What a rule loads `ahead` must not depend on the own row. It reaches shared memory with the first summed tile.
    """

    def __init__(
        self,
        tiling: Tiling,
        own: Sequence[Source],
        others: Sequence[Source],
        *,
        paired: Sequence[int],
        summed: Sequence[int],
        stages: int,
        blocks: int,
        resident: int = 1,
        pingpong: bool = False,
        overlap: bool | None = None,
        slices: int = 1,
        tickets: Any = None,
        pages: Sequence[Pages | None] = (),
    ) -> None:
        self.tiling, self.paired, self.summed, self.blocks, self.tickets = tiling, paired, summed, blocks, tickets
        self.overlap, self.slices, self.stages, self.groups = overlap, slices, stages, tiling.tile[0] // ROWS * slices
        allocator = self.allocator = fx.SharedAllocator(static=False)
        self.own = [TmaTiles(allocator, [source], (tiling.tile[0], depth), resident) for source, _, depth in own]
        self.others = [TmaTiles(allocator, [source], (tiling.tile[1], depth), stages) for source, _, depth in others]
        self.pages = pages or [None] * len(others)
        self.features = [features for _, features, _ in others]
        self.columns: Columns | None = None
        self.is_uniform = len(summed) > 1
        self._allocate_tiles()
        self.held = Ring(allocator, resident, self.groups)
        self.rings = [Ring(allocator, stages, self.groups) for _ in others]
        self.turns = Turns(allocator, self.groups) if pingpong and self.groups > 1 else None
        self.idle = nvvm.allocate_mbarriers(allocator)  # nothing ever arrives at it
        fx.branch(fx.thread_idx.x == 0, lambda: nvvm.mbarrier_init(self.idle, 1))
        # A number is written before its stage is acquired, so it needs one slot more than there are stages.
        self.numbers, self.slots = shared_array(allocator, fx.Uint32, resident + 1), resident + 1

    def _allocate_tiles(self) -> None:
        """For further tiles, which would lose 1 KiB to their alignment after the mbarriers."""

    def _item(self, *arguments: Any) -> Item:
        return Item(self, *arguments)

    def run(self, rule: Rule, results: Results) -> None:
        """The whole kernel."""
        if rule.ahead:
            self.columns = Columns(self.allocator, self.tiling, rule.ahead, self.stages)
        specialize(
            self._produce,
            lambda group: self._consume(group, rule, results),
            self.groups,
            registers=(24, 240) if self.groups == 2 and len(self.summed) > 1 else None,
            producers=2 * fx.num_warp_threads() if self.columns else 1,
        )

    def _each_item(self, take: Callable[[Value, Value, Value], Value], following: Callable[..., Value]) -> Value:
        """`take(number, serial, fill)` gives the steps that it took. Returns the serial number after the last."""

        def one(state: tuple[Value, ...]) -> tuple[Value, ...]:
            number, serial, fill = state
            fill += take(number, serial, fill)
            return number + self.blocks if self.tickets is None else following(serial + 1), serial + 1, fill

        start = (fx.Uint32(fx.block_idx.x), fx.Uint32(0), fx.Uint32(0))
        return fx.loop_while(lambda state: state[0] < self.tiling.items, one, start)[1]

    def _told(self, serial: Value) -> Value:
        """The number of the item that the producer has drawn."""
        self.held.wait(serial)
        return nvvm.warp_uniform((self.numbers + serial % self.slots).load())

    def _produce(self) -> None:
        if self.columns is None:
            self._load_tiles()
        else:
            thread = fx.thread_idx.x
            fx.branch(
                thread < fx.num_warp_threads(), lambda: fx.branch(thread == 0, self._load_tiles), self._load_columns
            )

    def _load_tiles(self) -> None:
        t = self.tiling
        for tiles in (*self.own, *self.others):
            tiles.prefetch_descriptors()

        def take(number: Value, serial: Value, fill: Value) -> Value:
            walk = Walk(t, number)
            landed = self.held.acquire(serial, sum(tiles.nbytes for tiles in self.own))
            for tiles in self.own:
                tiles.load(self.held.stage(serial), walk.layer * t.repeats, walk.tile, 0, landed)

            def load(step: Value, nothing: tuple[()]) -> tuple[()]:
                tile, repeat, _ = walk.step(step)
                found = {pages: pages.of_tile(t, walk.at, tile) for pages in dict.fromkeys(self.pages) if pages}
                for tiles, ring, pages in zip(self.others, self.rings, self.pages, strict=True):
                    landed, layer = ring.acquire(fill + step, tiles.nbytes), walk.layer * t.repeats + repeat
                    if pages:
                        load_pieces(tiles, ring.stage(fill + step), layer, found[pages], landed)
                    else:
                        tiles.load(ring.stage(fill + step), layer, tile, 0, landed)
                return nothing

            fx.loop(fx.Uint32(0), walk.count, 1, load, (), unroll=1)
            return walk.count

        def draw(serial: Value) -> Value:
            number = fx.Uint32(fx.atomic_add(self.tickets, 1, syncscope="agent")) + self.blocks
            (self.numbers + serial % self.slots).store(number)
            return number

        serial = self._each_item(take, draw)
        if self.tickets is not None:
            self.held.acquire(serial, 0)  # which publishes the number that ends the others' loops

    def _load_columns(self) -> None:
        """In the producer's second warp. No item ends without it, so it misses none of their numbers."""
        columns, ring = self.columns, self.rings[self.summed[0]]
        assert columns

        def take(number: Value, serial: Value, fill: Value) -> Value:
            walk = Walk(self.tiling, number)

            def load(step: Value, nothing: tuple[()]) -> tuple[()]:
                columns.fill(walk.at, walk.step(step), ring, fill + step)
                return nothing

            fx.loop(fx.Uint32(0), walk.count, 1, load, (), unroll=1)
            return walk.count

        if self.tickets is not None:
            self.held.wait(fx.Uint32(0))  # an mbarrier tells only two phases apart
        self._each_item(take, self._told)

    def _consume(self, group: Value, rule: Rule, results: Results) -> None:
        thread = fx.Uint32(fx.thread_idx.x) - WARPGROUP
        first = (thread if self.slices == 1 else thread % WARPGROUP) // 32 * 16 + thread % 32 // QUAD
        fragment_rows = FragmentRows([first, first + 8], thread % QUAD, QUAD, 1)
        multiple = PAIR * QUAD if self.slices == 1 else STRIP
        features = -(-results.features // (multiple * self.slices)) * multiple

        def take(number: Value, serial: Value, fill: Value) -> Value:
            walk = Walk(self.tiling, number)
            fill = nvvm.warp_uniform(fill) if self.is_uniform else fill  # which also hides its range
            if self.tiling.lists and self.is_uniform:
                # The assembler then keeps the loop's counters and descriptors in the warp's shared registers.
                walk.count, walk.masked = nvvm.warp_uniform(walk.count), nvvm.warp_uniform(walk.masked)
            rows = Rows(walk, rule, fragment_rows, PAIR)
            sums = self._item(group, rows, serial, fill, features).run()
            readers = [lambda row, total=total: _read(_rows_of(total)[row]) for total in sums]
            rows.finish(results, readers, PAIR, self.slices, group)
            return walk.count

        self._each_item(take, self._told)
        self._end()

    def _end(self) -> None:
        """In a warpgroup that has no more items."""


class Item:
    """One warpgroup's walk, for `features` of each sum. Each turn of its loop scores a step and sums the one before."""

    def __init__(self, kernel: Hopper, group: Value, rows: Rows, serial: Value, fill: Value, features: int) -> None:
        self.kernel, self.group, self.rows, self.serial, self.fill = kernel, group, rows, serial, fill
        self.dtype, self.columns, self.features = kernel.own[0].dtype, kernel.tiling.tile[1], features
        self.sums = [self._accumulators(self.features) for _ in kernel.summed]
        shape = fx.make_layout((ROWS * DEPTH // WARPGROUP, 1, self.columns // DEPTH))
        self.weights = [fx.make_rmem_tensor(shape, self.dtype) for _ in kernel.summed]
        for total in self.sums:
            total.fill(0)
        self.stage = kernel.held.wait(serial)
        # A release is a branch, above which the assembler would not lift the loads that a gradient's weights need.
        self.frees_early = len(self.sums) == 1

    def _accumulators(self, columns: int) -> Any:
        return fx.make_rmem_tensor(fx.make_layout((ROWS * columns // WARPGROUP, 1, 1)), fx.Float32)

    def _mma(self, columns: int, in_registers: bool, is_shared: bool = False) -> Any:
        """The warpgroups split the rows of A, unless they are `is_shared`."""
        atom = fx.make_mma_atom(nvvm.WGMMA(ROWS, columns, DEPTH, self.dtype, a_in_registers=in_registers))
        groups, first = (1, 0) if is_shared or self.kernel.slices > 1 else (self.kernel.groups, self.group * WARPGROUP)
        return fx.make_tiled_mma(atom, fx.make_layout((groups, 1, 1))).get_slice(first)

    def _arrived(self, which: Sequence[int], step: Value) -> list[Value]:
        return [self.kernel.rings[k].wait(self.fill + step) for k in which]

    def _release(self, which: Sequence[int], step: Value) -> None:
        for k in which:
            self.kernel.rings[k].release(self.fill + step)

    def _own_stage(self, number: Value) -> Value:
        """It seems to change with the step, or the compiler would keep all its descriptors in registers."""
        return self.stage + fx.Int32(fx.Uint32(self.fill + number) >> 31)

    def _start_scores(self, number: Value, stages: Sequence[Value]) -> list[Any]:
        kernel, mma = self.kernel, self._mma(self.columns, in_registers=False)
        scores = [self._accumulators(self.columns) for _ in kernel.own]
        nvvm.wgmma_fence(*scores)
        for products, own, k, stage in zip(scores, kernel.own, kernel.paired, stages, strict=True):
            other = kernel.others[k]
            if kernel.is_uniform or kernel.slices > 1:
                a = mma.partition_A(tile_at(_stage_of(own, self._own_stage(number)), own.shape, own.contiguous))
                b = mma.partition_B(tile_at(_stage_of(other, stage), other.shape, other.contiguous))
            else:
                a = mma.partition_A(own.tensor)[None, None, None, self.stage]
                b = mma.partition_B(other.tensor)[None, None, None, stage]
            for part in range(-(-kernel.features[k] // DEPTH)):
                fx.gemm(mma, products, a[None, 0, part], b[None, 0, part], products, accumulate=part > 0)
        nvvm.wgmma_commit()
        return scores

    def _summed_tile(self, tiles: TmaTiles, stage: Value) -> tuple[Any, int]:
        """As B, and its rows there."""
        (length, stored), start = tiles.shape, fx.get_iter(tiles.tensor)
        if stored > 4 * STRIP or self.kernel.is_uniform:
            start = _stage_of(tiles, stage) + (self.group * (length * self.features) if self.kernel.slices > 1 else 0)
            stored = self.features + -self.features % STRIP if stored > 4 * STRIP else stored
            tile = transposed(start, (length, stored), tiles.contiguous)
            return self._mma(stored, in_registers=True).partition_B(tile), stored
        layout = tile_layout((stored, length), self.dtype, 1 - tiles.contiguous, (stored, length), self.kernel.stages)
        b = self._mma(stored, in_registers=True).partition_B(fx.make_view(start, layout))
        return b[None, None, None, stage], stored

    def _start_sums(self, step: Value, stages: Sequence[Value] = ()) -> None:
        kernel = self.kernel
        stages = stages or self._arrived(kernel.summed, step)
        nvvm.wgmma_fence(*self.sums, *self.weights)
        for total, weights, k, stage in zip(self.sums, self.weights, kernel.summed, stages, strict=True):
            b, stored = self._summed_tile(kernel.others[k], stage)
            wgmma = nvvm.WGMMA(ROWS, self.features, DEPTH, self.dtype, a_in_registers=True, b_rows=stored)
            fx.gemm(fx.make_mma_atom(wgmma), total, weights, b, total)
        nvvm.wgmma_commit()

    def _end_sums(self, step: Value, *earlier: Any) -> None:
        """The `earlier` registers pass through the wait, so that the compiler cannot put off computing them."""
        nvvm.wgmma_wait(0, *self.sums, *earlier)
        self._release(self.kernel.summed, step)

    def _weigh(self, number: Value, step: Any, scores: Sequence[Any], pending: int) -> tuple[list[Strip], Strip | None]:
        kernel, columns, rows = self.kernel, self.kernel.columns, self.rows
        loaded = [columns.wait(rows, kernel.rings[kernel.summed[0]], self.fill + number)] if columns else []
        nvvm.wgmma_wait(pending, *scores)
        self._release([k for k in kernel.paired if k not in kernel.summed], number)
        if self.frees_early:
            kernel.held.release(self.serial, number + 1 == rows.walk.count)
        return rows.weights(number, step, [list(map(_read, _rows_of(products))) for products in scores], *loaded)

    def _keep(self, strips: Sequence[Strip]) -> None:
        for weights, strip in zip(self.weights, strips, strict=True):
            _write(weights, strip)

    def _turn(self, number: Value, nothing: tuple[()]) -> tuple[()]:
        kernel, step = self.kernel, self.rows.walk.step(number)
        # With two kinds of scores, there are too few registers to start them while the last weights are in use.
        overlaps = (bool(self.rows.rule.gain) if kernel.overlap is None else kernel.overlap) and kernel.stages > 1
        stages = self._arrived(kernel.paired, number) if overlaps else []
        if kernel.turns:
            kernel.turns.take(self.group, fx.Int32(self.fill + number - self.serial - 1))
        if overlaps:
            scores = self._start_scores(number, stages)
        self._start_sums(number - 1)
        if not overlaps:
            self._end_sums(number - 1)
            scores = self._start_scores(number, self._arrived(kernel.paired, number))
        if kernel.turns:
            kernel.turns.hand_on(self.group)
        strips, factors = self._weigh(number, step, scores, int(overlaps))
        if overlaps:
            _write(scores[0], strips[0])
            # This passes at once, but it is a loop, and the assembler would else move the wait above the softmax.
            nvvm.mbarrier_wait(kernel.idle, 1)
            self._end_sums(number - 1, scores[0])
            strips = [list(map(_read, _rows_of(scores[0])))]
        self._keep(strips)
        for row, factor in zip(_rows_of(self.sums[0]), factors or (), strict=False):
            row.store(row.load() * factor)
        return nothing

    def _first_weights(self, number: Value) -> Step:
        """Makes a step's weights while no other product is under way."""
        step = self.rows.walk.step(number)
        self._keep(
            self._weigh(number, step, self._start_scores(number, self._arrived(self.kernel.paired, number)), 0)[0]
        )
        return step

    def run(self) -> list[Any]:
        walk = self.rows.walk
        self._first_weights(fx.Uint32(0))
        fx.loop(fx.Uint32(1), walk.count, 1, self._turn, (), unroll=1)
        if not self.frees_early:
            self.kernel.held.release(self.serial)
        self._start_sums(walk.count - 1)
        self._end_sums(walk.count - 1)
        return self.sums
