"""Counts, for each source line, how well its accesses suit the banks of shared memory and the sectors of global."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from flydsl.errors import Location
from flydsl.isa.meaning import Array
from flydsl.targets import Target

_BANK_BYTES = 4
_SECTOR_BYTES = {"nvidia": 32, "amd": 64}
_ADDRESS_BITS = 48
# These chips serve a 16-byte read in fours of lanes that are not neighbours: the pass of each four among 32 lanes.
_WIDE_READ_PASSES = {
    "gfx90a": (0, 1, 2, 3, 1, 0, 3, 2),
    "gfx942": (0, 1, 2, 3, 1, 0, 3, 2),
    "gfx950": (0, 1, 1, 0, 1, 0, 0, 1),
    "gfx1100": (0, 1, 2, 3, 1, 0, 3, 2),
}


@dataclass
class LineCounts:
    """A request is one wave executing one load or store."""

    shared_requests: int = 0
    bank_conflicts: int = 0  # passes through shared memory beyond those that the requests' widths need
    global_requests: int = 0
    uncoalesced: int = 0  # requests that touch more sectors than their bytes would if they were contiguous
    sectors: int = 0


def _distinct(groups: Array, units: Array) -> Array:
    """The distinct (group, unit) pairs, packed."""
    keys = np.sort(groups << _ADDRESS_BITS | units, axis=None)
    return keys[np.concatenate([[True], keys[1:] != keys[:-1]])]


def _passes(target: Target, lanes: Array, words: int, is_read: bool) -> Array:
    """A label for each lane, equal for those that are served together: as many as could fill the banks."""
    if is_read and words == 4 and (fours := _WIDE_READ_PASSES.get(target.isa)):
        return lanes // 32 * len(fours) + np.take(fours, lanes % 32 // 4)
    return lanes // min(target.wave, max(1, target.banks >> (words - 1).bit_length()))


class Counters:
    def __init__(self) -> None:
        self.lines: dict[Location | None, LineCounts] = defaultdict(LineCounts)

    def count_shared(
        self, line: Location | None, target: Target, lanes: Array, offsets: Array, size: int, is_read: bool = False
    ) -> None:
        """One pass serves one word from each bank."""
        words = -(-size // _BANK_BYTES)
        passes = np.unique(_passes(target, lanes, words, is_read), return_inverse=True)[1]
        keys = _distinct(passes, offsets // _BANK_BYTES + np.arange(words)[:, None])
        slots = (keys >> _ADDRESS_BITS) * target.banks + keys % target.banks
        depth = np.bincount(slots, minlength=(passes.max() + 1) * target.banks).reshape(-1, target.banks).max(axis=1)
        counts = self.lines[line]
        counts.shared_requests += len(np.unique(lanes // target.wave))
        counts.bank_conflicts += int((depth - 1).sum())

    def count_global(self, line: Location | None, target: Target, lanes: Array, addresses: Array, size: int) -> None:
        sector = _SECTOR_BYTES[target.vendor]
        waves = np.unique(lanes // target.wave, return_inverse=True)[1]
        ends = np.stack([addresses, addresses + size - 1]) // sector
        touched = np.bincount(_distinct(waves, ends) >> _ADDRESS_BITS)
        nbytes = np.bincount(_distinct(waves, addresses) >> _ADDRESS_BITS) * size
        counts = self.lines[line]
        counts.global_requests += len(touched)
        counts.sectors += int(touched.sum())
        # A contiguous run that starts in the middle of a sector touches one more.
        counts.uncoalesced += int((touched > (nbytes - size + sector - 1) // sector + 1).sum())
