"""Finds the conditions in a function of scores that give a score no weight, whatever the score is."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flydsl.graph.ir.core import Function, Node, Number, Output, Value
from flydsl.graph.ir.functions import apply_function
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.ir.rounding import to_number
from flydsl.graph.passes.cleanup import without_dead_code
from flydsl.graph.passes.rewriter import constant_of
from flydsl.sizes import is_dynamic, same

LARGE_FILL = -6e4  # float16 has no number much lower
_MOST_EVALUATED = 1 << 26  # elements of a mask


class Condition(NamedTuple):
    """A `value` of bools, seen through `views`, that keeps a score where it equals `keeps`."""

    value: Value
    keeps: bool
    views: tuple[Node, ...] = ()


def scored(function: Function) -> set[Value]:
    """The values that depend on the function's first input."""
    found = {function.inputs[0]}
    for node in function.nodes:
        if found.intersection(node.operands):
            found.update(node.results)
    return found


def fills(function: Function) -> dict[Condition, Number]:
    """The number that the first output is wherever a condition fails.

    A sum with a number below `LARGE_FILL` counts as that number, and a product with 0 as 0.
    """
    known: dict[Value, dict[Condition, Number]] = {}
    varying = scored(function)
    for node in function.nodes:
        (result,), name = node.results, operation(node)
        found = known[result] = {}
        if name in VIEWS:
            found |= {each._replace(views=(*each.views, node)): n for each, n in known[node.operands[0]].items()}
        elif node.op == "elementwise":
            if name in ("where", "cast") and (test := node.operands[0]).dtype.kind == "bool" and test not in varying:
                known[test] = {**known[test], Condition(test, True): False, Condition(test, False): True}
            for condition in dict.fromkeys(each for x in node.operands for each in known[x]):
                number = _folded(node, [known[x].get(condition, constant_of(x)) for x in node.operands])
                found |= {} if number is None else {condition: number}
    return known[function.outputs[0].value]


def _folded(node: Node, numbers: list[Number | None]) -> Number | None:
    name, dtype = operation(node), node.results[0].dtype
    if name == "where":
        return None if numbers[0] is None else numbers[1 if numbers[0] else 2]
    if None not in numbers:
        arrays = [np.asarray(number, x.dtype.numpy) for number, x in zip(numbers, node.operands, strict=True)]
        with np.errstate(all="ignore"):
            return to_number(apply_function(name, arrays, node.operands[-1].dtype, dtype), dtype)
    number = next((number for number in numbers if number is not None), math.nan)
    return (
        number
        if dtype.is_float and ((name == "mul" and number == 0) or (name == "add" and number <= LARGE_FILL))
        else None
    )


def leaves_every_row(function: Function) -> bool:
    """Whether the only output, a mask, is known to keep a score in each row."""
    value = function.outputs[0].value
    keys = value.shape[-1:]
    while value.node.op in ("broadcast", "reshape") and same(value.node.operands[0].shape[-1:], keys):
        (value,) = value.node.operands
    part = without_dead_code(Function(function.name, list(function.nodes), [], [Output(value)]))
    shapes = [node.results[0].shape for node in part.nodes]
    if any(node.op in ("input", "size") for node in part.nodes) or any(is_dynamic(*shape) for shape in shapes):
        return False
    return max(map(math.prod, shapes)) <= _MOST_EVALUATED and bool(evaluate(part)[0].any(-1).all())
