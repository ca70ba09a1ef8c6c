"""Several jobs in one launch, each on a range of the blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value


def dispatch(block: Value, jobs: Sequence[Callable[[Value], None]], counts: Sequence[int]) -> None:
    """Job k gets `counts[k]` blocks, and is called with a block's number among those."""
    if len(jobs) == 1:
        jobs[0](block)
        return
    half = len(jobs) // 2
    edge = sum(counts[:half])
    fx.branch(
        block < edge,
        lambda: dispatch(block, jobs[:half], counts[:half]),
        lambda: dispatch(block - edge, jobs[half:], counts[half:]),
    )
