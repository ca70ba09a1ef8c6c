"""Whether two traces gave nodes that compute the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from flydsl.graph.ir.core import Function, Node, Value

_HANDWRITTEN = ("custom", "kernel_call")


class _Bits:
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._bytes = array.reshape(-1).view(np.uint8)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bits) and np.array_equal(self._bytes, other._bytes)


def _attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _Bits(value)
    if isinstance(value, Function):
        return outline(value.nodes, (output.value for output in value.outputs))
    if hasattr(value, "outline"):
        return value.outline
    if dataclasses.is_dataclass(value):
        return [_attribute(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return repr(value)  # which tells -0.0 from 0.0, and gives equal sizes of two traces the same text


def outline(nodes: Iterable[Node], results: Iterable[Value], numbers: dict[Value, int] | None = None) -> list[Any]:
    """Equal for nodes that compute the same, but for layouts and hand-written code. It adds to `numbers`."""
    numbers = {} if numbers is None else numbers
    lines: list[Any] = []
    for node in nodes:
        attrs = {
            name: _attribute(value) for name, value in node.attrs.items() if node.op not in (*_HANDWRITTEN, "input")
        }
        types = [(repr(value.shape), value.dtype, value.named and value.name) for value in node.results]
        lines.append((node.op, [numbers.get(value) for value in node.operands], attrs, types))
        numbers.update((value, len(numbers)) for value in node.results if value not in numbers)
    return [*lines, [numbers.get(value) for value in results]]


def handwritten_code(nodes: Iterable[Node]) -> list[Any]:
    """The user's functions in these nodes, with their constants. They are traced only when the graph is compiled."""
    found: list[Any] = []
    for node in nodes:
        found += node.attrs.values() if node.op in _HANDWRITTEN else ()
        for nested in (value for value in node.attrs.values() if isinstance(value, Function)):
            found += handwritten_code(nested.nodes)
    return found
