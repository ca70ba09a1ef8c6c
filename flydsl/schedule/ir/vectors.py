"""How a thread's vector lies in memory, read off an offset that is written in the variable `ELEMENT`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.index import ZERO, Index, split_constant, variable
from flydsl.sizes import gcd, is_dynamic

ELEMENT = "v"  # the variable that counts along a vector


class Picks(NamedTuple):
    """Element k lies `distances[k]` past `start`, or is masked off. Aligned accesses of `piece` elements cover them."""

    start: Index
    distances: tuple[int | None, ...]
    piece: int

    @property
    def accesses(self) -> int:
        return len({distance // self.piece for distance in self.distances if distance is not None})


def alignment(buffer: Buffer, start: Index) -> int:
    """The elements that the address is a multiple of."""
    return math.gcd((start - buffer.origin).multiple_of, buffer.alignment // buffer.dtype.itemsize)


def at_element(index: Index, k: int) -> Index:
    return index.substitute(lambda v: ZERO + k if v.name == ELEMENT else None)


def is_fixed(guard: Index) -> bool:
    """Whether it depends on the place in the vector alone."""
    return {v.name for v in guard.variables} == {ELEMENT}


def used_elements(guards: Sequence[Index], width: int) -> list[bool]:
    """Those that no fixed guard masks off."""
    fixed = list(filter(is_fixed, guards))
    return [all(at_element(guard, k).least >= 0 for guard in fixed) for k in range(width)]


def run_start(offset: Index, width: int) -> Index | None:
    """Where the vector starts, if its elements follow each other."""
    start = offset - variable(ELEMENT, width)
    return None if any(v.name == ELEMENT for v in start.variables) else start


def picks(buffer: Buffer, offset: Index, used: Sequence[bool], access_bytes: int, *, writes: bool) -> Picks | None:
    """For the `used` elements of a vector that is reversed, strided, repeated or off by a constant, if that pays.

    A load may cover elements that it does not use, as long as they are the buffer's.
    """
    places = [split_constant(at_element(offset, k)) if is_used else None for k, is_used in enumerate(used)]
    starts = {place[0] for place in places if place}
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(buffer.shape, buffer.strides, strict=True))
    if len(starts) != 1 or buffer.origin or is_dynamic(*buffer.strides) or buffer.dtype.bits < 8:
        return None
    (start,), distances = starts, tuple(place and place[1] for place in places)
    distinct = {distance for distance in distances if distance is not None}
    widest = gcd(alignment(buffer, start), access_bytes // buffer.dtype.itemsize)
    options = [Picks(start, distances, 1 << k) for k in range(widest.bit_length())]
    exact = [each for each in options if each.accesses * each.piece == len(distinct)]
    loose = [] if writes else [each for each in options if gcd(span, each.piece) == each.piece]
    best = min(exact + loose, key=lambda each: (each.accesses, each.piece))
    is_plain = run_start(offset, len(used)) is not None and all(used) and best.accesses >= exact[-1].accesses
    return None if is_plain or best.piece == 1 or (writes and len(distinct) < len(used)) else best
