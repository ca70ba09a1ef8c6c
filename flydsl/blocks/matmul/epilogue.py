"""What becomes of a tile's finished sums: elementwise work, stores, and reductions along rows or columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import flydsl.expr as fx
from flydsl.blocks.matmul.holes import Fragment, Holes
from flydsl.blocks.memory.access import Live, Value, splat
from flydsl.blocks.mma.operands import Source, Spot
from flydsl.blocks.mma.tiling import Place, Tiling
from flydsl.blocks.reduce.reducers import Reducer, State
from flydsl.blocks.reduce.team import warp_reduce


class Sharing(NamedTuple):
    """Who holds one row, or one column, of a tile: `lanes` lanes, `stride` apart, in each of `warps` warps.

    This thread's is number `warp` of those. Each leaves a partial result of its own.
    """

    lanes: int
    stride: int
    warps: int = 1
    warp: Value = 0


@dataclass(frozen=True)
class Sums:
    """One thread's part of a tile: a vector in each of its `rows`, from each of its `cols` on, counted in the tile.

    `values(i, j)` gives the vectors at `rows[i]` and `cols[j]`, one for each product.
    """

    rows: Sequence[Value]
    cols: Sequence[Value]
    values: Callable[[int, int], Sequence[Value]]
    row_sharing: Sharing
    col_sharing: Sharing


class Partial(NamedTuple):
    """A reduction that ends in a later kernel. `leave(spot, part, state)` stores one partial result.

    Along a row, `part` is the tile's column * `warps` + `warp`. Down a column, it counts the batch's tiles likewise.
    """

    reducer: Reducer
    leave: Callable[[Spot, Value, State], None]


Keep = Callable[[int, int, Spot, Sequence[Value]], None]


@dataclass(frozen=True)
class Epilogue:
    """Works on vectors of `width` columns.

    `compute(spot, *sums, *loaded)`, with a value from each of `sources`, returns a value for each of `stores`, then the
    terms of `along_rows`, then those of `down_columns`. A store is called as `store(spot, value)`.
    The terms of any `holes` are first taken out of the sums.
    """

    width: int
    compute: Callable[..., Sequence[Value]]
    stores: Sequence[Callable[[Spot, Value], None]]
    sources: Sequence[Source] = ()
    along_rows: Partial | None = None
    down_columns: Partial | None = None
    holes: Holes | None = None

    def run(self, tiling: Tiling, place: Place, sums: Sums, keep: Keep | None = None) -> None:
        """If `keep` is given, `keep(i, j, spot, values)` takes the values that would go to `stores`."""
        spots = _Spots(self.width, tiling, place, sums)
        if self.holes:
            sums = _without_holes(self.holes, spots, tiling.tile[2], sums)
        loaded: dict[tuple[Source, int | None, int | None], Value] = {}

        def read(source: Source, i: int, j: int) -> Value:
            where = (i if source.varies[0] else None, j if source.varies[1] else None)
            if (source, *where) not in loaded:
                loaded[source, *where] = source.read(spots.at(*where))
            return loaded[source, *where]

        stored = len(self.stores)
        reduced = stored + (len(self.along_rows.reducer.identity) if self.along_rows else 0)
        columns: dict[int, State] = {}
        for i in range(len(sums.rows)):
            # A row's loads are all in flight before its first store, which the compiler would not move them past.
            inputs = [[read(source, i, j) for source in self.sources] for j in range(len(sums.cols))]
            chunks = []
            for j, values in enumerate(inputs):
                at = spots.at(i, j)
                results = [splat(value, self.width) for value in self.compute(at, *sums.values(i, j), *values)]
                if keep:
                    keep(i, j, at, results[:stored])
                else:
                    for store, value in zip(self.stores, results, strict=False):
                        store(at, value)
                if self.along_rows:
                    chunks.append(_masked(results[stored:reduced], spots.at(None, j).live, self.along_rows.reducer))
                if self.down_columns:
                    reducer = self.down_columns.reducer
                    terms = _masked(results[reduced:], spots.at(i, None).live, reducer)
                    start = columns.get(j) or tuple(splat(value, self.width) for value in reducer.identity)
                    columns[j] = reducer.absorb(start, [terms], along=False)
            if self.along_rows:
                state = self.along_rows.reducer.absorb(self.along_rows.reducer.identity, chunks, along=True)
                _leave(self.along_rows, spots.at(i, None, width=1), place.col, state, sums.row_sharing)
        if self.down_columns:
            tile = place.batch * tiling.counts[0] + place.row
            for j, state in columns.items():
                _leave(self.down_columns, spots.at(None, j), tile, state, sums.col_sharing)


class _Spots:
    def __init__(self, width: int, tiling: Tiling, place: Place, sums: Sums) -> None:
        (_, m, n, _), (bm, bn, _), index = tiling.extents, tiling.tile, tiling.index
        self.width, self.place, self.zero = width, place, index(0)
        self.rows = [place.row * bm + index(row) for row in sums.rows]
        self.cols = [place.col * (bn // width) + index(col) // width for col in sums.cols]
        self.row_exists = [row < m.value if m.is_ragged(bm) else True for row in self.rows]
        self.col_live = [Live.of(col, width, n) if n.is_ragged(bn) else Live(width) for col in self.cols]

    def at(self, i: int | None, j: int | None, width: int | None = None) -> Spot:
        """None stands for a coordinate that does not matter."""
        col, live = (self.zero, Live(width or self.width)) if j is None else (self.cols[j], self.col_live[j])
        row, live = (self.zero, live) if i is None else (self.rows[i], live.where(self.row_exists[i]))
        return Spot(self.place.batch, row, col, live, self.place.split)


def _without_holes(holes: Holes, spots: _Spots, depth: int, sums: Sums) -> Sums:
    def grid(cells: Callable[[int, int], Sequence[Value]]) -> list[list[list[Value]]]:
        return [[list(cells(i, j)) for j in range(len(sums.cols))] for i in range(len(sums.rows))]

    place, given = spots.place, grid(sums.values)
    terms = place.first * depth, (place.first + place.first.dtype(place.steps)) * depth
    fragment = Fragment(place.batch, spots.rows, [col * spots.width for col in spots.cols], spots.width, terms)
    found = holes.skipped(fragment, lambda i, j: given[i][j], given, grid)
    return replace(sums, values=lambda i, j: found[i][j])


def _masked(terms: Sequence[Value], live: Live, reducer: Reducer) -> State:
    return tuple(live.select(term, splat(i, live.width)) for term, i in zip(terms, reducer.identity, strict=True))


def _leave(partial: Partial, at: Spot, tile: Value, state: State, sharing: Sharing) -> None:
    state = warp_reduce(state, partial.reducer, sharing.lanes, sharing.stride)
    leads = True if sharing.lanes == 1 else (fx.lane_id() & (sharing.lanes - 1) * sharing.stride) == 0
    part = tile * sharing.warps + tile.dtype(sharing.warp)
    partial.leave(Spot(at.batch, at.row, at.col, at.live.where(leads)), part, state)
