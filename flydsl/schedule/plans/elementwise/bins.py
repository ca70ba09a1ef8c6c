"""Decides whether a scatter that combines many updates into few places gathers them in shared memory first."""

from __future__ import annotations

from typing import NamedTuple

from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.plans.records import ElementwiseVector
from flydsl.schedule.plans.rows.geometry import ceil_div
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.targets import Target

MAX_BYTES, MAX_BYTES_OF_COPIES, MAX_COPIES = 48 << 10, 16 << 10, 16
MAX_BYTES_OF_LINES = 8 << 10  # a warp's global atomics on one line go together, so they are hard to beat
MIN_UPDATES = 1 << 13
UPDATES_PER_PLACE = 2  # in each block, at least, so that clearing and flushing its copies pays
MAX_FEWER_BLOCKS = 16  # than could run at once


class OnChip(NamedTuple):
    """`blocks` blocks take all the updates in turn, each into `copies` copies of the `size` places."""

    size: int
    copies: int
    blocks: int


def on_chip(kernel: Kernel, target: Target) -> OnChip | None:
    if not isinstance(kernel.plan, ElementwiseVector) or not (store := kernel.stores[0]).combine:
        return None
    buffer, updates, fields = store.buffer, upper_bound(kernel.region.cols), kernel.plan.pinned()
    if is_dynamic(*buffer.shape, *buffer.strides) or buffer.origin or updates < MIN_UPDATES:
        return None
    size = 1 + sum((extent - 1) * stride for extent, stride in zip(buffer.shape, buffer.strides, strict=True))
    nbytes, threads = size * buffer.dtype.itemsize, fields["threads"]
    runs = ceil_div(updates, threads * fields["width"] * fields["unroll"])
    at_once = min(runs, target.units * (target.threads_per_unit // threads))
    blocks = min(at_once, updates // (size * UPDATES_PER_PLACE))
    has_lines = len(buffer.shape) > 1 and buffer.shape[-1] >= target.wave
    if nbytes > (MAX_BYTES_OF_LINES if has_lines else MAX_BYTES) or blocks * MAX_FEWER_BLOCKS < at_once:
        return None
    copies = min(MAX_COPIES, MAX_BYTES_OF_COPIES // nbytes, updates // (blocks * size))
    return OnChip(size, max(copies, 1), blocks)
