"""A launch, and a batch: the blocks of it that run side by side in the same arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from flydsl.abi import Dim3, KernelIR
from flydsl.backend.simulator.counters import Counters
from flydsl.backend.simulator.memory import HostMemory
from flydsl.backend.simulator.overlap import Overlap
from flydsl.backend.simulator.program import Program
from flydsl.errors import FaultKind, KernelFault
from flydsl.isa.meaning import Array


@dataclass
class Launch:
    kernel: KernelIR
    program: Program
    grid: Dim3
    block: Dim3
    shared_bytes: int  # static and dynamic
    memory: HostMemory
    arguments: list[Array]
    sanitize: bool
    counters: Counters | None
    overlap: Overlap
    changes: int = 0  # to memory
    watches_memory: bool = False  # whether a store must prove that it changed something, which matters once loops wait

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def padded_threads(self) -> int:
        return self.threads + -self.threads % self.kernel.target.wave

    @property
    def cluster_size(self) -> int:
        return math.prod(self.kernel.cluster)


def coordinates(number: Array, extents: Dim3) -> tuple[Array, Array, Array]:
    """x is the fastest."""
    return number % extents[0], number // extents[0] % extents[1], number // (extents[0] * extents[1])


class Batch:
    """Whole clusters, with a row for each block and a column for each thread; rows are padded to whole waves.

    A lane is named by its position in the flattened (blocks, threads) array.
    """

    def __init__(self, launch: Launch, clusters: Array) -> None:
        self.launch, self.target = launch, launch.kernel.target
        self.wave, self.cluster_size = self.target.wave, launch.cluster_size
        self.shape = len(clusters) * self.cluster_size, launch.padded_threads
        self.row = np.arange(self.shape[0])[:, None]
        self.rank = self.row % self.cluster_size
        self.thread = np.arange(self.shape[1], dtype=np.int32)[None]
        self.lane = self.thread % self.wave
        self.exists = self.thread < launch.threads
        self.exited = np.broadcast_to(~self.exists, self.shape).copy()
        self.early = np.full((self.shape[0], 1), launch.overlap.is_dependent)  # blocks in which no thread has waited

        x, y, z = (extent // size for extent, size in zip(launch.grid, launch.kernel.cluster, strict=True))
        outer = coordinates(clusters.repeat(self.cluster_size)[:, None], (x, y, z))
        inner = coordinates(self.rank, launch.kernel.cluster)
        self.block_id = [a * size + b for a, size, b in zip(outer, launch.kernel.cluster, inner, strict=True)]

        # Both start as all ones, which is NaN in every float type.
        self.shared_stride = launch.shared_bytes + -launch.shared_bytes % 16
        self.shared = np.full(self.shape[0] * self.shared_stride, 0xFF, np.uint8)
        self.private_stride = launch.program.private_bytes + -launch.program.private_bytes % 16
        self.private = np.full(math.prod(self.shape) * self.private_stride, 0xFF, np.uint8)

    @cached_property
    def lane_numbers(self) -> Array:
        return self.row * self.shape[1] + self.thread

    def index(self, name: str, axis: int) -> Array:
        match name:
            case "thread_id":
                value = coordinates(self.thread, self.launch.block)[axis] if self.launch.block[axis] > 1 else 0
            case "block_id":
                value = self.block_id[axis] if self.launch.grid[axis] > 1 else 0
            case "block_dim":
                value = self.launch.block[axis]
            case "grid_dim":
                value = self.launch.grid[axis]
            case _:
                value = {"lane_id": self.lane, "wave_id": self.thread // self.wave, "cluster_rank": self.rank}[name]
        return np.int32(np.ravel(value)[0]) if np.size(value) == 1 else np.asarray(value, np.int32)

    def by_wave(self, mask: Array) -> Array:
        return np.broadcast_to(mask, (len(mask), self.shape[1])).reshape(len(mask), -1, self.wave)

    def whole_waves(self, mask: Array) -> Array:
        """Every lane of the waves that `mask` touches."""
        return self.by_wave(mask).any(axis=2).repeat(self.wave, axis=1)

    def first(self, where: Array) -> int:
        return int(np.broadcast_to(where, self.shape).argmax())

    def at(self, value: Array, lane: int) -> int:
        return int(np.broadcast_to(value, self.shape)[divmod(lane, self.shape[1])])

    def place(self, lane: int) -> tuple[Dim3, Dim3]:
        """The indices of a lane's block and thread."""
        row, column = divmod(int(lane), self.shape[1])
        x, y, z = (int(axis[row, 0]) for axis in self.block_id)
        return (x, y, z), coordinates(column, self.launch.block)

    def describe(self, lane: int) -> str:
        return "block {}, thread {}".format(*self.place(lane))

    def line(self, site: int) -> str:
        return str(self.launch.program.sites[site] or "an unknown line")

    def fail(self, kind: FaultKind, site: int, lane: int, message: str, address: int | None = None) -> NoReturn:
        block, thread = self.place(lane)
        where = f"kernel {self.launch.kernel.name}, {self.describe(lane)}"
        if address is not None:
            where += f", address {address:#x}"
        location = self.launch.program.sites[site]
        raise KernelFault(
            f"{kind}: {message} ({where})", kind=kind, location=location, block=block, thread=thread, address=address
        )
