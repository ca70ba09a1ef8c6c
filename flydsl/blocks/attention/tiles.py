"""Tiles of other rows that pass through registers into shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.matrix import Matrix
from flydsl.blocks.attention.tiling import Spot, Step, Tiling
from flydsl.blocks.attention.waves import Reader, Wave
from flydsl.blocks.memory.access import Live, Truth, Value, element, join, load, shared_array, splat, store


class Tiles:
    """Stages of an other matrix. Its rows are the tile's lines, or if it is `transposed` the tile's depth.

    The waves take its units in turn. A unit is a vector for each lane, or as many as a transposition makes at once.
    """

    def __init__(
        self, allocator: Any, tiling: Tiling, wave: Wave, matrix: Matrix, stages: int, transposed: bool
    ) -> None:
        self.tiling, self.wave, self.matrix, self.transposed = tiling, wave, matrix, transposed
        self.size, self.run = tiling.tile[1] * matrix.padded, wave.results * matrix.width
        self.pointer = shared_array(allocator, wave.dtype, self.size * stages)
        self.chunks = (tiling.tile[1] if transposed else matrix.padded) // wave.chunk
        total = self.size // (wave.size * wave.width * (matrix.width if transposed else 1))
        waves, mine = fx.known_block_size()[0] // wave.size, fx.Uint32(fx.thread_idx.x) // wave.size
        if fx.current_target().matrix == "mfma" and total % waves:
            # Around a branch that lanes may take differently, LLVM would keep two copies of the sums.
            mine = fx.rocdl.readfirstlane(fx.Uint32, mine)
        self.units = []
        for first in range(0, total, waves):
            call, chunk = divmod(mine + first, self.chunks)
            if waves % self.chunks == 0:  # the compiler then sees that the units lie fixed distances apart
                call, chunk = mine // self.chunks + first // self.chunks, mine % self.chunks
            self.units.append((call, chunk, True if first + waves <= total else mine < total - first))
        # Neighbouring lanes read neighbouring features.
        self.line, self.group = divmod(wave.lane, wave.lines)[::-1] if transposed else divmod(wave.lane, wave.groups)

    def fetch(self, at: Spot, step: Step) -> list[list[Value]]:
        """The registers of each unit, which are whole words so that they cross the loop's edge untouched."""
        t, wave, matrix = self.tiling, self.wave, self.matrix
        buffer, count = matrix.tile(t, at, step) if matrix.memory else None, wave.width if self.transposed else 1

        def read(row: Value, vector: Value, needed: Truth) -> Value:
            other = t.index(step.tile) * t.tile[1] + t.index(row)
            exists = Live().where(needed).where(other < t.others if t.is_ragged else True).some
            values = matrix.fetch(replace(at, repeat=t.index(step.repeat), other=other), t.index(vector), exists)
            return values.bitcast(fx.Int32)

        def read_rows(first: Value, vector: Value, needed: Truth) -> list[Value]:
            if buffer is None:
                return [read(first + k if count > 1 else first, vector, needed) for k in range(count)]
            # Were it the same in every step, LLVM would keep a register for each constant that is added to it.
            offset = matrix.offset(first, vector * matrix.width, wave.dtype)
            start, live = buffer + (fx.where(step.needed, offset, 0) if count > 1 else offset), Live(matrix.width)
            return [splat(load(start, k * matrix.stride, live), matrix.width).bitcast(fx.Int32) for k in range(count)]

        held = []
        for call, chunk, needed in self.units:
            along = chunk * wave.groups + self.group
            if self.transposed:
                vector = wave.position(call, self.line, wave.results)
                held.append(read_rows(along * wave.width, vector, needed))
            else:
                held.append(read_rows(wave.position(call, self.line, wave.width), along, needed))
        return held

    def stash(self, held: Sequence[Sequence[Value]], stage: Value) -> None:
        wave, count = self.wave, self.matrix.width if self.transposed else 1
        for (call, chunk, needed), words in zip(self.units, held, strict=True):
            vectors = [each.bitcast(wave.dtype) for each in words]
            for k in range(count):
                vector = join([element(each, k) for each in vectors]) if self.transposed else vectors[0]
                later = k if wave.own_is_b else 0  # AMD's compiler would keep a register for each whole address
                offset = wave.offset(call * count + (k - later), chunk, self.chunks, self.line, self.group)
                start = self.tile(stage) + later * self.chunks * wave.size * wave.width
                store(start, offset, vector, Live(wave.width).where(needed))

    def tile(self, stage: Value) -> Any:
        return self.pointer + stage * self.size

    def reader(self, stage: Value) -> Reader:
        tile, wave = self.tile(stage), self.wave

        def read(call: int, chunk: int, line: Value, group: Value) -> Value:
            return load(tile, wave.offset(call, chunk, self.chunks, line, group), Live(wave.width))

        return read

    def features(self, sums: Any, row: int) -> Value:
        """One row of the sums that these tiles went into, in runs of `run`."""
        return self.wave.vector(sums, row, self.run)
