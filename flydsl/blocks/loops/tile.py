"""A block's walk over one tile of a matrix, with transposed inputs staged in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, join, load, shared_array, store
from flydsl.blocks.memory.extents import Extent


@dataclass(frozen=True)
class Cell:
    """A vector's place in the matrix: the axis that it runs along counts vectors, and the other elements."""

    row: Value
    col: Value
    live: Live
    in_tile: tuple[Value, Value]  # the row and column of its first element


Source = Callable[[Cell], Value]


class Tile:
    """Tile number `position` of a matrix of `shape`, cut in tiles of `size`, for a block of `threads`.

    All four are (rows, columns). Each thread moves vectors of `width` columns.
    """

    def __init__(
        self,
        shape: tuple[int | Extent, int | Extent],
        size: tuple[int, int],
        position: tuple[Value, Value],
        threads: tuple[int, int],
        width: int,
    ) -> None:
        self.shape = tuple(map(Extent.of, shape))
        self.size, self.position, self.threads, self.width = size, position, threads, width
        self.thread = fx.Uint32(fx.thread_idx.x)
        self._staged: list[Source] = []
        self._fills: list[Callable[[], None]] = []
        self._stages_words = False  # whether a swizzled tile has elements of one bank each

    def _cell(self, in_tile: tuple[Value, Value], axis: int, width: int) -> Cell:
        """The cell whose vector starts at `in_tile` and runs along `axis`."""
        place, live = [], Live(width)
        for k in (axis, 1 - axis):
            each = width if k == axis else 1
            place.append(self.position[k] * (self.size[k] // each) + in_tile[k] // each)
            if (length := self.shape[k]).is_ragged(self.size[k]):
                live = Live.of(place[-1], width, length) if k == axis else live.where(place[-1] < length.value)
        row, col = reversed(place) if axis else place
        return Cell(row, col, live, in_tile)

    def transposed(self, allocator: Any, dtype: Any, width: int, source: Source) -> Source:
        """Takes a source whose vectors hold `width` rows, and returns one whose vectors hold columns."""
        (rows, cols), threads = self.size, self.threads[0] * self.threads[1]
        array = shared_array(allocator, dtype, rows * cols)
        layout: Any = fx.make_layout((rows, cols), (1, rows))
        if rows & (rows - 1) == 0 and rows > width and cols % (rows // width * self.width) == 0:
            # Threads that read side by side are a vector's width of columns apart, so those bits pick the bank.
            mask, base = (rows // width).bit_length() - 1, width.bit_length() - 1
            swizzle = fx.SwizzleType.get(mask, base, mask + self.width.bit_length() - 1)
            layout = fx.make_composed_layout(fx.static(swizzle), layout)
            self._stages_words |= dtype.width == 32

        def offset(row: Value, col: Value) -> Value:
            return fx.get_scalar(fx.crd2idx((row, col), layout))

        vectors = rows // width * cols
        for first in range(0, vectors, threads):
            number = self.thread + first
            needed = True if first + threads <= vectors else number < vectors
            cell = self._cell((number % (rows // width) * width, number // (rows // width)), 0, width)
            value = source(replace(cell, live=cell.live.where(needed)))
            self._fills.append(partial(store, array, offset(*cell.in_tile), value, Live(width).where(needed)))

        def read(cell: Cell) -> Value:
            row, col = cell.in_tile
            return join([load(array, offset(row, col + k), Live()) for k in range(self.width)])

        self._staged.append(read)
        return read

    def run(self, body: Callable[..., None], sources: Sequence[Source]) -> None:
        """Calls `body(cell, *values)` for each of the thread's cells, with a value from each source."""
        (rows, cols), (down, across) = self.size, self.threads
        y, x = self.thread // across, self.thread % across
        target = fx.current_target()
        if self._stages_words and target.vendor == "amd" and across * self.width > target.banks and down % 4 == 0:
            # The swizzle parts only as many threads of a row as there are vectors in the banks. The next ones take
            # another of four neighbouring rows, which is another bank of the same vector.
            y ^= x // (target.banks // 4) * max(target.banks // across, 1) % 4
        starts = [(r, c) for r in range(0, rows, down) for c in range(0, cols, across * self.width)]
        cells = [self._cell((y + r, x * self.width + c), 1, self.width) for r, c in starts]
        # Every global load is in flight before the first wait.
        direct = [{source: source(cell) for source in sources if source not in self._staged} for cell in cells]
        for fill in self._fills:
            fill()
        if self._fills:
            fx.barrier()
        for cell, values in zip(cells, direct, strict=True):
            body(cell, *(values[source] if source in values else source(cell) for source in sources))
