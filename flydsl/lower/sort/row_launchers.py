"""The kernels of a sort. `fields` are those of its `Geometry`, and `arrays` its operands and then its results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.reduce.team import Team
from flydsl.blocks.sort.items import Item, Order, Row, read, write
from flydsl.blocks.sort.merging import MergeTile
from flydsl.dsl.kernel import kernel
from flydsl.dsl.launcher import jit
from flydsl.lower.sort.geometry import Geometry


class _Work:
    """The row of this thread's team, and its part of it. Teams past the end repeat the last row, unstored."""

    def __init__(self, g: Geometry, rows: Any, x: Any, values: Any, indices: Any) -> None:
        team = fx.Uint64(fx.block_idx.x) * (g.threads // g.lanes) + fx.Uint64(fx.Uint32(fx.thread_idx.x) // g.lanes)
        number, self.part = fx.Int64(team // g.parts), fx.Int32(team % g.parts)
        self.g, self.number, self.order = g, fx.min(number, rows - 1), Order(x.dtype, g.descending, g.word_bits)
        results = self._row_of(values, g.kept), self._row_of(indices, g.kept)
        self.row = Row(self.order, self._row_of(x, g.length), g.length, g.kept, *results, number < rows)

    def _row_of(self, array: Any, length: int) -> Any:
        return None if array is None else fx.get_iter(array) + self.number * length

    def tile(self) -> MergeTile:
        return MergeTile(
            Team(fx.SharedAllocator(), self.g.threads // self.g.lanes, self.g.lanes), self.order.types, self.g.items
        )

    def words(self, scratch: Any) -> list[Any]:
        count, length = len(self.g.word_bits), self.g.length
        return [self._row_of(scratch, count * length) + fx.Int64(k * length) for k in range(count)]

    def fetch(self, scratch: Any, position: Any) -> Item:
        return tuple(word.to(t) for word, t in zip(read(self.words(scratch), position), self.order.types, strict=True))

    def finish(self, tile: MergeTile, items: Sequence[Item], scratch: Any) -> None:
        """Stores the tile's items, a stretch from each thread, for the next merge or as results."""
        tile.share(items)
        for k, (place, item) in enumerate([(place, tile.read(place)) for place in tile.places]):
            position = self.part * tile.size + place
            if scratch is not None:
                fx.branch(position < self.g.length, partial(write, self.words(scratch), position, item))
            elif k * tile.lanes < self.g.kept:
                self.row.put(position, item)


@kernel
def sort_kernel(fields: fx.Constexpr, rows: fx.Int64, x: Any, values: Any, indices: Any, to: Any) -> None:
    work = _Work(Geometry.of(fields), rows, x, values, indices)
    tile = work.tile()
    work.finish(tile, tile.sort([work.row.take(work.part * tile.size + place) for place in tile.places]), to)


@kernel
def merge_kernel(
    fields: fx.Constexpr, rows: fx.Int64, x: Any, values: Any, indices: Any, runs: Any, run: fx.Int32, to: Any
) -> None:
    work = _Work(Geometry.of(fields), rows, x, values, indices)
    tile = work.tile()
    work.finish(tile, tile.merge(partial(work.fetch, runs), work.part * tile.size, run, work.g.length), to)


def _launch(g: Geometry, rows: Any, arrays: Sequence[Any], stream: Any) -> None:
    given, fields = iter(arrays), tuple(g)
    x, values, indices = (next(given) if has else None for has in (True, g.has_values, g.has_indices))
    scratch, teams = list(given), g.threads // g.lanes
    where = {"grid": (rows * g.parts + (teams - 1)) // teams, "block": g.threads, "stream": stream}
    stops = [*(scratch[k % 2] for k in range(g.merges)), None]
    sort_kernel(fields, rows, x, values, indices, stops[0]).launch(**where)
    for k in range(g.merges):
        merge_kernel(fields, rows, x, values, indices, stops[k], g.lanes * g.items << k, stops[k + 1]).launch(**where)


@jit
def sort_rows(fields: fx.Constexpr, rows: Any, *arrays: Any, stream: Any = None) -> None:
    _launch(Geometry.of(fields), fx.Int64(rows), arrays, stream)
