"""Stores of `wgmma`'s 16-bit results to a tensor that is no matrix, such as images with their channels first.

A thread's own pairs would fill only parts of sectors. So a warp puts a piece of its band into shared memory, and its
lanes take vectors from there in the order of the tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, load
from flydsl.blocks.mma.fragments import WARP
from flydsl.blocks.mma.operands import Along, Spot


class Vectors(NamedTuple):
    """`store(at, vector)` takes `width` elements that lie side by side `along` the rows or the columns.

    The elements of `woven` neighbouring lines take turns in memory, as the phases of a transposed convolution do.
    """

    dtype: Any
    along: Along
    width: int
    store: Callable[[Spot, Value], None]
    woven: int = 1

    @property
    def contiguous(self) -> int:
        return int(self.along == "cols")

    def read(self, pointer: Any, layout: Any, shape: tuple[int, int]) -> Iterator[tuple[Value, Value, Value]]:
        """The lane's vectors of a piece in shared memory, each after its row and column, counted as in a `Spot`."""
        order, lane = 1 if self.contiguous else -1, fx.Uint32(fx.lane_id())
        lines, length = shape[::order]
        across = length // self.width
        for first in range(0, lines, WARP // across):
            line = lane // (across * self.woven) * self.woven + lane % self.woven + first
            vector = lane // self.woven % across
            offset = fx.get_scalar(fx.crd2idx((line, vector * self.width)[::order], layout))
            row, col = (line, vector)[::order]
            yield row, col, load(pointer, offset, Live(self.width))
