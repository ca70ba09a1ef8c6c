"""Row reductions across the blocks of a cluster, each of which holds one tile of the same rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, choose, shared_array
from flydsl.blocks.mma.fragments import QUAD, WARP
from flydsl.blocks.reduce.reducers import Reducer, State, tree
from flydsl.expr import nvvm

QUADS = WARP // QUAD


class RowExchange:
    """Each of `warps` warps trades the states of its `rows` rows a thread with the same warp of the other blocks.

    A state has up to `words` values of 32 bits. A block can be one exchange ahead of another, so exchanges alternate
    between two buffers. Make it before the cluster's first barrier.
    """

    def __init__(self, allocator: Any, words: int, warps: int, rows: int, cluster: int) -> None:
        self.words, self.rows, self.cluster = words, rows, cluster
        self._buffers = shared_array(allocator, fx.Int32, 2 * warps * (cluster - 1) * rows * words * QUADS)
        self._landed = nvvm.allocate_mbarriers(allocator, 2 * warps)
        thread = fx.thread_idx.x
        fx.branch(thread < 2 * warps, lambda: nvvm.mbarrier_init(self._landed + thread, 1))

    def join(self, states: Sequence[State], reducer: Reducer, warp: Value, serial: Value) -> list[State]:
        """The four threads of a row agree on its state. `serial` counts the calls, and every block gets equal bits."""
        (quad, within), number = divmod(fx.Uint32(fx.lane_id()), QUAD), fx.Uint32(warp) * 2 + fx.Uint32(serial) % 2
        landed, others, rank = self._landed + number, self.cluster - 1, fx.Uint32(fx.cluster_rank())

        def place(sender: Value, row: int, word: int) -> Any:
            """`sender` counts the receiver's peers."""
            return self._buffers + ((((number * others + sender) * self.rows + row) * self.words + word) * QUADS + quad)

        def send(other: Value) -> None:
            is_later = other >= rank
            peer, sender = other + is_later.to(fx.Uint32), fx.where(is_later, rank, rank - 1)
            for row, state in enumerate(states):
                for word, value in enumerate(state):
                    nvvm.store_remote(place(sender, row, word), value.bitcast(fx.Int32), landed, peer)

        def total(row: int, own: State) -> State:
            theirs = [
                [place(k, row, word).load().bitcast(x.dtype) for word, x in enumerate(own)] for k in range(others)
            ]
            before, after = [*theirs, own], [own, *theirs]
            by_rank = [choose(k < rank, before[k], choose(k == rank, own, after[k])) for k in range(self.cluster)]
            return tree(by_rank, reducer.combine)

        nbytes = 4 * others * self.rows * len(reducer.identity) * QUADS
        fx.wave_barrier()
        fx.branch(fx.lane_id() == 0, lambda: nvvm.mbarrier_arrive(landed, expect_tx=nbytes))
        for first in range(0, others, QUAD):
            fx.branch(within + first < others, partial(send, within + first))
        nvvm.mbarrier_wait(landed, fx.Uint32(serial) // 2 & 1)
        return [total(row, own) for row, own in enumerate(states)]
