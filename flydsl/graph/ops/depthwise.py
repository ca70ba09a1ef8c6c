"""Convolutions in which each filter reads one channel. They reuse too little for `im2col` and the matrix units.

Each is a sum over a window. The channels of x are the groups, and each group has `multiplier` filters.
"""

from __future__ import annotations

import math
from dataclasses import replace

from flydsl import dtypes
from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Shape
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops import reductions
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import where
from flydsl.graph.ops.indexing import gather
from flydsl.graph.ops.manipulation import expand_dims, pad, reshape
from flydsl.graph.ops.patches import covering, patches
from flydsl.graph.ops.products import product_dtype
from flydsl.graph.ops.promotion import astype
from flydsl.graph.ops.revisions import DEPTHWISE, revised
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, is_dynamic, upper_bound

FEW_FILTERS = 8  # of an image with one channel; so few would leave most of a matrix instruction idle
PARTIAL_SUMS = 1 << 21  # of a filter's gradient: enough to fill a device, and few beside the images
FEWEST_TERMS, MOST_TERMS, LONGEST_RUN = 64, 2048, 32  # of one partial sum, and of its run along the last axis


def is_depthwise(filter_shape: Shape, groups: int) -> bool:
    return filter_shape[1] == 1 and (groups > 1 or upper_bound(filter_shape[0]) <= FEW_FILTERS)


def _accumulator(a: Tensor, b: Tensor) -> dtypes.DType:
    dtype = product_dtype(a, b)
    return dtypes.int32 if dtype == dtypes.bool_ else widened(dtype)


def _times(a: Tensor, b: Tensor) -> Tensor:
    dtype = _accumulator(a, b)
    return astype(a, dtype) * astype(b, dtype)


def _sum(terms: Tensor, axes: list[int]) -> Tensor:
    return astype(reductions.sum(terms, axes), terms.dtype)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """Splits the channels into (groups, multiplier), if that is more than 1."""
    return x if x.shape[1] == groups else reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _for_each_filter(x: Tensor, filters: int) -> Tensor:
    return x if x.shape[1] == filters else expand_dims(x, 2)


@revised(DEPTHWISE)
def output(x: Tensor, weight: Tensor, shape: Shape, window: Window, groups: int) -> Tensor:
    rank, filters = len(window.taps), weight.shape[0]
    taps = _by_group(reshape(weight, (1, filters, *[1] * rank, *window.taps)), groups)
    terms = _times(_for_each_filter(patches(x, window, shape[2:], 0), filters), taps)
    return reshape(_sum(terms, list(range(-rank, 0))), shape)


@revised(DEPTHWISE)
def input(weight: Tensor, y: Tensor, shape: Shape, window: Window, groups: int) -> Tensor:
    rank, (values, taps, beyond, met) = len(window.taps), covering(y, window, shape[2:])
    wide = astype(weight, _accumulator(weight, y))
    wide = pad(reshape(wide, (weight.shape[0], *window.taps)), [(0, 0), *beyond])
    weights = gather(wide, [positions(y.graph, values.shape, 1), *taps], values.shape)
    if met is not None and max(window.dilation) > 1:  # 0 times an infinite weight would be NaN
        weights = where(met, weights, 0)
    terms = _by_group(astype(values, wide.dtype) * weights, groups)
    return _sum(terms, [2] * (terms.ndim > values.ndim) + list(range(-rank, 0)))


@revised(DEPTHWISE)
def filter(x: Tensor, y: Tensor, shape: Shape, window: Window, groups: int) -> Tensor:
    """One thread sums a chunk of the batch and the positions, and a second reduction adds the chunks."""
    rank, extents = len(window.taps), (y.shape[0], *y.shape[2:])
    sizes = _chunk(extents, upper_bound(math.prod(extents) * math.prod(shape)) // PARTIAL_SUMS)
    counts = [(extent + size - 1) // size for extent, size in zip(extents, sizes, strict=True)]
    whole = [count * size for count, size in zip(counts, sizes, strict=True)]
    ragged = [axis for axis, size in enumerate(sizes) if size > 1 and (is_dynamic(n := extents[axis]) or n % size)]
    extra = [sizes[axis] - 1 if axis in ragged else 0 for axis in range(rank + 1)]

    after = tuple(zeros + more * s for zeros, more, s in zip(window.after, extra[1:], window.stride, strict=True))
    x = pad(x, [(0, whole[0] - extents[0])] + [(0, 0)] * (rank + 1))
    y = pad(y, [(0, a - b) for a, b in zip((whole[0], y.shape[1], *whole[1:]), y.shape, strict=True)])
    seen = _for_each_filter(patches(x, replace(window, after=after), whole[1:], 0), y.shape[1])
    terms = _times(seen, _by_group(reshape(y, (*y.shape, *[1] * rank)), groups))
    first = terms.ndim - 2 * rank  # the first axis of the positions
    for axis in (axis for axis in ragged if axis):  # 0 times an infinite element of x would be NaN
        terms = where(positions(x.graph, terms.shape, first + axis - 1) < extents[axis], terms, 0)

    pairs = [n for pair in zip(counts, sizes, strict=True) for n in pair]
    terms = reshape(terms, (*pairs[:2], *terms.shape[1:first], *pairs[2:], *window.taps))
    partial = _sum(terms, [1, *range(first + 2, first + 1 + 2 * rank, 2)])
    return reshape(_sum(partial, [0, *range(first, first + rank)]), shape)


def _chunk(extents: tuple[Extent, ...], terms: int) -> list[int]:
    """The extents of a chunk of about this many terms. A divisor of an axis is preferred to a ragged end."""
    room, sizes = min(max(terms, FEWEST_TERMS), MOST_TERMS), []
    for k, extent in enumerate(reversed(extents)):
        limit = max(min(room, upper_bound(extent), LONGEST_RUN if k == 0 else room), 1)
        divisors = (
            () if is_dynamic(extent) else (n for n in range(limit, limit // 3 if k == 0 else 0, -1) if extent % n == 0)
        )
        sizes.append(next(iter(divisors), 1 << (limit.bit_length() - 1)))
        room //= sizes[-1]
    return sizes[::-1]
