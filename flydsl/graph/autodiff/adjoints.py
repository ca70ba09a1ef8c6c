"""The gradient of each op. Importing this module fills `backward.ADJOINTS`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from flydsl import dtypes
from flydsl.errors import TraceError
from flydsl.graph.autodiff.backward import ADJOINTS, Cotangents, Tape
from flydsl.graph.autodiff.derivatives import DERIVATIVES
from flydsl.graph.autodiff.loop_gradient import loop_gradient
from flydsl.graph.ir.core import Combiner, Function, Node
from flydsl.graph.ir.nodes import operation
from flydsl.graph.ir.rounding import is_float8, widened
from flydsl.graph.ops import reductions
from flydsl.graph.ops.checks import replaced
from flydsl.graph.ops.convolution import Convolution
from flydsl.graph.ops.creation import full_like, ones_like, positions, zeros_like
from flydsl.graph.ops.elementwise import isnan, where
from flydsl.graph.ops.grouped_products import grouped_matmul
from flydsl.graph.ops.loops import inline, iterate
from flydsl.graph.ops.manipulation import (
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    pad_axis,
    permute_dims,
    reshape,
    sliced,
    split,
)
from flydsl.graph.ops.patches import overlap_add
from flydsl.graph.ops.products import dot_general
from flydsl.graph.ops.promotion import astype
from flydsl.graph.ops.scans import cumulative_sum, emit_scan, scan, shifted
from flydsl.graph.ops.scatters import Places, put_along_axis, scatter_at
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import is_dynamic, same

Tensors = list[Tensor]


def _of_one_operand(op: str) -> Callable[[Callable[[Node, Tensor, Tensor], Tensor]], None]:
    def register(rule: Callable[[Node, Tensor, Tensor], Tensor]) -> None:
        ADJOINTS[op] = lambda node, operands, results, cotangents, wanted: [rule(node, operands[0], cotangents[0])]

    return register


@_of_one_operand("reshape")
def _reshape(node: Node, x: Tensor, g: Tensor) -> Tensor:
    return reshape(g, x.shape)


@_of_one_operand("transpose")
def _transpose(node: Node, x: Tensor, g: Tensor) -> Tensor:
    return permute_dims(g, [node.attrs["axes"].index(axis) for axis in range(x.ndim)])


@_of_one_operand("broadcast")
def _broadcast(node: Node, x: Tensor, g: Tensor) -> Tensor:
    # Until a trace has been repeated, two dynamic sizes that must be equal are not yet the same.
    pairs = enumerate(zip(x.shape, g.shape, strict=True))
    stretched = [axis for axis, (old, new) in pairs if not same(old, new) and (same(old, 1) or old != new)]
    return reductions.sum(g, stretched, keepdims=True)


@_of_one_operand("slice")
def _slice(node: Node, x: Tensor, g: Tensor) -> Tensor:
    if not g.size:
        return zeros_like(x)
    for axis, (start, step) in enumerate(zip(node.attrs["starts"], node.attrs["steps"], strict=True)):
        count = g.shape[axis]
        if step < 0:
            g, start, step = flip(g, axis), start + (count - 1) * step, -step
        spaced = reshape(pad_axis(expand_dims(g, axis + 1), axis + 1, 0, step - 1, 0), replaced(g.shape, axis, -1))
        span = (count - 1) * step + 1
        g = pad_axis(sliced(spaced, {axis: slice(span)}), axis, start, x.shape[axis] - start - span, 0)
    return g


@_of_one_operand("pad")
def _pad(node: Node, x: Tensor, g: Tensor) -> Tensor:
    return sliced(g, {axis: slice(before, before + x.shape[axis]) for axis, before in enumerate(node.attrs["before"])})


def _elementwise(
    node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]
) -> Cotangents:
    wide = [astype(x, widened(x.dtype)) for x in (*cotangents, *results, *operands)]
    rules = zip(DERIVATIVES[operation(node)], wanted, strict=True)
    return [rule(*wide) if rule and needed else None for rule, needed in rules]


def _concat(node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]) -> Cotangents:
    return split(cotangents[0], [x.shape[node.attrs["axis"]] for x in operands], node.attrs["axis"])


def _gather(node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]) -> Cotangents:
    if node.attrs.get("side") == "patches" and not is_dynamic(*(window := node.attrs["window"]).taps):
        rank, space = len(window.taps), operands[0].shape[-len(window.taps) :]
        if same(window.positions(space), results[0].shape[-2 * rank : -rank]):
            return [overlap_add(cotangents[0], window, space)]
    return [scatter_at(zeros_like(operands[0]), Places(operands[1:], results[0].shape), cotangents[0], "add")]


def _scatter(node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]) -> Cotangents:
    (_, updates, *indices), (g,) = operands, cotangents
    places = Places(indices, updates.shape, node.attrs["drops"])
    kept = g if node.attrs["combine"] == "add" else scatter_at(g, places, zeros_like(updates), None)
    return [kept, places.read(g)]


def _dot(node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]) -> Cotangents:
    # The cotangent is rounded to the operands' dtype, so that both products run on the matrix units.
    dtype = dtypes.bfloat16 if is_float8(operands[0].dtype) else operands[0].dtype
    a, b, g = (astype(x, dtype) for x in (*operands, *cotangents))
    product = functools.partial(dot_general, batch=((0,), (0,)), precision="tf32" if node.attrs["tf32"] else None)
    return [product(g, b, ((2,), (1,))), product(g, a, ((1,), (1,)))]


def _grouped_dot(
    node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]
) -> Cotangents:
    dtype = dtypes.bfloat16 if is_float8(operands[0].dtype) else operands[0].dtype
    a, b, g = (astype(x, dtype) for x in (*operands[:2], *cotangents))
    product = functools.partial(grouped_matmul, ends=operands[2], precision="tf32" if node.attrs["tf32"] else None)
    if node.attrs["cuts"] == "rows":
        return [product(g, b), product(moveaxis(g, 0, 1), a), None]
    return [product(g, b), moveaxis(product(moveaxis(a, 0, 1), g), 0, 1), None]


def _convolution(
    node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]
) -> Cotangents:
    attrs = node.attrs
    convolution = Convolution(attrs["window"], attrs["groups"], "tf32" if attrs["tf32"] else None)
    return list(convolution.gradients(attrs["gives"], operands[0], operands[1], cotangents[0]))


def _total(terms: Sequence[Tensor]) -> Tensor:
    total: Tensor = functools.reduce(operator.add, terms)
    return total


def _jacobian(body: Function, operands: Sequence[Tensor], rows: Sequence[int]) -> tuple[Tensors, list[Tensors]]:
    """The body's results, and for each result in `rows` its derivative by each operand."""
    tape = Tape(lambda *xs: inline(body, xs), operands)
    results = list(tape.returned)
    return results, [tape.pull_back([results[row]], [ones_like(results[row])]) for row in rows]


def _through_scan(combiner: Combiner, operands: Tensors, cotangents: Tensors, axis: int) -> Cotangents:
    """With y[i] = combine(y[i - 1], x[i]), the cotangents of y follow a linear recurrence from the far end."""
    floats = [k for k, x in enumerate(operands) if x.dtype.is_float]
    size = len(floats)
    first = positions(operands[0].graph, operands[0].shape, axis) == 0
    # The first element meets itself, not the identity, at which the derivatives may well be NaN.
    states = emit_scan(operands, combiner, axis)
    earlier = [where(first, x, shifted(y, axis, 0)) for x, y in zip(operands, states, strict=True)]
    _, slopes = _jacobian(combiner.body, [*earlier, *operands], floats)
    matrix = [shifted(slopes[i][k], axis, 0, backwards=True) for k in floats for i in range(size)]

    def then(far: Sequence[Tensor], near: Sequence[Tensor]) -> Tensors:
        """Composes affine maps, each a row-major matrix and then a vector."""
        rows = [near[i * size : (i + 1) * size] for i in range(size)]
        columns = [far[j : size * size : size] for j in range(size)]
        products = [_total(list(map(operator.mul, row, column))) for row in rows for column in columns]
        return products + [_total([*map(operator.mul, row, far[-size:]), near[i - size]]) for i, row in enumerate(rows)]

    identity = [int(i == j) for i in range(size) for j in range(size)] + [0] * size
    common = max((operands[k].dtype for k in floats), key=lambda dtype: dtype.bits)
    maps = [astype(x, common) for x in (*matrix, *(cotangents[k] for k in floats))]
    totals = scan(maps, then, axis, reverse=True, init=identity)[-size:]
    parts: list[Tensor | None] = [None] * len(operands)
    for own, k in zip(totals, floats, strict=True):
        terms = [total * row[len(operands) + k] for total, row in zip(totals, slopes, strict=True)]
        parts[k] = where(first, own, _total(terms))
    return parts


def _scan(node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]) -> Cotangents:
    axis, combiner = node.attrs["axis"], node.attrs["combiner"]
    if node.attrs["exclusive"]:
        cotangents = [shifted(g, axis, 0, backwards=True) for g in cotangents]
    if combiner.builtin == "add":
        return [flip(cumulative_sum(flip(cotangents[0], axis), axis), axis)]
    return _through_scan(combiner, operands, cotangents, axis)


def _reduce(node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]) -> Cotangents:
    axes, combiner, x = node.attrs["axes"], node.attrs["combiner"], operands[0]
    if combiner.builtin == "add":
        return [broadcast_to(expand_dims(cotangents[0], axes), x.shape)]
    if combiner.builtin in ("maximum", "minimum"):
        wins = (x == expand_dims(results[0], axes)) | isnan(x)
        share = cotangents[0] / reductions.sum(wins, axes, dtype=x.dtype)
        return [where(wins, expand_dims(share, axes), 0)]
    # Any other reduction is the last element of a scan.
    front, length = range(len(axes)), reductions.count(x, axes)
    moved = [moveaxis(operand, axes, front) for operand in operands]
    lines = [reshape(operand, (length, *results[0].shape)) for operand in moved]
    last = positions(x.graph, lines[0].shape, 0) == length - 1
    parts = _through_scan(combiner, lines, [where(last, g, False) for g in cotangents], 0)
    return [None if part is None else moveaxis(reshape(part, moved[0].shape), front, axes) for part in parts]


def _iterate(node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]) -> Cotangents:
    """Runs the loop again, carrying the derivatives of its state by each operand, so that no step is stored."""
    count, until = len(results), node.attrs["until"]
    floats = [k for k in range(count) if results[k].dtype.is_float]
    sources = [k for k, needed in enumerate(wanted) if needed]
    entries = [(row, source) for row in floats for source in sources]
    dtype = max((widened(results[k].dtype) for k in floats), key=lambda dtype: dtype.bits)

    def step(state: Sequence[Tensor]) -> Tensors:
        so_far = dict(zip(entries, state[count:], strict=True))
        following, rows = _jacobian(node.attrs["step"], [*state[:count], *operands[count:]], floats)
        slopes = {row: [astype(x, dtype) for x in slope] for row, slope in zip(floats, rows, strict=True)}
        for row, source in entries:
            direct = [slopes[row][source]] if source >= count else []
            following.append(_total([slopes[row][k] * so_far[k, source] for k in floats] + direct))
        return following

    start = [*operands[:count], *(full_like(results[0], int(row == source), dtype=dtype) for row, source in entries)]
    stop = until and (lambda state: inline(until, [*state[:count], *operands[count:]])[0])
    final = dict(zip(entries, iterate(step, start, max_steps=node.attrs["max_steps"], until=stop)[count:], strict=True))
    return [
        _total([cotangents[row] * final[row, source] for row in floats]) if needed else None
        for source, needed in enumerate(wanted)
    ]


def _sort(node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]) -> Cotangents:
    return [put_along_axis(zeros_like(operands[0]), results[1], cotangents[0])]


def _handwritten(node: Node, *unused: object) -> Cotangents:
    name = getattr(node.attrs["function"], "__name__", "the function")
    raise TraceError(f"the gradient of {name} is unknown; give it one with vjp=", location=node.location)


ADJOINTS.update(
    elementwise=_elementwise,
    concat=_concat,
    gather=_gather,
    scatter=_scatter,
    dot=_dot,
    convolution=_convolution,
    scan=_scan,
    sort=_sort,
    grouped_dot=_grouped_dot,
    reduce=_reduce,
    iterate=_iterate,
    loop=loop_gradient,
    custom=_handwritten,
    kernel_call=_handwritten,
)
