"""Sorts, selections and histograms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.graph.ops.assertions import require
from flydsl.torch import private
from flydsl.torch.aten.table import lowers, shape_of, with_an_axis

# As far as these limits, our kernels were at least as fast as PyTorch's on an H200, for few rows and for many.
# Beyond them PyTorch's one-sweep radix sort wins, or its radix selection, which sorts nothing that it drops.
MAX_SORTED = {8: 1 << 17, 4: 1 << 22, 2: 1 << 18, 1: 1 << 23}  # by the bytes of an element
MAX_SORTED_WITHOUT_INDICES = 1 << 25  # for elements of 4 bytes
MAX_LENGTH_FOR_ANY_TOP_K, MAX_LENGTH_FOR_ANY_RANK, MIN_ROWS_FOR_ANY_RANK = 4096, 1024, 4096
MAX_K, MAX_UNSORTED_K, MIN_LENGTH_PER_K = 2048, 1024, 16  # in longer rows
MAX_BINS = 1024

_DYNAMIC = "flydsl would compile its sort again for each length of a dynamic axis, and for each k"
_SLOWER = "PyTorch's own kernel may be faster at this size"


def _length(x: Any, dim: int) -> Any:
    return x.shape[dim] if x.ndim else 1


def _against_sort(read: set[int], x: Any, dim: int = -1, *_: Any, **__: Any) -> str | None:
    if not isinstance(length := _length(x, dim), int):
        return _DYNAMIC
    longest = MAX_SORTED_WITHOUT_INDICES if read == {0} and x.itemsize == 4 else MAX_SORTED[x.itemsize]
    return _SLOWER if length > longest else None


def _is_small_part(k: int, length: int) -> bool:
    return k <= min(MAX_K, length // MIN_LENGTH_PER_K)


def _against_topk(
    read: set[int], x: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> str | None:
    if not isinstance(length := _length(x, dim), int) or not isinstance(k, int):
        return _DYNAMIC
    is_faster = length <= MAX_LENGTH_FOR_ANY_TOP_K or (_is_small_part(k, length) and (sorted or k <= MAX_UNSORTED_K))
    return None if is_faster else _SLOWER


def _against_kthvalue(read: set[int], x: Any, k: Any, dim: int = -1, keepdim: bool = False) -> str | None:
    if not isinstance(length := _length(x, dim), int) or not isinstance(k, int):
        return _DYNAMIC
    if length > MAX_LENGTH_FOR_ANY_RANK:
        return None if _is_small_part(k, length) else _SLOWER
    return None if private.statically_known_true(x.numel() >= MIN_ROWS_FOR_ANY_RANK * length) else _SLOWER


def _against_median(read: set[int], x: Any, dim: int, keepdim: bool = False) -> str | None:
    return _against_kthvalue(read, x, _length(x, dim), dim)


def _against_histc(read: set[int], x: Any, bins: Any = 100, min: Any = 0, max: Any = 0) -> str | None:
    if not all(isinstance(end, int | float) and math.isfinite(end) for end in (min, max)) or np.float32(
        min
    ) >= np.float32(max):
        return "flydsl needs the range of a histogram as two finite numbers, the smaller first"
    if x.is_floating_point() and x.itemsize < 4:
        return "PyTorch's histogram of narrow floats rounds in its own way"
    if not isinstance(bins, int) or bins > MAX_BINS:
        return _SLOWER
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


@lowers("bincount", namespace="flydsl")
def bincount(out: Any, x: Tensor, weights: Tensor | None, length: int) -> Tensor:
    counted = require(x >= 0, x.to(fg.int64), "bincount takes no negative number")
    return fg.bincount(counted, weights if weights is None else weights.to(out.dtype), length=length)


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
