"""Gives each temporary of a program a place in memory that no other buffer needs while it lives."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Sequence

from flydsl.runtime.arrays import memory

LARGE_BYTES = 1 << 20
MOST_LARGE = 512  # temporaries that are placed by size, which takes quadratic time

Life = tuple[int, int, int]  # the first step, the last step, and the bytes
Place = tuple[int | None, int]  # the number of an output, or None for the workspace; and the offset in it


def place_temporaries(lives: Sequence[Life], outputs: Sequence[tuple[int, int]]) -> tuple[list[Place], int]:
    """The places, and the bytes of the workspace. `lives` come in the order of their first steps.

    `outputs` have a first step and bytes. Until that step, an output's memory can hold temporaries.
    """
    offsets, total = pack(lives)
    in_order: list[Place] = [(None, offset) for offset in offsets]
    least = max(LARGE_BYTES, max((size for *_, size in lives), default=0) // 64)
    large = heapq.nlargest(MOST_LARGE, (k for k, life in enumerate(lives) if life[2] >= least), lambda k: lives[k][2])
    if not large:
        return in_order, total
    places = _largest_first({k: lives[k] for k in large}, outputs)
    top = max((offset + _rounded(lives[k][2]) for k, (host, offset) in places.items() if host is None), default=0)
    small = [k for k in range(len(lives)) if k not in places]
    offsets, more = pack([lives[k] for k in small])
    places |= {k: (None, top + offset) for k, offset in zip(small, offsets, strict=True)}
    return ([places[k] for k in range(len(lives))], top + more) if top + more < total else (in_order, total)


def _rounded(size: int) -> int:
    return size + -size % memory.ALIGNMENT


def _largest_first(lives: dict[int, Life], outputs: Sequence[tuple[int, int]]) -> dict[int, Place]:
    """Each takes the lowest place in an output that has room, and else in the workspace."""
    places: dict[int, Place] = {}
    taken: dict[int | None, list[tuple[int, int, int, int]]] = {}  # start, end, first step and last step, by start

    def lowest(host: int | None, first: int, last: int, size: int) -> int:
        offset = 0
        for start, end, since, until in taken.get(host, ()):
            if since <= last and first <= until:
                if offset + size <= start:
                    break
                offset = max(offset, end)
        return offset

    hosts = [(host, step, room) for host, (step, room) in enumerate(outputs) if room >= LARGE_BYTES]
    for k, (first, last, size) in lives.items():
        options = ((host, lowest(host, *lives[k]), room) for host, step, room in hosts if last < step and size <= room)
        fitting = ((host, offset) for host, offset, room in options if offset + size <= room)
        host, offset = places[k] = next(fitting, None) or (None, lowest(None, *lives[k]))
        bisect.insort(taken.setdefault(host, []), (offset, offset + _rounded(size), first, last))
    return places


def pack(lives: Sequence[Life]) -> tuple[list[int], int]:
    """Offsets for lives that come in the order of their first steps, and the bytes that they need in all.

    Each takes the lowest gap among those that are still alive.
    """
    offsets, total = [], 0
    gaps = [(0, 1 << 128)]  # start and end, in rising order
    alive: list[tuple[int, int, int]] = []  # a heap of last step, start, end
    for first, last, size in lives:
        while alive and alive[0][0] < first:
            _, start, end = heapq.heappop(alive)
            low = high = bisect.bisect(gaps, (start, end))
            if low and gaps[low - 1][1] == start:
                start = gaps[low := low - 1][0]
            if gaps[high][0] == end:
                end, high = gaps[high][1], high + 1
            gaps[low:high] = [(start, end)]
        offset, room = 0, _rounded(size)
        if size:
            index, (offset, end) = next(gap for gap in enumerate(gaps) if gap[1][1] - gap[1][0] >= room)
            gaps[index : index + 1] = [(offset + room, end)] * (offset + room < end)
            heapq.heappush(alive, (last, offset, offset + room))
        offsets.append(offset)
        total = max(total, offset + size)
    return offsets, total
