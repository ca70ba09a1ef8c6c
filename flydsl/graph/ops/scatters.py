"""Updates of some elements. Each gives a new tensor; donating the old one lets it happen in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.errors import ArgumentError, BoundsError
from flydsl.graph.autodiff.custom_gradients import custom_vjp
from flydsl.graph.ir.core import Shape
from flydsl.graph.ir.rounding import PRECISION, integer_range, widened
from flydsl.graph.ops import reductions
from flydsl.graph.ops.checks import as_axis, as_extent, broadcast_shapes, replaced
from flydsl.graph.ops.creation import positions, zeros_like
from flydsl.graph.ops.elementwise import isfinite, isnan, maximum, trunc, where
from flydsl.graph.ops.indexing import (
    Picks,
    as_index,
    check_mode,
    gather,
    gather_or_fill,
    selected_indices,
    take,
)
from flydsl.graph.ops.manipulation import broadcast_to, reshape
from flydsl.graph.ops.promotion import NUMBERS, as_tensor, astype, bitcast, fitting
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import upper_bound

FEW_COMPARISONS, SHORT_COUNT = 1 << 20, 1 << 13  # to test each number for each bin takes one launch, and no atomics
_COMBINES = (None, "add", "maximum", "minimum")
WriteMode = Literal["raise", "clip", "wrap", "drop"]
_WRITE_MODES = ("raise", "clip", "wrap", "drop")


class Places(NamedTuple):
    """Where updates of `shape` go: an index for each axis of the destination. It `drops` those out of range."""

    indices: Sequence[Tensor]
    shape: Shape
    drops: bool = False

    def write(self, base: Tensor, updates: Tensor, combine: str | None) -> Tensor:
        operands = (base, updates, *self.indices)
        return base.graph.emit("scatter", operands, base.shape, base.dtype, combine=combine, drops=self.drops)

    def read(self, x: Tensor, dropped: float = 0) -> Tensor:
        """What each update finds at its place."""
        return (
            gather_or_fill(x, self.indices, self.shape, dropped) if self.drops else gather(x, self.indices, self.shape)
        )


def _bits_dtype(dtype: DType) -> DType:
    return dtypes.BY_NAME[f"int{dtype.bits}"]


def _reordered(bits: Tensor) -> Tensor:
    """Maps a float's bits to integers in the same order, and back."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & integer_range(bits.dtype)[1])


def _float_extreme(base: Tensor, updates: Tensor, places: Places, combine: str) -> Tensor:
    integer = _bits_dtype(base.dtype)
    winning = integer_range(integer)[combine == "maximum"]  # whose bits are a NaN's
    keys = [where(isnan(x), winning, _reordered(bitcast(x, integer))) for x in (base, updates)]
    return bitcast(_reordered(places.write(keys[0], keys[1], combine)), base.dtype)


def _repeatable_sum(base: Tensor, updates: Tensor, places: Places) -> Tensor:
    """Adds in fixed point, scaled for each destination by its largest update: integer sums ignore the order."""
    dtype, integer, fraction = base.dtype, _bits_dtype(base.dtype), PRECISION[base.dtype] - 1
    finite = where(isfinite(updates), updates, 0)
    exponents = bitcast(abs(finite), integer) >> fraction
    largest = places.write(zeros_like(base, dtype=integer), exponents, "maximum")
    unit = bitcast(maximum(largest, 1) << fraction, dtype)
    scale = 2.0 ** (61 - upper_bound(updates.size).bit_length())  # so that no sum overflows 63 bits
    rest, total, weight = finite / places.read(unit, 1), zeros_like(base), 1.0
    for _ in range(dtype.bits // 32):
        whole = trunc(rest * scale)
        rest, weight = rest * scale - whole, weight / scale
        sums = places.write(zeros_like(base, dtype=dtypes.int64), astype(whole, dtypes.int64), "add")
        total = total + astype(sums, dtype) * weight
    # Infinities and NaNs give the same sum in any order.
    return places.write(base + total * unit, where(isfinite(updates), 0, updates), "add")


def _last_updates(updates: Tensor, picks: Picks, drops: bool) -> Tensor:
    """Each update replaced by the last one for its place, so that it does not matter which of them stays."""
    block = broadcast_shapes(*(index.shape for index in picks.indices))
    count = math.prod(block)
    if upper_bound(count) < 2 or not updates.size or 0 in picks.extents:
        return updates
    places = Places([broadcast_to(index, block) for index in picks.indices], block, drops)
    numbers = reshape(positions(updates.graph, (count,), 0), block)
    last = places.read(places.write(updates.graph.constant(0, picks.extents, numbers.dtype), numbers, "maximum"))
    flat = (*updates.shape[: picks.place], count, *updates.shape[picks.place + len(block) :])

    def forward(u: Tensor) -> Tensor:
        return take(reshape(u, flat), last, picks.place, mode="clip")

    # As with any overwrite, each update gets the cotangent of its place.
    result: Tensor = custom_vjp(forward, lambda inputs, result, cotangent: cotangent)(updates)
    return result


def _composite(base: Tensor, updates: Tensor, places: Places, combine: str) -> Tensor:
    """Float scatters that go through integers, which carry no gradient of their own."""

    def forward(x: Tensor, u: Tensor) -> Tensor:
        return _repeatable_sum(x, u, places) if combine == "add" else _float_extreme(x, u, places, combine)

    def backward(inputs: Sequence[Tensor], result: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        if combine == "add":
            return cotangent, places.read(cotangent)
        kept, won = inputs[0] == result, inputs[1] == places.read(result)
        share = cotangent / places.write(astype(kept, dtypes.int32), astype(won, dtypes.int32), "add")
        return where(kept, share, 0), where(won, places.read(share), 0)

    result: Tensor = custom_vjp(forward, backward)(base, updates)
    return result


def scatter_at(base: Tensor, places: Places, updates: Tensor, combine: str | None, repeatable: bool = False) -> Tensor:
    if combine not in _COMBINES:
        raise ArgumentError(f"combine: expected one of {_COMBINES}, got {combine!r}")
    if updates.size and not base.size:
        if places.drops:
            return base
        raise BoundsError(f"cannot put elements into a tensor of shape {base.shape}")
    updates = astype(updates, base.dtype)
    if combine is None:
        return places.write(base, updates, None)
    working = widened(base.dtype) if base.dtype.is_float or base.dtype.bits >= 32 else dtypes.int32
    wide, updates = astype(base, working), astype(updates, working)
    native = not working.is_float or (combine == "add" and not repeatable)
    return astype(
        places.write(wide, updates, combine) if native else _composite(wide, updates, places, combine), base.dtype
    )


def _updates(x: Tensor, updates: Any, shape: Sequence[int]) -> Tensor:
    if isinstance(updates, NUMBERS):
        updates = x.graph.constant(fitting(updates, x.dtype, "updates"), (), x.dtype)
    tensor = as_tensor(updates, x.graph, "updates")
    if broadcast_shapes(tensor.shape, shape) != tuple(shape):
        raise ArgumentError(f"updates: shape {tensor.shape} does not broadcast to the selected {tuple(shape)}")
    return broadcast_to(astype(tensor, x.dtype), shape)


def _scatter(x: Tensor, places: Places, picks: Picks, updates: Any, combine: str | None, repeatable: bool) -> Tensor:
    updates = _updates(x, updates, places.shape)
    if repeatable and combine is None:
        updates = _last_updates(updates, picks, places.drops)
    return scatter_at(x, places, updates, combine, repeatable)


def scatter(
    x: Any, key: Any, updates: Any, *, combine: str | None = None, repeatable: bool = False, mode: WriteMode = "raise"
) -> Tensor:
    """`x` with `updates` at `x[key]`. `combine` is None to overwrite, "add", "maximum" or "minimum".

    Of several updates that overwrite one element, any may stay, and float additions to one element happen in any
    order. With `repeatable`, the last update stays, and sums are the same in every run. An update that is out of range
    goes to the nearer end with the mode "clip", counts round the axis with "wrap", and is left out with "drop".
    """
    check_mode(mode, _WRITE_MODES)
    x = as_tensor(x, graph_of(x, updates))
    indices, shape, picks = selected_indices(x, key, mode)
    return _scatter(x, Places(indices, shape, mode == "drop"), picks, updates, combine, repeatable)


def put_along_axis(
    x: Any,
    indices: Any,
    updates: Any,
    axis: int = -1,
    *,
    combine: str | None = None,
    repeatable: bool = False,
    mode: WriteMode = "raise",
) -> Tensor:
    """A scatter to the elements that `take_along_axis` reads."""
    check_mode(mode, _WRITE_MODES)
    x = as_tensor(x, graph_of(x, indices, updates))
    axis = as_axis(axis, x.ndim)
    index = as_index(x, axis, indices, mode)
    if index.ndim != x.ndim:
        raise ArgumentError(f"indices: shape {index.shape} does not have the rank of x, of shape {x.shape}")
    shape = replaced(x.shape, axis, index.shape[axis])
    every = [broadcast_to(index, shape) if each == axis else positions(x.graph, shape, each) for each in range(x.ndim)]
    return _scatter(x, Places(every, shape, mode == "drop"), Picks(every, x.shape, 0), updates, combine, repeatable)


def bincount(x: Any, weights: Any = None, *, length: int) -> Tensor:
    """How often each of 0 to `length` - 1 occurs in `x`, as int64, or the sums of their `weights`."""
    x, length = as_tensor(x, graph_of(x, weights)), as_extent(length, "length")
    if not x.dtype.is_integer or length < 0:
        raise ArgumentError(f"fg.bincount takes integers and a length of 0 or more, not {x.dtype} and {length}")
    counter = dtypes.int32 if upper_bound(x.size) < 1 << 31 else dtypes.int64
    terms = x.graph.constant(1, (), counter) if weights is None else as_tensor(weights, x.graph, "weights")
    wide = astype(x, dtypes.int64)
    dtype = terms.dtype if weights is None or terms.dtype.is_float else dtypes.int64
    if 0 < upper_bound(x.size * length) <= FEW_COMPARISONS and upper_bound(x.size) <= SHORT_COUNT:
        each = reshape(astype(_updates(x.graph.constant(0, (), dtype), terms, x.shape), widened(dtype)), (1, x.size))
        is_in_bin = reshape(wide, (1, x.size)) == positions(x.graph, (length, 1), 0)
        sums = astype(reductions.sum(where(is_in_bin, each, 0), 1, dtype=each.dtype), dtype)
    else:
        places = where(wide < 0, length, wide)
        sums = scatter(x.graph.constant(0, (length,), dtype), places, terms, combine="add", mode="drop")
    return astype(sums, dtypes.int64) if weights is None else sums
