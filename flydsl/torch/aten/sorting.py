"""Sorts, selections and histograms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.torch.aten.table import lowers, shape_of, with_an_axis


def _against(x: Any, dim: int, count: Any, selects: bool = False) -> str | None:
    """Why PyTorch should find the first `count` elements along `dim`, or if it `selects`, the last of those."""
    length = x.shape[dim] if x.ndim else 1
    if not isinstance(length, int) or not isinstance(count or 0, int):
        return "flydsl would compile its sort again for each length of a dynamic axis, and for each k"
    return None


def _against_sort(x: Any, dim: int = -1, *_: Any, **__: Any) -> str | None:
    return _against(x, dim, None)


def _against_topk(x: Any, k: Any, dim: int = -1, *_: Any, **__: Any) -> str | None:
    return _against(x, dim, k)


def _against_kthvalue(x: Any, k: Any, dim: int = -1, *_: Any, **__: Any) -> str | None:
    return _against(x, dim, k, selects=True)


def _against_median(x: Any, dim: int, *_: Any, **__: Any) -> str | None:
    return _against(x, dim, None, selects=True)


def _against_histc(x: Any, bins: Any = 100, min: Any = 0, max: Any = 0) -> str | None:
    if not all(isinstance(end, int | float) and math.isfinite(end) for end in (min, max)) or np.float32(
        min
    ) >= np.float32(max):
        return "flydsl needs the range of a histogram as two finite numbers, the smaller first"
    if x.is_floating_point() and x.itemsize < 4:
        return "PyTorch's histogram of narrow floats rounds in its own way"
    is_whole = x.is_floating_point() or (min == int(min) and max == int(max))
    return None if is_whole else "the range of a histogram of integers has a fraction"


def _shaped(out: Any, results: tuple[Tensor, Tensor]) -> list[Tensor]:
    return [fg.reshape(result, shape_of(out[0])) for result in results]


@lowers("sort.default", "sort.stable", unless=_against_sort)
def sort(out: Any, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Tensor]:
    return _shaped(out, fg.sort(with_an_axis(x), dim, descending=descending, return_indices=True))


@lowers("topk.default", unless=_against_topk)
def topk(out: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return _shaped(out, fg.top_k(with_an_axis(x), k, dim, largest=largest))


@lowers("kthvalue.default", unless=_against_kthvalue)
def kthvalue(out: Any, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _shaped(out, fg.kthvalue(with_an_axis(x), k, dim))


@lowers("median.dim", unless=_against_median)
def median(out: Any, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return _shaped(out, fg.median(with_an_axis(x), dim, return_indices=True))


@lowers("histc.default", unless=_against_histc)
def histc(out: Any, x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    x = x if x.dtype.is_float else x.to(fg.int64)
    low, high = (fg.full((), end if x.dtype.is_float else int(end), dtype=x.dtype) for end in (min, max))
    scaled = (x - low) * bins
    if x.dtype == fg.float32:  # its fast division could take an element on an edge to the bin below
        place = (scaled.to(fg.float64) * (1 / float(np.float32(max) - np.float32(min)))).to(fg.float32)
    else:
        place = scaled / (high - low) if x.dtype.is_float else scaled // (high - low)
    return fg.bincount(fg.where((x >= low) & (x <= high), fg.minimum(place.to(fg.int32), bins - 1), bins), length=bins)
