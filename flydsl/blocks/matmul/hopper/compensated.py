"""A float32 product on Hopper's tensor cores, as accurate as one on the vector units.

Three bfloat16 *parts* add up to a float32 exactly, and the product of two parts is exact. Of the nine such products,
the three smallest are below the rounding of a float32, which leaves six. The tensor cores truncate as they add, so they
sum only one step, from the smallest terms to the largest, and the vector units add the steps.

The operands are scaled up first, so that no part of a tiny value underflows. An infinity, a NaN or an overflow leaves a
sum that is not finite, and the thread that finds one computes its sums again term by term.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.epilogue import Epilogue, Sharing, Sums
from flydsl.blocks.matmul.terms import Cells, Fragment, Terms
from flydsl.blocks.memory.access import Live, Value, join, store
from flydsl.blocks.mma.fragments import BAND, PAIR
from flydsl.blocks.mma.loaders import Loader, deal
from flydsl.blocks.mma.operands import Operand
from flydsl.blocks.mma.ring import WARPGROUP, Ring, specialize
from flydsl.blocks.mma.staging import Staged
from flydsl.blocks.mma.tiling import Place, Tiling
from flydsl.expr import nvvm

WARP, ROWS, DEPTH = 32, 64, 16  # the last two are those of one wgmma
PARTS = 3
PAIRS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))  # the parts of A and of B, from the smallest product up
SCALE = 2.0**23  # makes the least float32 a normal bfloat16
PRODUCERS = 2 * WARPGROUP
REGISTERS = (88, 168)  # of a producer and of a consumer, in a block of four warpgroups


def compensated_product(
    tiling: Tiling,
    a: Operand,
    bs: Sequence[Operand],
    epilogue: Epilogue,
    *,
    terms: Terms,
    stages: int,
    teams: int = 1,
) -> None:
    """Multiplies `a` by the transpose of each of `bs`. `terms` reads the same operands, and the epilogue's width is 2.

    The block has two warpgroups that load and split the operands, in `teams` that take the steps in turn, and then one
    for every 64 rows of the tile. Launch it with `min_blocks_per_unit=1`.
    """
    (bm, bn, bk), allocator = tiling.tile, fx.SharedAllocator(static=False)
    groups, threads = bm // ROWS, PRODUCERS // teams
    left, right = _Tiles(allocator, [a], (bm, bk), stages), _Tiles(allocator, bs, (bn, bk), stages)
    ring = Ring(allocator, stages, groups, writers=threads // WARP)

    def produce() -> None:
        team, thread = divmod(fx.Uint32(fx.thread_idx.x), threads)
        masked = tiling.extents[3].is_ragged(bk)

        def one_tile(place: Place, first: Value) -> None:
            loaders = left.loaders(tiling, place, 0, thread, threads) + right.loaders(tiling, place, 1, thread, threads)

            def step(k: Value, nothing: tuple[()]) -> tuple[()]:
                number = place.first + tiling.index(k)
                held = [loader.fetch(number, masked) for loader in loaders]
                landed = ring.claim(first + k)
                for loader, registers in zip(loaders, held, strict=True):
                    loader.stash(registers, number, fx.Uint32(ring.stage(first + k)), masked)
                nvvm.fence_proxy_async()
                fx.wave_barrier()
                fx.branch(fx.lane_id() == 0, lambda: nvvm.mbarrier_arrive(landed))
                return nothing

            fx.loop((team - first) % teams, fx.Uint32(place.steps), fx.Uint32(teams), step, (), unroll=1)

        _for_each(tiling, one_tile)

    def consume(group: Value) -> None:
        wgmma = nvvm.WGMMA(ROWS, right.rows, DEPTH, fx.BFloat16)
        mma = fx.make_tiled_mma(fx.make_mma_atom(wgmma), fx.make_layout((groups, 1, 1)))
        mine = mma.get_slice(group * WARPGROUP)
        a_parts, b_parts = mine.partition_A(left.tensor), mine.partition_B(right.tensor)

        def one_tile(place: Place, first: Value) -> None:
            totals, sums = (mma.make_fragment_C(fx.make_layout((bm, right.rows))) for _ in range(2))
            totals.fill(0)

            def step(k: Value, nothing: tuple[()]) -> tuple[()]:
                slot = ring.wait(first + k) * PARTS
                nvvm.wgmma_fence(sums)
                for number, (i, j, part) in enumerate((i, j, part) for i, j in PAIRS for part in range(bk // DEPTH)):
                    x, y = a_parts[None, None, part, slot + i], b_parts[None, None, part, slot + j]
                    fx.gemm(mma, sums, x, y, sums, accumulate=number > 0)
                nvvm.wgmma_commit()
                nvvm.wgmma_wait(0, sums)
                ring.release(first + k)
                totals.store(totals.load() + sums.load())
                return nothing

            fx.loop(fx.Uint32(0), fx.Uint32(place.steps), 1, step, (), unroll=1)
            epilogue.run(tiling, place, _finished(tiling, place, terms, totals[None, 0, 0].load()))

        _for_each(tiling, one_tile)

    specialize(produce, consume, groups, registers=REGISTERS if groups > 1 else None, producers=PRODUCERS)


def _for_each(tiling: Tiling, body: Callable[[Place, Value], None]) -> None:
    """Calls `body` with each of the block's places, and the count of the steps before it."""

    def turn(number: Value, first: Value) -> Value:
        place = tiling.place(number)
        body(place, first)
        return first + fx.Uint32(place.steps)

    block, zero = fx.Uint32(fx.block_idx.x), fx.Uint32(0)
    if tiling.blocks is None:
        turn(block, zero)
    else:
        fx.loop(block, fx.Uint32(tiling.places), fx.Uint32(tiling.blocks), turn, zero, unroll=1)


def _finished(tiling: Tiling, place: Place, terms: Terms, totals: Value) -> Sums:
    (bm, bn, bk), index = tiling.tile, tiling.index
    # The shuffle changes nothing, but the addresses that follow from it cannot be computed early and held in registers.
    warp, lane = divmod(fx.shuffle_idx(fx.Uint32(fx.thread_idx.x), fx.lane_id(), WARP) - PRODUCERS, WARP)
    rows = [warp * BAND + lane // 4 + down for down in (0, BAND // 2)]
    cols = [lane % 4 * PAIR + across for across in range(0, bn, 4 * PAIR)]

    def grid(cells: Cells) -> list[list[list[Value]]]:
        return [[list(cells(i, j)) for j in range(len(cols))] for i in range(len(rows))]

    def cell(i: int, j: int) -> list[Value]:
        starts = range((2 * j + i) * PAIR, len(totals), bn // 2)
        return [join([totals[start + e] * SCALE**-2 for e in range(PAIR)]) for start in starts]

    span = place.first * bk, (place.first + index(place.steps)) * bk
    corners = [place.row * bm + index(row) for row in rows], [place.col * bn + index(col) for col in cols]
    found = terms.unless_finite(list(totals), Fragment(place.batch, *corners, PAIR, span), grid(cell), grid)
    return Sums(rows, cols, lambda i, j: found[i][j], Sharing(4, 1), Sharing(8, 4, bm // BAND, warp))


class _Tiles:
    """Each stage has a tile for each part, in which the tiles of the `operands` stand one under another."""

    def __init__(self, allocator: Any, operands: Sequence[Operand], shape: tuple[int, int], stages: int) -> None:
        self.operands, self.rows, along = operands, len(operands) * shape[0], operands[0].along
        whole, contiguous = (self.rows, shape[1]), int(along == "cols")
        one = nvvm.swizzled_layout(whole, fx.BFloat16, contiguous=contiguous)
        layout = nvvm.swizzled_layout(whole, fx.BFloat16, contiguous=contiguous, stages=stages * PARTS)
        self.tensor = nvvm.allocate_tile(allocator, layout, fx.BFloat16)
        self.staged = Staged(fx.get_iter(self.tensor), one, (), along, self.rows * shape[1])

    def loaders(self, tiling: Tiling, place: Place, side: int, thread: Value, threads: int) -> list[Loader]:
        """For one of the `threads` that share a step."""
        found: list[Loader] = []
        for number, operand in enumerate(self.operands):
            loader = _Splitter(operand, self.staged, tiling, place, side, threads)
            loader.pieces = deal(loader.shape, operand.along, operand.width, threads, thread=thread)
            loader.top = number * loader.shape[0]
            found.append(loader)
        return found


class _Splitter(Loader):
    top = 0  # the first of its rows in the tiles

    def write(self, vectors: Sequence[Value], slot: Value) -> None:
        size = self.staged.size
        for piece, vector in zip(self.pieces, vectors, strict=True):
            start = self.staged.pointer + (slot * (PARTS * size) + self.staged.offset(piece.row + self.top, piece.k))
            rest = vector.to(fx.Float32) * SCALE
            for number in range(PARTS):
                part = rest.to(fx.BFloat16)
                store(start, number * size, part, Live(self.operand.width).where(piece.needed))
                rest = rest - part.to(fx.Float32)
