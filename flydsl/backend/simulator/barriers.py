"""The state of a batch's barriers and mbarriers. With clocks, they also pass on the order of accesses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from flydsl.backend.simulator.batch import Batch
from flydsl.backend.simulator.clocks import Clocks, merge_into
from flydsl.backend.simulator.program import Step
from flydsl.isa.meaning import Array


class Barrier:
    """One barrier in every block, or in every cluster."""

    def __init__(self, batch: Batch, clocks: Clocks | None, cluster: bool) -> None:
        self.batch, self.clocks, self.cluster = batch, clocks, cluster
        self.groups = batch.shape[0] // (batch.cluster_size if cluster else 1)
        self.arrived = np.zeros(batch.shape, bool)  # since it last opened
        self.entitled = np.zeros(batch.shape, bool)  # arrived, and not yet passed
        self.threads: int | None = None
        self.site = 0
        # Waves that have met at different barrier instructions are staggered, as in a ping-pong schedule.
        self.instruction = np.zeros(self.groups, np.int64)  # that of the latest arrival
        self.staggered = np.zeros(self.groups, bool)
        if clocks:
            self.gathered = np.zeros((self.groups, clocks.width), np.int32)
            self.released = self.gathered.copy()
            self.waves_in_group = len(clocks.knows) // self.groups

    def arrive(self, mask: Array, threads: int | None, ordered: bool, step: Step) -> None:
        site = step.site
        if self.clocks and (again := self.arrived & mask).any():
            message = "this thread arrives at a barrier again before it has opened"
            self.batch.fail("divergent barrier", site, self.batch.first(again), message)
        if not self.clocks and not self.cluster:
            mask = self.batch.whole_waves(mask)  # as the hardware counts
        if self.clocks and self.batch.target.vendor == "amd":
            coming = np.broadcast_to(mask, self.batch.shape).reshape(self.groups, -1).any(axis=1)
            waiting = self.arrived.reshape(self.groups, -1).any(axis=1)
            self.staggered |= coming & waiting & (self.instruction != id(step))
            self.instruction[coming] = id(step)
        self.arrived |= mask
        self.entitled |= mask
        self.threads, self.site = threads, site
        if self.clocks and ordered:
            waves = self.clocks.waves(mask)
            merge_into(self.gathered, waves // self.waves_in_group, self.clocks.release(waves))
        self.try_to_open()

    def try_to_open(self) -> None:
        batch = self.batch
        arrived: Array = self.arrived.reshape(self.groups, -1)
        if self.threads is None:
            opens = (arrived | batch.exited.reshape(self.groups, -1)).all(axis=1) & arrived.any(axis=1)
        else:
            opens = arrived.reshape(self.groups, -1, batch.wave).any(axis=2).sum(axis=1) * batch.wave >= self.threads
        if self.clocks:
            whole_block = self.threads is None and not self.cluster
            # AMD's barrier stops counting a wave that has ended, so the leading waves of a stagger may end first.
            if whole_block and (missing := (opens & ~self.staggered)[:, None] & batch.exists & ~arrived).any():
                message = "other threads of the block wait at this barrier, but this one exits without reaching it"
                batch.fail("divergent barrier", self.site, batch.first(missing), message)
            self.released[opens] = self.gathered[opens]
        arrived[opens] = False

    def passed(self, mask: Array) -> Array:
        if self.arrived.any():
            self.try_to_open()  # a thread that has exited no longer counts
        through = mask & self.entitled & ~self.arrived
        self.entitled &= ~through
        if self.clocks and through.any():
            waves = self.clocks.waves(through)
            self.clocks.acquire(waves, self.released[waves // self.waves_in_group])
        return through


@dataclass
class _Phase:
    expected: int
    pending: int
    nbytes: int = 0
    parity: int = 0
    gathered: Array = 0
    released: Array = 0
    # What to call when a thread has waited for a copy: those of this phase, and those of phases that are over.
    incoming: list[Callable[[], None]] = field(default_factory=list)
    landed: list[Callable[[], None]] = field(default_factory=list)


class MBarriers:
    """Keyed by offset in the batch's shared memory. Each method takes one entry for each active lane."""

    def __init__(self, batch: Batch, clocks: Clocks | None) -> None:
        self.batch, self.clocks = batch, clocks
        self.phases: dict[int, _Phase] = {}

    def initialize(self, offsets: Array, counts: Array) -> None:
        for offset, count in zip(offsets.tolist(), counts.tolist(), strict=True):
            self.phases[offset] = _Phase(count, count)

    def _find(self, offset: int, lane: int, site: int) -> _Phase:
        if offset not in self.phases:
            address = offset % self.batch.shared_stride
            self.batch.fail("undefined value", site, lane, "this mbarrier was never initialised", address)
        return self.phases[offset]

    def update(self, lanes: Array, offsets: Array, arrivals: int, nbytes: Array, site: int) -> None:
        clocks = self.clocks.release(lanes // self.batch.wave) if self.clocks else None
        for offset in np.unique(offsets).tolist():
            chosen = np.flatnonzero(offsets == offset)
            phase = self._find(offset, lanes[chosen[0]], site)
            phase.nbytes += int(nbytes[chosen].sum())
            phase.pending -= arrivals * len(chosen)
            if clocks is not None:
                phase.gathered = np.maximum(phase.gathered, clocks[chosen].max(axis=0))
            if phase.pending < 0:
                message = f"more threads arrive at this mbarrier than the {phase.expected} it was initialised with"
                self.batch.fail(
                    "divergent barrier", site, lanes[chosen[-1]], message, offset % self.batch.shared_stride
                )
            if phase.pending == 0 and phase.nbytes == 0:
                phase.pending, phase.parity, phase.released = phase.expected, phase.parity ^ 1, phase.gathered
                phase.landed, phase.incoming = phase.landed + phase.incoming, []

    def complete(self, lane: int, offset: int, nbytes: int, site: int, land: Callable[[], None] | None) -> None:
        """Counts the bytes of a copy that `lane` issued."""
        if land:
            self._find(offset, lane, site).incoming.append(land)
        self.update(np.array([lane]), np.array([offset]), 0, np.array([-nbytes]), site)

    def test(self, lanes: Array, offsets: Array, parities: Array, site: int) -> Array:
        places, firsts, which = np.unique(offsets, return_index=True, return_inverse=True)
        phases = [self._find(offset, lanes[first], site) for offset, first in zip(places.tolist(), firsts, strict=True)]
        over = np.array([phase.parity for phase in phases])[which] != parities & 1
        if self.clocks and over.any():
            for number in np.unique(which[over]):
                while phases[number].landed:
                    phases[number].landed.pop()()
            released = np.array([np.broadcast_to(phase.released, self.clocks.width) for phase in phases])
            waves, chosen = np.unique(lanes[over] // self.batch.wave, return_index=True)
            self.clocks.acquire(waves, released[which[over][chosen]])
        return over
