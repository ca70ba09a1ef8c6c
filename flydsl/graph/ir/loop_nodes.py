"""The `loop` node: `length` steps of a `body` of whole tensors, which hands a state from each step to the next.

| Operands, and the body's inputs | Results, and the body's outputs |
|---|---|
| `carried` parts of the state, as they start | the same parts, as they end |
| a sequence for each of `axes`, of which the body gets one position | a sequence for each of `stacked`, likewise |
| tensors that every step sees whole | |

With `reverse` the positions are taken from the last to the first. Until the graph is compiled, the attribute `replay`
adds the body to a graph again, with its gradient rules.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.sizes import Extent

Array = np.ndarray[Any, Any]
T = TypeVar("T")


def split_operands(node: Node, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """One item for each operand, sorted into those of the state, of the sequences, and of the rest."""
    first = node.attrs["carried"]
    second = first + len(node.attrs["axes"])
    return list(items[:first]), list(items[first:second]), list(items[second:])


def without_axis(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def with_axis(shape: Shape, axis: int, extent: Extent) -> Shape:
    return (*shape[:axis], extent, *shape[axis:])


def result_types(attrs: dict[str, Any]) -> list[tuple[Shape, Any]]:
    values, count = [output.value for output in attrs["body"].outputs], attrs["carried"]
    stacked = zip(values[count:], attrs["stacked"], strict=True)
    types = [(x.shape, x.dtype) for x in values[:count]]
    return types + [(with_axis(y.shape, axis, attrs["length"]), y.dtype) for y, axis in stacked]


def is_valid(node: Node, result: Value, *operands: Value) -> bool:
    attrs = node.attrs
    state, slices, rest = split_operands(node, attrs["body"].inputs)
    whole = [
        (with_axis(x.shape, axis, attrs["length"]), x.dtype) for x, axis in zip(slices, attrs["axes"], strict=True)
    ]
    carried, results = [(x.shape, x.dtype) for x in state], result_types(attrs)
    return (
        [(x.shape, x.dtype) for x in operands] == [*carried, *whole, *((x.shape, x.dtype) for x in rest)]
        and [(x.shape, x.dtype) for x in node.results] == results
        and results[: len(state)] == carried
    )


def evaluate(
    run: Callable[[Function, Sequence[Array]], list[Array]], node: Node, operands: Sequence[Array]
) -> list[Array]:
    attrs = node.attrs
    state, sequences, rest = split_operands(node, operands)
    steps = []
    for position in range(attrs["length"])[:: -1 if attrs["reverse"] else 1]:
        slices = [np.asarray(np.take(x, position, axis)) for x, axis in zip(sequences, attrs["axes"], strict=True)]
        outputs = run(attrs["body"], [*state, *slices, *rest])
        state = outputs[: len(state)]
        steps.append(outputs[len(state) :])
    in_order = steps[::-1] if attrs["reverse"] else steps
    return state + [np.stack([step[k] for step in in_order], axis) for k, axis in enumerate(attrs["stacked"])]
