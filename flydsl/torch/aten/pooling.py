"""Pooling: a gather of each window, and a reduction. Fixed and adaptive windows differ only in their bounds."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.ir.rounding import integer_range, widened
from flydsl.torch.aten.scatters import accumulated
from flydsl.torch.aten.table import lowers, per_axis, shape_of


class Axis(NamedTuple):
    """The windows along one axis. Rows are windows, and columns the places in one."""

    indices: Tensor
    inside: Tensor
    padded_count: Tensor  # of each window's places, with those in the padding


def _places(windows: int, width: int) -> tuple[Tensor, Tensor]:
    return fg.iota((windows, 1), 0, dtype=fg.int32), fg.iota((1, width), 1, dtype=fg.int32)


def _fixed_axis(extent: int, windows: int, width: int, stride: int, padding: int, dilation: int) -> Axis:
    window, place = _places(windows, width)
    start = window * stride - padding
    index = start + place * dilation
    return Axis(index, (index >= 0) & (index < extent), fg.minimum(extent + padding - start, width))


def _adaptive_axis(extent: int, windows: int) -> Axis:
    width = max((-(-(k + 1) * extent // windows) - k * extent // windows for k in range(windows)), default=1)
    window, place = _places(windows, width)
    start = (window.to(fg.int64) * extent // windows).to(fg.int32)
    end = (((window.to(fg.int64) + 1) * extent + windows - 1) // windows).to(fg.int32)
    return Axis(start + place, start + place < end, end - start)


class Windows:
    """Its tensors have the axes of the result's picture, and then those of a window."""

    def __init__(self, picture: Sequence[int], axes: Sequence[Axis]) -> None:
        self.picture, self.rank = tuple(picture), len(axes)
        self.places = tuple(range(-self.rank, 0))
        self._axes = axes
        self.inside: Tensor = functools.reduce(operator.and_, self._spread([axis.inside for axis in axes]))
        # A place outside reads an element that is then ignored.
        indices = [fg.clip(axis.indices, 0, extent - 1) for axis, extent in zip(axes, picture, strict=True)]
        self.key = (..., *self._spread(indices))

    @classmethod
    def fixed(
        cls, x: Tensor, result: Sequence[int], rank: int, size: Any, stride: Any, padding: Any, dilation: Any = 1
    ) -> Windows:
        settings = [per_axis(setting, rank) for setting in (size, stride or size, padding, dilation)]
        return cls(x.shape[-rank:], list(map(_fixed_axis, x.shape[-rank:], result[-rank:], *settings)))

    @classmethod
    def adaptive(cls, x: Tensor, result: Sequence[int], rank: int) -> Windows:
        return cls(x.shape[-rank:], list(map(_adaptive_axis, x.shape[-rank:], result[-rank:])))

    def _spread(self, tables: Sequence[Tensor]) -> list[Tensor]:
        spread = []
        for axis, table in enumerate(tables):
            shape = [1] * (2 * self.rank)
            shape[axis], shape[self.rank + axis] = table.shape
            spread.append(fg.reshape(table, shape))
        return spread

    def counts(self, with_padding: bool) -> Tensor:
        counts = [axis.padded_count if with_padding else self._count_inside(k) for k, axis in enumerate(self._axes)]
        return fg.squeeze(functools.reduce(operator.mul, self._spread(counts)), self.places)

    def _count_inside(self, position: int) -> Tensor:
        axis = self._axes[position]
        start = axis.indices[:, :1]
        return fg.minimum(start + axis.padded_count, self.picture[position]) - fg.maximum(start, 0)

    def average(self, x: Tensor, divisor: Any) -> Tensor:
        total = fg.sum(fg.where(self.inside, x.to(widened(x.dtype))[self.key], 0), self.places)
        return total / divisor if x.dtype.is_float else fg.trunc_divide(total, divisor)

    def spread_evenly(self, grad: Tensor, x: Tensor, divisor: Any) -> Tensor:
        share = fg.expand_dims(grad.to(widened(grad.dtype)) / divisor, self.places)
        return accumulated(x.shape, self.key, fg.where(self.inside, share, 0))

    def greatest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """With the index in the flattened picture of the first greatest element, or of the last NaN."""
        flat: Any = 0
        for index, extent in zip(self.key[1:], self.picture, strict=True):
            flat = flat * extent + index
        values = fg.where(self.inside, x[self.key], -math.inf if x.dtype.is_float else integer_range(x.dtype)[0])
        peak = fg.max(values, self.places, keepdims=True)
        # One minimum finds both, because the rank of a NaN is negative and falls as its index rises.
        rank = fg.where(self.inside & (values == peak), flat, math.prod(self.picture))
        best = fg.min(fg.where(values != values, ~flat, rank), self.places)
        return fg.squeeze(peak, self.places), fg.where(best < 0, ~best, best)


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
        windows = Windows.fixed(x, result, rank, size, stride, padding)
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
        windows = Windows.adaptive(x, shape_of(out), rank)
        return windows.average(x, windows.counts(True))

    @lowers(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_avg_pool_backward(out: Any, grad: Tensor, x: Tensor) -> Tensor:
        windows = Windows.adaptive(x, grad.shape, rank)
        return windows.spread_evenly(grad, x, windows.counts(True))

    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        out: Any, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> tuple[Tensor, Tensor]:
        return Windows.fixed(x, shape_of(out[0]), rank, size, stride, padding, dilation).greatest(x)

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(out: Any, x: Tensor, size: Any) -> tuple[Tensor, Tensor]:
        return Windows.adaptive(x, shape_of(out[0]), rank).greatest(x)

    @lowers(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward")
    def max_pool_backward(out: Any, grad: Tensor, x: Tensor, *settings_and_indices: Any) -> Tensor:
        planes = math.prod(x.shape[:-rank])
        rows = (planes, math.prod(grad.shape[-rank:]))
        key = fg.iota(rows, 0, dtype=fg.int32), fg.reshape(settings_and_indices[-1], rows)
        return fg.reshape(accumulated((planes, math.prod(x.shape[-rank:])), key, fg.reshape(grad, rows)), x.shape)


_register(2)
_register(3)
