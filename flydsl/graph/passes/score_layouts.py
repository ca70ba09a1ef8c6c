"""Follows the elements of a dot's result through reshapes and transposes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flydsl.graph.ir.core import Shape
from flydsl.graph.ops.manipulation import permute_dims, reshape
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Extent, same, upper_bound

BATCH, ROWS, COLUMNS = range(3)


class Mode(NamedTuple):
    """`extent` positions, `stride` apart along one of the dot's axes."""

    axis: int
    extent: Extent
    stride: Extent


# The modes that a value's row-major order walks, the slowest first. A reshape does not change them.
Layout = tuple[Mode, ...]


def _is_one(extent: Extent) -> bool:
    return upper_bound(extent) == 1


def layout_of(shape: Shape) -> Layout:
    """That of the dot's own result."""
    return tuple(Mode(axis, extent, 1) for axis, extent in enumerate(shape) if not _is_one(extent))


def merged(modes: Sequence[Mode]) -> Layout:
    layout: list[Mode] = []
    for mode in modes:
        if layout and layout[-1].axis == mode.axis and same((layout[-1].stride,), (mode.extent * mode.stride,)):
            mode = mode._replace(extent=layout.pop().extent * mode.extent)
        layout.append(mode)
    return tuple(layout)


def by_axis(layout: Layout, shape: Shape) -> list[Layout] | None:
    """The modes of each axis of `shape`. None if an axis ends where no mode can be cut."""
    left, axes = list(layout), []
    for extent in shape:
        taken = []
        while not _is_one(extent):
            if not left:
                return None
            mode = left.pop(0)
            if upper_bound(mode.extent) <= upper_bound(extent) and extent % mode.extent == 0:
                taken.append(mode)
                extent //= mode.extent
            elif mode.extent % extent == 0:
                rest = mode.extent // extent
                taken.append(Mode(mode.axis, extent, mode.stride * rest))
                left.insert(0, mode._replace(extent=rest))
                extent = 1
            else:
                return None
        axes.append(tuple(taken))
    return axes


def transposed(layout: Layout, shape: Shape, axes: Sequence[int]) -> Layout | None:
    moved = [axis for axis in axes if not _is_one(shape[axis])]
    if moved == sorted(moved):
        return layout
    modes = by_axis(layout, shape)
    return None if modes is None else merged([mode for axis in axes for mode in modes[axis]])


def axes_along(layout: Layout, shape: Shape, along: int) -> tuple[int, ...] | None:
    """The axes of `shape` that make up one of the dot's. None if they hold anything else."""
    modes = by_axis(layout, shape)
    found = tuple(axis for axis, each in enumerate(modes or ()) if any(mode.axis == along for mode in each))
    is_pure = modes is not None and all(mode.axis == along for axis in found for mode in modes[axis])
    return found if is_pure else None


def without(layout: Layout, axis: int) -> Layout:
    return merged([mode for mode in layout if mode.axis != axis])


def _order(layout: Layout, axes: Sequence[int]) -> list[int]:
    return sorted(range(len(layout)), key=lambda k: (axes.index(layout[k].axis), -upper_bound(layout[k].stride)))


def in_order(x: Tensor, layout: Layout, axes: Sequence[int], shape: Shape) -> Tensor:
    """`x`, whose elements have `layout`, row-major in the dot's `axes`."""
    order = _order(layout, axes)
    if order != sorted(order):
        x = permute_dims(reshape(x, [mode.extent for mode in layout]), order)
    return reshape(x, shape)


def laid_out(x: Tensor, layout: Layout, axes: Sequence[int], shape: Shape) -> Tensor:
    """The inverse of `in_order`."""
    order = _order(layout, axes)
    if order != sorted(order):
        x = permute_dims(reshape(x, [layout[k].extent for k in order]), [order.index(k) for k in range(len(order))])
    return reshape(x, shape)
