"""A tape: driver calls that `player` makes one after another, with the addresses of the present call filled in.

Each entry is three 64-bit words: (place, base, constant). It sets word `place` of a frame on the stack to
`bases[base] + constant`. An entry whose place is `CALL` calls the function at `constant` with the frame's first
`ARGUMENTS` words, which the C calling conventions allow even if the function takes fewer.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

CALL, END, FRAME = -1, -2, -1  # two places, and the base that stands for the frame's own address
ARGUMENTS, FRAME_WORDS, FRAME_ALIGNMENT = 11, 1 << 12, 64
ZERO, STREAM, FIRST_ADDRESS = 0, 1, 2  # among the bases


class Word(NamedTuple):
    """A number that each playing finds again, as `bases[base] + offset`."""

    base: int
    offset: int = 0


Value = int | Word


class Unrecordable(Exception):
    """The work depends on its addresses in a way that a tape cannot express."""


class Tape:
    def __init__(self) -> None:
        self._entries = array("q")
        self._free = ARGUMENTS
        self.purposes: dict[int, str] = {}  # of each call, by the number of its entry

    def _set(self, place: int, value: Value) -> None:
        base, constant = value if isinstance(value, Word) else (ZERO, value)
        self._entries.extend((place, base, (constant + (1 << 63)) % (1 << 64) - (1 << 63)))

    def words(self, values: Sequence[Value], alignment: int = 8) -> Word:
        """The address of these words, which last until the end of the next call that is not `preparing`."""
        first = self._free + -self._free % (alignment // 8)
        self._free = first + len(values)
        if self._free > FRAME_WORDS:
            raise Unrecordable
        for place, value in enumerate(values, first):
            self._set(place, value)
        return Word(FRAME, 8 * first)

    def data(self, raw: bytes, alignment: int = 8) -> Word:
        return self.words(array("q", raw + bytes(-len(raw) % 8)), alignment)

    def call(self, purpose: str, function: int, *arguments: Value, preparing: bool = False) -> None:
        """The function returns a status, and any but 0 ends the playing."""
        for place, value in enumerate(arguments):
            self._set(place, value)
        self.purposes[len(self._entries) // 3] = purpose
        self._entries.extend((CALL, ZERO, function))
        if not preparing:
            self._free = ARGUMENTS

    def __bytes__(self) -> bytes:
        return self._entries.tobytes() + struct.pack("3q", END, ZERO, 0)
