"""The native function that plays a tape. It is a built-in function of Python's, since ctypes takes as long again."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import struct
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from flydsl.backend.amd import elf
from flydsl.backend.codegen import llvm
from flydsl.backend.devices.tape import ARGUMENTS, CALL, END, FRAME, FRAME_ALIGNMENT, FRAME_WORDS, STREAM, ZERO, Tape

# The function's `self` is a bytes object: the addresses of these, that of a function for failures, and the entries.
_API = (
    "PyLong_AsUnsignedLongLongMask",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyObject_CallFunction",
    "PyBool_FromLong",
)
_HEADER = struct.Struct(f"{len(_API) + 1}Q8s")
_FASTCALL = 0x80


def _loads(names: list[str], kind: str, source: str) -> str:
    return "".join(
        f"  %{name}.at = getelementptr i64, ptr {source}, i64 {k}\n  %{name} = load {kind}, ptr %{name}.at\n"
        for k, name in enumerate(names)
    )


SOURCE = f"""
define ptr @play(ptr %self, ptr %arguments, i64 %count) nounwind {{
start:
  %frame = alloca [{FRAME_WORDS} x i64], align {FRAME_ALIGNMENT}
  %own = ptrtoint ptr %frame to i64
  %room = add i64 %count, {STREAM}
  %bases = alloca i64, i64 %room
  store i64 0, ptr %bases
  %header = getelementptr i8, ptr %self, i64 {bytes.__basicsize__ - 1}
{_loads([*_API, "fail"], "ptr", "%header")}  %format = getelementptr i64, ptr %header, i64 {len(_API) + 1}
  %tape = getelementptr i8, ptr %header, i64 {_HEADER.size}
  br label %convert
convert:
  %position = phi i64 [0, %start], [%following, %convert]
  %object.at = getelementptr ptr, ptr %arguments, i64 %position
  %object = load ptr, ptr %object.at
  %integer = call i64 %PyLong_AsUnsignedLongLongMask(ptr %object)
  %slot = add i64 %position, {STREAM}
  %integer.at = getelementptr i64, ptr %bases, i64 %slot
  store i64 %integer, ptr %integer.at
  %following = add i64 %position, 1
  %more = icmp slt i64 %following, %count
  br i1 %more, label %convert, label %begin
begin:
  %thread = call ptr %PyEval_SaveThread()
  br label %entry
entry:
  %number = phi i64 [0, %begin], [%next, %set], [%next, %call]
  %next = add i64 %number, 1
  %words = getelementptr [3 x i64], ptr %tape, i64 %number
{_loads(["place", "base", "constant"], "i64", "%words")}
  switch i64 %place, label %set [i64 {CALL}, label %call  i64 {END}, label %end]
set:
  %is.own = icmp eq i64 %base, {FRAME}
  %index = select i1 %is.own, i64 {ZERO}, i64 %base
  %given.at = getelementptr i64, ptr %bases, i64 %index
  %given = load i64, ptr %given.at
  %origin = select i1 %is.own, i64 %own, i64 %given
  %value = add i64 %origin, %constant
  %value.at = getelementptr i64, ptr %frame, i64 %place
  store i64 %value, ptr %value.at
  br label %entry
call:
{_loads([f"word{k}" for k in range(ARGUMENTS)], "i64", "%frame")}  %function = inttoptr i64 %constant to ptr
  %status = call i32 %function({", ".join(f"i64 %word{k}" for k in range(ARGUMENTS))})
  %worked = icmp eq i32 %status, 0
  br i1 %worked, label %entry, label %failed
failed:
  call void %PyEval_RestoreThread(ptr %thread)
  %raised = call ptr (ptr, ptr, ...) %PyObject_CallFunction(ptr %fail, ptr %format, i64 %number, i32 %status)
  ret ptr %raised
end:
  call void %PyEval_RestoreThread(ptr %thread)
  %true = call ptr %PyBool_FromLong(i64 1)
  ret ptr %true
}}
"""


def generate() -> bytes:
    """`SOURCE` as this machine's code. It is one function that names no other, so it needs no linking."""
    machine = llvm.Machine(f"{platform.machine()}-unknown-linux-gnu", "", "", "", emits_objects=True)
    image = llvm.generate(SOURCE, "play", machine, (), keep_optimized=False, listing=False).object
    return next(elf.contents(image, section) for section in elf.sections_of(image) if section.name == ".text")


class _Method(ctypes.Structure):
    """A PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _Self(bytes):
    kept: tuple[Any, ...]  # what it points at


class Player:
    def __init__(self, code: bytes) -> None:
        with open(os.memfd_create("flydsl-player"), "w+b") as file:
            file.write(code)
            file.flush()
            self._mapping = mmap.mmap(file.fileno(), len(code), prot=mmap.PROT_READ | mmap.PROT_EXEC)
        self._method = _Method(b"play", np.frombuffer(self._mapping, np.uint8).ctypes.data, _FASTCALL, None)
        self._api = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _API]
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # a function reads its `_Method` even as it is destroyed

    def function(self, tape: Tape, fail: Callable[[str, int], NoReturn]) -> Callable[..., object]:
        """It takes the tape's bases from `STREAM` on, all of them. A call that fails gives `fail` its purpose."""
        purposes = tape.purposes

        def failed(number: int, status: int) -> NoReturn:
            fail(purposes[number], status)

        own = _Self(_HEADER.pack(*self._api, id(failed), b"Li") + bytes(tape))
        own.kept = (failed,)
        function: Callable[..., object] = self._new_function(ctypes.addressof(self._method), own, None)
        return function
