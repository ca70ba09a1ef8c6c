"""The copies that a program needs beside the graph's values, and the names by which a schedule lists them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from flydsl.graph.ir.core import Function, Node, Value


def copy_of(value: Value, name: str) -> Value:
    node = Node("reshape", (value,), {}, value.node.location)
    node.results = (Value(node, 0, value.shape, value.dtype, name),)
    return node.results[0]


def original_name(name: str) -> str | None:
    """The x of `copy of x`, or of `copy 2 of x`."""
    match = re.fullmatch(r"copy(?: \d+)? of (.+)", name, re.DOTALL)
    return match[1] if match else None


class Copier:
    """Numbers the copies of each value. One that a schedule has `listed` is used in place of a new one."""

    def __init__(self, function: Function, listed: Iterable[Value]) -> None:
        self._taken = {value.name for node in function.nodes for value in node.results}
        self._listed = {value.name: value for value in listed}
        self._counts: Counter[Value] = Counter()

    def __call__(self, value: Value) -> Value:
        while True:
            self._counts[value] += 1
            count = self._counts[value]
            name = f"copy of {value.name}" if count == 1 else f"copy {count} of {value.name}"
            if name not in self._taken:
                return self._listed.get(name) or copy_of(value, name)
