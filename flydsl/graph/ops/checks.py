"""Checks of the shapes and axes that users pass."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from flydsl.errors import ArgumentError, BoundsError
from flydsl.graph.ir.core import Shape
from flydsl.sizes import Extent, Size, same

Axes = int | Sequence[int] | None


def as_int(value: Any, argument: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{argument}: expected an integer, got {value!r}") from None


def as_ints(values: Any, argument: str) -> tuple[int, ...]:
    """One integer, or a sequence of them."""
    items = values if isinstance(values, tuple | list | range) else (values,)
    return tuple(as_int(item, argument) for item in items)


def as_extent(value: Any, argument: str) -> Extent:
    """An integer, which may be dynamic."""
    return value if isinstance(value, Size) else as_int(value, argument)


def as_extents(values: Any, argument: str) -> tuple[Extent, ...]:
    items = values if isinstance(values, tuple | list | range) else (values,)
    return tuple(as_extent(item, argument) for item in items)


def as_shape(shape: Any, argument: str = "shape") -> Shape:
    extents = as_extents(shape, argument)
    if any(extent < 0 for extent in extents):
        raise ArgumentError(f"{argument}: {extents} has a negative extent")
    return extents


def as_axis(axis: Any, rank: int, argument: str = "axis") -> int:
    index = as_int(axis, argument)
    if not -rank <= index < rank:
        raise BoundsError(f"{argument}: {index} is out of range for a tensor of rank {rank}")
    return index % rank


def as_axes(axes: Axes, rank: int, argument: str = "axis") -> tuple[int, ...]:
    """Distinct axes in the order given; None means all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(axis, rank, argument) for axis in as_ints(axes, argument))
    if len(set(found)) != len(found):
        raise ArgumentError(f"{argument}: {axes} names an axis twice")
    return found


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if stretches(extent, result[axis], ask=False):
                continue
            if stretches(result[axis], extent):
                result[axis] = extent
            elif extent != 1:
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise ArgumentError(f"shapes {listed} do not broadcast: {result[axis]} meets {extent}")
    return tuple(result)


def stretches(old: Extent, new: Extent, ask: bool = True) -> bool:
    """Whether an axis broadcasts to another. Only with `ask` may the answer restrict a dynamic size."""
    return same(old, 1) or same(old, new) or (ask and old in (new, 1))


def replaced(shape: Sequence[int], axis: int, *extents: int) -> Shape:
    """`shape` with any number of extents in the place of one."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])
