"""A chain on MFMA, WMMA and `mma.sync`. A tile becomes an operand through shared memory, whatever its layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.chain.steps import Block, ChainTiling, Columns, Pass, Product, Tile
from flydsl.blocks.matmul.epilogue import Epilogue, Sums
from flydsl.blocks.matmul.matrix_units import MatrixUnit, Products, loader_for, multiplied
from flydsl.blocks.memory.access import Live, element, join, load, shared_array, store
from flydsl.blocks.mma.operands import Operand
from flydsl.blocks.mma.pipeline import in_turn
from flydsl.blocks.mma.staging import CHUNK_BITS, Staged
from flydsl.blocks.mma.tiling import Place, Tiling
from flydsl.blocks.reduce.reducers import Reducer, State, tree
from flydsl.blocks.reduce.team import warp_reduce

FRAGMENT = 16  # the columns of one warp, before those of the next


class _Scratch(fx.Arena):
    """The memory of one product. The next one starts again at the same place."""

    def __init__(self, start: Any) -> None:
        super().__init__()
        self._start = start

    @property
    def base_ptr(self) -> Any:
        return self._start


class MmaChain:
    """Runs `steps` in blocks of `warps` along m and n. `operation` and `stages` are those of `mma_tile`.

    A thread's sums come in runs of `run` columns, which is the width of every pass. The widths of all tiles, and the
    `bk` of a product that takes one, are multiples of 16 for each warp along n.
    """

    def __init__(
        self,
        tiling: ChainTiling,
        steps: Sequence[Product | Pass],
        *,
        operation: Any,
        warps: tuple[int, int],
        run: int,
        stages: int = 2,
        chiplets: int = 1,
    ) -> None:
        self.tiling, self.warps, self.width, self.stages, self.chiplets = tiling, warps, run, stages, chiplets
        self.atom, self.allocator = fx.make_mma_atom(operation), fx.SharedAllocator()
        self.threads = math.prod(warps) * fx.num_warp_threads()
        products = [step for step in steps if isinstance(step, Product)]
        elements = max((stages if p.a else 1) * (tiling.bm + p.columns.width) * p.bk for p in products)
        self.scratch = shared_array(self.allocator, operation.operand(fx.MmaOperand.A).dtype, elements)

    def run(self, steps: Callable[[Block], None]) -> None:
        """The whole kernel, with a block for each run of tiles."""
        t = self.tiling
        grid = Tiling((*t.shape, t.tiles // t.sweep, 1), (t.bm, 1, 1), group=t.group, chiplets=self.chiplets)
        grid.for_each(lambda place: steps(_Block(self, place)))


class _Block(Block):
    def __init__(self, chain: MmaChain, place: Place) -> None:
        super().__init__(chain.tiling, place.batch, place.row, place.col)
        self.chain, self.run, self.period = chain, chain.width, FRAGMENT * chain.warps[1]
        places = self._places(self.period)
        self.rows, self.vectors = len(places.rows), len(places.cols)

    def _unit(self, width: int, bk: int) -> MatrixUnit:
        return MatrixUnit(self.chain.atom, (self.tiling.bm, width, bk), self.chain.warps, self.run)

    def _places(self, width: int) -> Sums:
        """Where a thread's vectors lie in any tile of this width."""
        return self._unit(width, self.chain.atom.op.k).finished([])

    def _tiling(self, columns: Columns, terms: int = 1, bk: int = 1) -> tuple[Tiling, Place]:
        t, index = self.tiling, self.tiling.index
        tiling = Tiling((*t.shape, columns.extent, terms), (t.bm, columns.width, bk), index=index)
        corner = index(self.batch), index(self.row), index(self.tile_of(columns))
        return tiling, Place(*corner, index(0), index(0), -(-terms // bk))

    def _accumulators(self, product: Product) -> Any:
        return self._unit(product.columns.width, product.bk).accumulator()

    def _as_tile(self, product: Product, sums: Any) -> Tile:
        values = self._unit(product.columns.width, product.bk).finished([sums]).values
        return Tile(lambda i, j: values(i, j)[0])

    def _multiply(self, product: Product, a: Tile | None, sums: Any, adds: bool) -> None:
        chain, unit = self.chain, self._unit(product.columns.width, product.bk)
        tiling, place = self._tiling(product.columns, product.terms, product.bk)
        operands = [product.a or Operand(unit.dtype(0), "cols", self.run, []), product.b]
        stages = 1 if a else chain.stages
        products = Products(unit, unit.staged(_Scratch(chain.scratch), operands, stages), [sums])
        fx.barrier()  # the last product has read the same memory
        if not a:
            multiplied(tiling, place, operands, products, stages)
            return
        if not adds:
            products.zeros()
        loader = loader_for(product.b, products.staged[1], tiling, place, 1, chain.threads, stages)
        self._multiply_tile(a, product, products, loader)

    def _multiply_tile(self, a: Tile, product: Product, products: Products, loader: Any) -> None:
        """Unrolled, since each step takes other registers of `a`. The next step of B waits in registers."""
        first, slot = self.tiling.index(self.column * product.steps if product.part else 0), fx.Uint32(0)
        terms = (product.terms - 1) % product.part + 1 if product.part else product.terms  # in the last part
        masks = [(k + 1) * product.bk > terms for k in range(product.steps)]
        held, places = loader.fetch(first, masks[0]), self._places(product.bk)
        for k, masked in enumerate(masks):
            if k:
                fx.barrier()
            self._write(a, k * len(places.cols), places, products.staged[0])
            loader.stash(held, first + k, slot, masked)
            if k + 1 < product.steps:
                held = loader.fetch(first + k + 1, masks[k + 1])
            fx.barrier()
            in_turn(products, products.sums, slot)

    def _write(self, tile: Tile, first: int, places: Sums, staged: Staged) -> None:
        """Stores one step of a tile, from the thread's `first` vector on."""
        dtype = staged.pointer.dtype
        count = min(self.run, CHUNK_BITS // dtype.width)
        for i, row in enumerate(places.rows):
            for j, col in enumerate(places.cols, first):
                vector = tile.or_zeros(i, j, self.run, dtype)
                for e in range(0, self.run, count):
                    chunk = join([element(vector, e + k) for k in range(count)])
                    store(staged.pointer, staged.offset(row, col + e), chunk, Live(count))

    def _each_cell(self, step: Pass, epilogue: Epilogue) -> None:
        epilogue.run(*self._tiling(step.columns), replace(self._places(step.columns.width), values=lambda *at: [at]))

    def _join_rows(self, step: Pass, reducer: Reducer, states: Sequence[State]) -> list[State]:
        places = self._places(self.period)
        lanes, stride, warps, warp = places.row_sharing
        joined = [warp_reduce(state, reducer, lanes, stride) for state in states]
        if warps == 1:
            return joined
        count = len(states) // len(places.rows)
        rows = [row * count + segment for row in places.rows for segment in range(count)]
        slots = [shared_array(self.chain.allocator, x.dtype, self.tiling.bm * count * warps) for x in reducer.identity]
        leads = Live().where((fx.lane_id() & (lanes - 1) * stride) == 0)
        for row, state in zip(rows, joined, strict=True):
            for slot, value in zip(slots, state, strict=True):
                store(slot, row * warps + warp, value, leads)
        fx.barrier()
        parts = ([tuple(load(slot, row * warps + k, Live()) for slot in slots) for k in range(warps)] for row in rows)
        return [tree(each, reducer.combine) for each in parts]
