"""Exceptions, each of which starts its message with the line of user code that caused it."""

from __future__ import annotations

import os
import sys
import sysconfig
from types import FrameType
from typing import Literal, NamedTuple

_PACKAGE = os.path.dirname(os.path.abspath(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_FRAMEWORK = f"{os.sep}site-packages{os.sep}torch{os.sep}"


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def _is_user_file(file: str) -> bool:
    if file.startswith((_PACKAGE, "<frozen", "<eval_with_key")) or _FRAMEWORK in file:
        return False
    return not file.startswith(_STANDARD_LIBRARY) or "site-packages" in file


def user_location() -> Location | None:
    """The innermost calling line outside flydsl, PyTorch and the standard library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_dataclass_init = (frame.f_code.co_filename, frame.f_code.co_name) == ("<string>", "__init__")
        if _is_user_file(frame.f_code.co_filename) and not is_dataclass_init:
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


class FlyError(Exception):
    """The base of every error that flydsl raises. `location` defaults to the user's current line."""

    def __init__(self, message: str, *, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location or user_location()

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message


class ArgumentError(FlyError, ValueError, TypeError):
    """A value, shape, dtype or device that the call cannot take."""


class BoundsError(FlyError, IndexError):
    """An index or axis out of range."""


class TraceError(FlyError, TypeError, RuntimeError):
    """Python code that cannot be traced into a graph or a kernel."""


class TargetError(FlyError, ValueError):
    """An unknown target, or something that the target lacks."""


class CompileError(FlyError, RuntimeError):
    """Code generation failed."""


class DeviceError(FlyError, RuntimeError):
    """A GPU driver refused a call, or is missing."""


FaultKind = Literal[
    "out of bounds",
    "misaligned access",
    "read-only memory",
    "undefined value",
    "race",
    "divergent barrier",
    "missing wait",
    "deadlock",
    "failed check",
]


class KernelFault(FlyError, RuntimeError):
    """The simulator caught a kernel doing something undefined. A shared address counts from the block's first byte."""

    def __init__(
        self,
        message: str,
        *,
        kind: FaultKind = "failed check",
        location: Location | None = None,
        block: tuple[int, int, int] | None = None,
        thread: tuple[int, int, int] | None = None,
        address: int | None = None,
    ) -> None:
        super().__init__(message, location=location)
        self.kind, self.block, self.thread, self.address = kind, block, thread, address


Refusal = Literal["illegal", "too big", "no plan"]


class ScheduleError(FlyError, ValueError):
    """A schedule that is illegal, too big for its target, or legal but without a plan; `kind` says which."""

    def __init__(self, message: str, *, kind: Refusal = "illegal", location: Location | None = None) -> None:
        super().__init__(message, location=location)
        self.kind = kind
