"""Turns the addresses of one access into offsets in arrays of bytes, or into a fault."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from flydsl.backend.simulator.batch import Batch
from flydsl.backend.simulator.memory import RANK_SHIFT, WINDOW_BITS, WINDOWS, Piece, Range, used
from flydsl.backend.simulator.program import Allocation, Step
from flydsl.errors import FaultKind
from flydsl.isa.meaning import CLUSTER, CONSTANT, GENERIC, GLOBAL, PRIVATE, SHARED, Array


def both(active: Array, condition: Array) -> Array:
    return np.atleast_2d(condition) if active is None else active & condition


@dataclass(slots=True)
class Access:
    batch: Batch
    step: Step
    verb: str  # "load", "store" or "atomic update"
    size: int
    align: int

    def resolve(self, space: int, address: Array, active: Array) -> list[Piece]:
        """`active` is None for every lane, and otherwise holds at least one."""
        if space in (GLOBAL, CONSTANT):
            return self._host(address, active)
        if space in (SHARED, CLUSTER):
            return [self._shared(address, active, remote=space == CLUSTER)]
        if space == PRIVATE:
            self._check_local(PRIVATE, address, active, self.batch.launch.program.private_bytes)
            offset = self.batch.lane_numbers * self.batch.private_stride + address
            return [Piece(PRIVATE, self.batch.private, offset, active)]
        if space != GENERIC:
            raise NotImplementedError(f"a {self.verb} in address space {space}")
        return self._generic(address, active)

    def _fail(self, kind: FaultKind, where: Array, address: Array, problem: str) -> NoReturn:
        lane = self.batch.first(where)
        message = f"a {self.size}-byte {self.verb} {problem}"
        self.batch.fail(kind, self.step.site, lane, message, self.batch.at(address, lane) % 2**64)

    def _check_alignment(self, present: Array, address: Array, active: Array) -> None:
        if self.align > 1 and np.bitwise_or.reduce(present, axis=None) & (self.align - 1):
            wrong = both(active, address & (self.align - 1) != 0)
            self._fail("misaligned access", wrong, address, f"needs an address that is a multiple of {self.align}")

    def _generic(self, address: Array, active: Array) -> list[Piece]:
        # Rounding to the nearest window lets an address just below one be reported as that memory's.
        window = (address + (1 << WINDOW_BITS - 1)) >> WINDOW_BITS << WINDOW_BITS
        spaces = {WINDOWS[CLUSTER]: CLUSTER, WINDOWS[PRIVATE]: PRIVATE}
        bases = np.unique(used(window, active)).tolist()
        pieces = []
        for base in bases:
            part = active if len(bases) == 1 else both(active, window == base)
            pieces += self.resolve(spaces[base], address - base, part) if base in spaces else self._host(address, part)
        return pieces

    def _host(self, address: Array, active: Array) -> list[Piece]:
        launch = self.batch.launch
        memory, writes = launch.memory, self.verb != "load"
        parameters = [root for root in self.step.roots if isinstance(root, int)]
        spans = memory.around(int(launch.arguments[parameters[0]])) if len(parameters) == 1 else memory.ranges
        allowed = [span for span in spans if span.writable or not writes]
        present = used(address, active)
        low, high = int(present.min()), int(present.max())
        for span in allowed:
            if span.address <= low and high + self.size <= span.address + span.nbytes:
                self._check_alignment(present, address, active)
                return [self._global(span, address, active)]

        pieces, left = [], both(active, np.True_)
        for span in allowed:
            inside = left & (address >= span.address) & (address <= span.address + span.nbytes - self.size)
            if inside.any():
                pieces.append(self._global(span, address, inside))
                left = left & ~inside
        if left.any():
            self._stray(left, address, spans)
        self._check_alignment(present, address, active)
        return pieces

    def _global(self, span: Range, address: Array, active: Array) -> Piece:
        launch = self.batch.launch
        early = both(active, self.batch.early) if launch.overlap.is_dependent else None
        if problem := launch.overlap.access(span, self.verb != "load", has_waited=early is None or not early.any()):
            self._fail("missing wait", early, address, problem)
        return Piece(GLOBAL, launch.memory.bytes_of(span), address - span.address, active)

    def _stray(self, where: Array, address: Array, spans: list[Range]) -> NoReturn:
        culprit = self.batch.at(address, self.batch.first(where))
        if not spans:
            self._fail("out of bounds", where, address, "is outside the launch's memory")
        span = min(
            spans, key=lambda span: max(span.address - culprit, culprit + self.size - span.address - span.nbytes)
        )
        offset = culprit - span.address
        if 0 <= offset <= span.nbytes - self.size:
            self._fail("read-only memory", where, address, f"at byte {offset} of {span.name}, which is read-only")
        self._fail("out of bounds", where, address, f"at byte {offset} of {span.name}, which has {span.nbytes} bytes")

    def _check_local(self, space: int, address: Array, active: Array, limit: int) -> None:
        start, end = 0, limit
        allocations = [root for root in self.step.roots if isinstance(root, Allocation) and root.space == space]
        if len(allocations) == 1:
            start, end = allocations[0].start, limit if allocations[0].end is None else allocations[0].end
        present = used(address, active)
        if present.min() < start or present.max() > end - self.size:
            wrong = both(active, (address < start) | (address > end - self.size))
            offset = self.batch.at(address, self.batch.first(wrong)) - start
            what = "a register tensor" if space == PRIVATE else "shared memory"
            self._fail("out of bounds", wrong, address, f"at byte {offset} of {what}, which has {end - start} bytes")
        self._check_alignment(present, address, active)

    def _shared(self, address: Array, active: Array, remote: bool) -> Piece:
        batch, row = self.batch, self.batch.row
        if remote:
            field = (address + (1 << RANK_SHIFT - 1)) >> RANK_SHIFT
            address = address - (field << RANK_SHIFT)
            if (wrong := both(active, (field < 0) | (field > batch.cluster_size))).any():
                rank = batch.at(field, batch.first(wrong)) - 1
                self._fail("out of bounds", wrong, address, f"in block {rank} of a cluster of {batch.cluster_size}")
            row = np.where(field == 0, row, row - batch.rank + field - 1)
        self._check_local(SHARED, address, active, batch.launch.shared_bytes)
        return Piece(SHARED, batch.shared, row * batch.shared_stride + address, active)
