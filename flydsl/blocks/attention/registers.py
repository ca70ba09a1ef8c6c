"""Attention on any target. Own rows stay in registers, and tiles pass through registers into shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.matrix import Matrix
from flydsl.blocks.attention.rows import Results, Rows, Rule
from flydsl.blocks.attention.tiles import Tiles
from flydsl.blocks.attention.tiling import Tiling, Walk
from flydsl.blocks.attention.waves import Wave
from flydsl.blocks.memory.access import Value


def in_registers(
    tiling: Tiling,
    pairs: Sequence[tuple[Matrix, Matrix]],
    summed: Sequence[Matrix],
    rule: Rule,
    results: Results,
    *,
    dtype: Any,
    stages: int,
    prefetch: bool = True,
    hoist: bool = True,
) -> None:
    """A whole kernel, with a block for each of the tiling's items.

    The (own, other) `pairs` are read 16 bytes at a time. The width of the `summed` matrices times `Wave.lines` must
    divide their padded features. Two things cost registers: to `prefetch` each tile during the step before, and to
    `hoist` out of the loop the turning of own rows into operands, which doubles them on RDNA 3.
    """
    waves = fx.known_block_size()[0] // fx.num_warp_threads()
    wave, walk = Wave(dtype, tiling.tile[0] // waves), Walk(tiling, fx.block_idx.x)
    first_row = fx.Uint32(fx.thread_idx.x) // wave.size * (tiling.tile[0] // waves)
    rows, allocator = Rows(walk, rule, wave.fragment_rows(first_row), wave.width), fx.SharedAllocator(static=False)
    scored = [Tiles(allocator, tiling, wave, other, stages, transposed=False) for _, other in pairs]
    weighted = [Tiles(allocator, tiling, wave, matrix, stages, transposed=True) for matrix in summed]
    own, sums = (
        [wave.own_rows(rows.spots, matrix) for matrix, _ in pairs],
        [wave.accumulators(m.padded) for m in summed],
    )
    if hoist:
        own = [list(map(wave.operand, strip)) for strip in own]
    count = range(wave.rows)

    def fetch(number: Value) -> tuple[Any, ...]:
        step = walk.step(number)
        return step, [tiles.fetch(walk.at, step) for tiles in (*scored, *weighted)]

    def take_step(number: Value, fetched: tuple[Any, ...]) -> tuple[Any, ...]:
        (step, held), stage = fetched or fetch(number), number % stages
        if stages == 1:
            fx.barrier()
        for tiles, registers in zip((*scored, *weighted), held, strict=True):
            tiles.stash(registers, stage)
        fx.barrier()
        fetched = fetch(fx.min(number + 1, walk.count - 1)) if prefetch else ()

        scores = []
        for mine, tiles in zip(own, scored, strict=True):
            products = wave.accumulators(tiling.tile[1])
            wave.multiply(products, mine, tiles.reader(stage), is_raw=not hoist)
            scores.append([wave.vector(products, row, wave.width) for row in count])
        weights, factors = rows.weights(number, step, scores)
        for row, factor in enumerate(factors or ()):
            view = wave.row(sums[0], row, wave.results)
            view.store(view.load() * factor)
        for total, strip, tiles in zip(sums, weights, weighted, strict=True):
            rounded = [wave.operand(row.to(dtype)) if hoist else row.to(dtype) for row in strip]
            wave.multiply(total, rounded, tiles.reader(stage), is_raw=not hoist)
        return fetched

    fx.loop(fx.Uint32(0), walk.count, 1, take_step, fetch(fx.Uint32(0)) if prefetch else (), unroll=1)
    rows.finish(results, [partial(weighted[0].features, total) for total in sums], weighted[0].run)
