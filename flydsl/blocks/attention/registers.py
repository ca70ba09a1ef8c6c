"""Attention on any target. Own rows stay in registers, and tiles pass through registers into shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.matrix import Matrix
from flydsl.blocks.attention.rows import Results, Rows, Rule, Strip
from flydsl.blocks.attention.tiling import Spot, Tiling, Walk
from flydsl.blocks.attention.waves import Wave
from flydsl.blocks.memory.access import Live, Truth, Value, element, join, shared_array, store


class _Tiles:
    """Stages of an other matrix. Its rows are the tile's lines, or if it is `transposed` the tile's depth.

    The waves take its units in turn. A unit is a vector for each lane, or as many as a transposition makes at once.
    """

    def __init__(
        self, allocator: Any, tiling: Tiling, wave: Wave, matrix: Matrix, stages: int, transposed: bool
    ) -> None:
        self.tiling, self.wave, self.matrix, self.transposed = tiling, wave, matrix, transposed
        self.size = tiling.tile[1] * matrix.padded
        self.pointer = shared_array(allocator, wave.dtype, self.size * stages)
        self.chunks = (tiling.tile[1] if transposed else matrix.padded) // wave.chunk
        total = self.size // (wave.size * wave.width * (matrix.width if transposed else 1))
        waves, mine = fx.known_block_size()[0] // wave.size, fx.Uint32(fx.thread_idx.x) // wave.size
        self.units = []
        for first in range(0, total, waves):
            call, chunk = divmod(mine + first, self.chunks)
            if waves % self.chunks == 0:  # the compiler then sees that the units lie fixed distances apart
                call, chunk = mine // self.chunks + first // self.chunks, mine % self.chunks
            self.units.append((call, chunk, True if first + waves <= total else mine < total - first))
        # Neighbouring lanes read neighbouring features.
        self.line, self.group = divmod(wave.lane, wave.lines)[::-1] if transposed else divmod(wave.lane, wave.groups)

    def fetch(self, at: Spot, step: tuple[Value, Value]) -> list[list[Value]]:
        t, wave = self.tiling, self.wave

        def read(row: Value, vector: Value, needed: Truth) -> Value:
            other = t.index(step[0]) * t.tile[1] + t.index(row)
            exists = Live().where(needed).where(other < t.others if t.is_ragged else True).some
            values = self.matrix.fetch(replace(at, repeat=t.index(step[1]), other=other), t.index(vector), exists)
            return values.bitcast(fx.Int32)  # whole registers cross the loop's edge untouched

        held = []
        for call, chunk, needed in self.units:
            along = chunk * wave.groups + self.group
            if self.transposed:
                vector = wave.position(call, self.line, wave.results)
                held.append([read(along * wave.width + k, vector, needed) for k in range(wave.width)])
            else:
                held.append([read(wave.position(call, self.line, wave.width), along, needed)])
        return held

    def stash(self, held: Sequence[Sequence[Value]], stage: Value) -> None:
        wave, count = self.wave, self.matrix.width if self.transposed else 1
        for (call, chunk, needed), words in zip(self.units, held, strict=True):
            vectors = [each.bitcast(wave.dtype) for each in words]
            for k in range(count):
                vector = join([element(each, k) for each in vectors]) if self.transposed else vectors[0]
                offset = wave.offset(call * count + k, chunk, self.chunks, self.line, self.group)
                store(self.tile(stage), offset, vector, Live(wave.width).where(needed))

    def tile(self, stage: Value) -> Any:
        return self.pointer + stage * self.size


def _own_rows(wave: Wave, rows: Rows, matrix: Matrix) -> Strip:
    vectors = [rows.tiling.index(wave.group + k) for k in range(0, matrix.padded // wave.width, wave.groups)]
    words = ([word for k in vectors for word in matrix.fetch(at, k).bitcast(fx.Int32)] for at in rows.spots)
    return [join(row).bitcast(wave.dtype) for row in words]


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
    rows, allocator = Rows(walk, rule, wave.seat(first_row), wave.width), fx.SharedAllocator(static=False)
    scored = [_Tiles(allocator, tiling, wave, other, stages, transposed=False) for _, other in pairs]
    weighted = [_Tiles(allocator, tiling, wave, matrix, stages, transposed=True) for matrix in summed]
    own, sums = [_own_rows(wave, rows, matrix) for matrix, _ in pairs], [wave.accumulators(m.padded) for m in summed]
    if hoist:
        own = [list(map(wave.operand, strip)) for strip in own]
    run, count = wave.results * summed[0].width, range(wave.rows)

    def fetch(number: Value) -> tuple[Any, ...]:
        step = walk.step(number)
        return step, [tiles.fetch(walk.at, step) for tiles in (*scored, *weighted)]

    def flat(view: Any) -> Value:
        return join(list(view.load()))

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
            wave.multiply(products, mine, tiles.tile(stage), is_raw=not hoist)
            scores.append([flat(wave.row(products, row, wave.width)) for row in count])
        weights, factors = rows.weights(number, step, scores)
        for row, factor in enumerate(factors or ()):
            view = wave.row(sums[0], row, wave.results)
            view.store(view.load() * factor)
        for total, strip, tiles in zip(sums, weights, weighted, strict=True):
            rounded = [wave.operand(row.to(dtype)) if hoist else row.to(dtype) for row in strip]
            wave.multiply(total, rounded, tiles.tile(stage), is_raw=not hoist)
        return fetched

    fx.loop(fx.Uint32(0), walk.count, 1, take_step, fetch(fx.Uint32(0)) if prefetch else (), unroll=1)
    rows.finish(results, [lambda row, total=total: flat(wave.row(total, row, run)) for total in sums], run)
