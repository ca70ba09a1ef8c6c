"""Timing by graph replay. CUDA and HIP name these calls alike, but for their prefix."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from flydsl.errors import DeviceError

Work = Callable[[int], object]  # queues something on the stream that it is given


def time_replays(
    call: Callable[..., Any], relaxed: Any, works: Sequence[Work], before: Work, rounds: int
) -> list[list[float]]:
    """`call(name, *arguments)` reaches the driver, and `relaxed` is its most lenient capture mode."""
    with contextlib.ExitStack() as cleanup:

        def owned(handle: Any, destroy: str) -> Any:
            cleanup.callback(_quietly, call, destroy, handle)
            return handle

        def captured(work: Work) -> Any:
            call("StreamBeginCapture", stream, relaxed)
            try:
                work(int(stream))
            except BaseException:
                with contextlib.suppress(DeviceError):
                    owned(call("StreamEndCapture", stream), "GraphDestroy")
                raise
            graph = owned(call("StreamEndCapture", stream), "GraphDestroy")
            return owned(call("GraphInstantiateWithFlags", graph, 0), "GraphExecDestroy")

        def event() -> Any:
            return owned(call("EventCreateWithFlags", 0), "EventDestroy")

        stream = owned(call("StreamCreateWithFlags", 1), "StreamDestroy")  # it does not wait for the default stream
        preparation, graphs = captured(before), [captured(work) for work in works]
        events = [[(event(), event()) for _ in range(rounds)] for _ in works]
        # The first replays upload the graphs. From then on the host runs ahead, so that no sample waits for it.
        for graph in (*graphs, *[preparation] * 4):
            call("GraphLaunch", graph, stream)
        for turn in range(rounds):
            for graph, pairs in zip(graphs, events, strict=True):
                call("GraphLaunch", preparation, stream)
                call("EventRecord", pairs[turn][0], stream)
                call("GraphLaunch", graph, stream)
                call("EventRecord", pairs[turn][1], stream)
        call("StreamSynchronize", stream)
        return [[call("EventElapsedTime", *pair) for pair in pairs] for pairs in events]


def _quietly(call: Callable[..., Any], name: str, handle: Any) -> None:
    with contextlib.suppress(DeviceError):  # after a fault every call fails, and that fault is being raised
        call(name, handle)
