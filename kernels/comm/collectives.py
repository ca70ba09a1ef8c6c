"""The hand-written kernels of `comm`. A rank stages its data in its own buffer, signals, and reads its peers' buffers.

Block b of one rank only ever waits for block b of the others. Each block counts its calls in the buffer, so a captured
graph can be replayed and no flag is ever reset. Calls alternate between two staging areas: a rank can be only one call
ahead of a peer, since every call waits for all of them, so it never overwrites what a peer still reads.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.kernels.common import VECTOR_BYTES, Live, Team, load, store, total

THREADS = 512
MAX_RANKS = 8
ROUNDS = 2  # the most that one call has
FLAG_WORDS = 32  # for each block: a flag for each rank, then its count of calls


@dataclass(frozen=True)
class Peers:
    """Each rank's buffer starts `offsets[rank]` bytes from the one that a kernel is given.

    One launch runs the `local` ranks from `first` on, with `blocks` blocks each. A staging area has `capacity` bytes.
    """

    offsets: tuple[int, ...]
    first: int
    local: int
    blocks: int
    capacity: int

    @property
    def size(self) -> int:
        return len(self.offsets)


def buffer_bytes(blocks: int, capacity: int) -> int:
    return blocks * FLAG_WORDS * 4 + 2 * capacity


class _Call:
    """One block's part in a collective."""

    def __init__(self, buffer: Any, peers: Peers, dtype: Any) -> None:
        self.peers, self.dtype, self.width = peers, dtype, VECTOR_BYTES * 8 // dtype.width
        self.base, self.rank = fx.ptrtoint(buffer.iter), fx.block_idx.y + peers.first
        self.counter = self._flags(self.rank) + MAX_RANKS
        self.number = self.counter[0]

    def _pointer(self, rank: Any, offset: Any, dtype: Any) -> Any:
        start = fx.Int64(0)
        for other, distance in enumerate(self.peers.offsets):
            start = fx.where(rank == other, fx.Int64(distance), start)
        return fx.inttoptr(fx.PointerType.get(dtype, alignment=VECTOR_BYTES), self.base + start + offset)

    def _flags(self, rank: Any) -> Any:
        return self._pointer(rank, fx.block_idx.x * (FLAG_WORDS * 4), fx.Int32)

    def area(self, rank: Any) -> Any:
        offset = fx.Int64(self.number & 1) * self.peers.capacity + buffer_bytes(self.peers.blocks, 0)
        return self._pointer(rank, offset, self.dtype)

    @flyc.jit
    def meet(self, turn: int) -> None:
        """Waits until this block of every rank has got here, and makes what they wrote visible."""
        signal, peer = self.number * ROUNDS + (turn + 1), fx.thread_idx.x
        fx.barrier()
        if peer < self.peers.size:
            fx.generic_store(self._flags(peer) + self.rank, signal, memory_order=fx.AtomicOrdering.Release)
            # The peer may be a round further, and the difference survives the counter's wrapping.
            while fx.generic_load(self._flags(self.rank) + peer, memory_order=fx.AtomicOrdering.Acquire) - signal < 0:
                pass
        fx.barrier()
        if turn == 0 and peer == 0:
            self.counter[0] = self.number + 1

    def sum(self, offset: Any, live: Live) -> Any:
        """In float32 and in the order of the ranks, so that they all get the same bits."""
        first, *others = (load(self.area(rank), offset, live).to(fx.Float32) for rank in range(self.peers.size))
        return sum(others, first).to(self.dtype)

    def each_vector(self, count: int, body: Any, first: Any = 0, every: int = 1) -> None:
        """Calls `body(turn, offset, live)` for this thread's vectors of `count` elements, in `every` so many turns."""
        span = self.peers.blocks * THREADS

        def one(turn: Any, nothing: tuple[()]) -> tuple[()]:
            vector = fx.Uint32(turn * span + fx.block_idx.x * THREADS + fx.thread_idx.x)
            body(turn, vector * self.width, Live.of(vector, self.width, count))
            return nothing

        fx.loop(first, -(-count // (span * self.width)), every, one)

    def own(self, tensor: Any, count: int) -> Any:
        """This rank's `count` elements of a tensor that holds those of each local rank."""
        return tensor.iter + fx.Int64(fx.block_idx.y) * count

    def alignment(self, count: int) -> int | None:
        return 1 if count % self.width else None

    def stage(self, x: Any, count: int) -> None:
        source, area, align = self.own(x, count), self.area(self.rank), self.alignment(count * (self.peers.local > 1))
        self.each_vector(count, lambda _, at, live: store(area, at, load(source, at, live, align=align), live))
        self.meet(0)


@flyc.kernel
def all_reduce_kernel(x: fx.Tensor, out: fx.Tensor, buffer: fx.Tensor, peers: Any, count: Any, two_rounds: Any) -> None:
    call = _Call(buffer, peers, x.dtype)
    result, align = call.own(out, count), call.alignment(count * (peers.local > 1))
    call.stage(x, count)
    if not two_rounds:
        call.each_vector(count, lambda _, at, live: store(result, at, call.sum(at, live), live, align=align))
        return

    # Each rank sums every size-th turn, in place: nobody else reads its area there before the second round.
    area = call.area(call.rank)
    call.each_vector(count, lambda _, at, live: store(area, at, call.sum(at, live), live), call.rank, peers.size)
    call.meet(1)

    def gather(turn: Any, at: Any, live: Live) -> None:
        store(result, at, load(call.area(turn % peers.size), at, live), live, align=align)

    call.each_vector(count, gather)


@flyc.kernel
def all_gather_kernel(x: fx.Tensor, out: fx.Tensor, buffer: fx.Tensor, peers: Any, count: Any) -> None:
    call = _Call(buffer, peers, x.dtype)
    result = call.own(out, peers.size * count)
    call.stage(x, count)

    def gather(turn: Any, at: Any, live: Live) -> None:
        parts = [load(call.area(rank), at, live) for rank in fx.range_constexpr(peers.size)]
        for rank, part in enumerate(parts):
            store(result + rank * count, at, part, live, align=call.alignment(count))

    call.each_vector(count, gather)


@flyc.kernel
def all_reduce_rms_norm_kernel(
    x: fx.Tensor,
    residual: fx.Tensor,
    weight: fx.Tensor,
    out: fx.Tensor,
    buffer: fx.Tensor,
    peers: Any,
    shape: Any,
    eps: fx.Float32,
) -> None:
    call, (rows, features) = _Call(buffer, peers, x.dtype), shape
    source, sums, result = (call.own(tensor, rows * features) for tensor in (x, residual, out))
    team = Team(fx.SharedAllocator(), 1, THREADS)
    vectors = [team.lane + first for first in fx.range_constexpr(0, features // call.width, THREADS)]
    mine = [(vector * call.width, Live.of(vector, call.width, features)) for vector in vectors]

    for row in range(fx.block_idx.x, rows, peers.blocks):
        for column, live in mine:
            at = fx.Uint32(row) * features + column
            store(call.area(call.rank), at, load(source, at, live), live)
    call.meet(0)

    for row in range(fx.block_idx.x, rows, peers.blocks):
        start = fx.Uint32(row) * features
        h = [call.sum(start + column, live) + load(sums, start + column, live) for column, live in mine]
        wide = [vector.to(fx.Float32) for vector in h]
        (squares,) = team.reduce((sum((vector * vector).reduce("add") for vector in wide),), total())
        scale = fx.rsqrt(squares / features + eps)
        for narrow, vector, (column, live) in zip(h, wide, mine, strict=True):
            store(sums, start + column, narrow, live)
            normed = vector * scale * load(weight.iter, column, live).to(fx.Float32)
            store(result, start + column, normed.to(out.dtype), live)
        fx.barrier()  # the next row reuses the team's shared memory


def _launch(pending: Any, peers: Any) -> None:
    pending.launch(grid=(peers.blocks, peers.local), block=THREADS)


@flyc.jit
def all_reduce(
    x: fx.Tensor,
    out: fx.Tensor,
    buffer: fx.Tensor,
    peers: fx.Constexpr,
    count: fx.Constexpr,
    two_rounds: fx.Constexpr,
) -> None:
    _launch(all_reduce_kernel(x, out, buffer, peers, count, two_rounds), peers)


@flyc.jit
def all_gather(x: fx.Tensor, out: fx.Tensor, buffer: fx.Tensor, peers: fx.Constexpr, count: fx.Constexpr) -> None:
    _launch(all_gather_kernel(x, out, buffer, peers, count), peers)


@flyc.jit
def all_reduce_rms_norm(
    x: fx.Tensor,
    residual: fx.Tensor,
    weight: fx.Tensor,
    out: fx.Tensor,
    buffer: fx.Tensor,
    peers: fx.Constexpr,
    shape: fx.Constexpr,
    eps: fx.Float32,
) -> None:
    _launch(all_reduce_rms_norm_kernel(x, residual, weight, out, buffer, peers, shape, eps), peers)
