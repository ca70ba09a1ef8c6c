"""Runs the body of a kernel as one phase of a larger kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from flydsl.dsl import trace
from flydsl.dsl.numeric import Int32, as_numeric
from flydsl.dsl.shared import OVERLAID, SharedAllocator

WAIT = "the wait of a phase"  # a key of the trace's state
_BLOCK = ("block_id", 0)


@contextlib.contextmanager
def phase(block: Any, wait: Callable[[], None]) -> Iterator[None]:
    """Inside it, `block_idx.x` is `block`, and `wait_for_dependencies` calls `wait`.

    A phase may make a `SharedAllocator` of its own. All phases use the same memory, so put a barrier between two.
    """
    state = trace.current_kernel("phase").state
    outer = {key: state.pop(key) for key in (_BLOCK, WAIT, OVERLAID, SharedAllocator) if key in state}
    state |= {_BLOCK: as_numeric(block, "block").to(Int32).ir_value(), WAIT: wait, OVERLAID: True}
    try:
        yield
    finally:
        for key in (_BLOCK, WAIT, OVERLAID, SharedAllocator):
            state.pop(key, None)
        state |= outer
