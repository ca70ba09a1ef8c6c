"""A tape: driver calls that native code makes one after another, with the addresses of the present call filled in.

Each entry is three 64-bit words: (place, base, constant). It sets word `place` of a frame on the stack to
`bases[base] + constant`. An entry whose place is `CALL` calls the function at `constant` with the frame's first
`ARGUMENTS` words, which the C calling conventions allow even if the function takes fewer.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flydsl.backend.amd import elf
from flydsl.backend.codegen import llvm

CALL, END, FRAME = -1, -2, -1  # two places, and the base that stands for the frame's own address
ARGUMENTS, FRAME_WORDS, FRAME_ALIGNMENT = 11, 1 << 12, 64
ZERO, STREAM, FIRST_ADDRESS = 0, 1, 2  # among the bases

_LOADS = "".join(
    f"  %at{k} = getelementptr i64, ptr %frame, i64 {k}\n  %word{k} = load i64, ptr %at{k}\n" for k in range(ARGUMENTS)
)
PLAYER = f"""
define i64 @play(ptr %tape, ptr %bases) nounwind {{
start:
  %frame = alloca [{FRAME_WORDS} x i64], align {FRAME_ALIGNMENT}
  %own = ptrtoint ptr %frame to i64
  br label %entry
entry:
  %number = phi i64 [0, %start], [%next, %set], [%next, %call]
  %next = add i64 %number, 1
  %place.at = getelementptr [3 x i64], ptr %tape, i64 %number, i64 0
  %base.at = getelementptr [3 x i64], ptr %tape, i64 %number, i64 1
  %constant.at = getelementptr [3 x i64], ptr %tape, i64 %number, i64 2
  %place = load i64, ptr %place.at, align 1
  %base = load i64, ptr %base.at, align 1
  %constant = load i64, ptr %constant.at, align 1
  switch i64 %place, label %set [i64 {CALL}, label %call  i64 {END}, label %end]
set:
  %is.own = icmp eq i64 %base, {FRAME}
  %index = select i1 %is.own, i64 {ZERO}, i64 %base
  %given.at = getelementptr i64, ptr %bases, i64 %index
  %given = load i64, ptr %given.at, align 1
  %origin = select i1 %is.own, i64 %own, i64 %given
  %value = add i64 %origin, %constant
  %value.at = getelementptr i64, ptr %frame, i64 %place
  store i64 %value, ptr %value.at
  br label %entry
call:
{_LOADS}  %function = inttoptr i64 %constant to ptr
  %status = call i32 %function({", ".join(f"i64 %word{k}" for k in range(ARGUMENTS))})
  %worked = icmp eq i32 %status, 0
  br i1 %worked, label %entry, label %failed
failed:
  %low = zext i32 %status to i64
  %high = shl i64 %number, 32
  %both = or i64 %high, %low
  ret i64 %both
end:
  ret i64 0
}}
"""

Play = Callable[[bytes, bytes], int]  # of a tape and its bases; gives 0, or a failed entry's number << 32 | its status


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


def generate_player() -> bytes:
    """`PLAYER` as this machine's code. It is one function that refers to no other, so it needs no linking."""
    machine = llvm.Machine(f"{platform.machine()}-unknown-linux-gnu", "", "", "", emits_objects=True)
    image = llvm.generate(PLAYER, "play", machine, (), keep_optimized=False, listing=False).object
    return next(elf.contents(image, section) for section in elf.sections_of(image) if section.name == ".text")


def load_player(code: bytes) -> Play:
    with open(os.memfd_create("flydsl-player"), "wb") as file:
        file.write(code)
        file.flush()
        mapping = mmap.mmap(file.fileno(), len(code), prot=mmap.PROT_READ | mmap.PROT_EXEC)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    play = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)(address)
    play.mapping = mapping  # type: ignore[attr-defined]
    return play
