"""Searches in sorted sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl import dtypes
from flydsl.errors import ArgumentError
from flydsl.graph.ops import reductions
from flydsl.graph.ops.creation import zeros_like
from flydsl.graph.ops.elementwise import isnan, minimum, where
from flydsl.graph.ops.indexing import take, take_along_axis
from flydsl.graph.ops.manipulation import reshape
from flydsl.graph.ops.promotion import as_operand, as_tensor, astype, result_type
from flydsl.graph.ops.sorting import sort
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import upper_bound

_MOST_COMPARED = 64  # `isin` sorts more elements than these


def bisect(sequence: Tensor, values: Tensor, is_too_far: Callable[[Tensor], Tensor]) -> Tensor:
    """For each value, the first place along the last axis whose element `is_too_far`, found bit by bit."""
    length, position = sequence.shape[-1], zeros_like(values, dtype=dtypes.int64)
    for bit in reversed(range(upper_bound(length).bit_length() if values.size else 0)):
        further = position + (1 << bit)
        index = minimum(further, length) - 1
        passed = take(sequence, index) if sequence.ndim == 1 else take_along_axis(sequence, index)
        too_far = is_too_far(astype(passed, values.dtype))
        position = where((further > length) | too_far, position, further)
    return position


def _promoted(x1: Any, x2: Any) -> tuple[Tensor, Tensor]:
    graph = graph_of(x1, x2)
    operands = as_operand(x1, graph, "x1"), as_operand(x2, graph, "x2")
    dtype = result_type(*(x.dtype if isinstance(x, Tensor) else x for x in operands))
    if not dtype.is_float:  # a number may lie beyond a narrow integer
        dtype = result_type(*(as_tensor(x, graph).dtype for x in operands))
    first, second = (astype(x, dtype) if isinstance(x, Tensor) else graph.constant(x, (), dtype) for x in operands)
    return first, second


def searchsorted(x1: Any, x2: Any, *, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each element of `x2` belongs in the rising sequence `x1`, whose NaNs come last."""
    sequence, values = _promoted(x1, x2)
    if sequence.ndim != 1:
        raise ArgumentError(f"x1: expected one axis, got the shape {sequence.shape}")
    if side not in ("left", "right"):
        raise ArgumentError(f'side: expected "left" or "right", got {side!r}')
    if sorter is not None:
        if (sorter := as_tensor(sorter, sequence.graph, "sorter")).shape != sequence.shape:
            raise ArgumentError(f"sorter: expected the shape {sequence.shape}, got {sorter.shape}")
        sequence = take(sequence, sorter)
    if side == "left":
        return bisect(sequence, values, lambda passed: ~_precedes(passed, values))
    return bisect(sequence, values, lambda passed: _precedes(values, passed))


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (isnan(b) & ~isnan(a)) if a.dtype.is_float else a < b


def isin(x1: Any, x2: Any, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals one of `x2`."""
    values, tested = _promoted(x1, x2)
    tested = reshape(tested, tested.size)
    if upper_bound(tested.size) <= _MOST_COMPARED:
        found = reductions.any(values[..., None] == tested, -1)
    else:
        found = take(tested := sort(tested), searchsorted(tested, values), mode="clip") == values
    return ~found if invert else found
