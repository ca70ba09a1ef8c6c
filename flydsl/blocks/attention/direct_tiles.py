"""Tiles that gfx950 loads straight into LDS, and transposes as it reads them."""

from __future__ import annotations

import math
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.matrix import Matrix
from flydsl.blocks.attention.tiling import Spot, Step, Tiling
from flydsl.blocks.attention.waves import Reader, Wave
from flydsl.blocks.memory.access import Live, Value, join, load
from flydsl.blocks.mma.fragments import MFMA_LINES, traded
from flydsl.blocks.mma.lds_loads import load_into_lds, wave_share
from flydsl.blocks.mma.operands import Along, Operand
from flydsl.blocks.mma.staging import Staged

_STRIP = 64  # features: a line of the cache. In wider strips, the swizzle would need more registers for addresses


class DirectTiles:
    """As `Tiles`, for a 16-bit matrix with `memory`. A stage is some strips of features, each a swizzled tile.

    A wave fills consecutive addresses, so each lane reads whatever belongs at its own.
    """

    def __init__(
        self, allocator: Any, tiling: Tiling, wave: Wave, matrix: Matrix, stages: int, transposed: bool
    ) -> None:
        self.tiling, self.wave, self.matrix, self.transposed = tiling, wave, matrix, transposed
        self.size, self.strip, self.run = tiling.tile[1] * matrix.padded, math.gcd(matrix.padded, _STRIP), wave.width
        along: Along = "rows" if transposed else "cols"
        shape = (self.strip, tiling.tile[1]) if transposed else (tiling.tile[1], self.strip)
        source, slots = Operand(wave.dtype, along, wave.width, ()), stages * matrix.padded // self.strip
        self.staged = Staged.swizzled(allocator, wave.dtype, shape, slots, source, along, True)
        self.share, self.each = wave_share(self.staged.pointer), fx.known_block_size()[0] * wave.width
        # LLVM would split a lane's offset into so many steps that it lost track of the array, and waited for its loads.
        self.zero = fx.rocdl.readfirstlane(fx.Uint32, wave.lane)
        mine = fx.Uint32(fx.thread_idx.x) * wave.width
        self.offsets = [self._source(mine + first) for first in range(0, self.size, self.each)]

    @staticmethod
    def suit(tiling: Tiling, wave: Wave, matrix: Matrix) -> bool:
        is_even = tiling.tile[1] * matrix.padded % (fx.known_block_size()[0] * wave.width) == 0
        return fx.current_target().isa == "gfx950" and wave.dtype.width == 16 and is_even and bool(matrix.memory)

    def _source(self, offset: Value) -> Value:
        """Where in the tile's buffer the vector at this offset of a stage comes from."""
        wave, (strip, offset) = self.wave, divmod(offset, self.staged.size)
        line, feature = map(fx.Uint32, self.staged.coordinates(offset)[:: -1 if self.transposed else 1])
        feature += strip * self.strip
        if self.transposed:  # of each four vectors the middle two change places, which `features` undoes
            feature = feature & ~fx.Uint32(24) | (feature & 8) << 1 | (feature & 16) >> 1
        row = line if self.transposed else wave.position(*divmod(line, wave.lines), wave.width)
        return self.matrix.offset(row, feature, wave.dtype)

    def copy(self, at: Spot, step: Step, stage: Value) -> None:
        buffer, start = self.matrix.tile(self.tiling, at, step), self.share + stage * self.size
        for k, offset in enumerate(self.offsets):
            load_into_lds(buffer + offset, start + k * self.each)

    def reader(self, stage: Value) -> Reader:
        wave, staged = self.wave, self.staged

        def place(row: Value, k: Value) -> Any:
            return staged.pointer + stage * self.size + (staged.offset(row, k) ^ self.zero)

        def plain(call: int, chunk: int, line: Value, group: Value) -> Value:
            strip, feature = divmod(chunk * wave.chunk, self.strip)
            lane = place(line, group * wave.width + feature)
            return load(lane, strip * staged.size + call * wave.lines * self.strip, Live(wave.width))

        def transposing(call: int, chunk: int, line: Value, group: Value) -> Value:
            """Each four lanes read 16 features of one of four rows, and a lane receives one feature of all four."""
            strip, feature = divmod(call * wave.lines, self.strip)
            lane = place(line % 4 * 4 + feature, group * wave.width + line // 4)
            atom = fx.make_copy_atom(fx.rocdl.cdna4.LDSReadTrans16_64b(), wave.dtype)
            halves = [fx.make_rmem_tensor(4, wave.dtype) for _ in range(2)]
            for k, half in enumerate(halves):
                distance = strip * staged.size + int(staged.offset(0, chunk * wave.chunk + 4 * k))
                fx.copy(atom, fx.make_view(lane + distance, fx.make_layout(4, 1)), half)
            return halves[0].load().shuffle(halves[1].load(), range(wave.width))

        return transposing if self.transposed else plain

    def features(self, sums: Any, row: int) -> Value:
        """One row of the sums that these tiles went into, in runs of `run`."""
        values, run = list(self.wave.row(sums, row, self.wave.results).load()), self.run
        is_odd = self.wave.group % 2 == 1
        return join([x for k in range(0, len(values), run) for x in traded(values[k : k + run], MFMA_LINES, is_odd)])
