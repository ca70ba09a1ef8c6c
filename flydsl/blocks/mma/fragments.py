"""How the accumulators of matrix instructions lie across the lanes."""

from __future__ import annotations

from collections.abc import Sequence

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value

# Of `wgmma` and `mma.sync`:
WARP = 32
BAND = 16  # the rows of one warp
PAIR = 2  # the neighbouring columns that one thread holds
QUAD = 4  # the threads that share a row

MFMA_LINES = 16  # the lanes that hold other rows, between two that share a row of a 16 x 16 MFMA


def traded(elements: Sequence[Value], distance: int, is_odd: Value) -> list[Value]:
    """Two lanes, `distance` apart, each hold a run of columns of two fragments. Afterwards each holds both runs of one.

    The lane that `is_odd` gets the second fragment.
    """
    first, second = elements[: len(elements) // 2], elements[len(elements) // 2 :]
    pairs = zip(first, second, strict=True)
    if fx.current_target().isa == "gfx950" and distance == MFMA_LINES:
        return [x for run in zip(*(fx.rocdl.permlane16_swap(None, *pair) for pair in pairs), strict=True) for x in run]
    theirs = [fx.shuffle_xor(fx.where(is_odd, x, y), distance, fx.num_warp_threads()) for x, y in pairs]
    return [fx.where(is_odd, x, y) for x, y in zip([*theirs, *second], [*first, *theirs], strict=True)]
