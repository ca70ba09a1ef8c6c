"""Copies from global to shared memory that finish later."""

from __future__ import annotations

import numpy as np

from flydsl.isa.meaning import GLOBAL, SHARED, Array, Effect, Lanes
from flydsl.isa.table import NVIDIA, intrinsic

_QUEUE = "cp.async"


def _copy(size: int) -> Effect:
    def copy(lanes: Lanes, destination: Array, source: Array) -> None:
        lanes.store(SHARED, destination, lanes.load(GLOBAL, source, np.int32, size // 4), asynchronous=_QUEUE)

    return Effect(copy)


# Each takes a shared pointer and a global one. Only the widest can bypass L1.
for _size, _cache in (4, "ca"), (8, "ca"), (16, "cg"):
    intrinsic(f"cp_async.{_size}", NVIDIA, f"llvm.nvvm.cp.async.{_cache}.shared.global.{_size}", (), _copy(_size))

intrinsic("cp_async_commit", NVIDIA, "llvm.nvvm.cp.async.commit.group", (), Effect(lambda lanes: lanes.commit(_QUEUE)))
intrinsic(
    "cp_async_wait",
    NVIDIA,
    "llvm.nvvm.cp.async.wait.group",
    (),
    Effect(lambda lanes, pending: lanes.wait(_QUEUE, int(pending))),
)
