"""What a dependent launch may touch before its wait. The simulator runs one kernel at a time, and so only keeps books.

It remembers the arrays that the latest kernels wrote, for as long as a GPU could still be writing them.
"""

from __future__ import annotations

import threading
import zlib
from typing import NamedTuple

from flydsl.backend.simulator.memory import HostMemory, Range

_SAMPLE_BYTES = 4096


class _Written(NamedTuple):
    address: int
    nbytes: int
    sample: int  # a checksum, which tells the array from a later one in the same memory
    kernel: str


_thread = threading.local()


class Overlap:
    """One launch's view of the kernels before it. An ordinary launch waits for them all."""

    def __init__(self, memory: HostMemory, is_dependent: bool) -> None:
        self._memory, self.is_dependent = memory, is_dependent
        self._unfinished: list[_Written] = getattr(_thread, "unfinished", []) if is_dependent else []
        self._writers = {span: self._writer(span) for span in memory.ranges} if self._unfinished else {}
        self._written: set[Range] = set()
        self.releases_early = False  # whether a block lets the next kernel start before its own wait

    def _sample(self, span: Range, address: int, nbytes: int) -> int:
        return zlib.crc32(self._memory.bytes_of(span)[address - span.address :][: min(nbytes, _SAMPLE_BYTES)])

    def _writer(self, span: Range) -> str | None:
        for address, nbytes, sample, kernel in reversed(self._unfinished):
            if 0 <= address - span.address <= span.nbytes - nbytes and self._sample(span, address, nbytes) == sample:
                return kernel
        return None

    def access(self, span: Range, writes: bool, has_waited: bool) -> str | None:
        """Notes an access, and says what is wrong with it."""
        if writes:
            self._written.add(span)
        if has_waited or not self.is_dependent:
            return None
        if writes:
            return f"to {span.name} comes before wait_for_dependencies, while an earlier kernel may still use it"
        writer = self._writers.get(span)
        return writer and f"from {span.name} comes before wait_for_dependencies, while {writer} may still write it"

    def end(self, kernel: str) -> None:
        own = [_Written(*span[:2], self._sample(span, *span[:2]), kernel) for span in self._written]
        addresses = {written.address for written in own}
        earlier = [each for each in self._unfinished if self.releases_early and each.address not in addresses]
        _thread.unfinished = earlier + own
