"""Follows undefined values through memory, and shows every shared access to the race detector."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import numpy as np

from flydsl.backend.simulator.batch import Batch
from flydsl.backend.simulator.clocks import Clocks, merge_into
from flydsl.backend.simulator.memory import Piece, flatten
from flydsl.backend.simulator.races import RaceDetector
from flydsl.backend.simulator.shadow import Shadow
from flydsl.backend.simulator.values import SITE_BITS, Cause, collapse, regroup
from flydsl.errors import FaultKind
from flydsl.isa.meaning import GLOBAL, PRIVATE, SHARED, Array

_CAUSES = {
    Cause.PENDING: "the result of the asynchronous instruction at {}, which has not been waited for,",
    Cause.ABSENT_LANE: "a value that the shuffle at {} took from a lane that was switched off",
    Cause.REGISTER: "an unwritten register (from {})",
    Cause.SHARED: "unwritten shared memory (read at {})",
}


class Sanitizer:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.clocks = batch, Clocks(batch)
        self.shadows = {
            SHARED: Shadow(len(batch.shared), Cause.SHARED),
            PRIVATE: Shadow(len(batch.private), Cause.REGISTER),
        }
        self.races = RaceDetector(batch, self.clocks, self.shadows[SHARED])
        self._fences = np.zeros((batch.shape[0] // batch.cluster_size, self.clocks.width), np.int32)
        self._stored: tuple[Array, Array] = None, None
        self._missed: Array = None  # for each lane, one more than the site of a shuffle that went on without it
        self.begin_step(None, None)

    def begin_step(self, control: Array, data: Array) -> None:
        """Takes the origins of the operands that steer an instruction, and of those that it stores or passes on."""
        self.control, self.data = control, data
        self.accessed: Array = None  # the lanes in which it has touched memory
        self._loaded: list[Array] = []

    def end_step(self, mask: Array, site: int, name: str) -> Array:
        """The origins of the results; None if they are defined."""
        if self.accessed is None:
            self.require_defined(self.control, mask, site, f"an operand of {name}")
            return self.data
        found = self._loaded if len(self._loaded) == 1 else [collapse(origin) for origin in self._loaded]
        if self.data is not None:
            kept = np.where(self.accessed, 0, self.data)
            found = [*found, collapse(kept) if found else kept]
        return functools.reduce(np.maximum, found) if found else None

    def require_defined(self, origin: Array, active: Array, site: int, use: str, address: Array = None) -> None:
        if origin is None:
            return
        origin = collapse(origin)
        wrong = origin != 0 if active is None else active & (origin != 0)
        if wrong.any():
            lane = self.batch.first(wrong)
            cause, source = divmod(self.batch.at(origin, lane), 1 << SITE_BITS)
            message = f"{_CAUSES[Cause(cause)].format(self.batch.line(source))} reaches {use}"
            kind: FaultKind = "missing wait" if cause == Cause.PENDING else "undefined value"
            self.batch.fail(kind, site, lane, message, None if address is None else self.batch.at(address, lane))

    def begin_access(self, active: Array, site: int, verb: str) -> None:
        self.require_defined(self.control, active, site, f"the address of a {verb}")
        self.accessed = active if self.accessed is None else self.accessed | active

    def _lanes_and_offsets(self, piece: Piece) -> tuple[Array, Array]:
        shape = self.batch.shape
        return flatten(self.batch.lane_numbers, piece.active, shape), flatten(piece.offset, piece.active, shape)

    def _note_loaded(self, shadow: Shadow, lanes: Array, granules: Array, site: int) -> Array:
        found = shadow.read_origins(granules, site)
        if found is not None:
            origin = np.zeros((len(granules), *self.batch.shape), np.int32)
            origin.reshape(len(granules), -1)[:, lanes] = found
            self._loaded.append(origin)
        return found

    def load(self, piece: Piece, size: int, site: int, atomic: bool, queue: Hashable) -> None:
        shadow, (lanes, offsets) = self.shadows[piece.space], self._lanes_and_offsets(piece)
        granules = shadow.cover(offsets, size)
        if piece.space == SHARED:
            self.races.read(lanes, granules, site, atomic)
            if queue is not None:
                self.races.begin(queue, lanes, offsets, size, site, writes=False)
        self._note_loaded(shadow, lanes, granules, site)

    def _outgoing(self) -> Array:
        """The origins of what is stored: a data operand, or else what the same instruction has loaded."""
        return self._loaded[-1] if self.data is None and self._loaded else self.data

    def _leave_block(self, piece: Piece, site: int) -> None:
        if (origin := self._outgoing()) is not None:
            self.require_defined(origin, piece.active, site, "global memory", piece.offset + piece.bytes.ctypes.data)

    def store(self, piece: Piece, size: int, site: int, atomic: bool, queue: Hashable) -> None:
        if piece.space == GLOBAL:
            return self._leave_block(piece, site)
        shadow, (lanes, offsets) = self.shadows[piece.space], self._lanes_and_offsets(piece)
        origin = self._outgoing()
        if origin is not None and origin.ndim == 3:
            shadow.refine(offsets, max(size // len(origin), 1))
        granules = shadow.cover(offsets, size)
        if origin is not None:
            rows = regroup(origin, len(granules))
            origin = np.stack([flatten(row, piece.active, self.batch.shape) for row in rows])
        if piece.space == SHARED:
            self.races.write(lanes, granules, site, atomic, later=queue is not None)
            if queue is not None:
                self.races.begin(queue, lanes, offsets, size, site, writes=True)
        shadow.tables["origin"][granules] = 0 if origin is None else origin
        self._stored = lanes, granules

    def check_stored(self, kept: Array, wanted: Array, site: int) -> None:
        """Lanes may store to one address at once only if they agree."""
        if kept.tobytes() != wanted.tobytes():
            lanes, granules = self._stored
            self.races.check_collision(lanes, granules, kept != wanted, site)

    def update(self, piece: Piece, size: int, site: int, replaces: bool) -> None:
        if piece.space == GLOBAL:
            return self._leave_block(piece, site)
        shadow, (lanes, offsets) = self.shadows[piece.space], self._lanes_and_offsets(piece)
        granules = shadow.cover(offsets, size)
        if piece.space == SHARED:
            self.races.write(lanes, granules, site, atomic=True)
        found = self._note_loaded(shadow, lanes, granules, site)
        origins = shadow.tables["origin"]
        origins[granules] = 0 if replaces or found is None else found
        if self.data is not None:
            brought = flatten(collapse(self.data), piece.active, self.batch.shape)
            np.maximum.at(origins, granules, np.broadcast_to(brought, granules.shape))

    def fence(self, mask: Array, acquire: bool, release: bool) -> None:
        """All of a cluster's fences and ordered atomics share one clock, which errs towards silence."""
        waves = self.clocks.waves(mask)
        if release:
            merge_into(self._fences, waves // self.clocks.width, self.clocks.release(waves))
        if acquire:
            self.clocks.acquire(waves, self._fences[waves // self.clocks.width])

    def meet_wave(self, mask: Array, site: int) -> None:
        """NVIDIA's shuffles and wave barriers wait for the whole warp, so lanes that skip one must go on to exit."""
        if self.batch.target.vendor != "nvidia":
            return
        self.require_none_missed(mask, site)
        if not mask.all() and (absent := self.batch.whole_waves(mask) & ~mask & ~self.batch.exited).any():
            self._missed = np.where(absent, site + 1, 0 if self._missed is None else self._missed)

    def require_none_missed(self, mask: Array, site: int) -> None:
        if self._missed is not None and (late := mask & (self._missed != 0)).any():
            lane = self.batch.first(late)
            message = (
                "this waits for every running lane of the warp, "
                f"but one skips it and waits at {self.batch.line(site)} instead"
            )
            self.batch.fail("divergent barrier", self.batch.at(self._missed, lane) - 1, lane, message)
