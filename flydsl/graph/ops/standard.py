"""Small functions of the array API standard that are made of others."""

from __future__ import annotations

from typing import Any

from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.ir.rounding import is_float8
from flydsl.graph.ops.checks import as_axis, as_int, replaced
from flydsl.graph.ops.creation import asarray, zeros_like
from flydsl.graph.ops.elementwise import isnan, signbit, where
from flydsl.graph.ops.manipulation import broadcast_arrays, broadcast_to, concat, reshape, sliced
from flydsl.graph.ops.promotion import as_operand, as_tensor, astype, bitcast, result_type
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor


def from_dlpack(x: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """As `asarray`. An array of another library than NumPy has to be an argument of the jit function."""
    return asarray(x, device=device, copy=copy)


def real(x: Any) -> Tensor:
    return as_tensor(x)


def conj(x: Any) -> Tensor:
    return as_tensor(x)


def imag(x: Any) -> Tensor:
    return zeros_like(x)


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Tensor]:
    """Each array along an axis of its own, and repeated along the others. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f'indexing: expected "xy" or "ij", got {indexing!r}')
    lines, axes = [as_tensor(x, graph_of(*arrays), "arrays") for x in arrays], list(range(len(arrays)))
    if any(x.ndim != 1 for x in lines):
        raise ArgumentError(f"arrays: expected one axis each, got the shapes {[x.shape for x in lines]}")
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    turned = [reshape(x, replaced([1] * len(axes), axis, x.size)) for x, axis in zip(lines, axes, strict=True)]
    return broadcast_arrays(*turned) if turned else []


def diff(x: Any, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Tensor:
    """Each element less the one before it, `n` times over. For bools, whether the two differ."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    if as_int(n, "n") < 0:
        raise ArgumentError(f"n: expected a count that is not negative, got {n}")
    if n and (prepend is not None or append is not None):
        x = concat([*_end(prepend, x, axis, "prepend"), x, *_end(append, x, axis, "append")], axis)
    for _ in range(n):
        later, earlier = sliced(x, {axis: slice(1, None)}), sliced(x, {axis: slice(None, -1)})
        x = later != earlier if x.dtype.kind == "bool" else later - earlier
    return x


def _end(given: Any, x: Tensor, axis: int, argument: str) -> list[Tensor]:
    if given is None:
        return []
    with x.graph:
        end = asarray(given := as_operand(given, x.graph, argument), dtype=result_type(x, given))
    return [end if end.ndim else broadcast_to(end, replaced(x.shape, axis, 1))]


def nextafter(x1: Any, x2: Any) -> Tensor:
    """The float beside `x1` on the way to `x2`."""
    with (graph := graph_of(x1, x2)):
        operands = as_operand(x1, graph, "x1"), as_operand(x2, graph, "x2")
        if not (dtype := result_type(*operands)).is_float or is_float8(dtype):
            raise ArgumentError(f"nextafter takes floats of 16 bits or more, not {dtype}")
        x, goal = broadcast_arrays(*(asarray(each, dtype=dtype) for each in operands))
    whole = as_dtype(f"int{dtype.bits}")
    stepped = bitcast(x, whole) + astype(where((x < goal) != signbit(x), 1, -1), whole)
    smallest = astype(where(signbit(goal), 1 - (1 << dtype.bits - 1), 1), whole)
    moved = bitcast(where(x == 0, smallest, stepped), dtype)
    return where(isnan(x), x, where((x == goal) | isnan(goal), goal, moved))
