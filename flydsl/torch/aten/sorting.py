"""Sorts, selections and histograms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.graph.ops.assertions import require
from flydsl.torch import private
from flydsl.torch.aten.table import lowers, shape_of, with_an_axis

# Many places of a few very long rows: PyTorch selects them with all its blocks, where we would sort the whole row.
MAX_K_OF_LONG_ROWS, LONG_ROW, FEW_ROWS = 2048, 1 << 21, 24


def _against_topk(read: set[int], x: Any, k: Any, dim: int = -1, *_: Any, **__: Any) -> str | None:
    length = x.shape[dim] if x.ndim else 1
    conditions = k > MAX_K_OF_LONG_ROWS, length > LONG_ROW, 4 * k < length, x.numel() < FEW_ROWS * length
    return (
        "PyTorch's own kernel is faster at this size" if all(map(private.statically_known_true, conditions)) else None
    )


def _against_histc(read: set[int], x: Any, bins: Any = 100, min: Any = 0, max: Any = 0) -> str | None:
    is_range = all(isinstance(end, int | float) and math.isfinite(end) for end in (min, max))
    if not is_range or not (min == max or np.float32(min) < np.float32(max)):
        return "flydsl needs the range of a histogram as two finite numbers, the smaller first"
    if x.is_floating_point() and x.itemsize < 4:
        return "PyTorch's histogram of narrow floats rounds in its own way"
    is_whole = x.is_floating_point() or (min == int(min) and max == int(max))
    return None if is_whole else "the range of a histogram of integers has a fraction"


def _shaped(out: Any, results: tuple[Tensor, Tensor]) -> list[Tensor]:
    return [fg.reshape(result, shape_of(out[0])) for result in results]


@lowers("sort.default", "sort.stable")
def sort(out: Any, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Tensor]:
    return _shaped(out, fg.sort(with_an_axis(x), dim, descending=descending, return_indices=True))


@lowers("topk.default", unless=_against_topk)
def topk(out: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return _shaped(out, fg.top_k(with_an_axis(x), k, dim, largest=largest))


@lowers("kthvalue.default")
def kthvalue(out: Any, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _shaped(out, fg.kthvalue(with_an_axis(x), k, dim))


@lowers("median.dim")
def median(out: Any, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return _shaped(out, fg.median(with_an_axis(x), dim, return_indices=True))


@lowers("median.default")
def median_of_all(out: Any, x: Tensor) -> Tensor:
    if not x.size:
        raise ArgumentError("it has no elements")
    median: Tensor = fg.median(fg.reshape(x, x.size))
    return median


@lowers("bincount", namespace="flydsl")
def bincount(out: Any, x: Tensor, weights: Tensor | None, length: int) -> Tensor:
    counted = require(x >= 0, x.to(fg.int64), "bincount takes no negative number")
    return fg.bincount(counted, weights if weights is None else weights.to(out.dtype), length=length)


@lowers("histc.default", unless=_against_histc)
def histc(out: Any, x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    x = x if x.dtype.is_float else x.to(fg.int64)
    low, high = (fg.full((), end if x.dtype.is_float else int(end), dtype=x.dtype) for end in (min, max))
    if min == max and x.size:  # PyTorch then takes the elements' own range
        low, high = fg.min(x), fg.max(x)
        low = require(fg.isfinite(low) & fg.isfinite(high), low, "the range of histc is not finite")
        low, high = fg.where(low == high, low - 1, low), fg.where(low == high, high + 1, high)
    scaled = (x - low) * bins
    if x.dtype == fg.float32:  # its fast division could take an element on an edge to the bin below
        place = (scaled.to(fg.float64) * (1 / (high - low).to(fg.float64))).to(fg.float32)
    else:
        place = scaled / (high - low) if x.dtype.is_float else scaled // (high - low)
    return fg.bincount(fg.where((x >= low) & (x <= high), fg.minimum(place.to(fg.int32), bins - 1), bins), length=bins)
