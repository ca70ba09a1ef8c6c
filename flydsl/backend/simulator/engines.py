"""Instructions that move whole tiles: the simulator's side of `flydsl.isa.nvidia_engine.Engine`.

The bytes move when the instruction is issued. It is the sanitizer that knows they would still be on their way.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.backend.simulator.memory import items
from flydsl.backend.simulator.values import SITE_BITS, Cause, Tainted, bare, origin_of, origins, taint
from flydsl.errors import FaultKind
from flydsl.isa.meaning import SHARED, Array, Bulk
from flydsl.isa.nvidia_engine import Data

if TYPE_CHECKING:
    from flydsl.backend.simulator.lanes import ActiveLanes

_ROW = 16  # bytes


def run_bulk(meaning: Bulk, lanes: ActiveLanes, *operands: Array) -> list[Array]:
    engine = TileEngine(lanes)
    data = meaning.function(engine, *operands)
    return engine.results(data) if lanes.step.types else []


def _regrouped(found: Array, want: int) -> Array:
    """Origins for `want` equal parts of each row."""
    have = found.shape[1]
    return found.reshape(len(found), want, -1).max(axis=2) if have > want else found.repeat(want // have, axis=1)


class TileEngine:
    """Serves one execution of one instruction."""

    def __init__(self, lanes: ActiveLanes) -> None:
        self.lanes, self.batch, self.sanitizer = lanes, lanes.batch, lanes.sanitizer
        self.site, self.name = lanes.step.site, lanes.step.name
        self.active = np.flatnonzero(np.broadcast_to(lanes.mask, self.batch.shape))

    def fail(self, kind: FaultKind, lane: int, message: str, address: int | None = None) -> None:
        self.batch.fail(kind, self.site, int(lane), f"{self.name} {message}", address)

    def _refuse(self, kind: FaultKind, wrong: Array, owners: Array, addresses: Array, message: str) -> None:
        if np.any(wrong):
            lane, address = (np.broadcast_to(part, np.shape(wrong))[wrong][0] for part in (owners, addresses))
            self.fail(kind, lane, message, int(address))

    def align(self, owners: Array, addresses: Array, multiple: int) -> None:
        message = f"needs an address that is a multiple of {multiple}"
        self._refuse("misaligned access", addresses % multiple != 0, owners, addresses, message)

    # Registers

    def groups(self, size: int) -> Array:
        firsts = np.unique(self.active - self.active % self.batch.shape[1] % size)
        rows = firsts[:, None] + np.arange(size)
        if not np.array_equal(rows.ravel(), self.active):
            absent = np.append(np.setdiff1d(rows, self.active), self.active[-1])[0]
            self.fail("divergent barrier", absent, f"needs {size} threads together, but this one is switched off")
        return rows

    def _at(self, value: Array, lanes: Array) -> Array:
        return np.broadcast_to(value, self.batch.shape).reshape(-1)[lanes]

    def _require_defined(self, found: Array, lanes: Array, use: str) -> None:
        if self.sanitizer and found is not None and found.any():
            origin = np.zeros(self.batch.shape, np.int32)
            origin.reshape(-1)[np.broadcast_to(lanes, found.shape)[found != 0]] = found[found != 0]
            self.sanitizer.require_defined(origin, None, self.site, use)

    def values(self, operand: Any, lanes: Array = None) -> Array:
        lanes = self.active if lanes is None else lanes
        if type(operand) is Tainted:
            self._require_defined(self._at(operand.origin, lanes), lanes, f"an operand of {self.name}")
        return self._at(bare(operand), lanes)

    def uniform(self, operand: Any, groups: Array) -> Array:
        values = self.values(operand, groups)
        if (differs := values != values[:, :1]).any():
            message = f"needs the same operands in {groups.shape[1]} threads, but this one has others"
            self.fail("divergent barrier", groups[differs][0], message)
        return values[:, 0]

    def _columns(self, values: Sequence[Array]) -> Array:
        whole = np.empty((len(values), *self.batch.shape), np.int32)
        for row, value in zip(whole, values, strict=True):
            row[...] = value.view(np.int32)
        return np.ascontiguousarray(whole.reshape(len(values), self.batch.exited.size).T[self.active])

    def registers(self, operands: Sequence[Any], dtype: Any) -> Data:
        values = self._columns([bare(operand) for operand in operands]).view(dtype)
        if Tainted not in map(type, operands):
            return Data(values)
        return Data(values, _regrouped(self._columns([origins(operand) for operand in operands]), values.shape[1]))

    def results(self, data: Data) -> list[Array]:
        types = self.lanes.step.types

        def spread(columns: Array) -> Array:
            whole = np.zeros((len(types), self.batch.exited.size), np.int32)
            whole[:, self.active] = columns.T
            return whole.reshape(len(types), *self.batch.shape)

        words = spread(np.ascontiguousarray(data.values).view(np.int32))
        values = [word.view(type.dtype) for word, type in zip(words, types, strict=True)]
        if data.origins is None:
            return values
        return list(map(taint, values, spread(_regrouped(data.origins, len(types)))))

    def pending(self, data: Data) -> Data:
        if not self.sanitizer:
            return data
        earlier = np.zeros(data.values.shape, np.int32) if data.origins is None else data.origins
        mark = origin_of(Cause.PENDING, self.site)
        return Data(data.values, np.where(earlier >> SITE_BITS > Cause.PENDING, earlier, mark))

    def wait(self, queue: Hashable, pending: int, groups: Array, data: Data) -> Data:
        if not self.sanitizer:
            return data
        self.lanes.wait(queue, pending)
        clocks, waves = self.sanitizer.clocks, groups[:, :: self.batch.wave] // self.batch.wave
        shared = clocks.release(waves.ravel()).reshape(*waves.shape, -1).max(axis=1)
        clocks.acquire(waves.ravel(), shared.repeat(waves.shape[1], axis=0))
        if data.origins is None:
            return data
        kept = data.origins >> SITE_BITS != Cause.PENDING
        for transfer in self.sanitizer.races.transfers.get(queue, ()):
            busy = np.isin(groups[:, 0], transfer.lanes).repeat(groups.shape[1])
            kept |= busy[:, None] & (data.origins == origin_of(Cause.PENDING, transfer.site))
        return Data(data.values, data.origins * kept)

    # Global memory

    def _global(self, owner: int, addresses: Array, size: int, writes: bool) -> tuple[Array, Array]:
        memory, low, high = self.batch.launch.memory, int(addresses.min()), int(addresses.max()) + size
        spans = [span for span in memory.ranges if span.address <= low and high <= span.address + span.nbytes]
        if not spans:
            self.fail("out of bounds", owner, f"spans {high - low} bytes, which no argument holds", low)
        span = max(spans, key=lambda span: span.writable)
        if writes and not span.writable:
            self.fail("read-only memory", owner, f"writes to {span.name}, which is read-only", low)
        has_waited = not self.batch.at(self.batch.early, owner)
        if problem := self.batch.launch.overlap.access(span, writes, has_waited):
            self.fail("missing wait", owner, problem, low)
        return items(memory.bytes_of(span), size), addresses - span.address

    def read_global(self, owner: int, addresses: Array, dtype: Any) -> Array:
        if not addresses.size:
            return np.zeros(0, dtype)
        cells, offsets = self._global(owner, addresses, np.dtype(dtype).itemsize, writes=False)
        return cells[offsets].view(dtype)

    def write_global(self, owner: int, addresses: Array, data: Data) -> None:
        if addresses.size:
            self._require_defined(data.origins, owner, "global memory")
            cells, offsets = self._global(owner, addresses, data.values.itemsize, writes=True)
            cells[offsets] = data.values.view(cells.dtype)
            self.batch.launch.memory.note_store(cells, offsets, data.values.itemsize)
            self.batch.launch.changes += 1

    # Shared memory

    def _offsets(self, owners: Array, blocks: Array, addresses: Array) -> Array:
        limit = self.batch.launch.shared_bytes
        outside = (addresses < 0) | (addresses > limit - _ROW)
        self._refuse("out of bounds", outside, owners, addresses, f"leaves shared memory, which has {limit} bytes")
        self.align(owners, addresses, _ROW)
        return blocks * self.batch.shared_stride + addresses

    def _count(self, owners: Array, addresses: Array) -> None:
        launch = self.batch.launch
        if launch.counters:
            launch.counters.count_shared(launch.program.sites[self.site], self.batch.target, owners, addresses, _ROW)

    def read_shared(self, owners: Array, addresses: Array, dtype: Any, queue: Hashable = None) -> Data:
        owners = np.broadcast_to(owners, addresses.shape)
        offsets = self._offsets(owners, owners // self.batch.shape[1], addresses)
        values = items(self.batch.shared, _ROW)[offsets].view(dtype).reshape(len(offsets), -1)
        if queue is None:
            self._count(owners, addresses)
        if not self.sanitizer:
            return Data(values)
        shadow, races = self.sanitizer.shadows[SHARED], self.sanitizer.races
        granules = shadow.cover(offsets, _ROW)
        races.read(owners, granules, self.site, atomic=False)
        if queue is not None:
            races.require_fenced(owners, granules, self.site)
            races.begin(queue, owners, offsets, _ROW, self.site, writes=False)
        found = shadow.read_origins(granules, self.site)
        return Data(values, None if found is None else _regrouped(found.T, values.shape[1]))

    def _write(self, owners: Array, offsets: Array, data: Data, later: bool) -> None:
        if self.sanitizer:
            shadow = self.sanitizer.shadows[SHARED]
            if data.origins is not None:
                shadow.refine(offsets, data.values.itemsize)
            granules = shadow.cover(offsets, _ROW)
            self.sanitizer.races.write(owners, granules, self.site, atomic=False, later=later)
            found = 0 if data.origins is None else _regrouped(data.origins, len(granules)).T
            shadow.tables["origin"][granules] = found
        cells, rows = items(self.batch.shared, _ROW), np.ascontiguousarray(data.values).view(f"V{_ROW}").ravel()
        cells[offsets] = rows
        if self.sanitizer:
            self.sanitizer.races.check_collision(owners, granules, cells[offsets] != rows, self.site)
        self.batch.launch.changes += 1

    def write_shared(self, owners: Array, addresses: Array, data: Data) -> None:
        self._write(owners, self._offsets(owners, owners // self.batch.shape[1], addresses), data, later=False)
        self._count(owners, addresses)

    def deliver(self, owner: int, rank: int | None, addresses: Array, values: Array, mbarrier: int) -> None:
        block, size = owner // self.batch.shape[1], self.batch.cluster_size
        if rank is not None:
            if rank >= size:
                self.fail("out of bounds", owner, f"writes to block {rank} of a cluster of {size}")
            block += rank - block % size
        owners = np.full(len(addresses), owner)
        offsets = self._offsets(owners, block, addresses)
        self._write(owners, offsets, Data(values), later=True)
        land = self.sanitizer.races.begin_delivery(owners, offsets, _ROW, self.site) if self.sanitizer else None
        self.lanes.mbarriers.complete(
            owner, block * self.batch.shared_stride + mbarrier, values.nbytes, self.site, land
        )

    def fence_proxy(self) -> None:
        if self.sanitizer:
            self.sanitizer.races.fence_proxy(self.active)
