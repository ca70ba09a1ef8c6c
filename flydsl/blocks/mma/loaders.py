"""The ways from global to shared memory: through registers for any operand, and faster ones for plain matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Truth, Value, element, join, store
from flydsl.blocks.mma.lds_loads import lds_barrier, load_into_lds, wave_share
from flydsl.blocks.mma.operands import Along, Operand, Spot, Strided
from flydsl.blocks.mma.staging import CHUNK_BITS, Staged
from flydsl.blocks.mma.tiling import Place, Tiling
from flydsl.errors import ArgumentError


@dataclass(frozen=True)
class Piece:
    """One of a thread's vectors: the row and the k of its first element in the tile, and whether the tile has it."""

    row: Value
    k: Value
    needed: Truth


def deal(
    shape: tuple[int, int], along: Along, width: int, threads: int, depth: int = 1, run: int = 0, thread: Value = None
) -> list[Piece]:
    """Deals a tile's vectors to the threads in turn, `depth` at a time from neighbouring lines.

    After every `run` threads the next line follows, if the tile is regular enough for that. `thread` is this
    one's number among them, if they are not the whole block.
    """
    lines, length = shape if along == "cols" else reversed(shape)
    in_line, thread = length // width, fx.Uint32(fx.thread_idx.x if thread is None else thread)
    total, pieces = lines // depth * in_line, []
    for first in range(0, total, threads):
        if 0 < run < in_line and in_line % run == 0 and threads % in_line == 0 and total % threads == 0:
            across = threads // in_line
            line, place = thread // run % across + first // in_line, thread // (run * across) * run + thread % run
        elif threads % in_line == 0:  # the compiler then sees that a thread's vectors lie fixed distances apart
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

    def __init__(self, operand: Operand, staged: Staged, tiling: Tiling, place: Place, side: int, threads: int) -> None:
        self.operand, self.staged, self.tiling, self.place = operand, staged, tiling, place
        self.rows, self.bk = tiling.extents[1 + side], tiling.tile[2]
        self.shape, self.position = (tiling.tile[side], self.bk), (place.row, place.col)[side]
        self.down, self.across = (operand.width, 1) if operand.along == "rows" else (1, operand.width)
        self.threads, self.depth, run = threads, 1, 0
        self.transposes = operand.along != staged.along
        if self.transposes:  # a thread transposes a small block, so that its stores are wide too
            each = max(math.prod(self.shape) // (operand.width * threads), 1)
            lines = self.shape[operand.along == "rows"]
            self.depth = math.gcd(each, lines, CHUNK_BITS // staged.pointer.dtype.width)
            run = fx.current_target().banks // 4 if staged.along == "cols" else 0
        self.pieces = deal(self.shape, operand.along, operand.width, threads, self.depth, run)

    @property
    def accesses(self) -> tuple[int, int]:
        """A thread's stores to shared memory and its loads from global memory, in one step."""
        count, size = len(self.pieces), self.operand.width * self.staged.pointer.dtype.width
        if self.transposes:
            return count // self.depth * self.operand.width, count * len(self.operand.sources)
        return count * -(-size // CHUNK_BITS), count * len(self.operand.sources)

    def spot(self, piece: Piece, step: Value, masked: bool) -> Spot:
        index, width, k = self.tiling.index, self.operand.width, self.tiling.extents[3]
        row = self.position * (self.shape[0] // self.down) + index(piece.row) // self.down
        col = step * (self.bk // self.across) + index(piece.k) // self.across
        live = Live(width)
        if self.rows.is_ragged(self.down):
            live = Live.of(row, width, self.rows)
        elif self.rows.is_ragged(self.shape[0]):
            row = fx.min(row, index(self.rows.value // self.down - 1))
        if masked:
            live = Live.of(col, width, k) if self.across > 1 else live.where(col < k.value)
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
        for first in range(0, len(vectors), self.depth):
            piece, block = self.pieces[first], vectors[first : first + self.depth]
            # A vector that has grown is stored in chunks, which a swizzle may part.
            run = 1 if self.transposes else min(width, CHUNK_BITS // start.dtype.width)
            for e in range(0, width, run):
                row, k = (piece.row + e, piece.k) if self.operand.along == "rows" else (piece.row, piece.k + e)
                if self.transposes:
                    line = join([element(vector, e) for vector in block])
                else:
                    line = block[0] if run == width else join([block[0][e + i] for i in range(run)])
                store(start, self.staged.offset(row, k), line, Live(run * self.depth).where(piece.needed))


class BufferLoader(Loader):
    """For AMD, and an operand with `memory` that spans under 2 GiB. Only a scalar offset changes from step to step."""

    def source(self, piece: Piece, step: Value) -> tuple[Any, Value]:
        """The vector at step 0, and the step's distance from there."""
        memory, at = _memory(self.operand), self.spot(piece, self.tiling.index(0), masked=False)
        buffer = fx.rocdl.make_buffer_ptr(memory.pointer + memory.start(at.batch))
        down, across = memory.distance(0, self.down), memory.distance(1, self.across)
        offset = fx.Uint32(at.row * down.value + at.col * across.value)
        return vector_at(buffer + offset, self.operand.width), fx.Uint32(step) * memory.distance(1, self.bk).to(
            fx.Uint32
        )

    def fetch(self, step: Value, masked: bool = False) -> list[Any]:
        if masked or any(piece.needed is not True for piece in self.pieces):
            return super().fetch(step, masked)
        dtype, width = self.operand.dtype, self.operand.width
        atom, held = fx.make_copy_atom(fx.rocdl.BufferCopy(width * dtype.width), dtype), []
        for piece in self.pieces:
            (source, distance), registers = self.source(piece, step), fx.make_rmem_tensor(width, dtype)
            fx.copy(atom, source, registers, soffset=distance)
            held.append([_as_words(registers.load() if width > 1 else registers[0])])
        self._types = [dtype]
        return held


class Copier(Loader):
    """Copies an operand with `memory` past the registers, in groups that `commit` closes.

    It `blocks_reads` if the compiler moves no read of shared memory past it.
    """

    blocks_reads = False

    def copy(self, step: Value, slot: Value) -> None:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def wait(self, pending: int, loads: int) -> None:
        """Leaves the newest `pending` groups in flight, in which a thread has this many `loads`."""
        raise NotImplementedError

    def barrier(self) -> None:
        """One that leaves copies in flight."""
        fx.barrier()


class AsyncCopier(Copier):
    """NVIDIA's `cp.async`, for vectors of 4, 8 or 16 bytes."""

    def copy(self, step: Value, slot: Value) -> None:
        memory, dtype, width = _memory(self.operand), self.operand.dtype, self.operand.width
        atom = fx.make_copy_atom(fx.nvvm.CpAsync(width * dtype.width), dtype)
        start = self.staged.pointer + slot * self.staged.size
        moved = memory.pointer + step * memory.distance(1, self.bk).value
        for piece in self.pieces:
            at = self.spot(piece, self.tiling.index(0), masked=False)
            source = moved + memory.offset(at.batch, at.row * self.down, at.col * self.across)
            destination = start + self.staged.offset(piece.row, piece.k)
            fx.copy(atom, vector_at(source, width), vector_at(destination, width), pred=piece.needed)

    def commit(self) -> None:
        fx.nvvm.cp_async_commit()

    def wait(self, pending: int, loads: int) -> None:
        fx.nvvm.cp_async_wait(pending)


class LdsCopier(Copier, BufferLoader):
    """gfx950's loads into LDS, for vectors of 16 bytes that divide evenly among the threads.

    A wave can only fill consecutive addresses, so the swizzle decides what each lane reads.
    """

    blocks_reads = True

    def __init__(self, operand: Operand, staged: Staged, tiling: Tiling, place: Place, side: int, threads: int) -> None:
        super().__init__(operand, staged, tiling, place, side, threads)
        self.share = wave_share(staged.pointer)

    @property
    def accesses(self) -> tuple[int, int]:
        return 0, len(self.pieces)

    def copy(self, step: Value, slot: Value, half: int | None = None) -> None:
        """Fills the slot, or only the `half` of it with this number."""
        thread, width, size = fx.Uint32(fx.thread_idx.x), self.operand.width, self.staged.size
        start, stop = (0, size) if half is None else (half * size // 2, (half + 1) * size // 2)
        for first in range(start, stop, self.threads * width):
            source, distance = self.source(Piece(*self.staged.coordinates(thread * width + first), True), step)
            load_into_lds(fx.get_iter(source), self.share + slot * size + first, distance)

    def commit(self) -> None:
        fx.rocdl.asyncmark()

    def wait(self, pending: int, loads: int) -> None:
        fx.rocdl.wait_asyncmark(pending, loads=loads)

    def barrier(self) -> None:
        lds_barrier()


def best_loader(operand: Operand, staged: Staged, tiling: Tiling, side: int, threads: int, stages: int) -> type[Loader]:
    """The fastest kind of loader that the target has for this operand."""
    target, memory, bits = fx.current_target(), operand.memory, operand.width * operand.dtype.width
    if memory is None or operand.dtype is fx.Boolean:
        return Loader
    is_plain_copy = stages > 1 and operand.along == staged.along and operand.dtype is staged.pointer.dtype
    if target.vendor == "nvidia":
        return AsyncCopier if is_plain_copy and bits >= 32 else Loader
    rows, k = tiling.extents[1 + side].most, tiling.extents[3].most
    span = rows * memory.distance(0).most + (k + tiling.tile[2]) * memory.distance(1).most
    if span * operand.dtype.width // 8 >= 1 << 31:
        return Loader
    is_even = bits == CHUNK_BITS and staged.size % (threads * operand.width) == 0
    return LdsCopier if target.isa == "gfx950" and is_plain_copy and is_even else BufferLoader


def _memory(operand: Operand) -> Strided:
    if operand.memory is None:
        raise ArgumentError("operand: this loader needs one that has `memory`; use Loader for any other")
    return operand.memory


def vector_at(pointer: Any, width: int) -> Any:
    return fx.make_view(pointer, fx.make_layout(width, 1))


def _as_words(value: Value) -> Value:
    """Whole registers cross a loop's edge untouched. Narrow elements would be unpacked there, after a wait."""
    packs = isinstance(value, fx.Vector) and 8 <= value.dtype.width < 32 and len(value) * value.dtype.width % 32 == 0
    return value.bitcast(fx.Int32) if packs else value
