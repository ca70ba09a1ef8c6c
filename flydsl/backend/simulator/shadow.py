"""The sanitizer's records about the bytes of shared and private memory."""

from __future__ import annotations

import numpy as np

from flydsl.backend.simulator.values import Cause, origin_of
from flydsl.isa.meaning import Array


class Shadow:
    """Tables with an entry for each granule. Granules start wide and are split when a narrower access comes."""

    def __init__(self, nbytes: int, cause: Cause) -> None:
        self.nbytes, self.granule = nbytes, 16
        self.unwritten = origin_of(cause)
        self.tables: dict[str, Array] = {"origin": np.full(nbytes // self.granule, self.unwritten)}

    def table(self, name: str) -> Array:
        if name not in self.tables:
            self.tables[name] = np.zeros(self.nbytes // self.granule, np.int64)
        return self.tables[name]

    def refine(self, offsets: Array, size: int) -> None:
        bits = int(np.bitwise_or.reduce(offsets)) | size | self.granule
        if (granule := bits & -bits) < self.granule:
            self.tables = {name: table.repeat(self.granule // granule) for name, table in self.tables.items()}
            self.granule = granule

    def cover(self, offsets: Array, size: int) -> Array:
        """The granules of each access: a column for each offset."""
        self.refine(offsets, size)
        first = offsets >> (self.granule.bit_length() - 1)
        return first + np.arange(size // self.granule)[:, None]

    def read_origins(self, granules: Array, site: int) -> Array:
        """None if all are defined. What was never written is blamed on the load at `site`."""
        origins = self.tables["origin"][granules]
        return np.where(origins == self.unwritten, origins | site, origins) if origins.any() else None
