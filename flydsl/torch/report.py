"""What compiled functions ran: our programs, and the operators that were left to PyTorch."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flydsl.errors import CompileError, Location

if TYPE_CHECKING:
    from flydsl.runtime.program.program import Program


class FallbackWarning(UserWarning):
    """Part of a compiled function runs in PyTorch."""


class ReplayWarning(UserWarning):
    """CUDA graphs were asked for, and a graph runs without one."""


@dataclass(frozen=True, eq=False)
class Fallback:
    operator: str
    reason: str
    location: Location | None

    def __str__(self) -> str:
        return f"{self.operator}{f' at {self.location}' if self.location else ''}: {self.reason}"


def format_fallbacks(fallbacks: Sequence[Fallback]) -> str:
    counts = Counter(map(str, fallbacks))
    return "\n".join(f"  {line}{f' ({count} times)' if count > 1 else ''}" for line, count in counts.items())


class FallbackError(CompileError):
    """Operators would run in PyTorch, and `options={"fallback": False}` forbids that."""

    def __init__(self, fallbacks: Sequence[Fallback]) -> None:
        message = f"fallback is off, but these would run in PyTorch:\n{format_fallbacks(fallbacks)}"
        super().__init__(message, location=fallbacks[0].location)
        self.fallbacks = tuple(fallbacks)


@dataclass(eq=False)
class Report:
    """Each program and each fallback once, in the order of first use."""

    programs: list[Program] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    def __str__(self) -> str:
        kernels = [kernel for program in self.programs for kernel in program.kernels]
        lines = [f"flydsl kernels: {len(kernels)}", *(f"  {kernel.name}" for kernel in kernels)]
        lines += [f"operators run in PyTorch: {len(self.fallbacks)}", format_fallbacks(self.fallbacks)]
        return "\n".join(lines).rstrip()


# Shared by all threads, because autograd runs a backward pass on its own.
recording: list[Report] = []


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collects what compiled functions run inside the `with` block, whenever they were compiled."""
    report = Report()
    recording.append(report)
    try:
        yield report
    finally:
        recording.remove(report)


def note_program(program: Program) -> None:
    for report in recording:
        if program not in report.programs:
            report.programs.append(program)


def note_fallbacks(fallbacks: Sequence[Fallback]) -> None:
    for report in recording:
        known = set(report.fallbacks)
        report.fallbacks.extend(fallback for fallback in fallbacks if fallback not in known)
