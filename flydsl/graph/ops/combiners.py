"""Tracing a Python `combine(left, right)` into a `Combiner`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flydsl.dtypes import DType
from flydsl.errors import ArgumentError, TraceError
from flydsl.graph.ir.core import Combiner, Function, Number, Value
from flydsl.graph.ir.functions import FUNCTIONS
from flydsl.graph.ir.nodes import operation
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.ir.rounding import integer_range, round_number
from flydsl.graph.ops.creation import asarray
from flydsl.graph.ops.elementwise import apply, logical_and, where
from flydsl.graph.ops.manipulation import broadcast_arrays
from flydsl.graph.ops.promotion import as_tensor, fitting
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor

State = tuple[Tensor, ...]
Combine = Callable[[State, State], Any]

_MIRRORED = {"gt": "lt", "ge": "le"}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def on_tuples(xs: Any, combine: Any, init: Any) -> tuple[list[Tensor], Combine, Sequence[Any] | None]:
    """The arguments of a reduction or a scan, as if they had been given for a tuple of tensors."""
    many = isinstance(xs, tuple | list)
    tensors = broadcast_arrays(*xs) if many else [as_tensor(xs, argument="xs")]
    identity = init if many or init is None else (init,)
    if identity is not None and (not isinstance(identity, tuple | list) or len(identity) != len(tensors)):
        raise ArgumentError(f"init: expected one number for each of the {len(tensors)} tensors, got {init!r}")
    if not callable(combine):
        raise ArgumentError(f"combine: expected a function of (left, right), got {combine!r}")
    return tensors, combine if many else lambda left, right: (combine(left[0], right[0]),), identity


def worst(dtype: DType, largest: bool) -> Number:
    """The identity of `maximum`, or of `minimum`."""
    low, high = (-math.inf, math.inf) if dtype.is_float else integer_range(dtype)
    return low if largest else high


def known_identity(combine: Combine, state: Sequence[DType]) -> Sequence[Number] | None:
    """The identity, if `combine` is one function of the table."""
    return _identity_of(_builtin(_trace_body(combine, state)), state[0])


def _identity_of(name: str | None, dtype: DType) -> Sequence[Number] | None:
    if name in ("maximum", "minimum"):
        return (worst(dtype, largest=name == "maximum"),)
    numbers = {"add": 0, "or": 0, "xor": 0, "mul": 1, "and": -1}
    return (round_number(numbers[name], dtype),) if name in numbers else None


def trace_combiner(
    combine: Combine, state: Sequence[DType], init: Sequence[Any], commutative: bool | None = None
) -> Combiner:
    """`commutative=None` looks at the structure of the body, and finds it commutative only if it surely is."""
    identity = tuple(
        round_number(fitting(number, dtype, "init"), dtype) for number, dtype in zip(init, state, strict=True)
    )
    body = _trace_body(combine, state)
    if any(output.value.node.op == "constant" for output in body.outputs):
        raise ArgumentError("combine: one of its results is a constant, so it has no identity")
    if commutative is None:
        commutative = _is_symmetric(body)

    # Plans combine the identity with itself wherever two padded lanes meet.
    arrays = [np.asarray(number, dtype.numpy) for number, dtype in zip(identity, state, strict=True)]
    twice = tuple(array.item() for array in evaluate(body, *arrays, *arrays))
    if any(map(math.isnan, twice)):
        body = _trace_body(functools.partial(_skipping_identity, combine, identity), state)
    elif twice != identity:
        raise ArgumentError(f"init: {identity} is not an identity of combine, since combine(init, init) is {twice}")
    # A maximum that starts from 0 also clamps, so nothing may take it for the plain one.
    name = _builtin(body)
    return Combiner(body, identity, commutative, name if identity == _identity_of(name, state[0]) else None)


@functools.cache
def builtin_combiner(name: str, dtype: DType, identity: Number) -> Combiner:
    name = _ON_BOOLS[name] if dtype.kind == "bool" else name
    return trace_combiner(lambda left, right: (apply(name, left[0], right[0]),), (dtype,), (identity,))


def _skipping_identity(combine: Combine, identity: Sequence[Number], left: State, right: State) -> State:
    """For formulas such as Welford's or the online softmax's, which give NaN for two empty states."""
    tests = [_same(part, number) for part, number in zip(left, identity, strict=True)]
    empty = functools.reduce(logical_and, tests)
    return tuple(where(empty, part, merged) for part, merged in zip(right, combine(left, right), strict=True))


def _same(part: Tensor, number: Number) -> Tensor:
    return apply("isnan", part) if math.isnan(number) else part == number


def _trace_body(combine: Combine, state: Sequence[DType]) -> Function:
    with Graph("combine") as graph:
        left = tuple(graph.input(f"left{k}", (), dtype) for k, dtype in enumerate(state))
        right = tuple(graph.input(f"right{k}", (), dtype) for k, dtype in enumerate(state))
        results = combine(left, right)
        if not isinstance(results, tuple | list) or len(results) != len(state):
            raise TraceError(f"combine must return {len(state)} values, as it takes; it returned {results!r}")
        for position, (result, dtype) in enumerate(zip(results, state, strict=True)):
            tensor = asarray(result, dtype=None if isinstance(result, Tensor) else dtype)
            if tensor.dtype != dtype or tensor.shape:
                raise TraceError(f"combine must return a {dtype} of rank 0 as value {position}, not {tensor!r}")
            graph.output(tensor)
    function = graph.function
    for node in function.nodes:
        for value in node.results:
            value.named = False  # there is nothing to schedule inside a combiner
    body = simplify_nested(function)
    for node in body.nodes:
        if node.op not in ("input", "constant", "elementwise"):
            raise TraceError(f"combine can use only elementwise functions, not {node.op}", location=node.location)
    return body


def _is_symmetric(body: Function) -> bool:
    """Whether swapping left and right gives the same expressions, up to the order of commutative operands."""
    numbers: dict[tuple[Any, ...], int] = {}

    def outputs(shift: int) -> list[int]:
        known: dict[Value, int] = {}
        for node in body.nodes:
            (value,), name = node.results, operation(node)
            operands = [known[operand] for operand in node.operands]
            if name == "input":
                operands = [(node.attrs["position"] + shift) % len(body.inputs)]
            elif name in _MIRRORED:
                name, operands = _MIRRORED[name], operands[::-1]
            elif name in FUNCTIONS and FUNCTIONS[name].commutative:
                operands.sort()
            key = (name, value.dtype, repr(node.attrs.get("value")), *operands)
            known[value] = numbers.setdefault(key, len(numbers))
        return [known[output.value] for output in body.outputs]

    return outputs(0) == outputs(len(body.outputs))


def _builtin(body: Function) -> str | None:
    node = body.outputs[0].value.node
    if len(body.outputs) != 1 or node.op != "elementwise" or len(node.operands) != 2:
        return None
    name = operation(node)
    return name if FUNCTIONS[name].commutative and set(node.operands) == set(body.inputs) else None
