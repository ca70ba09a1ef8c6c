"""The page of host memory in which a kernel that cannot print leaves the message of its failed assertion."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

from flydsl.isa.debug import MAILBOX_BYTES

_PORTABLE_AND_MAPPED = 1 | 2  # so that every GPU reaches it
_pages: list[mmap.mmap] = []  # the process's own memory, which stays readable after the context has died


def address(call: Callable[..., Any]) -> int:
    """The page as the current context sees it. `call` calls the driver."""
    page = _pages[0] if _pages else mmap.mmap(-1, MAILBOX_BYTES)
    start = ctypes.addressof(ctypes.c_char.from_buffer(page))
    if not _pages:
        call("cuMemHostRegister", start, MAILBOX_BYTES, _PORTABLE_AND_MAPPED)
        _pages.append(page)
        atexit.register(lambda: sys.stderr.write(message()))  # a framework may be the only one to see the failure
    return int(call("cuMemHostGetDevicePointer", start, 0))


def message() -> str:
    """A line for the user, or nothing if no assertion has failed."""
    text = _pages[0][:].partition(b"\0")[0].decode(errors="replace") if _pages else ""
    return text and f"\nA flydsl kernel stopped at a failed assertion: {text}\n"
