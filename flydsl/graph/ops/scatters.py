"""Updates of some elements. Each gives a new tensor; donating the old one lets it happen in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.errors import ArgumentError, BoundsError
from flydsl.graph.autodiff.custom_gradients import custom_vjp
from flydsl.graph.ir.rounding import PRECISION, integer_range, widened
from flydsl.graph.ops.checks import as_axis, broadcast_shapes, replaced
from flydsl.graph.ops.creation import positions, zeros_like
from flydsl.graph.ops.elementwise import isfinite, isnan, maximum, trunc, where
from flydsl.graph.ops.indexing import as_index, gather, selected_indices
from flydsl.graph.ops.manipulation import broadcast_to
from flydsl.graph.ops.promotion import NUMBERS, as_tensor, astype, bitcast, fitting
from flydsl.graph.tracing.builder import graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import most

_COMBINES = (None, "add", "maximum", "minimum")


def _emit(base: Tensor, updates: Tensor, indices: Sequence[Tensor], combine: str | None) -> Tensor:
    return base.graph.emit("scatter", (base, updates, *indices), base.shape, base.dtype, combine=combine)


def _bits_dtype(dtype: DType) -> DType:
    return dtypes.BY_NAME[f"int{dtype.bits}"]


def _reordered(bits: Tensor) -> Tensor:
    """Maps a float's bits to integers in the same order, and back."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & integer_range(bits.dtype)[1])


def _float_extreme(base: Tensor, updates: Tensor, indices: Sequence[Tensor], combine: str) -> Tensor:
    integer = _bits_dtype(base.dtype)
    winning = integer_range(integer)[combine == "maximum"]  # whose bits are a NaN's
    keys = [where(isnan(x), winning, _reordered(bitcast(x, integer))) for x in (base, updates)]
    return bitcast(_reordered(_emit(keys[0], keys[1], indices, combine)), base.dtype)


def _repeatable_sum(base: Tensor, updates: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Adds in fixed point, scaled for each destination by its largest update: integer sums ignore the order."""
    dtype, integer, fraction = base.dtype, _bits_dtype(base.dtype), PRECISION[base.dtype] - 1
    finite = where(isfinite(updates), updates, 0)
    exponents = bitcast(abs(finite), integer) >> fraction
    largest = _emit(zeros_like(base, dtype=integer), exponents, indices, "maximum")
    unit = bitcast(maximum(largest, 1) << fraction, dtype)
    scale = 2.0 ** (61 - most(updates.size).bit_length())  # so that no sum overflows 63 bits
    rest, total, weight = finite / gather(unit, indices, updates.shape), zeros_like(base), 1.0
    for _ in range(dtype.bits // 32):
        whole = trunc(rest * scale)
        rest, weight = rest * scale - whole, weight / scale
        sums = _emit(zeros_like(base, dtype=dtypes.int64), astype(whole, dtypes.int64), indices, "add")
        total = total + astype(sums, dtype) * weight
    # Infinities and NaNs give the same sum in any order.
    return _emit(base + total * unit, where(isfinite(updates), 0, updates), indices, "add")


def _composite(base: Tensor, updates: Tensor, indices: Sequence[Tensor], combine: str) -> Tensor:
    """Float scatters that go through integers, which carry no gradient of their own."""

    def forward(x: Tensor, u: Tensor) -> Tensor:
        return _repeatable_sum(x, u, indices) if combine == "add" else _float_extreme(x, u, indices, combine)

    def backward(inputs: Sequence[Tensor], result: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        if combine == "add":
            return cotangent, gather(cotangent, indices, updates.shape)
        kept, won = inputs[0] == result, inputs[1] == gather(result, indices, updates.shape)
        share = cotangent / _emit(astype(kept, dtypes.int32), astype(won, dtypes.int32), indices, "add")
        return where(kept, share, 0), where(won, gather(share, indices, updates.shape), 0)

    result: Tensor = custom_vjp(forward, backward)(base, updates)
    return result


def scatter_at(
    base: Tensor, indices: Sequence[Tensor], updates: Tensor, combine: str | None, repeatable: bool = False
) -> Tensor:
    """`indices` has a tensor in the shape of `updates` for each axis of `base`."""
    if combine not in _COMBINES:
        raise ArgumentError(f"combine: expected one of {_COMBINES}, got {combine!r}")
    if updates.size and not base.size:
        raise BoundsError(f"cannot put elements into a tensor of shape {base.shape}")
    updates = astype(updates, base.dtype)
    if combine is None:
        return _emit(base, updates, indices, None)
    working = widened(base.dtype) if base.dtype.is_float or base.dtype.bits >= 32 else dtypes.int32
    wide, updates = astype(base, working), astype(updates, working)
    native = not working.is_float or (combine == "add" and not repeatable)
    return astype((_emit if native else _composite)(wide, updates, indices, combine), base.dtype)


def _updates(x: Tensor, updates: Any, shape: Sequence[int]) -> Tensor:
    if isinstance(updates, NUMBERS):
        updates = x.graph.constant(fitting(updates, x.dtype, "updates"), (), x.dtype)
    tensor = as_tensor(updates, x.graph, "updates")
    if broadcast_shapes(tensor.shape, shape) != tuple(shape):
        raise ArgumentError(f"updates: shape {tensor.shape} does not broadcast to the selected {tuple(shape)}")
    return broadcast_to(astype(tensor, x.dtype), shape)


def scatter(x: Any, key: Any, updates: Any, *, combine: str | None = None, repeatable: bool = False) -> Tensor:
    """`x` with `updates` at `x[key]`. `combine` is None to overwrite, "add", "maximum" or "minimum".

    Of several updates that overwrite one element, any may stay. Float additions to one element happen in any order,
    so their last bits can vary between runs unless `repeatable` is set.
    """
    x = as_tensor(x, graph_of(x, updates))
    indices, shape = selected_indices(x, key)
    return scatter_at(x, indices, _updates(x, updates, shape), combine, repeatable)


def put_along_axis(
    x: Any, indices: Any, updates: Any, axis: int = -1, *, combine: str | None = None, repeatable: bool = False
) -> Tensor:
    """A scatter to the elements that `take_along_axis` reads."""
    x = as_tensor(x, graph_of(x, indices, updates))
    axis = as_axis(axis, x.ndim)
    index = as_index(x, axis, indices)
    if index.ndim != x.ndim:
        raise ArgumentError(f"indices: shape {index.shape} does not have the rank of x, of shape {x.shape}")
    shape = replaced(x.shape, axis, index.shape[axis])
    every = [broadcast_to(index, shape) if each == axis else positions(x.graph, shape, each) for each in range(x.ndim)]
    return scatter_at(x, every, _updates(x, updates, shape), combine, repeatable)


class At:
    """`x.at[key].set(updates)` and its kin are `fg.scatter`."""

    def __init__(self, tensor: Tensor, key: Any = ...) -> None:
        self._tensor, self._key = tensor, key

    def __getitem__(self, key: Any) -> At:
        return At(self._tensor, key)

    def set(self, updates: Any) -> Tensor:
        return scatter(self._tensor, self._key, updates)

    def add(self, updates: Any, *, repeatable: bool = False) -> Tensor:
        return scatter(self._tensor, self._key, updates, combine="add", repeatable=repeatable)

    def max(self, updates: Any) -> Tensor:
        return scatter(self._tensor, self._key, updates, combine="maximum")

    def min(self, updates: Any) -> Tensor:
        return scatter(self._tensor, self._key, updates, combine="minimum")
