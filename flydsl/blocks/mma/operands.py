"""What an engine reads: matrices that lie in memory, and matrices that functions compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from flydsl.blocks.memory.access import Live, Value, load, splat
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.windows import Images

Along = Literal["rows", "cols"]


@dataclass(frozen=True)
class Spot:
    """A vector's place in a batch of matrices. The axis that it runs along counts vectors, and the other elements."""

    batch: Value
    row: Value
    col: Value
    live: Live
    split: Value = 0


@dataclass(frozen=True)
class Strided:
    """Element (batch, row, col) is at `pointer + start(batch) + row * strides[0] + col * strides[1]`."""

    pointer: Any
    strides: tuple[int | Extent, int | Extent]
    start: Callable[[Value], Value] = lambda batch: batch * 0

    def distance(self, axis: int, count: int = 1) -> Extent:
        """Between elements that lie `count` apart along an axis."""
        stride = Extent.of(self.strides[axis])
        return stride if count == 1 else stride * count

    def offset(self, batch: Value, row: Value, col: Value) -> Value:
        return self.start(batch) + row * self.distance(0).value + col * self.distance(1).value


@dataclass(frozen=True)
class Source:
    """One load: `read(spot)` gives a vector, or a scalar that stands for each element, and 0 where it is not live.

    `varies` says whether it changes with the row, and with the column.
    """

    read: Callable[[Spot], Value]
    varies: tuple[bool, bool] = (True, True)


@dataclass(frozen=True)
class Operand:
    """A matrix whose columns are K, read in vectors of `width` elements that run `along` its rows or columns.

    A vector is `compute(spot, *values)`, with a value from each of `sources`, so that an engine can load early and
    compute late. If it is only read, `compute` is None. `memory` then may say where every vector lies, whole and
    aligned, for engines that have faster ways to fetch it; for the windows of a convolution, `images` may.
    """

    dtype: Any
    along: Along
    width: int
    sources: Sequence[Source]
    compute: Callable[..., Value] | None = None
    memory: Strided | None = None
    images: Images | None = None

    @staticmethod
    def of(memory: Strided, width: int) -> Operand:
        """For a matrix with one contiguous axis, along which it is made of whole, aligned vectors."""
        along: Along = "cols" if memory.strides[1] == 1 else "rows"
        down, across = (1, width) if along == "cols" else (width, 1)

        def read(at: Spot) -> Value:
            return load(memory.pointer, memory.offset(at.batch, at.row * down, at.col * across), at.live)

        return Operand(memory.pointer.dtype, along, width, [Source(read)], memory=memory)

    def fetch(self, at: Spot) -> list[Value]:
        return [source.read(at) for source in self.sources]

    def finish(self, at: Spot, values: Sequence[Value]) -> Value:
        """The vector, with 0 where it is not live."""
        if self.compute is None:
            return splat(values[0], self.width)
        return at.live.select(splat(self.compute(at, *values), self.width), splat(self.dtype(0), self.width))
