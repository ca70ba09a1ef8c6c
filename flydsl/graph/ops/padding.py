"""`fg.pad`, with NumPy's modes. Those that repeat elements are index arithmetic, so they fuse like any view."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flydsl import dtypes
from flydsl.errors import ArgumentError
from flydsl.graph.ir.core import Number
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops import elementwise, manipulation, reductions, sorting
from flydsl.graph.ops.checks import replaced
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import maximum, minimum, where
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, upper_bound


def _mirrored(at: Tensor, last: Extent, reach: Extent) -> Tensor:
    """Folds coordinates into 0 to `last`. None is more than `reach` outside."""
    return last - abs(last - (abs(at) if reach <= last else at % (2 * last)))


# From a coordinate that may be outside an axis, its extent and the widest padding, to the element that stands there.
_REPEATING: dict[str, Callable[[Tensor, Extent, Extent], Tensor]] = {
    "edge": lambda at, n, _: minimum(maximum(at, 0), n - 1),
    "reflect": lambda at, n, reach: _mirrored(at, n - 1, reach) if upper_bound(n) > 1 else at * 0,
    "symmetric": lambda at, n, reach: minimum(_mirrored(2 * at + 1, 2 * n, 2 * reach) // 2, n - 1),
    "wrap": lambda at, n, _: at % n,
}
_STATISTICS: dict[str, Callable[..., Tensor]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": lambda x, *axis, **options: reductions.mean(astype(x, _real(x)), *axis, **options),
    "median": lambda x, axis, keepdims: _median(x, axis),
}
MODES = ("constant", *_REPEATING, *_STATISTICS, "linear_ramp", "empty")


def pad(x: Any, pad_width: Any, value: Number = 0, *, mode: str = "constant") -> Tensor:
    """`pad_width` is a (before, after) pair for each axis, or one pair or one integer for all of them.

    `mode` is one of `np.pad`'s. `value` is the constant, or where a "linear_ramp" ends.
    """
    x = as_tensor(x)
    if not isinstance(mode, str) or mode not in MODES:
        raise ArgumentError(f"mode: expected one of {', '.join(map(repr, MODES))}, got {mode!r}")
    constant = manipulation.pad(x, pad_width, value)
    if mode in ("constant", "empty"):
        return constant
    if value != 0 and mode != "linear_ramp":
        raise ArgumentError(f'value: it needs mode="constant" or "linear_ramp", not {mode!r}')
    before = constant.value.node.attrs["before"]
    widths = {k: (before[k], n - x.shape[k] - before[k]) for k, n in enumerate(constant.shape) if n != x.shape[k]}
    if any(x.shape[axis] == 0 for axis in widths):
        raise ArgumentError(f"x: mode={mode!r} cannot extend an empty axis of {x.shape}")
    if mode in _REPEATING:
        return _repeated(x, widths, mode)
    for axis, pair in widths.items():  # as in NumPy, a later axis sees the padding of an earlier one
        x = _ramped(x, axis, pair, value) if mode == "linear_ramp" else _summarised(x, axis, pair, mode)
    return x


def _repeated(x: Tensor, widths: dict[int, tuple[Extent, Extent]], mode: str) -> Tensor:
    shape = tuple(extent + sum(widths.get(axis, ())) for axis, extent in enumerate(x.shape))
    at = [positions(x.graph, shape, axis, reach=4 * upper_bound(extent)) for axis, extent in enumerate(shape)]
    for axis, (before, after) in widths.items():
        at[axis] = _REPEATING[mode](at[axis] - before, x.shape[axis], max(before, after))
    return x.graph.emit("gather", (x, *at), shape, x.dtype, side="padding")


def _real(x: Tensor) -> dtypes.DType:
    return widened(x.dtype) if x.dtype.is_float else dtypes.float64


def _median(x: Tensor, axis: int) -> Tensor:
    """NumPy's, which is the mean of two middle elements."""
    lower = astype(sorting.median(x, axis, keepdims=True), _real(x))
    if x.shape[axis] % 2:
        return lower
    return lower / 2 + astype(sorting.kthvalue(x, x.shape[axis] // 2 + 1, axis, keepdims=True)[0], _real(x)) / 2


def _summarised(x: Tensor, axis: int, widths: tuple[Extent, Extent], mode: str) -> Tensor:
    line = _STATISTICS[mode](x, axis, keepdims=True)
    line = astype(elementwise.round(line) if mode in ("mean", "median") and x.dtype.is_integer else line, x.dtype)
    before, after = (manipulation.broadcast_to(line, replaced(x.shape, axis, width)) for width in widths)
    return manipulation.concat([before, x, after], axis)


def _ramped(x: Tensor, axis: int, widths: tuple[Extent, Extent], end: Number) -> Tensor:
    edges, (before, after) = _repeated(x, {axis: widths}, "edge"), widths
    at, last = positions(x.graph, edges.shape, axis), edges.shape[axis] - 1
    steps, count = where(at < before, at, last - at), where(at < before, at * 0 + before, at * 0 + after)
    ramp = end + (astype(edges, _real(x)) - end) / astype(count, _real(x)) * astype(steps, _real(x))
    return where(steps < count, astype(ramp if x.dtype.is_float else elementwise.floor(ramp), x.dtype), edges)
