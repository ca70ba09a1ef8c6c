"""The assertions of the kernels that are loaded. A trap carries no message, so a report lists them all."""

from __future__ import annotations

import ast
import atexit
import os
import re
import sys
from collections.abc import Callable

from flydsl.abi import KernelIR
from flydsl.isa.build import NOTES

MOST_LISTED = 20
_TRAP = re.compile(rf'"llvm\.trap"\(\) \{{{NOTES} = "([^"]*)"')
_ESCAPE = re.compile(rb"\\(\\|[0-9A-F]{2})")  # in MLIR's strings
_messages: dict[str, None] = {}  # that of the latest kernel last


def messages_of(kernel: KernelIR) -> list[str]:
    def unescaped(match: re.Match[bytes]) -> bytes:
        return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())

    notes = (_ESCAPE.sub(unescaped, text.encode()).decode() for text in _TRAP.findall(kernel.text))
    return [ast.literal_eval(text)["message"] for text in notes]


def watch(kernel: KernelIR, has_trapped: Callable[[], bool]) -> None:
    """`has_trapped` asks the GPU when the process exits, since a framework may be the only one to see the failure."""
    messages, process = messages_of(kernel), os.getpid()
    if messages and not _messages:
        atexit.register(lambda: os.getpid() == process and has_trapped() and sys.stderr.write(report()))
    for message in messages:
        _messages.pop(message, None)
        _messages[message] = None


def report() -> str:
    """Lines for the user, or nothing if no kernel asserts."""
    lines = list(_messages)[::-1]
    if len(lines) > MOST_LISTED:
        lines[MOST_LISTED:] = [f"and {len(lines) - MOST_LISTED} more"]
    heading = "A flydsl kernel may have stopped at one of these assertions; FLYDSL_DEVICE=simulator tells which:"
    return "\n  ".join([f"\n{heading}", *lines]) + "\n" if lines else ""
