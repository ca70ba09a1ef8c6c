"""A chain on Hopper. One thread feeds all its steps through one ring, and warpgroups each take their own rows.

The producer and the consumers run the same function of steps, so they agree on the order of the ring's fills.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.chain.exchange import RowExchange
from flydsl.blocks.matmul.chain.steps import Block, Cell, ChainTiling, Pass, Product, Tile
from flydsl.blocks.matmul.epilogue import Epilogue
from flydsl.blocks.matmul.hopper.epilogue import FragmentEpilogue
from flydsl.blocks.matmul.hopper.inlets import PIECE, read_band
from flydsl.blocks.matmul.hopper.product import ROWS
from flydsl.blocks.matmul.hopper.tile_order import TileOrder
from flydsl.blocks.memory.access import Value, join, shared_array
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.fragments import BAND, PAIR, QUAD, WARP
from flydsl.blocks.mma.loaders import Loader
from flydsl.blocks.mma.operands import Operand, Spot
from flydsl.blocks.mma.ring import WARPGROUP, Ring, Turns, specialize
from flydsl.blocks.mma.staging import Staged
from flydsl.blocks.mma.tiling import Place, Tiling
from flydsl.blocks.mma.tma_tiles import SWIZZLE_BYTES, Matrices, TmaTiles, tile_layout
from flydsl.blocks.reduce.reducers import Reducer, State
from flydsl.blocks.reduce.team import warp_reduce
from flydsl.expr import nvvm

DEPTH = 16  # of one wgmma
TILE_ALIGNMENT = 8 * SWIZZLE_BYTES
MAX_UNROLLED_STEPS = 2


def _nbytes(rows: int, columns: int, dtype: Any) -> int:
    return -(-rows * columns * dtype.width // (8 * TILE_ALIGNMENT)) * TILE_ALIGNMENT


class _SameAgain(fx.Arena):
    """Answers equal requests with the same memory. The passes store one after another, so they share their buffers."""

    def __init__(self, allocator: Any) -> None:
        super().__init__()
        self._allocator = allocator
        self._given: dict[Any, Any] = {}

    def allocate(self, storable_or_int: Any, alignment: int | None = None) -> Any:
        if storable_or_int not in self._given:
            self._given[storable_or_int] = self._allocator.allocate(storable_or_int, alignment)
        return self._given[storable_or_int]


class HopperChain:
    """Runs `steps`, whose products are of 16-bit floats, in `blocks` persistent blocks of `groups` warpgroups.

    An operand that is `Matrices` comes through a ring of `stages`. A `b` that is an `Operand` stays in shared memory.
    The blocks of a `cluster` lie one above another and share the loads of each `b`. If it `spans_rows`, they hold the
    tiles of the same rows instead, and tiled passes reduce across them.
    With `turns`, so many warpgroups each take whole tiles, and one multiplies while the others run their last passes.
    Each run then has every step once. `room` and `buffers` are those of `FragmentEpilogue`.
    """

    def __init__(
        self,
        tiling: ChainTiling,
        steps: Sequence[Product | Pass],
        *,
        groups: int,
        stages: int,
        blocks: int,
        turns: int = 1,
        cluster: int = 1,
        spans_rows: bool = False,
        room: int = 16,
        buffers: int = 2,
    ) -> None:
        self.tiling, self.groups, self.blocks, self.cluster = tiling, groups, blocks, cluster
        self.spans_rows, self.stacked = spans_rows, 1 if spans_rows else cluster
        products = [step for step in steps if isinstance(step, Product)]
        self.consumers, self.last = groups * turns, products[-1]
        self.bands, allocator = tiling.bm // (ROWS * groups), fx.SharedAllocator(static=False)
        passes = [step for step in steps if isinstance(step, Pass)]
        self._lay_out_ring(allocator, products, passes, stages)
        self.resident = {step: self._keep(allocator, step) for step in products if isinstance(step.b, Operand)}
        nvvm.fence_proxy_async()
        staging, is_ragged = _SameAgain(allocator), tiling.rows.is_ragged(tiling.bm * self.stacked)
        options = {"warps": 4 * self.consumers, "room": room, "buffers": buffers, "index": tiling.index}
        self.epilogues = {
            step: FragmentEpilogue(
                staging,
                step.epilogue,
                step.outlets,
                shape=(tiling.rows, step.columns.extent),
                bn=step.columns.width,
                is_ragged=(is_ragged, step.columns.is_ragged),
                **options,
            )
            for step in passes
        }
        self.ring = Ring(allocator, stages, groups, self.stacked)
        self.unused = shared_array(allocator, fx.Int32, 1)
        self.turns, self.every = Turns(allocator, turns) if turns > 1 else None, turns
        self.fills = sum(map(self._fills, steps))  # in a run, if it has every step once
        self.trailing = sum(map(self._fills, steps[steps.index(self.last) + 1 :]))
        self.exchanging = [
            step for step in passes if spans_rows and step.reducer and step.columns.tiled and not step.segment
        ]
        if self.exchanging:
            words = max(step.reduced for step in self.exchanging)
            self.exchange = RowExchange(allocator, words, 4 * self.consumers, 2 * self.bands, cluster)

    def _lay_out_ring(self, allocator: Any, products: Sequence[Product], passes: Sequence[Pass], stages: int) -> None:
        """A stage holds one step of a product's operands, or some pieces of a pass's input."""
        bm = self.tiling.bm
        fills: list[list[tuple[Any, Matrices, tuple[int, int], int]]] = []
        for step in products:
            sides = (
                ((step, "a"), step.a, (bm, step.bk), 1),
                ((step, "b"), step.b, (step.columns.width, step.bk), self.stacked),
            )
            fills.append([side for side in sides if isinstance(side[1], Matrices)])
        fills += [
            [((source, k), each, (bm, step.piece), 1) for k in range(step.span)]
            for step in passes
            for source, each in step.staged.items()
        ]
        size = max(TILE_ALIGNMENT, *(sum(_nbytes(*shape, each.dtype) for _, each, shape, _ in fill) for fill in fills))
        layout = nvvm.swizzled_layout((stages * size // SWIZZLE_BYTES, SWIZZLE_BYTES), fx.Uint8)
        start = fx.get_iter(nvvm.allocate_tile(allocator, layout, fx.Uint8))
        self.tiles: dict[Any, TmaTiles] = {}
        for fill in fills:
            offset = 0
            for key, each, shape, cluster in fill:
                self.tiles[key] = TmaTiles(start + offset, [each], shape, stages, cluster, stage_bytes=size)
                offset += _nbytes(*shape, each.dtype)

    def _fills(self, step: Product | Pass) -> int:
        if isinstance(step, Pass):
            return len(step.staged) * len(step.spans)
        return step.steps * any((step, side) in self.tiles for side in "ab")

    def _keep(self, allocator: Any, product: Product) -> Any:
        """All threads copy `b` to shared memory, so it may have any alignment and any prologue."""
        b, shape, zero = product.b, (product.columns.width, product.bk), self.tiling.index(0)
        one, every = (tile_layout(shape, b.dtype, int(b.along == "cols"), shape, n) for n in (None, product.steps))
        tensor = nvvm.allocate_tile(allocator, every, b.dtype)
        staged = Staged(fx.get_iter(tensor), one.outer, (one.inner,), b.along, math.prod(shape))
        tiling = Tiling((1, 1, product.columns.extent, product.terms), (1, *shape), index=self.tiling.index)
        loader = Loader(b, staged, tiling, Place(zero, zero, zero, zero, zero, 1), 1, WARPGROUP * (1 + self.consumers))
        masks = [(k + 1) * product.bk > product.terms for k in range(product.steps)]
        for k, held in enumerate([loader.fetch(zero + k, masked) for k, masked in enumerate(masks)]):
            loader.stash(held, zero + k, fx.Uint32(k), masks[k])
        return tensor

    def run(self, steps: Callable[[Block], None]) -> None:
        """The whole kernel."""

        def produce() -> None:
            for tiles in {id(tiles.sources[0]): tiles for tiles in self.tiles.values()}.values():
                tiles.prefetch_descriptors()
            fills = self._each_run(lambda *place: steps(_Producer(self, *place)))
            if self.stacked > 1:
                self.ring.drain(fills)

        def consume(group: Value) -> None:
            self._each_run(lambda *place: steps(_Consumer(self, *place, group)), group if self.turns else 0, self.every)
            for epilogue in self.epilogues.values():
                epilogue.drain()

        specialize(produce, consume, self.consumers, self.cluster)

    def _each_run(self, body: Callable[..., None], first: Value = 0, every: int = 1) -> Value:
        """Calls `body(fills, serial, batch, row, run)`, and returns the count of fills."""
        t, fills = self.tiling, fx.make_rmem_tensor(1, fx.Int32)
        fills[0] = fx.Int32(0)
        batches, down = Extent.of(t.shape[0]).plain, t.rows.pieces(t.bm).plain
        if self.spans_rows:
            order = TileOrder(batches, self.cluster, down, self.blocks, cluster=self.cluster)
            order.run(lambda serial, batch, rank, row: body(fills, serial, batch, row, rank), first, every)
        else:
            order = TileOrder(batches, down, t.tiles // t.sweep, self.blocks, t.group, self.cluster)
            order.run(lambda *place: body(fills, *place), first, every)
        return fills[0]


class _Role(Block):
    run, period, vectors = PAIR, PAIR * QUAD, 1

    def __init__(self, chain: HopperChain, fills: Any, serial: Value, batch: Value, row: Value, run: Value) -> None:
        super().__init__(chain.tiling, batch, row, run)
        self.chain, self.ring, self.serial, self._fills = chain, chain.ring, serial, fills
        self.rows = 2 * chain.bands

    def take(self, count: int) -> Value:
        """The first of so many fills."""
        first = self._fills[0]
        self._fills[0] = first + count
        return first

    def streamed(self, product: Product) -> tuple[TmaTiles | None, TmaTiles | None]:
        return self.chain.tiles.get((product, "a")), self.chain.tiles.get((product, "b"))


_NOTHING = Tile(lambda i, j: None)


class _Producer(_Role):
    """Starts the loads of each step, and computes nothing."""

    def _fill(self, fill: Value, *loads: tuple[TmaTiles, Value, Value]) -> None:
        landed = self.ring.acquire(fill, sum(tiles.nbytes for tiles, _, _ in loads))
        for tiles, row, column in loads:
            tiles.load(self.ring.stage(fill), self.batch, row, column, landed)

    def multiply(self, product: Product, a: Tile | None = None) -> Tile:
        pairs = zip(self.streamed(product), (self.row, self.tile_of(product.columns)), strict=True)
        if sides := [(tiles, row) for tiles, row in pairs if tiles]:
            first, start = self.take(product.steps), fx.Int32(self.column) * product.steps if product.part else 0

            def step(k: Value, _: Any) -> None:
                self._fill(first + k, *((*side, start + k) for side in sides))

            fx.loop(0, product.steps, 1, step, unroll=1)
        return _NOTHING

    def accumulate(self, product: Product, a: Tile) -> None:
        self.multiply(product)

    def each_part(self, count: int, body: Callable[[], None], *carried: Product | Pass) -> list[Tile]:
        self._carried |= dict.fromkeys(carried)
        super().each_part(count, body)
        return [_NOTHING] * sum(step.reduced if isinstance(step, Pass) else 1 for step in carried)

    def apply(self, step: Pass, *tiles: Tile) -> list[Tile]:
        first = self.tile_of(step.columns) * (step.columns.width // step.piece)
        for span, source in itertools.product(step.spans, step.staged):
            loads = ((self.chain.tiles[source, k], self.row, first + piece) for k, piece in enumerate(span))
            self._fill(self.take(1), *loads)
        return [_NOTHING] * (step.reduced * (step not in self._carried) + step.kept)


class _Consumer(_Role):
    def __init__(self, chain: HopperChain, *place: Any) -> None:
        super().__init__(chain, *place[:-1])
        self.group = place[-1]
        self.warp = nvvm.warp_uniform(fx.Uint32(fx.thread_idx.x) // WARP) - WARPGROUP // WARP
        in_tile = self.warp % 4 if chain.turns else self.warp
        self.bands = [in_tile * BAND + k * ROWS * chain.groups for k in range(chain.bands)]  # their rows in the tile
        self.own_serial = fx.Int32(fx.Uint32(self.serial) // chain.every)
        if chain.turns:
            self._fills[0] = self.serial * chain.fills
            chain.turns.take(self.group, self.own_serial)

    def _accumulators(self, product: Product) -> Any:
        return fx.make_rmem_tensor(fx.make_layout((product.columns.width // 2, len(self.bands), 1)), fx.Float32)

    def _as_tile(self, product: Product, sums: Any) -> Tile:
        cells = FragmentEpilogue.cells_of([[sums[None, band, 0].load()] for band in range(len(self.bands))])
        return Tile(lambda i, j: cells(i, j)[0])

    def _multiply(self, product: Product, a: Tile | None, sums: Any, adds: bool) -> None:
        chain, (left, right), dtype = self.chain, self.streamed(product), product.b.dtype
        atom = fx.make_mma_atom(nvvm.WGMMA(ROWS, product.columns.width, DEPTH, dtype, a_in_registers=a is not None))
        mma = fx.make_tiled_mma(atom, fx.make_layout((chain.groups, 1, 1)))
        mine, slices, each = (
            mma.get_slice(0 if chain.turns else self.group * WARPGROUP),
            -(-(product.part or product.terms) // DEPTH),
            product.bk // DEPTH,
        )
        held = [self._as_operand(a, slices, dtype)] if a else []
        if held and right and product.steps > 1:
            self._settle(list(held[0].load().bitcast(fx.Int32)))
        lefts = mine.partition_A(left.tensor) if left else None
        rights = mine.partition_B(right.tensor if right else chain.resident[product])
        first = self.take(product.steps) if left or right else None
        pending = int(self.ring.stages > 1)

        def step(k: Value, _: Any = ()) -> None:
            is_static = isinstance(k, int)
            stage = None if first is None else self.ring.wait(first + k)
            if first is not None or k == 0:
                nvvm.wgmma_fence(sums, *(held if is_static and k == 0 else ()))
            for part in range(min(each, slices - k * each) if is_static else each):
                terms = held[0][None, None, k * each + part] if lefts is None else lefts[None, None, part, stage]
                b = rights[None, None, part, stage if right else k]
                fx.gemm(mma, sums, terms, b, sums, accumulate=adds or not is_static or k + part > 0)
            nvvm.wgmma_commit()
            if first is not None:
                nvvm.wgmma_wait(pending, sums)
                self.ring.release(first + k - pending, k >= pending)

        if a or product.steps <= MAX_UNROLLED_STEPS:
            for k in range(product.steps):
                step(k)
        else:
            sums.fill(0)
            fx.loop(0, product.steps, 1, step, unroll=1)
        if chain.turns and product is chain.last:
            for later in range(chain.trailing):  # the next warpgroup may skip only fills that have landed
                self.ring.wait(self._fills[0] + later)
            chain.turns.hand_on(self.group)
        nvvm.wgmma_wait(0, sums, *held)
        if first is not None and pending:
            self.ring.release(first + product.steps - 1)

    def _as_operand(self, tile: Tile, slices: int, dtype: Any) -> Any:
        """Accumulators lie as an A in registers does."""
        registers = fx.make_rmem_tensor(fx.make_layout((ROWS * DEPTH // WARPGROUP, len(self.bands), slices)), dtype)
        for band in range(len(self.bands)):
            for k in range(slices):
                cells = [(2 * band + half, j) for j in (2 * k, 2 * k + 1) for half in (0, 1)]
                registers[None, band, k].store(join([x for cell in cells for x in tile.or_zeros(*cell, PAIR, dtype)]))
        return registers

    def apply(self, step: Pass, *tiles: Tile) -> list[Tile]:
        found = super().apply(step, *tiles)
        for tile in found[len(found) - step.kept :] if step.settles else ():
            pairs = [tile.at(i, j) for i in range(self.rows) for j in tile.live]
            if isinstance(pairs[0], fx.Vector) and pairs[0].dtype.width == 16:
                self._settle([pair.bitcast(fx.Int32)[0] for pair in pairs])
        return found

    def _settle(self, words: Sequence[Value]) -> None:
        """Has the words computed here, by a use that never runs.

        LLVM and the assembler would each put off narrowing a value until it is used, and so keep the old accumulators
        beside the new ones.
        """
        fx.branch(self.warp > WARPGROUP, lambda: self.chain.unused.store(functools.reduce(operator.xor, words)))

    def _each_cell(self, step: Pass, epilogue: Epilogue) -> None:
        fragments, inputs = self.chain.epilogues[step], _StagedInputs(self, step)

        def compute(at: Spot, cell: Cell, *loaded: Value) -> Sequence[Value]:
            others = iter(loaded)
            values = (inputs.read(s, cell) if s in step.staged else next(others) for s in epilogue.sources)
            return epilogue.compute(at, cell, *values)

        sources = [source for source in epilogue.sources if source not in step.staged]
        fragments.epilogue = replace(epilogue, compute=compute, sources=sources)
        rows = [self.row * self.tiling.bm + band for band in self.bands]
        patch = fragments.patch(self.batch, 0, rows, self.tile_of(step.columns))
        fragments.run_cells(patch, lambda i, j: [(i, j)], [], self.warp)
        inputs.release()

    def _join_rows(self, step: Pass, reducer: Reducer, states: Sequence[State]) -> list[State]:
        joined = [warp_reduce(state, reducer, QUAD) for state in states]
        if step not in (passes := self.chain.exchanging):
            return joined
        return self.chain.exchange.join(joined, reducer, self.warp, self.own_serial * len(passes) + passes.index(step))


class _StagedInputs:
    """A pass's inputs in the ring. Cells ask from left to right, so a fill is released when they have passed it."""

    def __init__(self, block: _Consumer, step: Pass) -> None:
        self.block, self.step, self.span = block, step, -1
        self.fills: dict[Any, Value] = {}
        self.pairs: dict[tuple[Any, int, int], Value] = {}

    def read(self, source: Any, cell: Cell) -> Value:
        block, columns = self.block, math.gcd(self.step.piece, PIECE)
        piece, column = divmod(cell[1] * PAIR * QUAD, self.step.piece)
        span, piece = divmod(piece, self.step.span)
        if span != self.span:
            self.release()
            self.span, self.fills = span, {each: block.take(1) for each in self.step.staged}
            for fill in self.fills.values():
                block.ring.wait(fill)
        if (source, *cell) not in self.pairs:
            tile = block.chain.tiles[source, piece].tensor[None, None, block.ring.stage(self.fills[source])]
            band, first = cell[0] // 2, cell[1] - column % columns // (PAIR * QUAD)
            pairs = read_band(tile, fx.Int32(block.bands[band] // BAND), column // columns, columns)
            self.pairs |= {(source, 2 * band + k % 2, first + k // 2): pair for k, pair in enumerate(pairs)}
        return self.pairs[source, *cell]

    def release(self) -> None:
        if self.fills:
            nvvm.fence_proxy_async()
            nvvm.named_barrier(1 + self.block.group, WARPGROUP)
        for fill in self.fills.values():
            self.block.ring.release(fill)
