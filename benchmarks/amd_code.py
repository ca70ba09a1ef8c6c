"""Facts read from AMD assembly."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import NamedTuple

_ACCESS = re.compile(r"^\s*(?:global|buffer|flat)_(load|store)_(\w+)", re.MULTILINE)
_BITS = {"byte": 8, "short": 16, "dword": 32, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}
_MATRIX = re.compile(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)")


class Loop(NamedTuple):
    """Counts of instructions. `tiles` is one wave's multiply-adds in a turn, in units of 64x64x32.

    `loads_in_flight` has the count of each `vmcnt` wait.
    """

    instructions: int
    matrix: int
    valu: int
    tiles: float
    loads_in_flight: tuple[int, ...] = ()

    @property
    def others_per_tile(self) -> float:
        return (self.instructions - self.matrix) / self.tiles

    @property
    def valu_per_tile(self) -> float:
        return self.valu / self.tiles


def access_widths(assembly: str) -> dict[str, dict[str, int]]:
    """How many global loads and stores of each width, in bits, CDNA assembly has."""
    found: dict[str, Counter[int]] = {"load": Counter(), "store": Counter()}
    for direction, suffix in _ACCESS.findall(assembly):
        found[direction][max((bits for word, bits in _BITS.items() if word in suffix), default=0)] += 1
    return {
        direction: {str(bits): count for bits, count in sorted(counts.items(), reverse=True)}
        for direction, counts in found.items()
    }


def main_loop(assembly: str) -> Loop | None:
    """Of the `matrix_loops`, the one that multiplies the most; of equals the last, since masked steps come first."""
    return max(reversed(matrix_loops(assembly)), key=lambda loop: loop.tiles, default=None)


def matrix_loops(assembly: str) -> list[Loop]:
    """The innermost loops that have matrix instructions, each with all its branches, however rarely they are taken."""
    labels: dict[str, int] = {}
    lines: list[str] = []
    loops: dict[int, Loop] = {}  # by where they start
    for words in filter(None, (line.split(";")[0].split() for line in assembly.splitlines())):
        if words[0].endswith(":"):
            labels[words[0][:-1]] = len(lines)
        elif not words[0].startswith("."):
            lines.append(" ".join(words))
            if "branch" in words[0] and (start := labels.get(words[-1])) is not None:
                loop = _count(lines[start:])
                if loop.matrix and not any(start < inner for inner in loops):  # those all end before this one
                    loops[start] = loop
    return list(loops.values())


def _count(body: list[str]) -> Loop:
    work = [math.prod(map(int, match.groups())) for match in map(_MATRIX.match, body) if match]
    valu = sum(line.startswith("v_") for line in body) - len(work)
    waits = tuple(map(int, re.findall(r"vmcnt\((\d+)", "\n".join(body))))
    return Loop(len(body), len(work), valu, sum(work) / (64 * 64 * 32), waits)
