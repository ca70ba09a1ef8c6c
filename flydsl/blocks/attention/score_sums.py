"""Adds up the weights themselves over repeats, which gives the gradient of a bias that a batch shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.matrix import Matrix
from flydsl.blocks.attention.rows import Results, Rows, Rule
from flydsl.blocks.attention.tiles import Tiles
from flydsl.blocks.attention.tiling import Tiling, Walk
from flydsl.blocks.attention.waves import Wave
from flydsl.blocks.memory.access import Value


def sum_scores(
    tiling: Tiling, pairs: Sequence[tuple[Matrix, Matrix]], rule: Rule, results: Results, *, dtype: Any
) -> None:
    """A whole kernel, with a block for each tile of scores, so the tiling has a split for each tile of other rows.

    Both matrices of a pair may change with the repeat. The results' features are the other rows.
    """
    waves = fx.known_block_size()[0] // fx.num_warp_threads()
    wave, walk = Wave(dtype, tiling.tile[0] // waves), Walk(tiling, fx.block_idx.x)
    first_row = fx.Uint32(fx.thread_idx.x) // wave.size * (tiling.tile[0] // waves)
    rows, allocator = Rows(walk, rule, wave.fragment_rows(first_row), wave.width), fx.SharedAllocator(static=False)
    staged = [Tiles(allocator, tiling, wave, other, 1, transposed=False) for _, other in pairs]

    def add(number: Value, sums: list[Value]) -> list[Value]:
        step, scores = walk.step(number), []
        held = [tiles.fetch(walk.at, step) for tiles in staged]
        spots = [replace(at, repeat=tiling.index(step.repeat)) for at in rows.spots]
        own = [wave.own_rows(spots, matrix) for matrix, _ in pairs]
        fx.barrier()
        for tiles, registers in zip(staged, held, strict=True):
            tiles.stash(registers, 0)
        fx.barrier()
        for mine, tiles in zip(own, staged, strict=True):
            products = wave.accumulators(tiling.tile[1])
            wave.multiply(products, mine, tiles.reader(0), is_raw=True)
            scores.append([wave.vector(products, row, wave.width) for row in range(wave.rows)])
        (weights,), _ = rows.weights(number, step, scores)
        return [total + row for total, row in zip(sums, weights, strict=True)]

    zeros = [fx.Vector.filled(tiling.tile[1] // wave.groups, 0.0, fx.Float32)] * wave.rows
    sums = fx.loop(fx.Uint32(0), walk.count, 1, add, zeros, unroll=1)
    rows.finish(results, [sums.__getitem__], wave.width, tiling.splits, walk.step(fx.Uint32(0)).tile)
