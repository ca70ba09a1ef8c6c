"""GPU memory for the results and workspaces of calls on DLPack arrays, which run on the default stream.

A driver's plain `free` waits for the whole GPU, and ROCm 7.2's stream-ordered allocator loses data on Radeon. So blocks
are kept, and given to later calls, which the default stream orders after the earlier ones.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from flydsl.backend.devices.device import Gpu
from flydsl.errors import DeviceError

IDLE_SHARE = 1 / 8  # of the GPU's memory; blocks beyond it go back to the driver
MOST_IDLE = 256
SMALLEST = 512


@dataclass(eq=False)
class Allocation:
    address: int
    size: int
    readers: set[int] = field(default_factory=set)  # other streams, which may still be using it


def _size_class(size: int) -> int:
    """Eight for each power of two, so that nearby sizes share blocks."""
    step = max(SMALLEST, 1 << max(size.bit_length() - 4, 0))
    return max(size + -size % step, step)


class Pool:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, threading.RLock()
        self._idle: deque[Allocation] = deque()  # the oldest first
        self._returned: deque[Allocation] = deque()  # the garbage collector appends, perhaps in the midst of `take`
        self._is_busy = False

    def take(self, size: int) -> Allocation:
        size = _size_class(size)
        with self._held():
            found = next((each for each in reversed(self._idle) if each.size == size and not each.readers), None)
            if found is not None:
                self._idle.remove(found)
                return found
            try:
                return Allocation(self._gpu.allocate(size), size)
            except DeviceError:
                if not self._idle:
                    raise
            self._trim(0)
            return Allocation(self._gpu.allocate(size), size)

    def give_back(self, allocation: Allocation) -> None:
        self._returned.append(allocation)
        with self._lock:
            if not self._is_busy:
                with self._held():
                    self._trim(int(IDLE_SHARE * self._gpu.memory_bytes))

    def share(self, allocation: Allocation, stream: int) -> None:
        """Notes that `stream` will use it.

        A stream may be destroyed before the block comes back. So the default stream waits for a reader only at a moment
        like this one, when the reader is known to exist.
        """
        with self._held():
            if waiting := [each for each in self._idle if stream in each.readers]:
                self._gpu.order(0, after=stream)
                for each in waiting:
                    each.readers.remove(stream)
            allocation.readers.add(stream)

    def release_idle(self) -> None:
        with self._held():
            self._trim(0)

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        with self._lock:
            self._is_busy = True
            try:
                while self._returned:
                    self._idle.append(self._returned.popleft())
                yield
            finally:
                self._is_busy = False

    def _trim(self, limit: int) -> None:
        excess = sum(each.size for each in self._idle) - limit
        while self._idle and (excess > 0 or len(self._idle) > MOST_IDLE):
            oldest = self._idle.popleft()
            excess -= oldest.size
            with contextlib.suppress(DeviceError):  # after a fault every call fails, and that fault has been raised
                self._gpu.free(oldest.address)


_pools: dict[Gpu, Pool] = {}


def pool_of(gpu: Gpu) -> Pool:
    return _pools.get(gpu) or _pools.setdefault(gpu, Pool(gpu))
