"""Pooling: a reduction over each window. Its gradient is one over the windows that span each element.

Adaptive windows that differ in size are gathered instead, and the gradient of their maximum is a scatter.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.rounding import integer_range, widened
from flydsl.graph.ops.patches import covering, patches
from flydsl.graph.ops.promotion import index_dtype
from flydsl.sizes import is_dynamic, upper_bound
from flydsl.torch.aten.scatters import accumulated
from flydsl.torch.aten.table import lowers, per_axis, shape_of


def _places(windows: int, width: int) -> tuple[Tensor, Tensor]:
    return fg.iota((windows, 1), 0, dtype=fg.int32), fg.iota((1, width), 1, dtype=fg.int32)


class Windows:
    """Its tensors have the axes of the result's picture, and then those of a window.

    For each axis, `indices` has the element at each place of each window, and `ends` where each window stops.
    """

    def __init__(self, picture: Sequence[int], indices: Sequence[Tensor], ends: Sequence[Tensor]) -> None:
        self.picture, self.rank = tuple(picture), len(picture)
        self.places = tuple(range(-self.rank, 0))
        self.indices, self.ends = self._spread(indices), self._spread(ends)
        axes = zip(self.indices, self.ends, picture, strict=True)
        self.inside: Tensor = functools.reduce(
            operator.and_, ((k >= 0) & (k < fg.minimum(end, n)) for k, end, n in axes)
        )

    def _spread(self, tables: Sequence[Tensor]) -> list[Tensor]:
        spread = []
        for axis, table in enumerate(tables):
            shape = [1] * (2 * self.rank)
            shape[axis], shape[self.rank + axis] = table.shape
            spread.append(fg.reshape(table, shape))
        return spread

    @property
    def _key(self) -> tuple[Any, ...]:
        """A place outside reads an element that is then ignored."""
        return (..., *(fg.clip(index, 0, n - 1) for index, n in zip(self.indices, self.picture, strict=True)))

    def values(self, x: Tensor, fill: Any) -> Tensor:
        return fg.where(self.inside, x[self._key], fill)

    def counts(self, with_padding: bool) -> Any:
        counts = []
        for index, end, extent in zip(self.indices, self.ends, self.picture, strict=True):
            start = index[(..., *[slice(1)] * self.rank)]
            counts.append(end - start if with_padding else fg.minimum(end, extent) - fg.maximum(start, 0))
        return fg.squeeze(functools.reduce(operator.mul, counts), self.places)

    def average(self, x: Tensor, divisor: Any) -> Tensor:
        total = fg.sum(self.values(x, 0).to(widened(x.dtype)), self.places)
        return total / divisor if x.dtype.is_float else fg.trunc_divide(total, divisor)

    def spread_evenly(self, grad: Tensor, x: Tensor, divisor: Any) -> Tensor:
        share = fg.expand_dims(grad.to(widened(grad.dtype)) / divisor, self.places)
        return accumulated(x.shape, self._key, fg.where(self.inside, share, 0))

    def greatest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """With the index in the flattened picture of the first greatest element, or of the last NaN."""
        flat = self._flattened(self.indices)
        values = self.values(x, -math.inf if x.dtype.is_float else integer_range(x.dtype)[0])
        values = values.to(widened(x.dtype))
        peak = fg.max(values, self.places, keepdims=True)
        # One minimum finds both, because the rank of a NaN is negative and falls as its index rises.
        rank = fg.where(self.inside & (values == peak), flat, math.prod(self.picture))
        best = fg.min(fg.where(values != values, ~flat, rank), self.places)
        return fg.squeeze(peak, self.places), fg.where(best < 0, ~best, best)

    def _flattened(self, indices: Sequence[Tensor]) -> Tensor:
        flat: Any = 0
        for index, extent in zip(indices, self.picture, strict=True):
            flat = flat * extent + index.to(index_dtype(2 * upper_bound(math.prod(self.picture))))
        return flat

    def spread_to_greatest(self, grad: Tensor, x: Tensor, chosen: Tensor) -> Tensor:
        planes = math.prod(x.shape[: -self.rank])
        rows = (planes, math.prod(grad.shape[-self.rank :]))
        key = fg.iota(rows, 0, dtype=fg.int32), fg.reshape(chosen, rows)
        return fg.reshape(accumulated((planes, math.prod(self.picture)), key, fg.reshape(grad, rows)), x.shape)


class FixedWindows(Windows):
    """`ceil_mode` lets the last window along an axis reach past the padding."""

    def __init__(self, picture: Sequence[int], counts: Sequence[int], window: Window, ceil_mode: bool = False) -> None:
        self.window, self.positions, self.ceil_mode = window, tuple(counts), ceil_mode
        indices, ends = [], []
        for k, extent in enumerate(picture):
            number, place = _places(counts[k], window.taps[k])
            start = number * window.stride[k] - window.before[k]
            indices.append(start + place * window.dilation[k])
            ends.append(fg.minimum(start + window.spans[k], extent + window.after[k]))
        super().__init__(picture, indices, ends)

    def values(self, x: Tensor, fill: Any) -> Tensor:
        after = tuple(n + (s - 1) * self.ceil_mode for n, s in zip(self.window.after, self.window.stride, strict=True))
        return patches(x, replace(self.window, after=after), self.positions, fill)

    def counts(self, with_padding: bool) -> Any:
        is_whole = not self.ceil_mode and (with_padding or not any(self.window.before))
        return math.prod(self.window.taps) if is_whole else super().counts(with_padding)

    def spread_evenly(self, grad: Tensor, x: Tensor, divisor: Any) -> Tensor:
        if is_dynamic(*self.window.taps):
            return super().spread_evenly(grad, x, divisor)
        return fg.sum(covering(grad.to(widened(grad.dtype)) / divisor, self.window, self.picture).values, self.places)

    def spread_to_greatest(self, grad: Tensor, x: Tensor, chosen: Tensor) -> Tensor:
        if is_dynamic(*self.window.taps):
            return super().spread_to_greatest(grad, x, chosen)
        shape = (*self.picture, *[1] * self.rank)
        own = self._flattened([fg.iota(shape, axis, dtype=fg.int32) for axis in range(self.rank)])
        # Where there is no window the index is 0 too, but so is the gradient.
        grads, indices = (covering(y, self.window, self.picture).values for y in (grad, chosen))
        return fg.sum(fg.where(indices.to(own.dtype) == own, grads.to(widened(grad.dtype)), 0), self.places)


def _fixed(
    x: Tensor, result: Sequence[int], rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Windows:
    taps, steps, gaps, zeros = (tuple(per_axis(setting, rank)) for setting in (size, stride or size, dilation, padding))
    return FixedWindows(x.shape[-rank:], result[-rank:], Window(taps, steps, gaps, zeros, zeros), ceil_mode)


def _adaptive(x: Tensor, result: Sequence[int], rank: int) -> Windows:
    picture, counts = x.shape[-rank:], result[-rank:]
    axes = list(zip(picture, counts, strict=True))
    if all(not is_dynamic(extent, count) and count and extent and extent % count == 0 for extent, count in axes):
        sizes = [extent // count for extent, count in axes]
        return _fixed(x, result, rank, sizes, sizes, 0, 1, ceil_mode=False)
    indices, ends = [], []
    for extent, count in axes:
        width = max((-(-(k + 1) * extent // count) - k * extent // count for k in range(count)), default=1)
        number, place = _places(count, width)
        indices.append((number.to(fg.int64) * extent // count).to(fg.int32) + place)
        ends.append((((number.to(fg.int64) + 1) * extent + count - 1) // count).to(fg.int32))
    return Windows(picture, indices, ends)


def _register(rank: int) -> None:
    def averaging(
        x: Tensor,
        result: Sequence[int],
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> tuple[Windows, Any]:
        windows = _fixed(x, result, rank, size, stride, padding, 1, ceil_mode)
        return windows, divisor_override or windows.counts(count_include_pad)

    @lowers(f"avg_pool{rank}d")
    def avg_pool(out: Any, x: Tensor, *settings: Any) -> Tensor:
        windows, divisor = averaging(x, shape_of(out), *settings)
        return windows.average(x, divisor)

    @lowers(f"avg_pool{rank}d_backward")
    def avg_pool_backward(out: Any, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        windows, divisor = averaging(x, grad.shape, *settings)
        return windows.spread_evenly(grad, x, divisor)

    @lowers(f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(out: Any, x: Tensor, size: Any) -> Tensor:
        windows = _adaptive(x, shape_of(out), rank)
        return windows.average(x, windows.counts(True))

    @lowers(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_avg_pool_backward(out: Any, grad: Tensor, x: Tensor) -> Tensor:
        windows = _adaptive(x, grad.shape, rank)
        if isinstance(windows, FixedWindows) or is_dynamic(*x.shape[-rank:]) or 0 in grad.shape:
            return windows.spread_evenly(grad, x, windows.counts(True))
        # The windows that span an element are the adaptive windows of the opposite resizing.
        return _adaptive(grad, x.shape, rank).average(grad.to(widened(grad.dtype)) / windows.counts(True), 1)

    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        out: Any, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> tuple[Tensor, Tensor]:
        return _fixed(x, shape_of(out[0]), rank, size, stride, padding, dilation, ceil_mode).greatest(x)

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(out: Any, grad: Tensor, x: Tensor, *settings_and_indices: Any) -> Tensor:
        *settings, indices = settings_and_indices
        return _fixed(x, grad.shape, rank, *settings).spread_to_greatest(grad, x, indices)

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(out: Any, x: Tensor, size: Any) -> tuple[Tensor, Tensor]:
        return _adaptive(x, shape_of(out[0]), rank).greatest(x)

    @lowers(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_pool_backward(out: Any, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return _adaptive(x, grad.shape, rank).spread_to_greatest(grad, x, indices)


_register(2)
_register(3)
