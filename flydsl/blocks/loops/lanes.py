"""Scalar code with control flow, applied to each element of a thread's vectors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, element, join
from flydsl.blocks.reduce.reducers import State
from flydsl.errors import Location, TraceError


def _bad_result(function: Callable[..., Any], result: object) -> TraceError:
    """The caller is generated text, so the error points at the function itself."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    message = f"function: {getattr(function, '__name__', function)} returned {result!r}, where a scalar was expected"
    return TraceError(message, location=Location(code.co_filename, code.co_firstlineno) if code else None)


def each(function: Callable[..., Any], operands: Sequence[Value], dtypes: Sequence[Any], live: Live) -> State:
    """Calls `function` on the scalars of each live element, and converts what it returns to `dtypes`."""

    def call(k: int) -> State:
        results = function(*(element(operand, k) for operand in operands))
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != len(dtypes) or not all(isinstance(result, fx.Numeric | Real) for result in results):
            raise _bad_result(function, results[0] if len(results) == 1 else results)
        return tuple(dtype(result) for dtype, result in zip(dtypes, results, strict=True))

    # A loop might never end on the filler in an element that does not exist.
    zeros = tuple(fx.Uint8(0).to(dtype) for dtype in dtypes)
    if any(isinstance(operand, fx.Vector) for operand in operands):
        states = [fx.branch(element(live.mask, k), partial(call, k), lambda: zeros) for k in range(live.width)]
        return tuple(map(join, zip(*states, strict=True)))
    return tuple(fx.branch(live.some, partial(call, 0), lambda: zeros))


def iterate(
    step: Callable[..., State], until: Callable[..., State] | None, carried: int, max_steps: int
) -> Callable[..., State]:
    """A function that repeats `step` on its first `carried` arguments. Both callbacks also get the others."""

    def run(*values: Value) -> State:
        state, fixed = values[:carried], values[carried:]
        if until is None:
            return tuple(fx.loop(0, max_steps, 1, lambda _, state: step(*state, *fixed), state))
        return fx.loop_while(
            lambda now: (now[0] < max_steps) & ~until(*now[1], *fixed)[0],
            lambda now: (now[0] + 1, step(*now[1], *fixed)),
            (fx.Int32(0), state),
        )[1]

    return run
