"""Matrix products. Each is views around one `dot` node, which accumulates in float32 or wider."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from flydsl import dtypes
from flydsl.dtypes import DType, as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.ir.rounding import is_float8, widened
from flydsl.graph.ops import reductions
from flydsl.graph.ops.checks import as_axes, as_axis, as_ints, broadcast_shapes
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.indexing import gather
from flydsl.graph.ops.manipulation import broadcast_arrays, broadcast_to, moveaxis, permute_dims, reshape
from flydsl.graph.ops.promotion import as_tensor, astype, promote_types
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import same

AxisPairs = tuple[Sequence[int], Sequence[int]]


def _pair(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    graph = graph_of(a, b)
    return as_tensor(a, graph, "a"), as_tensor(b, graph, "b")


def _promoted(a: DType, b: DType) -> DType:
    return dtypes.float32 if is_float8(a) and is_float8(b) else promote_types(a, b)


def product_dtype(a: Tensor, b: Tensor) -> DType:
    return _promoted(a.dtype, b.dtype)


def multiplied(a: Tensor, b: Tensor, result: DType) -> tuple[Tensor, Tensor, DType]:
    """The operands in the dtype that is multiplied, and the accumulator's."""
    common = product_dtype(a, b)
    if common.is_float and result == dtypes.float64:
        return astype(a, result), astype(b, result), result
    if is_float8(a.dtype):
        return a, b, common
    if common.is_float:
        return astype(a, common), astype(b, common), widened(common)
    # Sums wrap in an integer result, so 32 bits do for a narrow one; any other result needs the whole sum.
    short = common.bits <= 32 and result.bits <= 32 if result.is_integer else common.bits == 8
    common = dtypes.uint8 if common == dtypes.bool_ else common
    return astype(a, common), astype(b, common), dtypes.int32 if short else dtypes.int64


def check_precision(precision: str | None) -> None:
    if precision not in (None, "tf32"):
        raise ArgumentError(f"precision: expected None or 'tf32', got {precision!r}")


def _paired_axes(a: Tensor, b: Tensor, pairs: Any, argument: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if not isinstance(pairs, tuple | list) or len(pairs) != 2:
        raise ArgumentError(f"{argument}: expected (axes of a, axes of b), got {pairs!r}")
    of_a, of_b = (as_axes(as_ints(axes, argument), x.ndim, argument) for x, axes in zip((a, b), pairs, strict=True))
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise ArgumentError(f"{argument}: axes {of_a} of {a.shape} do not match axes {of_b} of {b.shape}")
    return of_a, of_b


def _as_matrices(x: Tensor, batch: Sequence[int], contract: Sequence[int]) -> tuple[Tensor, list[int]]:
    """(batch, free, contracted), and the free extents."""
    if set(batch) & set(contract):
        raise ArgumentError(f"an axis of {x.shape} is in both batch {batch} and contract {contract}")
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *contract)]
    extents = [math.prod(x.shape[axis] for axis in group) for group in (batch, free, contract)]
    return reshape(permute_dims(x, (*batch, *free, *contract)), extents), [x.shape[axis] for axis in free]


def dot_general(
    a: Any,
    b: Any,
    contract: AxisPairs = ((1,), (0,)),
    batch: AxisPairs = ((), ()),
    *,
    precision: str | None = None,
    out_dtype: Any = None,
) -> Tensor:
    """Sums products over the `contract` axes. The result has the batch axes, then a's other axes, then b's.

    `precision="tf32"` lets float32 operands be rounded to 11 bits where that is faster.
    """
    check_precision(precision)
    a, b = _pair(a, b)
    contract, batch = _paired_axes(a, b, contract, "contract"), _paired_axes(a, b, batch, "batch")
    result = product_dtype(a, b) if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    a, b, accumulator = multiplied(a, b, result)
    (left, rows), (right, columns) = _as_matrices(a, batch[0], contract[0]), _as_matrices(b, batch[1], contract[1])
    tf32 = precision == "tf32" and a.dtype == dtypes.float32
    product = a.graph.emit("dot", (left, right), (*left.shape[:2], right.shape[1]), accumulator, tf32=tf32)
    return astype(reshape(product, [*(a.shape[axis] for axis in batch[0]), *rows, *columns]), result)


def matmul(x1: Any, x2: Any, *, precision: str | None = None, out_dtype: Any = None) -> Tensor:
    a, b = _pair(x1, x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ArgumentError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    options: dict[str, Any] = {"precision": precision, "out_dtype": out_dtype}
    if a.ndim == 1 or b.ndim <= 2:
        return dot_general(a, b, ((-1,), (max(b.ndim - 2, 0),)), **options)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if same(math.prod(b.shape[:-2]), 1):
        return reshape(matmul(a, reshape(b, b.shape[-2:]), **options), (*batch, a.shape[-2], b.shape[-1]))
    a, b = (broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return dot_general(a, b, ((-1,), (-2,)), (range(len(batch)),) * 2, **options)


def tensordot(x1: Any, x2: Any, axes: int | AxisPairs = 2) -> Tensor:
    return dot_general(x1, x2, (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes)


def vecdot(x1: Any, x2: Any, axis: int = -1) -> Tensor:
    """A reduction rather than a `dot`, since no operand is used twice."""
    a, b = _pair(x1, x2)
    dtype = product_dtype(a, b)
    a, b = (moveaxis(astype(x, widened(dtype)), as_axis(axis, x.ndim), -1) for x in (a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ArgumentError(f"axis: {axis} has {a.shape[-1]} elements in x1 and {b.shape[-1]} in x2")
    a, b = broadcast_arrays(a, b)
    return astype(reductions.sum(a * b, -1), dtype)


_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def _labels(term: str, hidden: int) -> list[str]:
    """An ellipsis stands for `hidden` axes, labelled by their distance from its end."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise ArgumentError(f"subscripts: {term!r} is not made of letters and at most one ellipsis")
    return [*match[1], *(f".{k}" for k in range(hidden, 0, -1) if match[2]), *match[3]]


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(tensors):
        raise ArgumentError(f"subscripts: {subscripts!r} names {len(texts)} operands, but {len(tensors)} were given")
    hidden = [x.ndim - len(text.replace("...", "")) for text, x in zip(texts, tensors, strict=True)]
    terms = list(map(_labels, texts, hidden))
    for text, term, x in zip(texts, terms, tensors, strict=True):
        if len(term) != x.ndim:
            raise ArgumentError(f"subscripts: {text!r} does not fit an operand of shape {x.shape}")
    counts = Counter(label for term in terms for label in term)
    once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    output = _labels(right if arrow else "..." + "".join(once), max(hidden))
    if len(set(output)) != len(output) or not set(output) <= set(counts):
        raise ArgumentError(f"subscripts: the result {right!r} repeats a letter, or has one that no operand has")
    return terms, output


def _distinct(x: Tensor, term: Sequence[str], extents: dict[str, int]) -> tuple[Tensor, list[str]]:
    """Drops the axes that broadcast, and takes the diagonal of those that share a label."""
    term = [label for label, extent in zip(term, x.shape, strict=True) if extent == extents[label]]
    x = reshape(x, [extents[label] for label in term])
    labels = list(dict.fromkeys(term))
    if labels != term:
        shape = tuple(extents[label] for label in labels)
        x = gather(x, [positions(x.graph, shape, labels.index(label)) for label in term], shape)
    return x, labels


def _summed(x: Tensor, term: Sequence[str], needed: set[str], dtype: DType) -> tuple[Tensor, list[str]]:
    axes = [axis for axis, label in enumerate(term) if label not in needed]
    return reductions.sum(x, axes, dtype=dtype) if axes else x, [label for label in term if label in needed]


def _partial_dtype(common: DType, result: DType) -> DType:
    """For sums that are yet to be multiplied: they may not wrap or overflow where the result would not."""
    if common.is_float or result.is_float:
        return dtypes.float64 if dtypes.float64 in (common, result) else dtypes.float32
    return result if result.is_integer else common


def einsum(subscripts: str, *operands: Any, precision: str | None = None, out_dtype: Any = None) -> Tensor:
    """As NumPy's. The operands are multiplied from left to right."""
    if not isinstance(subscripts, str):
        raise ArgumentError(f"subscripts: expected a string such as 'ij,jk->ik', got {subscripts!r}")
    tensors = [as_tensor(x, graph_of(*operands), f"operand {k}") for k, x in enumerate(operands, 1)]
    terms, output = _parse(subscripts, tensors)
    extents: dict[str, int] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        for label, extent in zip(term, tensor.shape, strict=True):
            known = extents.setdefault(label, extent)
            if same(extent, 1) or (not same(known, 1) and extent == known):
                continue  # with no question about a dynamic size being 1
            if known == 1:
                extents[label] = extent
            elif extent != 1:
                raise ArgumentError(f"subscripts: {label!r} is {extents[label]} in one place and {extent} in another")
    (x, term), *rest = (_distinct(tensor, term, extents) for tensor, term in zip(tensors, terms, strict=True))
    common = functools.reduce(_promoted, (tensor.dtype for tensor in tensors))
    result = common if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    partial = _partial_dtype(common, result)
    between = common if common.is_float else partial  # a chain of narrow floats stays on the matrix units
    for position, (y, other) in enumerate(rest, 1):
        later = set(output).union(*(labels for _, labels in rest[position:]))
        x, term = _summed(x, term, later.union(other), partial)
        y, other = _summed(y, other, later.union(term), partial)
        if is_float8(x.dtype) != is_float8(y.dtype):  # only one of them was summed
            x, y = astype(x, partial), astype(y, partial)
        shared = [label for label in term if label in other]
        batch, contract = (
            [label for label in shared if label in later],
            [label for label in shared if label not in later],
        )
        pairs = [([term.index(k) for k in group], [other.index(k) for k in group]) for group in (contract, batch)]
        x = dot_general(x, y, *pairs, precision=precision, out_dtype=result if position == len(rest) else between)
        term = batch + [label for label in (*term, *other) if label not in shared]
    x, term = _summed(astype(x, result), term, set(output), result)
    return permute_dims(x, [term.index(label) for label in output])
