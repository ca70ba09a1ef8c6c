"""Wide stores of `wgmma`'s results to rows that start anywhere, which TMA cannot write.

A warp puts a piece of each of its 16 rows into shared memory, shifted as far as the row's start is from an aligned
address. Aligned vectors there are then aligned in the result too. What the shift pushes past the end of a piece leaves
with the next, so single elements are stored only at the two ends of a tile's row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, both, load, shared_array, store
from flydsl.blocks.mma.fragments import BAND, PAIR, QUAD, WARP
from flydsl.blocks.mma.operands import Spot

VECTOR_BYTES, PIECE_BYTES = 16, 128
SECTOR_BYTES = 32  # the alignment that is sought, since memory is slow to take parts of sectors


class Rows(NamedTuple):
    """Contiguous rows, with any alignment. `start(at)` counts the elements from `pointer` to the row of a `Spot`."""

    pointer: Any
    start: Callable[[Spot], Value]

    @property
    def dtype(self) -> Any:
        return self.pointer.dtype


class _Line(NamedTuple):
    """A row of a tile starts `shift` elements after the aligned `address`, which is `staged` in the buffer."""

    address: Any
    shift: Value
    staged: Any
    exists: Value


class _Span(NamedTuple):
    """Lanes take the places in a row of the buffer from `first` on, and store those from `low` to before `high`."""

    first: Value
    low: Value
    high: Value


def allocate(allocator: Any, warps: int) -> Any:
    return shared_array(allocator, fx.Uint8, warps * BAND * (PIECE_BYTES + SECTOR_BYTES))


class ShiftedBand:
    """Stores 16 rows of a tile, in pieces of `columns` from left to right.

    `row(k)` gives the spot of the band's row k, which is live if the row exists. The tile starts at `column`, and
    `length` of its columns exist.
    """

    def __init__(
        self,
        rows: Rows,
        staging: Any,
        warp: Value,
        row: Callable[[Value], Spot],
        column: Value,
        length: Value,
        columns: int,
    ) -> None:
        size = rows.dtype.width // 8
        self.rows, self.row, self.column, self.length, self.columns = rows, row, column, length, columns
        self.width, self.slack = VECTOR_BYTES // size, SECTOR_BYTES // size
        self.buffer = fx.recast_iter(rows.dtype, staging) + fx.Int32(warp) * (BAND * (PIECE_BYTES // size + self.slack))
        self.done = 0
        self.carried: Sequence[Value] = ()

        lane, across = fx.Uint32(fx.lane_id()), columns // self.width
        self._vector = fx.Int32(lane % across) * self.width
        self._lines = [self._line(lane // across + down) for down in range(0, BAND, WARP // across)]
        self._seats = []  # of the thread's first pair in its two rows: the place in the row, and the pointer
        for line in (self._line(lane // QUAD + down) for down in (0, BAND // 2)):
            first = line.shift + fx.Int32(lane % QUAD) * PAIR
            self._seats.append((first, line.staged + first))

    def _line(self, k: Value) -> _Line:
        at = self.row(k)
        start = self.rows.pointer + (self.rows.start(at) + self.column)
        shift = fx.Int32(fx.Uint32(fx.ptrtoint(start)) % SECTOR_BYTES // (self.rows.dtype.width // 8))
        return _Line(start + -shift, shift, self.buffer + fx.Int32(k) * (self.columns + self.slack), at.live.some)

    def send(self, pairs: Sequence[Value]) -> None:
        """The thread's `pairs` of the next piece alternate between its upper and its lower row."""
        fx.wave_barrier()
        self._stage(pairs)
        fx.wave_barrier()
        left = self.length - self.done

        def head(shift: Value) -> _Span:
            return _Span(shift & -self.width, shift, left + shift)

        def tail(shift: Value) -> _Span:
            return _Span(fx.min((left + shift) & -self.width, self.columns), self._past_head(shift), left + shift)

        self._store_vectors(left)
        if self.done == 0:
            self._store_elements(head, self.width)
        fx.branch((left > 0) & (left <= self.columns), lambda: self._store_elements(tail, self.slack))
        self.done += self.columns

    def _past_head(self, shift: Value) -> Value:
        """The place in a row of the buffer after the vector in which the tile's row starts."""
        return (shift & -self.width) + self.width if self.done == 0 else 0

    def _stage(self, pairs: Sequence[Value]) -> None:
        """The last pairs of the piece before fill the places that the shift leaves open."""
        for half, (first, start) in enumerate(self._seats):
            for j, pair in enumerate([*self.carried, *pairs][half::2], -len(self.carried) // 2):
                for e in range(PAIR):
                    step = j * PAIR * QUAD + e
                    fx.branch(j >= 0 or first >= -step, partial((start + step).store, pair[e]))
        self.carried = pairs[-2 * max(self.slack // (PAIR * QUAD), 1) :]

    def _store_vectors(self, left: Value) -> None:
        values = [load(line.staged, self._vector, Live(self.width)) for line in self._lines]
        for line, value in zip(self._lines, values, strict=True):
            exists = line.exists
            if not isinstance(left, int) or left < self.columns:
                exists = both(exists, self._vector + self.width - line.shift <= left)
            if self.done == 0:
                exists = both(exists, self._vector >= self._past_head(line.shift))
            store(line.address + self._vector, self.done, value, Live(self.width).where(exists))

    def _store_elements(self, span: Callable[[Value], _Span], count: int) -> None:
        """`count` lanes take each row, whose `span` follows from its shift."""
        top, place = divmod(fx.Uint32(fx.lane_id()), count)

        def some_rows(down: Value, nothing: tuple[()]) -> None:
            line = self._line(top + fx.Uint32(down))
            first, low, high = span(line.shift)
            at = first + fx.Int32(place)
            live = Live().where(both(line.exists, (at >= low) & (at < high)))
            store(line.address + at, self.done, load(line.staged, at, live), live)

        fx.loop(0, BAND, WARP // count, some_rows, (), unroll=BAND * count // WARP)
