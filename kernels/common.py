"""Pieces for hand-written kernels: masked accesses, and reductions and scans in a warp, a block or a cluster."""

from __future__ import annotations

import math
from typing import Any

import flydsl.expr as fx
from flydsl.blocks import (
    Check,
    Joint,
    Live,
    LookBack,
    OnlineSoftmax,
    Reducer,
    Team,
    load,
    scan_layout,
    shared_array,
    store,
    take_ticket,
    team_scan,
    warp_reduce,
    warp_scan,
)

__all__ = [
    "Check",
    "Joint",
    "Live",
    "LookBack",
    "OnlineSoftmax",
    "Reducer",
    "Team",
    "load",
    "maximum",
    "scan_layout",
    "shape_of",
    "shared_array",
    "store",
    "strides_of",
    "take_ticket",
    "team_scan",
    "total",
    "warp_reduce",
    "warp_scan",
]

VECTOR_BYTES = 16


def total() -> Reducer:
    """The sum of float32 values."""
    return Reducer(lambda a, b: (a[0] + b[0],), (fx.Float32(0),))


def maximum() -> Reducer:
    """The largest of float32 values."""
    return Reducer(lambda a, b: (fx.max(a[0], b[0]),), (fx.Float32(-math.inf),))


def _numbers(modes: Any) -> tuple[int, ...]:
    values = modes.unpack()
    return tuple(map(int, values if isinstance(values, tuple) else (values,)))


def shape_of(tensor: Any) -> tuple[int, ...]:
    """Of a tensor with a static layout, as `fg.kernel_call(static=True)` passes them: row-major and aligned."""
    return _numbers(tensor.shape)


def strides_of(tensor: Any) -> tuple[int, ...]:
    return _numbers(tensor.stride)
