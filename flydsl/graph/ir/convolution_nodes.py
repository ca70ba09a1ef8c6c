"""The `convolution` and `im2col` nodes: what their attributes are, when they are valid, and what they compute.

A convolution relates x of (batch, channels, *space), a filter of (filters, channels / groups, *taps), and y of
(batch, filters, *positions). The node takes two of those, in that order, and `gives` the third in the accumulator's
dtype: "y" is the convolution, "x" its transpose, and "filter" the filter's gradient. Its other attributes are `window`,
`groups` and `tf32`. A pass turns it into `im2col` and `dot` nodes before scheduling.

An `im2col` takes x of (batch, *space, groups * channels), and has the attributes `window`, `positions` and `depth`.
Its result is (groups, batch * positions, taps * depth): for each tap the group's channels, then zeros up to `depth`.
Its attribute `used` changes no value. It cuts the filters that will multiply it into equal runs, and has for each the
range of taps outside which those are zero; or it is empty. If it is `loose`, nothing depends on the zeros up to
`depth`, so an engine may read on into the next group.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from flydsl.graph.ir.core import Node, Shape, Value
from flydsl.graph.ir.rounding import Array
from flydsl.sizes import Extent

Role = Literal["x", "filter", "y"]
ROLES: tuple[Role, ...] = ("x", "filter", "y")


@dataclass(frozen=True)
class Window:
    """Along each axis, tap t at position p meets element `p * stride + t * dilation - before`.

    `before` and `after` count the zeros around the axis. Negative ones leave elements out.
    """

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @staticmethod
    def pointwise(rank: int) -> Window:
        return Window((1,) * rank, (1,) * rank, (1,) * rank, (0,) * rank, (0,) * rank)

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.dilation, strict=True))

    @property
    def overlaps(self) -> bool:
        return any(span > step for span, step in zip(self.spans, self.stride, strict=True))

    def positions(self, space: Sequence[Extent]) -> Shape:
        axes = zip(space, self.before, self.after, self.spans, self.stride, strict=True)
        return tuple((extent + before + after - span) // step + 1 for extent, before, after, span, step in axes)


def shapes_of(node: Node) -> dict[Role, Shape]:
    """Those of a convolution's x, filter and y."""
    given = [role for role in ROLES if role != node.attrs["gives"]]
    values = (*node.operands, *node.results)
    return {role: value.shape for role, value in zip((*given, node.attrs["gives"]), values, strict=True)}


def is_convolution(node: Node, result: Value, a: Value, b: Value) -> bool:
    shapes, groups = shapes_of(node), node.attrs["groups"]
    (batch, channels, *_), (filters, each, *taps) = shapes["x"], shapes["filter"]
    fits = shapes["y"][:2] == (batch, filters) and channels == each * groups and filters % groups == 0
    return fits and tuple(taps) == node.attrs["window"].taps and result.dtype.bits >= max(a.dtype.bits, b.dtype.bits)


def is_im2col(node: Node, result: Value, x: Value) -> bool:
    window, depth, (batch, *_, channels) = node.attrs["window"], node.attrs["depth"], x.shape
    matrix = batch * math.prod(node.attrs["positions"]), math.prod(window.taps) * depth
    groups = result.shape[0]
    return (
        x.dtype == result.dtype and result.shape[1:] == matrix and channels % groups == 0 < channels <= groups * depth
    )


def _meetings(window: Window, space: Shape, positions: Shape) -> Iterator[tuple[tuple[int, ...], tuple, tuple]]:
    """For each tap, the positions at which it meets an element rather than the padding, and those elements."""
    for tap in itertools.product(*map(range, window.taps)):
        axes = zip(positions, window.stride, tap, window.dilation, window.before, strict=True)
        met = [np.arange(count) * step + t * gap - before for count, step, t, gap, before in axes]
        inside = [np.flatnonzero((each >= 0) & (each < extent)) for each, extent in zip(met, space, strict=True)]
        yield tap, np.ix_(*inside), np.ix_(*(each[kept] for each, kept in zip(met, inside, strict=True)))


def convolution(node: Node, result: Value, a: Array, b: Array) -> Array:
    shapes, groups, gives = shapes_of(node), node.attrs["groups"], node.attrs["gives"]
    exact: Any = np.float64 if result.dtype.is_float else np.int64
    given = iter((a, b))
    arrays: list[Any] = [
        np.zeros(shapes[role], exact) if role == gives else next(given).astype(exact) for role in ROLES
    ]
    x, w, y = arrays
    x, y = (each.reshape(each.shape[0], groups, each.shape[1] // groups, *each.shape[2:]) for each in (x, y))
    w, space = w.reshape(groups, w.shape[0] // groups, *w.shape[1:]), "ijklmpqr"[: w.ndim - 2]
    with np.errstate(all="ignore"):
        for tap, in_y, in_x in _meetings(node.attrs["window"], x.shape[3:], y.shape[3:]):
            if gives == "y":
                y[(..., *in_y)] += np.einsum(f"ngc{space},goc->ngo{space}", x[(..., *in_x)], w[(..., *tap)])
            elif gives == "x":
                x[(..., *in_x)] += np.einsum(f"ngo{space},goc->ngc{space}", y[(..., *in_y)], w[(..., *tap)])
            else:
                w[(..., *tap)] = np.einsum(f"ngo{space},ngc{space}->goc", y[(..., *in_y)], x[(..., *in_x)])
        return np.asarray((x, w, y)[ROLES.index(gives)]).reshape(result.shape).astype(result.dtype.numpy)


def im2col(node: Node, result: Value, x: Array) -> Array:
    window, (batch, *space, channels), groups = node.attrs["window"], x.shape, result.shape[0]
    positions, every = node.attrs["positions"], slice(None)
    by_group = np.moveaxis(x.reshape(batch, *space, groups, channels // groups), -2, 0)
    patches = np.zeros((groups, batch, *positions, *window.taps, node.attrs["depth"]), x.dtype)
    for tap, in_y, in_x in _meetings(window, tuple(space), positions):
        patches[(every, every, *in_y, *tap, slice(channels // groups))] = by_group[(every, every, *in_x)]
    return patches.reshape(result.shape)
