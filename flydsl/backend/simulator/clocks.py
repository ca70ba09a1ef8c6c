"""Which accesses are ordered before which: a vector clock for each wave, over the waves of its cluster."""

from __future__ import annotations

import numpy as np

from flydsl.backend.simulator.batch import Batch
from flydsl.isa.meaning import Array


class Clocks:
    """What wave v did at time t is ordered before wave w's next action if `knows[w, v's place in the cluster] >= t`.

    Time advances at every release. A meeting point (a barrier, say) keeps a clock of the same form.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        waves_in_block = batch.shape[1] // batch.wave
        self.width = waves_in_block * batch.cluster_size
        self.knows = np.zeros((batch.shape[0] * waves_in_block, self.width), np.int32)
        self.now = 1
        self.settled = 0  # everything up to this time is ordered before everything to come

    def waves(self, mask: Array) -> Array:
        return np.flatnonzero(self.batch.by_wave(np.broadcast_to(mask, self.batch.shape)).any(axis=2))

    def release(self, waves: Array) -> Array:
        """The clock that each of these waves hands over."""
        clocks = self.knows[waves]
        clocks[np.arange(len(waves)), waves % self.width] = self.now
        self.now += 1
        return clocks

    def acquire(self, waves: Array, clocks: Array) -> None:
        self.knows[waves] = np.maximum(self.knows[waves], clocks)
        self.settled = int(self.knows.min())

    def synchronize_waves(self, mask: Array) -> None:
        waves = self.waves(mask)
        self.acquire(waves, self.release(waves))


def merge_into(meeting: Array, groups: Array, clocks: Array) -> None:
    """`meeting[g]` takes in every clock whose group is g. `groups` is sorted."""
    present, starts = np.unique(groups, return_index=True)
    meeting[present] = np.maximum(meeting[present], np.maximum.reduceat(clocks, starts))
