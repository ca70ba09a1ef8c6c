"""A loaded kernel: checks a launch, deals its blocks into batches, and runs those until all are done."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flydsl.abi import Dim3, KernelIR
from flydsl.backend.simulator.batch import Batch, Launch
from flydsl.backend.simulator.memory import HostMemory
from flydsl.backend.simulator.overlap import Overlap
from flydsl.backend.simulator.rounding import narrow
from flydsl.backend.simulator.scheduler import Scheduler
from flydsl.backend.simulator.sessions import Session, current_session
from flydsl.backend.simulator.translate import translate
from flydsl.backend.simulator.values import Type
from flydsl.errors import ArgumentError
from flydsl.isa.meaning import Array

# Enough lanes to hide the interpreter's cost, and few enough that a kernel's values stay in the cache.
_BATCH_LANES = 1 << 15
_BATCH_BYTES = 1 << 22
_BLOCKS_PER_UNIT = 32
# A polling loop that counts its turns never repeats a state, so it is given up after this many with memory unchanged.
_IDLE_TURNS = 5000


class Kernel:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel, self.program = kernel, translate(kernel)

    def launch(
        self,
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        arguments: Sequence[Any],
        memory: Iterable[tuple[Any, ...]],
        sanitize: bool = True,
        dependent: bool = False,
    ) -> None:
        """Runs the kernel to its end. `shared_bytes` is the dynamic part.

        An argument is a host address, a number, or its raw bytes. `memory` lists the (address, nbytes, writable, name)
        ranges that the kernel may touch, each perhaps with a function that hears of stores.
        """
        program, session, host = self.program, current_session(), HostMemory(memory)
        shared = program.dynamic_shared_start + shared_bytes if shared_bytes else program.static_shared
        self._validate(grid, block, shared_bytes, len(arguments))
        with np.errstate(all="ignore"):
            types = [type for _, type in program.parameters]
            values = [_argument(*triple, host) for triple in zip(arguments, self.kernel.parameters, types, strict=True)]
            sanitize = sanitize if session.sanitize is None else session.sanitize
            overlap = Overlap(host, dependent and sanitize)
            launch = Launch(
                self.kernel, program, grid, block, shared, host, values, sanitize, session.counters, overlap
            )
            _run(launch, session)
            overlap.end(self.kernel.name)

    def _validate(self, grid: Dim3, block: Dim3, shared_bytes: int, arguments: int) -> None:
        kernel, target = self.kernel, self.kernel.target
        if arguments != len(kernel.parameters):
            raise ArgumentError(f"arguments: {kernel.name} takes {len(kernel.parameters)}, not {arguments}")
        if min(block) < 1 or math.prod(block) > target.max_threads:
            raise ArgumentError(f"block: {block} must have 1 to {target.max_threads} threads")
        if kernel.block is not None and tuple(block) != tuple(kernel.block):
            raise ArgumentError(f"block: {kernel.name} was compiled for {kernel.block}, not {block}")
        if min(grid) < 0 or any(extent % size for extent, size in zip(grid, kernel.cluster, strict=True)):
            raise ArgumentError(f"grid: {grid} is not a whole number of clusters of {kernel.cluster}")
        if not 0 <= shared_bytes <= (room := target.shared_bytes - self.program.static_shared):
            raise ArgumentError(f"smem: {shared_bytes} bytes; {kernel.name} has room for 0 to {room} on {target}")


def _argument(value: Any, parameter: str, type: Type, memory: HostMemory) -> Array:
    if parameter.startswith("bytes"):
        return memory.constant(bytes(value), "a descriptor")
    if isinstance(value, bytes):
        return np.frombuffer(value, type.dtype, count=1)[0]
    if type.dtype == np.bool_:
        return np.bool_(value)
    if type.dtype.kind == "i":
        return np.uint64(int(value) % 2**64).astype(type.dtype)
    return narrow(np.float64(value), type.dtype)


def _capacity(launch: Launch, session: Session) -> int:
    """How many blocks the GPU would hold at once, which decides whether blocks that wait for others can finish."""
    target = launch.kernel.target
    by_shared = target.shared_bytes // max(launch.shared_bytes, 1)
    per_unit = max(1, min(_BLOCKS_PER_UNIT, target.threads_per_unit // launch.padded_threads, by_shared))
    return max(session.resident_blocks or target.units * per_unit, launch.cluster_size)


def _run(launch: Launch, session: Session) -> None:
    """A batch normally runs to its end alone. More start only when those that are running wait for memory to change."""
    size, capacity = launch.cluster_size, _capacity(launch, session)
    total, started = math.prod(launch.grid) // size, 0
    order = None if session.random is None else session.random.permutation(total)
    block_bytes = launch.shared_bytes + launch.padded_threads * launch.program.private_bytes
    most = max(1, min(_BATCH_LANES // launch.padded_threads, _BATCH_BYTES // max(block_bytes, 1)) // size)
    running: list[Scheduler] = []
    idle_turns, fingerprints = 0, None

    while running or started < total:
        room = (capacity - sum(scheduler.resident_blocks for scheduler in running)) // size
        count = min(most, room, total - started)
        if count and (idle_turns or not running):
            if session.random is not None:
                count = int(session.random.integers(1, min(count, max(1, total // 2)), endpoint=True))
            clusters = np.arange(started, started + count)
            running.append(Scheduler(Batch(launch, clusters if order is None else order[clusters])))
            started, idle_turns = started + count, 0
        elif idle_turns:
            previous, fingerprints = fingerprints, [scheduler.fingerprint() for scheduler in running]
            if (idle_turns > 1 and previous == fingerprints) or idle_turns > _IDLE_TURNS:
                waiting = (total - started) * size
                running[0].report_deadlock(f"; {waiting} more blocks cannot start until one ends" if waiting else "")

        changes = launch.changes
        for scheduler in running:
            scheduler.run()
        idle = changes == launch.changes and all(scheduler.strands for scheduler in running)
        idle_turns = idle_turns + 1 if idle else 0
        running = [scheduler for scheduler in running if scheduler.strands]
