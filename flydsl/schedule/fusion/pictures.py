"""Reductions over each picture of a convolution's result, such as the statistics of an instance norm or a group norm.

A picture is a run of the dot's rows, so these are reductions down the columns that start again with each run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from flydsl.graph.ir.core import Value
from flydsl.schedule.ir.buffers import row_major
from flydsl.schedule.ir.index import Index, dot, reshape, variable
from flydsl.schedule.ir.region import IterationSpace
from flydsl.schedule.ir.scalar import COL, ROW
from flydsl.sizes import is_dynamic

LEAST_TILE = 64  # rows; a picture is made of whole tiles


def picture_size(space: IterationSpace, value: Value) -> int | None:
    """The rows of each picture, if the value can have an element for each column of each of several pictures."""
    size, points = math.prod(value.shape), space.rows * space.cols
    if (space.shape[:1], space.col_axes) != ((1,), (2,)) or is_dynamic(size, points) or not 0 < space.cols < size:
        return None
    return points // size if size % space.cols == 0 and points % (size * LEAST_TILE) == 0 else None


def picture_coordinates(space: IterationSpace, value: Value, pixels: int) -> tuple[Index, ...]:
    """Those of the value's element for the present row's picture and the present column."""
    at = variable(ROW, space.rows) // pixels, variable(COL, space.cols)
    return reshape(at, (space.rows // pixels, space.cols), value.shape)


def is_for_own_picture(space: IterationSpace, value: Value, at: Sequence[Index], terms: int) -> bool:
    """Whether this element of a reduction of so many terms is the one for the present picture and column."""
    if (pixels := picture_size(space, value)) is None or pixels != terms:
        return False
    strides = row_major(value.shape)
    return dot(at, strides) == dot(picture_coordinates(space, value, pixels), strides)
