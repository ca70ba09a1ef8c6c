"""What an instruction can do to the machine: the simulator's side of `flydsl.isa.meaning.Lanes`."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from flydsl.backend.simulator import atomics
from flydsl.backend.simulator.addressing import Access
from flydsl.backend.simulator.barriers import Barrier, MBarriers
from flydsl.backend.simulator.batch import Batch
from flydsl.backend.simulator.clocks import Clocks
from flydsl.backend.simulator.memory import RANK_SHIFT, Piece, flatten, gather, items, pack, unpack, used
from flydsl.backend.simulator.program import Step
from flydsl.backend.simulator.sanitizer import Sanitizer
from flydsl.isa.debug import format_like_c
from flydsl.isa.meaning import GLOBAL, SHARED, Array


class ActiveLanes:
    """One for each batch. The scheduler sets `mask`, `full` and `step` before it runs a step."""

    step: Step

    def __init__(self, batch: Batch) -> None:
        self.batch, self.launch, self.target = batch, batch.launch, batch.target
        self.mask: Array = batch.exists
        self.full = False  # whether `mask` holds everywhere
        self.sanitizer = Sanitizer(batch) if batch.launch.sanitize else None
        self.clocks: Clocks | None = self.sanitizer.clocks if self.sanitizer else None
        self.polls = 0  # accesses that could have seen another thread's store
        self.barriers: dict[Hashable, Barrier] = {}
        self.mbarriers = MBarriers(batch, self.clocks)

    @property
    def result_types(self) -> tuple[tuple[np.dtype[Any], int | None], ...]:
        return tuple((type.dtype, type.count) for type in self.step.types)

    def index(self, name: str, axis: int = 0) -> Array:
        return self.batch.index(name, axis)

    def constant(self, data: bytes) -> Array:
        return self.launch.memory.constant(data)

    def fault(self, where: Array, message: str) -> None:
        if self.sanitizer:
            self.sanitizer.require_defined(self.sanitizer.control, self.mask, self.step.site, "a check")
        if (wrong := self.mask & where).any():
            self.batch.fail("failed check", self.step.site, self.batch.first(wrong), message)

    def print(self, format: str, *values: Array) -> None:
        columns = [self._each(value) for value in (self.batch.lane_numbers, *values)]
        sys.stdout.write("".join(format_like_c(format, row[1:]) for row in zip(*columns, strict=True)))

    def wait_for_dependencies(self) -> None:
        self.batch.early &= ~self.mask.any(axis=1, keepdims=True)

    def launch_dependents(self) -> None:
        self.launch.overlap.releases_early |= bool((self.mask & self.batch.early).any())

    def require_whole_waves(self, message: str) -> None:
        batch = self.batch
        if not self.full and (absent := batch.whole_waves(self.mask) & ~self.mask & batch.exists).any():
            batch.fail("divergent barrier", self.step.site, batch.first(absent), message)

    def _each(self, value: Array) -> Array:
        return flatten(np.asarray(value), None if self.full else self.mask, self.batch.shape)

    # Memory

    def _resolve(
        self, verb: str, space: int, address: Array, size: int, align: int | None, where: Array
    ) -> list[Piece]:
        active = None if self.full else self.mask
        if where is not None and not np.all(where):
            active = self.mask & where
        if self.sanitizer:
            self.sanitizer.begin_access(self.mask if active is None else active, self.step.site, verb)
        if active is not None and not active.any():
            return []
        access = Access(self.batch, self.step, verb, size, align or size & -size)
        pieces = access.resolve(space, address.astype(np.int64, copy=False), active)
        if self.launch.counters:
            for piece in pieces:
                self._count(piece, size, verb == "load")
        return pieces

    def _count(self, piece: Piece, size: int, is_read: bool) -> None:
        counters, line = self.launch.counters, self.launch.program.sites[self.step.site]
        lanes, offsets = self._flatten(piece, self.batch.lane_numbers, piece.offset)
        if counters and piece.space == SHARED:
            counters.count_shared(line, self.target, lanes, offsets % self.batch.shared_stride, size, is_read)
        elif counters and piece.space == GLOBAL:
            counters.count_global(line, self.target, lanes, offsets + piece.bytes.ctypes.data, size)

    def _flatten(self, piece: Piece, *values: Array) -> list[Array]:
        return [flatten(value, piece.active, self.batch.shape) for value in values]

    def load(
        self,
        space: int,
        address: Array,
        dtype: Any,
        count: int | None = None,
        *,
        where: Array = None,
        align: int | None = None,
        asynchronous: Hashable = None,
        atomic: bool = False,
    ) -> Array:
        self.polls += atomic
        dtype = np.dtype(dtype)
        size = dtype.itemsize * (count or 1)
        raw = np.zeros((1, 1), f"V{size}")
        pieces = self._resolve("load", space, address, size, align, where)
        for piece in pieces:
            if self.sanitizer and piece.space != GLOBAL:
                self.sanitizer.load(piece, size, self.step.site, atomic, asynchronous)
            part = gather(piece, size)
            # Lanes that share an address with an active one have its bytes, which only `where` forbids.
            leaks = where is not None and piece.active is not None and part.shape != self.batch.shape
            raw = np.where(piece.active, part, raw) if leaks or len(pieces) > 1 else part
        return unpack(raw, dtype, count)

    def store(
        self,
        space: int,
        address: Array,
        value: Array,
        *,
        where: Array = None,
        align: int | None = None,
        asynchronous: Hashable = None,
        atomic: bool = False,
    ) -> None:
        raw = pack(value)
        size = raw.dtype.itemsize
        for piece in self._resolve("store", space, address, size, align, where):
            if self.sanitizer:
                self.sanitizer.store(piece, size, self.step.site, atomic, asynchronous)
            offsets, data = self._flatten(piece, piece.offset, raw)
            cells = items(piece.bytes, size)
            before = cells[offsets].tobytes() if self.launch.watches_memory else None
            cells[offsets] = data
            self.launch.memory.note_store(piece.bytes, offsets, size)
            self.launch.changes += before is None or before != cells[offsets].tobytes()
            if self.sanitizer and piece.space == SHARED and not atomic:
                self.sanitizer.check_stored(cells[offsets], data, self.step.site)

    def atomic(self, space: int, address: Array, operation: str, *values: Array, where: Array = None) -> Array:
        self.polls += 1
        dtype, is_vector = values[0].dtype, values[0].ndim == 3
        elements = list(zip(*values, strict=True)) if is_vector else [values]
        size = dtype.itemsize * len(elements)
        found = np.zeros((len(elements), *self.batch.shape), dtype)
        for piece in self._resolve("atomic update", space, address, size, None, where):
            if self.sanitizer:
                self.sanitizer.update(piece, size, self.step.site, replaces=operation == "xchg")
            lanes, offsets = self._flatten(piece, self.batch.lane_numbers, piece.offset)
            if operation == "xchg":
                self.launch.memory.note_store(piece.bytes, offsets, size)
            for number, operands in enumerate(elements):
                places = offsets + number * dtype.itemsize
                old, changed = atomics.update(piece.bytes, places, operation, self._flatten(piece, *operands))
                found[number].reshape(-1)[lanes] = old
                self.launch.changes += changed
        return found if is_vector else found[0]

    def map_to_block(self, address: Array, rank: Array) -> Array:
        return address + ((rank.astype(np.int64) + 1) << RANK_SHIFT)

    # Order

    def fence(self, *, acquire: bool = False, release: bool = False) -> None:
        self.polls += acquire
        if self.sanitizer and self.launch.shared_bytes and (acquire or release):
            self.sanitizer.fence(self.mask, acquire, release)

    def commit(self, queue: Hashable) -> None:
        if self.sanitizer:
            self.sanitizer.races.commit(queue, self.mask)

    def wait(self, queue: Hashable, pending: int, by_access: bool = False) -> None:
        if self.sanitizer:
            self.sanitizer.races.wait(queue, self.mask, pending, by_access)

    def complete_groups(self, size: int) -> Array:
        blocks, threads = self.batch.shape
        padded = np.pad(np.broadcast_to(self.mask, (blocks, threads)), ((0, 0), (0, -threads % size)))
        return padded.reshape(blocks, -1, size).all(axis=2).repeat(size, axis=1)[:, :threads]

    def synchronize_wave(self) -> None:
        if self.sanitizer:
            self.sanitizer.meet_wave(self.mask, self.step.site)
            self.sanitizer.clocks.synchronize_waves(self.mask)

    def _named(self, barrier: Any) -> Iterator[tuple[Hashable, Array]]:
        """Each barrier that some lanes name, with those lanes."""
        if np.ndim(barrier) == 0:
            yield barrier if isinstance(barrier, str) else int(barrier), self.mask
        else:
            for number in np.unique(used(barrier, self.mask)).tolist():
                yield number, self.mask & (barrier == number)

    def arrive(
        self,
        barrier: Hashable,
        threads: int | None = None,
        *,
        cluster: bool = False,
        ordered: bool = True,
        for_block: bool = False,
    ) -> None:
        if self.sanitizer:
            self.sanitizer.require_none_missed(self.mask, self.step.site)
        if self.sanitizer and not cluster:
            self.require_whole_waves("other lanes of the wave reach this barrier, but this one does not")
        for name, mask in self._named(barrier):
            if name not in self.barriers:
                self.barriers[name] = Barrier(self.batch, self.clocks, cluster)
            count = None if threads is None else self.batch.at(threads, self.batch.first(mask))
            if for_block:
                mask = mask.any(axis=1, keepdims=True) & self.batch.exists
            self.barriers[name].arrive(mask, count, ordered, self.step)

    def passed(self, barrier: Hashable) -> Array:
        through = np.zeros(self.batch.shape, bool)
        for name, mask in self._named(barrier):
            if state := self.barriers.get(name):
                through |= state.passed(mask)
                if state.cluster and self.sanitizer:
                    self.sanitizer.races.met_cluster |= through
        return through

    def _mbarrier(self, space: int, address: Array) -> tuple[Array, Array]:
        access = Access(self.batch, self.step, "mbarrier", 8, 8)
        (piece,) = access.resolve(space, address.astype(np.int64), None if self.full else self.mask)
        return self._each(self.batch.lane_numbers), self._each(piece.offset)

    def mbarrier_init(self, address: Array, count: Array) -> None:
        self.mbarriers.initialize(self._mbarrier(SHARED, address)[1], self._each(count))

    def mbarrier_update(self, space: int, address: Array, arrivals: int, nbytes: Array = 0) -> None:
        self.mbarriers.update(*self._mbarrier(space, address), arrivals, self._each(nbytes), self.step.site)

    def mbarrier_test(self, address: Array, parity: Array) -> Array:
        lanes, offsets = self._mbarrier(SHARED, address)
        over = np.zeros(self.batch.shape, bool)
        over.reshape(-1)[lanes] = self.mbarriers.test(lanes, offsets, self._each(parity), self.step.site)
        return over
