"""The kernels of a sort. `fields` are those of its `Geometry`, and `arrays` its operands and then its results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.sort.items import Item, Order, Row, read, write
from flydsl.blocks.sort.merging import MergeTile
from flydsl.blocks.sort.networks import warp_top_k
from flydsl.dsl.kernel import kernel
from flydsl.dsl.launcher import jit
from flydsl.lower.sort.geometry import Geometry


class _Work:
    """The row of this thread's team, and its part of it. Teams past the end repeat the last row, unstored."""

    def __init__(self, g: Geometry, rows: Any, x: Any, groups: Any, values: Any, indices: Any) -> None:
        team = fx.Uint64(fx.block_idx.x) * (g.threads // g.lanes) + fx.Uint64(fx.Uint32(fx.thread_idx.x) // g.lanes)
        number, self.part = fx.Int64(team // g.parts), fx.Int32(team % g.parts)
        self.g, self.number, self.order = g, fx.min(number, rows - 1), Order(x.dtype, g.descending, g.word_bits)
        groups = self._row_of(groups, g.candidates // max(g.group, 1))
        results = self._row_of(values, g.kept), self._row_of(indices, g.kept)
        sizes = g.length, groups, g.group, g.candidates, g.kept
        self.row = Row(self.order, self._row_of(x, g.length), *sizes, *results, number < rows)

    def _row_of(self, array: Any, length: int) -> Any:
        return None if array is None else fx.get_iter(array) + self.number * length

    def tile(self) -> MergeTile:
        return MergeTile(fx.SharedAllocator(), self.order, self.g.threads // self.g.lanes, self.g.lanes, self.g.items)

    def words(self, scratch: Any) -> list[Any]:
        count, length = len(self.g.word_bits), self.g.candidates
        return [self._row_of(scratch, count * length) + fx.Int64(k * length) for k in range(count)]

    def fetch(self, scratch: Any, position: Any) -> Item:
        return tuple(word.to(t) for word, t in zip(read(self.words(scratch), position), self.order.types, strict=True))

    def finish(self, tile: MergeTile, items: Sequence[Item], scratch: Any) -> None:
        """Stores the tile's items for the next merge, or as results."""
        for k, (place, item) in enumerate(zip(tile.places, items, strict=True)):
            position = self.part * tile.size + place
            if scratch is not None:
                fx.branch(position < self.g.candidates, partial(write, self.words(scratch), position, item))
            elif k * tile.lanes < self.g.kept:
                self.row.put(position, item)


@kernel
def top_k_kernel(fields: fx.Constexpr, rows: fx.Int64, x: Any, groups: Any, values: Any, indices: Any) -> None:
    work = _Work(Geometry.of(fields), rows, x, groups, values, indices)
    warp_top_k(work.row, fx.thread_idx.x & (work.g.lanes - 1), work.g.lanes, work.g.items)


@kernel
def sort_kernel(fields: fx.Constexpr, rows: fx.Int64, x: Any, groups: Any, values: Any, indices: Any, to: Any) -> None:
    work = _Work(Geometry.of(fields), rows, x, groups, values, indices)
    tile = work.tile()
    work.finish(tile, tile.sort([work.row.take(work.part * tile.size + place)[0] for place in tile.places]), to)


@kernel
def merge_kernel(
    fields: fx.Constexpr, rows: fx.Int64, x: Any, values: Any, indices: Any, runs: Any, run: fx.Int32, to: Any
) -> None:
    work = _Work(Geometry.of(fields), rows, x, None, values, indices)
    tile = work.tile()
    work.finish(tile, tile.merge(partial(work.fetch, runs), work.part * tile.size, run, work.g.candidates), to)


def _launch(g: Geometry, rows: Any, arrays: Sequence[Any], stream: Any) -> None:
    given, fields = iter(arrays), tuple(g)
    x, groups, values, indices = (next(given) if has else None for has in (True, g.group, g.has_values, g.has_indices))
    scratch, teams = list(given), g.threads // g.lanes
    where = {"grid": (rows * g.parts + (teams - 1)) // teams, "block": g.threads, "stream": stream}
    if g.in_registers:
        top_k_kernel(fields, rows, x, groups, values, indices).launch(**where)
        return
    stops = [*(scratch[k % 2] for k in range(g.merges)), None]
    sort_kernel(fields, rows, x, groups, values, indices, stops[0]).launch(**where)
    for k in range(g.merges):
        merge_kernel(fields, rows, x, values, indices, stops[k], g.lanes * g.items << k, stops[k + 1]).launch(**where)


@jit
def sort_rows(fields: fx.Constexpr, rows: Any, *arrays: Any, stream: Any = None) -> None:
    _launch(Geometry.of(fields), fx.Int64(rows), arrays, stream)
