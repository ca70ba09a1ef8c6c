"""Vectors, and the older functional spellings of their methods."""

from flydsl.compat.vector import (
    bitcast,
    broadcast,
    extract,
    from_elements,
    insert,
    load,
    reduction,
    shuffle,
    store,
)
from flydsl.dsl.vector import ReductionOp, Vector, empty_like, full, full_like, ones_like, zeros_like

__all__ = [
    "ReductionOp",
    "Vector",
    "bitcast",
    "broadcast",
    "empty_like",
    "extract",
    "from_elements",
    "full",
    "full_like",
    "insert",
    "load",
    "ones_like",
    "reduction",
    "shuffle",
    "store",
    "zeros_like",
]
