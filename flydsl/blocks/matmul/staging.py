"""An operand's tiles in shared memory, and the loader that takes any operand there through registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.access import Live, Truth, Value, element, join, shared_array, store
from flydsl.blocks.matmul.operands import Along, Operand, Spot
from flydsl.blocks.matmul.tiling import Place, Tiling


@dataclass(frozen=True)
class Staged:
    """Slots in shared memory, each for one tile. `layout` maps (row, k) into a slot, and is contiguous `along` one."""

    pointer: Any
    layout: Any
    along: Along
    size: int  # of a slot, in elements

    @staticmethod
    def allocate(allocator: Any, dtype: Any, layout: Any, along: Along, size: int, stages: int) -> Staged:
        return Staged(shared_array(allocator, dtype, size * stages), layout, along, size)

    def tile(self, slot: Value) -> Any:
        return fx.make_view(self.pointer + slot * self.size, self.layout)

    def offset(self, row: Value, k: Value) -> Value:
        return fx.get_scalar(fx.crd2idx((row, k), self.layout))


@dataclass(frozen=True)
class Piece:
    """One of a thread's vectors: the row and the k of its first element in the tile, and whether the tile has it."""

    row: Value
    k: Value
    needed: Truth


def deal(shape: tuple[int, int], along: Along, width: int, threads: int, depth: int = 1) -> list[Piece]:
    """Deals a tile's vectors to the threads in turn, `depth` at a time from neighbouring lines."""
    lines, length = shape if along == "cols" else reversed(shape)
    in_line, thread = length // width, fx.Uint32(fx.thread_idx.x)
    total, pieces = lines // depth * in_line, []
    for first in range(0, total, threads):
        if threads % in_line == 0:  # the compiler then sees that a thread's vectors lie fixed distances apart
            line, place = thread // in_line + first // in_line, thread % in_line
        else:
            line, place = (thread + first) // in_line, (thread + first) % in_line
        needed = True if first + threads <= total else thread < total - first
        for offset in range(depth):
            pair = (line * depth + offset, place * width)
            pieces.append(Piece(*(pair if along == "cols" else pair[::-1]), needed))
    return pieces


class Loader:
    """Moves one operand's tiles into `staged`. `side` is 0 for A and 1 for B.

    A step is `masked` if it may pass the end of K; what lies beyond becomes 0. Rows beyond the matrix repeat its last,
    which costs no test, and reach only sums that nobody uses.
    """

    is_asynchronous = False

    def __init__(self, operand: Operand, staged: Staged, tiling: Tiling, place: Place, side: int, threads: int) -> None:
        self.operand, self.staged, self.tiling, self.place = operand, staged, tiling, place
        self.rows, self.bk = tiling.shape[1 + side], tiling.tile[2]
        self.shape, self.position = (tiling.tile[side], self.bk), (place.row, place.col)[side]
        self.down, self.across = (operand.width, 1) if operand.along == "rows" else (1, operand.width)
        self.depth = 1
        if operand.along != staged.along:  # a thread transposes a small block, so that its stores are wide too
            each = max(math.prod(self.shape) // (operand.width * threads), 1)
            lines = self.shape[operand.along == "rows"]
            self.depth = math.gcd(each, lines, 128 // staged.pointer.dtype.width)
        self.pieces = deal(self.shape, operand.along, operand.width, threads, self.depth)

    def spot(self, piece: Piece, step: Value, masked: bool) -> Spot:
        index, width, k = self.tiling.index, self.operand.width, self.tiling.shape[3]
        row = self.position * (self.shape[0] // self.down) + index(piece.row) // self.down
        col = step * (self.bk // self.across) + index(piece.k) // self.across
        live = Live(width)
        if self.rows % self.down:
            live = Live.of(row, width, self.rows)
        elif self.rows % self.shape[0]:
            row = fx.min(row, index(self.rows // self.down - 1))
        if masked:
            live = Live.of(col, width, k) if self.across > 1 else live.where(col < k)
        return Spot(self.place.batch, row, col, live.where(piece.needed))

    def fetch(self, step: Value, masked: bool = False) -> list[Any]:
        """Starts the loads of a step, and returns their registers."""
        loaded = [self.operand.fetch(self.spot(piece, step, masked)) for piece in self.pieces]
        self._types = [value.dtype for value in loaded[0]]
        return [[_as_words(value) for value in values] for values in loaded]

    def stash(self, held: Sequence[Any], step: Value, slot: Value, masked: bool = False) -> None:
        """Finishes what `fetch` gave, and stores it in a slot."""
        vectors = []
        for piece, words in zip(self.pieces, held, strict=True):
            values = [w if w.dtype is dtype else w.bitcast(dtype) for w, dtype in zip(words, self._types, strict=True)]
            vectors.append(self.operand.finish(self.spot(piece, step, masked), values))
        self.write(vectors, slot)

    def write(self, vectors: Sequence[Value], slot: Value) -> None:
        start, width = self.staged.pointer + slot * self.staged.size, self.operand.width
        vectors = [vector.to(start.dtype) for vector in vectors]
        if self.operand.along == self.staged.along:
            for piece, vector in zip(self.pieces, vectors, strict=True):
                self._store(start, piece.row, piece.k, vector, Live(width).where(piece.needed))
            return
        for first in range(0, len(vectors), self.depth):
            piece, block = self.pieces[first], vectors[first : first + self.depth]
            for e in range(width):
                row, k = (piece.row + e, piece.k) if self.operand.along == "rows" else (piece.row, piece.k + e)
                line = join([element(vector, e) for vector in block])
                self._store(start, row, k, line, Live(self.depth).where(piece.needed))

    def _store(self, start: Any, row: Value, k: Value, vector: Value, live: Live) -> None:
        store(start, self.staged.offset(row, k), vector, live)


def _as_words(value: Value) -> Value:
    """Whole registers cross a loop's edge untouched. Narrow elements would be unpacked there, after a wait."""
    packs = isinstance(value, fx.Vector) and 8 <= value.dtype.width < 32 and len(value) * value.dtype.width % 32 == 0
    return value.bitcast(fx.Int32) if packs else value
