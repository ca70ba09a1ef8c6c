"""Ends a split reduction without a second kernel: the blocks of a cluster send their parts to the first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value, shared_array


class ClusterGather:
    """For `blocks` blocks, whose first `threads` threads each have `words` values of 32 bits. Every thread makes it."""

    def __init__(self, allocator: Any, dtype: Any, blocks: int, words: int, threads: int) -> None:
        self._blocks, self._words, self._threads = blocks, words, threads
        self._slots = shared_array(allocator, dtype, (blocks - 1) * words * threads)
        self._arrived = fx.nvvm.allocate_mbarriers(allocator, 1)

        def initialize() -> None:
            fx.nvvm.mbarrier_init(self._arrived, 1)
            fx.nvvm.fence_mbarrier_init()
            fx.nvvm.mbarrier_arrive(self._arrived, expect_tx=4 * (blocks - 1) * words * threads)

        fx.branch(fx.thread_idx.x == 0, initialize)
        fx.cluster_arrive(relaxed=True)

    def meet(self) -> None:
        """Every thread calls it before `gather`, since a block's shared memory exists only once it has started."""
        fx.cluster_wait()

    def gather(self, words: Sequence[Value], finish: Callable[[Sequence[Sequence[Value]]], None]) -> None:
        """In the first block, each thread calls `finish` with its own words and those of its peers, by rank."""
        rank, mine = fx.Uint32(fx.cluster_rank()), self._slots + fx.Uint32(fx.thread_idx.x)

        def slot(peer: Value, number: int) -> Any:
            return mine + (peer * self._words + number) * self._threads

        def send() -> None:
            for number, word in enumerate(words):
                fx.nvvm.store_remote(slot(rank - 1, number), word, self._arrived, 0)

        def receive() -> None:
            fx.nvvm.mbarrier_wait(self._arrived, 0)
            finish([words, *([slot(peer, k).load() for k in range(self._words)] for peer in range(self._blocks - 1))])

        fx.branch(rank == 0, receive, send)
