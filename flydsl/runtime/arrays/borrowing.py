"""What a call owes the GPU arrays that it borrows by DLPack: their streams' order, and their memory's life."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from flydsl import dtypes
from flydsl.backend.devices.device import Gpu, is_default
from flydsl.errors import DeviceError
from flydsl.runtime.arrays import dlpack, memory

POLL_SECONDS = 0.002


@contextlib.contextmanager
def borrowed(gpu: Gpu | None, streams: Iterable[int], owners: Sequence[Any], written: Sequence[Any]) -> Iterator[None]:
    """Surrounds launches on `streams`. `owners` are those of the arrays, and `written` the arrays that change."""
    loans = [owner for owner in owners if isinstance(owner, dlpack.Imported)]
    if gpu is None or not loans:
        yield
        return
    # A captured graph runs later, when its arrays are as their user has kept them.
    live = [stream for stream in set(streams) if is_default(stream) or not gpu.is_capturing(stream)]
    held = {}
    for stream in live:
        if is_default(stream):  # they were read for this one, whose order also keeps the pool's blocks safe
            held[stream] = [loan for loan in loans if not isinstance(loan.producer, memory.DeviceArray)]
        else:
            held[stream] = [*loans, *(dlpack.read(loan.producer, loan.name, stream) for loan in loans)]
    try:
        yield
    finally:
        for stream in filter(held.get, live):
            _keeper.keep(gpu, stream, held[stream])
    changed = {memory.importer(loan.producer) for loan in loans if any(loan.producer is x for x in written)}
    for stream in live:
        for importer in changed:
            if importer is None:
                gpu.order(0, after=stream)
            else:  # a library names its current stream only when it imports an array, and that stream then waits
                importer(memory.DeviceArray(_one_byte(gpu), dtypes.uint8, (1,), (1,), written_on=stream))


@functools.cache
def _one_byte(gpu: Gpu) -> memory.Block:
    return memory.Block(gpu, 1)


class _Keeper:
    """Holds arrays until a stream has passed an event. A thread lets them go, since no later call may come."""

    def __init__(self) -> None:
        self._arrivals: deque[tuple[Gpu, int, Any, object]] = deque()
        self._has_work, self._starting = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_stopping = False

    def keep(self, gpu: Gpu, stream: int, loans: object) -> None:
        self._arrivals.append((gpu, stream, gpu.mark(stream), loans))
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, name="flydsl-dlpack", daemon=True)
                self._thread.start()
                atexit.register(self._stop, self._thread)
        self._has_work.set()

    def _stop(self, thread: threading.Thread) -> None:
        """So that the thread is not inside the driver when the interpreter ends."""
        self._is_stopping = True
        self._has_work.set()
        thread.join()

    def _watch(self) -> None:
        queues: dict[tuple[Gpu, int], deque[tuple[Any, object]]] = {}
        while not self._is_stopping:
            if not queues:
                self._has_work.wait()
            self._has_work.clear()
            time.sleep(POLL_SECONDS)
            queues = self._still_in_use(queues)

    def _still_in_use(self, queues: dict[tuple[Gpu, int], Any]) -> dict[tuple[Gpu, int], Any]:
        while self._arrivals:
            gpu, stream, event, loans = self._arrivals.popleft()
            queues.setdefault((gpu, stream), deque()).append((event, loans))
        for (gpu, _), queue in queues.items():
            try:
                with gpu.outside_capture():
                    while queue and gpu.retire(queue[0][0]):
                        queue.popleft()
            except DeviceError:  # after a fault nothing runs any more, and the user's next call reports it
                queue.clear()
        return {key: queue for key, queue in queues.items() if queue}


_keeper = _Keeper()
