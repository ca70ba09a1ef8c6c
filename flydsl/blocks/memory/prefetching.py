"""Brings whole arrays into L2, which a kernel may do before it waits for the kernels ahead of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import flydsl.expr as fx

_SECTOR_BYTES = 32


def prefetch_arrays(arrays: Sequence[tuple[Any, int]]) -> None:
    """The first block asks for each (pointer, count of elements). They are small, as a bias or a norm's weight is."""
    thread, threads = fx.Uint32(fx.thread_idx.x), fx.block_dim.x

    def ask(pointer: Any, offset: Any, carried: tuple[()]) -> tuple[()]:
        fx.prefetch(pointer + offset)
        return carried

    def ask_for_all() -> None:
        for pointer, count in arrays:
            step = 8 * _SECTOR_BYTES // max(pointer.dtype.width, 8)
            fx.loop(thread * step, fx.Uint32(count), fx.Uint32(threads) * step, partial(ask, pointer), unroll=1)

    fx.branch(fx.block_idx.x == 0, ask_for_all)
