"""The lines of the user's code that each kernel computes."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from flydsl.errors import Location
from flydsl.graph.ir.core import Function, Node
from flydsl.graph.ir.nodes import VIEWS

if TYPE_CHECKING:
    from flydsl.schedule.pipeline import Fused

_SHARED = ("input", "literal", "constant", "size", "iota", *VIEWS)  # equal ones are merged, whatever their lines


def lines_of(group: Fused) -> tuple[Location, ...]:
    """By file, and first the file that has the most of the kernel's operations."""
    nodes, pending = dict[Node, None](), [value.node for value in group.members]
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes[node] = None
            pending += (value.node for value in node.operands if value not in group.boundaries)
            pending += (each for body in node.attrs.values() if isinstance(body, Function) for each in body.nodes)
    working = [node for node in nodes if node.op not in _SHARED] or [value.node for value in group.members]
    found = [node.location for node in working if node.location]
    counts = Counter(location.file for location in found)
    return tuple(sorted(set(found), key=lambda location: (-counts[location.file], location)))


def format_lines(lines: Iterable[Location]) -> str:
    """As in "model.py:12-14,20 norms.py:7"."""
    parts = []
    for file, locations in itertools.groupby(lines, lambda location: location.file):
        runs = itertools.groupby(enumerate(location.line for location in locations), lambda pair: pair[1] - pair[0])
        spans = ([line for _, line in run] for _, run in runs)
        texts = (f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
        parts.append(f"{os.path.basename(file)}:{','.join(texts)}")
    return " ".join(parts)


def as_suffix(lines: Sequence[Location]) -> str:
    """For a kernel's name, as in "_at_model_12_to_20"."""
    if not lines:
        return ""
    numbers = [location.line for location in lines if location.file == lines[0].file]
    stem = re.sub(r"\W+", "_", os.path.splitext(os.path.basename(lines[0].file))[0], flags=re.ASCII).strip("_")
    return f"_at_{stem}_{numbers[0]}" + f"_to_{numbers[-1]}" * (len(numbers) > 1)
