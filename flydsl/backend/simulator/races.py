"""Finds shared-memory accesses that nothing orders, and accesses that overtake an asynchronous one.

The simulator runs waves in lockstep, so a race would never show in the values. Instead each granule remembers its
last write and two of its reads, and a new access is checked against those with the waves' clocks.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from flydsl.backend.simulator.batch import Batch
from flydsl.backend.simulator.clocks import Clocks
from flydsl.backend.simulator.shadow import Shadow
from flydsl.errors import FaultKind
from flydsl.isa.meaning import Array

# A stamp packs an access: its time, its site, whether it was atomic, and its thread's number in the cluster.
_TIME, _SITE, _ATOMIC = 32, 16, 1 << 15
_THREAD_MASK, _SITE_MASK = _ATOMIC - 1, (1 << _TIME - _SITE) - 1
_IN_FLIGHT = 1 << 30  # a time that no wave ever knows of
_READS = ("last read", "other read")


@dataclass
class _Transfer:
    """What is left of one asynchronous access."""

    lanes: Array
    offsets: Array
    groups: Array
    ordinals: Array  # for each lane, how many accesses it had begun on the queue before
    size: int
    site: int
    writes: bool


class RaceDetector:
    def __init__(self, batch: Batch, clocks: Clocks, shadow: Shadow) -> None:
        self.batch, self.clocks, self.shadow = batch, clocks, shadow
        self.cluster_threads = batch.shape[1] * batch.cluster_size
        # An AMD wave's accesses happen in program order. NVIDIA's lanes may drift apart.
        self.agent_mask = _THREAD_MASK & (-batch.wave if batch.target.vendor == "amd" else -1)
        self.last_write = self.last_read = 0  # times
        self.transfers: dict[Hashable, list[_Transfer]] = {}
        self.committed: dict[Hashable, Array] = {}
        self.fenced = np.zeros(batch.exited.size, np.int64)  # the time of each lane's last proxy fence
        self.delivering_sites: set[int] = set()
        self.met_cluster = np.zeros(batch.shape, bool)
        self.visits: Array = None  # for each block and each wave of its cluster, the stamp of the last remote access

    def _stamps(self, lanes: Array, site: int, time: int, atomic: bool = False) -> Array:
        return lanes % self.cluster_threads | (time << _TIME | site << _SITE | _ATOMIC * atomic)

    def _unordered(self, earlier: Array, lanes: Array) -> Array:
        threads = earlier & _THREAD_MASK
        known = self.clocks.knows[lanes // self.batch.wave, threads // self.batch.wave]
        return earlier >> _TIME > known

    def _check(self, table: str, granules: Array, lanes: Array, stamps: Array, site: int, verb: str) -> None:
        earlier = self.shadow.table(table)[granules]
        if earlier.max() >> _TIME <= self.clocks.settled:
            return
        wrong = ((earlier ^ stamps) & self.agent_mask != 0) & (earlier & stamps & _ATOMIC == 0)
        if wrong.any():
            wrong &= self._unordered(earlier, lanes)
        if self.transfers:
            wrong |= earlier >> _TIME == _IN_FLIGHT
        if not wrong.any():
            return
        column, row = np.argwhere(wrong.T)[0]
        lane, stamp = int(lanes[column]), int(earlier[row, column])
        offset = int(granules[row, column]) * self.shadow.granule
        line = self.batch.line(stamp >> _SITE & _SITE_MASK)
        if stamp >> _TIME == _IN_FLIGHT:
            message = f"{verb} shared memory that the asynchronous copy at {line} may still be writing"
            self._fail("missing wait", site, lane, offset, message)
        other = self.batch.describe(lane - lane % self.cluster_threads + (stamp & _THREAD_MASK))
        did = "wrote" if table == "write" else "read"
        message = f"{verb} shared memory that {other} {did} at {line}, with no barrier between"
        self._fail("race", site, lane, offset, message)

    def _fail(self, kind: FaultKind, site: int, lane: int, offset: int, message: str) -> NoReturn:
        self.batch.fail(kind, site, lane, f"this {message}", offset % self.batch.shared_stride)

    def read(self, lanes: Array, granules: Array, site: int, atomic: bool) -> None:
        stamps = self._stamps(lanes, site, self.clocks.now, atomic)
        self._visit(lanes, granules[0], stamps, site)
        if self.last_write > self.clocks.settled or any(self.transfers.values()):
            self._check("write", granules, lanes, stamps, site, "reads")
        last, other = map(self.shadow.table, _READS)
        if self.last_read > self.clocks.settled:
            earlier = last[granules]
            displaced = (earlier >> _TIME > self.clocks.settled) & ((earlier ^ stamps) & self.agent_mask != 0)
            other[granules[displaced]] = earlier[displaced]
        last[granules] = stamps
        # Of the lanes that read one granule at once, the last is now in one table; the first goes in the other.
        hidden = np.flatnonzero((last[granules[0]] ^ stamps) & self.agent_mask)[::-1]
        other[granules[:, hidden]] = stamps[hidden]
        self.last_read = self.clocks.now

    def write(self, lanes: Array, granules: Array, site: int, atomic: bool, later: bool = False) -> None:
        stamps = self._stamps(lanes, site, _IN_FLIGHT if later else self.clocks.now, atomic)
        self._visit(lanes, granules[0], self._stamps(lanes, site, self.clocks.now), site)
        if self.last_write > self.clocks.settled or any(self.transfers.values()):
            self._check("write", granules, lanes, stamps, site, "overwrites")
        if self.last_read > self.clocks.settled:
            for table in _READS:
                self._check(table, granules, lanes, stamps, site, "overwrites")
        if "locks" in self.shadow.tables and (locked := self.shadow.table("locks")[granules] > 0).any():
            column, row = np.argwhere(locked.T)[0]
            message = "overwrites shared memory that an asynchronous instruction may still be reading"
            self._fail("missing wait", site, lanes[column], int(granules[row, column]) * self.shadow.granule, message)
        self.shadow.table("write")[granules] = stamps
        self.last_write = self.clocks.now

    def check_collision(self, lanes: Array, granules: Array, lost: Array, site: int) -> None:
        """`lost` marks the lanes of one store whose bytes another lane replaced with different ones."""
        if lost.any():
            column = int(lost.argmax())
            lane, writers = int(lanes[column]), self.shadow.table("write")[granules[:, column]] & _THREAD_MASK
            row = int((writers != lane % self.cluster_threads).argmax())
            other = self.batch.describe(lane - lane % self.cluster_threads + int(writers[row]))
            message = f"writes shared memory to which {other} writes another value at the same time"
            self._fail("race", site, lane, int(granules[row, column]) * self.shadow.granule, message)

    def begin(self, queue: Hashable, lanes: Array, offsets: Array, size: int, site: int, writes: bool) -> None:
        begun = self._committed((queue, "accesses"))
        transfer = _Transfer(lanes, offsets, self._committed(queue)[lanes], begun[lanes], size, site, writes)
        begun[lanes] += 1
        self.transfers.setdefault(queue, []).append(transfer)
        if not writes:
            granules = self.shadow.cover(offsets, size)
            np.add.at(self.shadow.table("locks"), granules, 1)

    def begin_delivery(self, lanes: Array, offsets: Array, size: int, site: int) -> Callable[[], None]:
        """For a write that an mbarrier tracks. The result makes it an ordinary one, which that mbarrier orders."""
        key, stamps = object(), self._stamps(lanes, site, self.clocks.now)
        self.transfers[key] = [_Transfer(lanes, offsets, None, None, size, site, writes=True)]
        self.delivering_sites.add(site)

        def land() -> None:
            del self.transfers[key]
            granules = self.shadow.cover(offsets, size)
            self.shadow.table("write")[granules] = stamps

        return land

    def fence_proxy(self, lanes: Array) -> None:
        self.fenced[lanes] = self.clocks.now
        self.clocks.now += 1

    def require_fenced(self, lanes: Array, granules: Array, site: int) -> None:
        """TMA and wgmma see an ordinary store only after a proxy fence, by the writer or by their own thread."""
        stamps = self.shadow.table("write")[granules]
        sites, writers = stamps >> _SITE & _SITE_MASK, lanes - lanes % self.cluster_threads + (stamps & _THREAD_MASK)
        stale = stamps >> _TIME > np.maximum(self.fenced[writers], self.fenced[lanes])
        if (stale := stale & ~np.isin(sites, list(self.delivering_sites))).any():
            line = self.batch.line(int(sites[stale][0]))
            message = f"reads shared memory that was written at {line}, with no fence_proxy_async between"
            lane = np.broadcast_to(lanes, stale.shape)[stale][0]
            self._fail("race", site, lane, int(granules[stale][0]) * self.shadow.granule, message)

    def _committed(self, queue: Hashable) -> Array:
        if queue not in self.committed:
            self.committed[queue] = np.zeros(self.batch.exited.size, np.int64)
        return self.committed[queue]

    def commit(self, queue: Hashable, mask: Array) -> None:
        self._committed(queue)[np.broadcast_to(mask, self.batch.shape).ravel()] += 1

    def wait(self, queue: Hashable, mask: Array, pending: int, by_access: bool = False) -> None:
        """A finished access counts as an ordinary one, made now by the thread that waited."""
        active = np.broadcast_to(mask, self.batch.shape).ravel()
        limit = self._committed((queue, "accesses") if by_access else queue) - pending
        for transfer in self.transfers.get(queue, ()):
            done = active[transfer.lanes] & (
                (transfer.ordinals if by_access else transfer.groups) < limit[transfer.lanes]
            )
            if not done.any():
                continue
            lanes, granules = transfer.lanes[done], self.shadow.cover(transfer.offsets[done], transfer.size)
            if transfer.writes:
                self.shadow.table("write")[granules] = self._stamps(lanes, transfer.site, self.clocks.now)
                self.last_write = self.clocks.now
            else:
                np.subtract.at(self.shadow.table("locks"), granules, 1)
                self.read(lanes, granules, transfer.site, atomic=False)
            transfer.lanes, transfer.offsets = transfer.lanes[~done], transfer.offsets[~done]
            transfer.groups, transfer.ordinals = transfer.groups[~done], transfer.ordinals[~done]
        self.transfers[queue] = [transfer for transfer in self.transfers.get(queue, ()) if len(transfer.lanes)]

    def _visit(self, lanes: Array, granules: Array, stamps: Array, site: int) -> None:
        """Another block's memory exists only between that block's start and its exit."""
        batch = self.batch
        if batch.cluster_size == 1:
            return
        rows = granules * self.shadow.granule // batch.shared_stride
        remote = rows != lanes // batch.shape[1]
        if (early := remote & ~self.met_cluster.ravel()[lanes]).any():
            message = "touches the shared memory of a block that may not have started; pass a cluster barrier first"
            self._fail(
                "race", site, lanes[early.argmax()], int(granules[early.argmax()]) * self.shadow.granule, message
            )
        if self.visits is None:
            self.visits = np.zeros((2, batch.shape[0], self.clocks.width), np.int64)
        place = rows[remote], lanes[remote] % self.cluster_threads // batch.wave
        self.visits[0][place], self.visits[1][place] = stamps[remote], granules[remote] * self.shadow.granule

    def finish(self) -> None:
        for transfer in (transfer for queue in self.transfers.values() for transfer in queue):
            if not transfer.writes and self.batch.target.vendor == "nvidia":
                message = "may still be reading shared memory when its block exits"
                self._fail("missing wait", transfer.site, transfer.lanes[0], int(transfer.offsets[0]), message)
        if self.visits is None:
            return
        stamps, offsets = self.visits
        known = self.clocks.knows.reshape(self.batch.shape[0], -1, self.clocks.width).max(axis=1)
        for row, wave in np.argwhere(stamps >> _TIME > known)[:1]:
            stamp = int(stamps[row, wave])
            lane = row // self.batch.cluster_size * self.cluster_threads + (stamp & _THREAD_MASK)
            block, _ = self.batch.place(row * self.batch.shape[1])
            message = f"touches the shared memory of block {block}, which may have exited; end with a cluster barrier"
            self._fail("race", stamp >> _SITE & _SITE_MASK, lane, int(offsets[row, wave]), message)
