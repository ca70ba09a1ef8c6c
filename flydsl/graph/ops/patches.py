"""Windows over a tensor's last axes as index arithmetic, from the side of the positions and from that of the elements.

Neither is ever stored. A reduction over the window's axes becomes a `LoopNest`, in which neighbours share their loads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from flydsl.graph.ir.convolution_nodes import Window
from flydsl.graph.ir.core import Number
from flydsl.graph.ops import reductions
from flydsl.graph.ops.creation import positions
from flydsl.graph.ops.elementwise import where
from flydsl.graph.ops.manipulation import pad
from flydsl.graph.ops.promotion import astype
from flydsl.graph.ops.revisions import OVERLAP_ADD, revised
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, upper_bound


def _positions(x: Tensor, shape: Sequence[Extent]) -> list[Tensor]:
    reach = 2 * max(map(upper_bound, (*x.shape, *shape)))
    return [positions(x.graph, tuple(shape), axis, reach=reach) for axis in range(len(shape))]


def _gather(x: Tensor, indices: Sequence[Tensor], window: Window, side: str) -> Tensor:
    return x.graph.emit("gather", (x, *indices), indices[-1].shape, x.dtype, window=window, side=side)


@revised("pooling")
def patches(x: Tensor, window: Window, counts: Sequence[Extent], fill: Number) -> Tensor:
    """(..., *positions, *taps): the elements that each of `counts` windows meets, with `fill` in the padding."""
    rank = len(window.taps)
    lead = x.ndim - rank
    margins = [(max(before, 0), max(after, 0)) for before, after in zip(window.before, window.after, strict=True)]
    x, shape = pad(x, [(0, 0)] * lead + margins, fill), (*x.shape[:lead], *counts, *window.taps)
    at = _positions(x, shape)
    axes = enumerate(zip(window.stride, window.dilation, window.before, strict=True), lead)
    space = [at[k] * s + at[k + rank] * d + max(-before, 0) for k, (s, d, before) in axes]
    unpadded = replace(window, before=tuple(min(before, 0) for before in window.before), after=(0,) * rank)
    return _gather(x, [*at[:lead], *space], unpadded, "patches")


class Covering(NamedTuple):
    """The tensors are (..., *space, *windows)."""

    values: Tensor
    taps: list[Tensor]  # for each axis, the window's tap that meets the element
    beyond: list[tuple[int, int]]  # the padding of a filter that keeps those in range even where no tap does
    met: Tensor | None  # where one does, unless that is everywhere


def covering(y: Tensor, window: Window, space: Sequence[Extent], *, by_tap: bool = False) -> Covering:
    """For each element of `space`, the values in `y` of the windows that span it, or 0 where there is no window.

    `y` is (..., *positions), or if `by_tap` it has a value for each tap as `patches` has.
    """
    rank = len(window.taps)
    lead = y.ndim - rank * (1 + by_tap)
    axes = list(
        zip(window.taps, window.spans, window.stride, window.dilation, window.before, window.after, strict=True)
    )
    counts = [taps if s == 1 else -(-span // s) for taps, span, s, *_ in axes]
    gaps = [d if s == 1 else 1 for _, _, s, d, *_ in axes]  # between the windows that can meet one element
    margins = [
        (max((count - 1) * gap - before // s, 0), max((s + span - 2 - after) // s, 0))
        for (_, span, s, _, before, after), count, gap in zip(axes, counts, gaps, strict=True)
    ]
    limits = [
        count if s == 1 else (count * s - 1) // d + 1 for (_, _, s, d, *_), count in zip(axes, counts, strict=True)
    ]
    beyond = [(0, limit - n) for limit, n in zip(limits, window.taps, strict=True)]
    y, shape = pad(y, [(0, 0)] * lead + margins + beyond * by_tap), (*y.shape[:lead], *space, *counts)
    at = _positions(y, shape)
    indices, taps, met = at[:lead], [], None
    for k, ((_, span, s, d, before, _), count, gap) in enumerate(zip(axes, counts, gaps, strict=True)):
        padded, back = at[lead + k] + before % s, (count - 1) - at[lead + rank + k]
        indices.append(padded // s + (margins[k][0] + before // s) - back * gap)
        distance = padded % s + back * s
        taps.append(back if s == 1 else distance // d)
        if s > 1 and (d > 1 or span % s):
            hit = distance < span if d == 1 else (distance < span) & (distance % d == 0)
            met = hit if met is None else met & hit
    values = _gather(y, indices + taps * by_tap, window, "covering")
    return Covering(values if met is None else where(met, values, 0), taps, beyond, met)


@revised(OVERLAP_ADD)
def overlap_add(y: Tensor, window: Window, space: Sequence[Extent]) -> Tensor:
    """The transpose of `patches`: each element of `space` is the sum of the taps that meet it."""
    terms = covering(y, window, space, by_tap=True).values
    return astype(reductions.sum(terms, range(-len(space), 0)), y.dtype)
