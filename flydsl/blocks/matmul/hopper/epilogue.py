"""An epilogue that works on `wgmma`'s sums where they are. Warps never wait for each other in it.

A warp holds bands of 16 rows. In each, a thread has two rows, 8 apart, and in those a pair of every 8 columns.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.epilogue import Epilogue, Partial
from flydsl.blocks.matmul.hopper import shifted_rows
from flydsl.blocks.matmul.hopper.column_totals import ColumnTotals
from flydsl.blocks.matmul.hopper.inlets import PIECE, Inlets
from flydsl.blocks.matmul.hopper.shifted_rows import SECTOR_BYTES, Rows, ShiftedBand
from flydsl.blocks.matmul.hopper.vector_stores import Vectors
from flydsl.blocks.memory.access import Live, Value, shared_array, splat
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.fragments import BAND, PAIR, QUAD, WARP
from flydsl.blocks.mma.operands import Source, Spot
from flydsl.blocks.mma.tma_tiles import SWIZZLE_BYTES, Matrices, band_copy, tile_layout, tma_atom
from flydsl.blocks.reduce.reducers import State
from flydsl.blocks.reduce.team import warp_reduce
from flydsl.expr import nvvm

CHUNK = 64  # the most columns that are finished at a time

Cell = tuple[int, int]  # which of the thread's rows, and which of its pairs


def _piece(dtype: Any, bn: int) -> tuple[int, int]:
    return BAND, math.gcd(bn, CHUNK, SWIZZLE_BYTES * 8 // dtype.width)


def outlet_atom(tensor: Any, bn: int) -> Any:
    """In a jit function: the TMA atom by which tiles that are `bn` wide leave for the tensor."""
    return tma_atom(tensor, _piece(tensor.dtype, bn))


class Patch:
    """A warp's part of one tile. It loads the epilogue's inputs ahead of their use, as far as `room` registers go."""

    def __init__(
        self, owner: FragmentEpilogue, batch: Value, split: Value, bands: Sequence[Value], tile: Value, fill: Value
    ) -> None:
        self.fill, self._inlets = fill, owner.inlets
        self._staged = owner.inlets.tiles if owner.inlets else {}
        (m, n), index, lane = owner.shape, owner.index, fx.Uint32(fx.lane_id())
        self.batch, self.split, self.bands, self.column = index(batch), index(split), bands, tile * owner.bn
        self.rows = [index(band) + index(lane // QUAD) + down for band in bands for down in (0, BAND // 2)]
        first = index(tile) * (owner.bn // PAIR) + index(lane % QUAD)
        self.cols = [first + k * QUAD for k in range(owner.bn // (PAIR * QUAD))]
        self.row_exists = [row < m.value if owner.is_ragged[0] else True for row in self.rows]
        self.col_live = [Live.of(col, PAIR, n) if owner.is_ragged[1] else Live(PAIR) for col in self.cols]

        pairs = math.gcd(owner.bn, CHUNK) // (PAIR * QUAD)
        self.chunks = [
            (band, [(2 * band + half, j) for j in range(start, start + pairs) for half in (0, 1)])
            for start in range(0, len(self.cols), pairs)
            for band in range(len(bands))
        ]
        self._sources, self._room = owner.epilogue.sources, owner.room
        self._dealt: dict[Source, list[Value]] = {}
        self._claimed = 0  # of the room, by such sources that were not dealt
        for source in self._sources:
            if source.varies == (False, True) and self._room > 0:
                self._deal(source, index(tile) * (owner.bn // PAIR) + index(lane), n, owner.is_ragged[1])
        uses = [(cell, key) for _, cells in self.chunks for cell in cells for key in self._keys(cell)]
        self._last_use = {key: cell for cell, key in uses}
        self._wanted = deque(key for key in self._last_use if key[0] not in self._dealt and key[0] not in self._staged)
        self._loaded: dict[tuple[Source, int | None, int | None], Value] = {}
        self.prefetch()

    @property
    def ahead(self) -> Any:
        """The inputs that it has loaded so far. An equal patch can take them over, across the edge of a loop."""
        return list(self._loaded.values()), list(self._dealt.values())

    @ahead.setter
    def ahead(self, values: Any) -> None:
        self._loaded = dict(zip(self._loaded, values[0], strict=True))
        self._dealt = dict(zip(self._dealt, values[1], strict=True))

    def at(self, i: int | None, j: int | None) -> Spot:
        """None stands for a coordinate that does not matter."""
        zero = self.batch * 0
        col, live = (zero, Live(PAIR)) if j is None else (self.cols[j], self.col_live[j])
        row, live = (zero, live) if i is None else (self.rows[i], live.where(self.row_exists[i]))
        return Spot(self.batch, row, col, live, self.split)

    def _deal(self, source: Source, first: Value, n: Extent, is_ragged: bool) -> None:
        """Eight lanes want each pair of a source that is the same in all rows. If room is short, one holds it."""
        pairs = len(self.cols) * QUAD
        cols = [first + k for k in range(0, pairs, WARP)]
        lives = [Live.of(col, PAIR, n) if is_ragged or pairs % WARP else Live(PAIR) for col in cols]
        spots = (replace(self.at(None, None), col=col, live=live) for col, live in zip(cols, lives, strict=True))
        first_load = source.read(next(spots))
        if _registers(first_load) * len(self.cols) > self._room - self._claimed:
            self._dealt[source] = [first_load, *map(source.read, spots)]
            self._room -= _registers(first_load) * len(cols)
        else:
            self._claimed += _registers(first_load) * len(self.cols)

    def _keys(self, cell: Cell) -> list[tuple[Source, int | None, int | None]]:
        return [(s, cell[0] if s.varies[0] else None, cell[1] if s.varies[1] else None) for s in self._sources]

    def _load_next(self) -> None:
        source, i, j = key = self._wanted.popleft()
        self._loaded[key] = source.read(self.at(i, j))
        self._room -= _registers(self._loaded[key])

    def _read_piece(self, inlets: Inlets, source: Source, cell: Cell) -> None:
        band, piece = cell[0] // 2, cell[1] * PAIR * QUAD // PIECE
        first = 0 if inlets.shape[1] == len(self.cols) * PAIR * QUAD else self.column % inlets.shape[1] // PIECE
        for k, pair in enumerate(inlets.read(source, self.fill, self.bands[band], fx.Int32(first + piece))):
            self._loaded[source, 2 * band + k % 2, piece * PIECE // (PAIR * QUAD) + k // 2] = pair
            self._room -= _registers(pair)

    def prefetch(self, freed: int = 0) -> None:
        """`freed` more registers have come free."""
        self._room += freed
        while self._wanted and self._room > 0:
            self._load_next()

    def inputs(self, cell: Cell) -> list[Value]:
        """Cells have to ask in the order of `chunks`."""
        keys = self._keys(cell)
        for key in keys:
            if key[0] in self._dealt and key not in self._loaded:
                load, place = divmod(cell[1] * QUAD, WARP)
                self._loaded[key] = fx.shuffle_idx(self._dealt[key[0]][load], fx.lane_id() % QUAD + place, WARP)
                self._room -= _registers(self._loaded[key])
            elif self._inlets and key[0] in self._staged and key not in self._loaded:
                self._read_piece(self._inlets, key[0], cell)
        while any(key not in self._loaded for key in keys):
            self._load_next()
        self._room += sum(_registers(self._loaded[key]) for key in keys if self._last_use[key] == cell)
        return [self._loaded[key] for key in keys]


def _registers(value: Value) -> int:
    return -(-value.dtype.width * (len(value) if isinstance(value, fx.Vector) else 1) // 32)


class FragmentEpilogue:
    """Runs an `Epilogue` of width 2 for `warps` warps, on tiles of a result of `shape` that are `bn` wide.

    A store whose entry in `outlets` is None goes straight to memory, and the others through shared memory: by TMA to
    `Matrices`, and in wide stores to `Rows` and `Vectors`. For TMA each warp has `buffers` buffers; with two, TMA reads
    one while the warp fills the other.
    A row reduction leaves a part for each run of tiles, and a column reduction one for each band of 16 rows. If
    each block's tiles lie one above another, `totals` makes that one part for each warp of those blocks.
    `tile_totals` makes it one for each warp of each tile.
    `is_ragged` says whether tiles reach past the last row, and past the last column.
    L2 is asked for a tile's part of the `inputs` before its main loop or, if `early`, a whole tile sooner.
    The sources in `inlets` are read from shared memory, which `HopperProduct` fills.
    """

    def __init__(
        self,
        allocator: Any,
        epilogue: Epilogue,
        outlets: Sequence[Matrices | Rows | Vectors | None],
        *,
        shape: tuple[int | Extent, int | Extent],
        bn: int,
        warps: int,
        is_ragged: tuple[bool, bool] = (True, True),
        room: int = 32,
        buffers: int = 2,
        index: Any = fx.Uint32,
        inputs: Sequence[Rows] = (),
        early: bool = False,
        inlets: Inlets | None = None,
        totals: bool = False,
        tile_totals: bool = False,
    ) -> None:
        self.keeps_totals, self.tile_totals = totals or tile_totals, tile_totals
        self.epilogue, self.outlets, self.shape, self.bn = epilogue, outlets, tuple(map(Extent.of, shape)), bn
        self.warps, self.is_ragged, self.room, self.index = warps, is_ragged, room, index
        self.buffers, self.inputs, self.early, self.inlets = buffers, inputs, early, inlets
        self._uses_tma = any(outlet and not isinstance(outlet, Rows | Vectors) for outlet in outlets)
        if any(isinstance(outlet, Rows) for outlet in outlets):
            self._shifting = shifted_rows.allocate(allocator, warps)
        if any(isinstance(outlet, Vectors) for outlet in outlets):
            self._pieces = shared_array(allocator, fx.Uint8, warps * BAND * SWIZZLE_BYTES)
        if self._uses_tma:
            layout = nvvm.swizzled_layout((BAND, SWIZZLE_BYTES), fx.Uint8, stages=buffers * warps)
            self._staging = fx.get_iter(nvvm.allocate_tile(allocator, layout, fx.Uint8))

    def patch(self, batch: Value, split: Value, bands: Sequence[Value], tile: Value, fill: Value = 0) -> Patch:
        """Call it before the main loop, with the first row of each of the warp's bands and the tile's number in N.

        `fill` is the tile's number in the `inlets`.
        """
        return Patch(self, batch, split, bands, tile, fill)

    def ask(self, batch: Value, bands: Sequence[Value], tile: Value) -> None:
        """Starts to bring the warp's part of the `inputs` into L2. The arguments are those of `patch`."""
        (m, n), index = self.shape, self.index
        for rows, band in itertools.product(self.inputs, bands):
            step = SECTOR_BYTES * 8 // rows.dtype.width
            across = self.bn // step
            for first in range(0, BAND * across, WARP):
                down, sector = divmod(fx.Uint32(fx.lane_id()) + first, across)
                row, col = index(band) + index(down), index(tile) * self.bn + index(sector) * step
                start = rows.start(Spot(index(batch), row, index(0), Live()))
                inside = (down < BAND) & (row < m.value) & (col < n.value)
                fx.branch(inside, partial(fx.prefetch, rows.pointer + (start + col)))

    def begin(self) -> None:
        """Call it first, in the warps that run it."""
        if self.keeps_totals and (down := self.epilogue.down_columns):
            columns = math.gcd(self.bn, CHUNK)
            self._totals = ColumnTotals.of(down.reducer, self.bn // columns, columns // (PAIR * QUAD))

    def start(self, bands: int) -> list[State]:
        """The state of the row reduction in each of the thread's rows."""
        along = self.epilogue.along_rows
        return [along.reducer.identity] * (2 * bands) if along else []

    def run(self, patch: Patch, sums: Sequence[Sequence[Value]], states: Sequence[State], warp: Value) -> list[State]:
        """`sums` has a vector for each band and product. `warp` counts from 0, and the new `states` are returned."""
        with self.reading(patch.fill):
            return self.run_cells(patch, self.cells_of(sums), states, warp)

    @contextlib.contextmanager
    def reading(self, fill: Value) -> Iterator[None]:
        """Holds a tile's staged inputs."""
        if self.inlets:
            self.inlets.ring.wait(fill)
        yield
        if self.inlets:
            self.inlets.ring.release_in_warp(fill)

    @staticmethod
    def cells_of(sums: Sequence[Sequence[Value]]) -> Callable[[int, int], list[Value]]:
        def pairs(i: int, j: int) -> list[Value]:
            first = (2 * j + i % 2) * PAIR
            return [vector[first : first + PAIR] for vector in sums[i // 2]]

        return pairs

    def run_cells(
        self, patch: Patch, own: Callable[[int, int], Sequence[Any]], states: Sequence[State], warp: Value
    ) -> list[State]:
        """Like `run`. `own(i, j)` gives what the epilogue takes as the sums of one cell."""
        e, states, sent = self.epilogue, list(states), itertools.count()
        stored = len(e.stores)
        reduced = stored + (len(e.along_rows.reducer.identity) if e.along_rows else 0)
        shifted = {
            (number, band): self._shifted(outlet, patch, first, warp)
            for number, outlet in enumerate(self.outlets)
            if isinstance(outlet, Rows)
            for band, first in enumerate(patch.bands)
        }
        for band, cells in patch.chunks:
            results = {}
            for i, j in cells:
                values = e.compute(patch.at(i, j), *own(i, j), *patch.inputs((i, j)))
                results[i, j] = [splat(value, PAIR) for value in values]
            for number, (store, outlet) in enumerate(zip(e.stores, self.outlets, strict=True)):
                if outlet is None:
                    for cell in cells:
                        store(patch.at(*cell), results[cell][number])
                    continue
                count = _piece(outlet.dtype, self.bn)[1] // QUAD
                for piece in (cells[k : k + count] for k in range(0, len(cells), count)):
                    pairs = [results[cell][number] for cell in piece]
                    if isinstance(outlet, Rows):
                        shifted[number, band].send(pairs)
                        continue
                    corner = patch.bands[band], patch.column + piece[0][1] * PAIR * QUAD
                    if isinstance(outlet, Vectors):
                        self._store_vectors(outlet, patch, corner, pairs, warp)
                    else:
                        self._send(outlet, patch, corner, pairs, warp, next(sent))
            patch.prefetch()  # only now, because a fence waits for every load before it
            if along := e.along_rows:
                for row in (2 * band, 2 * band + 1):
                    terms = [
                        _masked(results[i, j][stored:reduced], patch.col_live[j], along) for i, j in cells if i == row
                    ]
                    states[row] = along.reducer.absorb(states[row], terms, along=True)
            if e.down_columns and self.keeps_totals:
                for i, j in cells:
                    self._totals.take(j, results[i, j][reduced:], patch.at(i, None).live)
                if band == len(patch.bands) - 1:
                    self._totals.settle(cells[0][1] // self._totals.pairs)
            elif e.down_columns:
                self._reduce_band(e.down_columns, patch, band, {cell: results[cell][reduced:] for cell in cells})
        return states

    def _shifted(self, outlet: Rows, patch: Patch, first: Value, warp: Value) -> ShiftedBand:
        (m, n), index = self.shape, self.index

        def row(k: Value) -> Spot:
            number = index(first) + index(k)
            live = Live().where(number < m.value if self.is_ragged[0] else True)
            return Spot(patch.batch, number, index(0), live, patch.split)

        length = fx.min(n.to(fx.Int32) - fx.Int32(patch.column), self.bn) if self.is_ragged[1] else self.bn
        columns = _piece(outlet.dtype, self.bn)[1]
        return ShiftedBand(outlet, self._shifting, warp, row, index(patch.column), length, columns)

    def _send(
        self,
        outlet: Matrices,
        patch: Patch,
        corner: tuple[Value, Value],
        pairs: Sequence[Value],
        warp: Value,
        sent: int,
    ) -> None:
        """Stores one piece, which is the tile's `sent`th."""
        dtype, shape, leads = outlet.dtype, _piece(outlet.dtype, self.bn), fx.lane_id() == 0
        spread = SWIZZLE_BYTES * 8 // (shape[1] * dtype.width)  # a narrow piece leaves some of its buffer unused
        layout = tile_layout(shape, dtype, 1, shape, self.buffers * self.warps * spread)
        staging = fx.make_view(fx.recast_iter(dtype, self._staging), layout)
        buffer = staging[None, None, (fx.Int32(warp) * self.buffers + sent % self.buffers) * spread]
        if sent == 0 or sent >= self.buffers:
            fx.branch(leads, lambda: nvvm.bulk_wait(min(sent, self.buffers - 1), read=True))
            fx.wave_barrier()

        _stage(nvvm.StMatrix, pairs, buffer)
        nvvm.fence_proxy_async()
        fx.wave_barrier()

        def start() -> None:
            fx.copy(outlet.atom, buffer, outlet.tile(patch.batch, corner, shape, patch.split))
            nvvm.bulk_commit()

        fx.branch(leads, start)

    def _store_vectors(
        self, outlet: Vectors, patch: Patch, corner: tuple[Value, Value], pairs: Sequence[Value], warp: Value
    ) -> None:
        shape, along = _piece(outlet.dtype, self.bn), outlet.contiguous
        pointer = fx.recast_iter(outlet.dtype, self._pieces + fx.Int32(warp) * (BAND * SWIZZLE_BYTES))
        layout = tile_layout(shape, outlet.dtype, along, shape, None)
        fx.wave_barrier()
        _stage(partial(nvvm.StMatrix, transposed=not along), pairs, fx.make_view(pointer, layout))
        fx.wave_barrier()
        for *in_piece, vector in list(outlet.read(pointer, layout, shape)):
            place, live = [0, 0], Live(outlet.width)
            for axis in (along, 1 - along):
                each, extent = outlet.width if axis == along else 1, self.shape[axis]
                place[axis] = self.index(corner[axis]) // each + self.index(in_piece[axis])
                if self.is_ragged[axis]:
                    live = (
                        Live.of(place[axis], each, extent) if axis == along else live.where(place[axis] < extent.value)
                    )
            outlet.store(Spot(patch.batch, place[0], place[1], live, patch.split), vector)

    def _reduce_band(self, partial: Partial, patch: Patch, band: int, terms: dict[Cell, list[Value]]) -> None:
        rows, first, m = (2 * band, 2 * band + 1), patch.bands[band], self.shape[0]
        part = patch.batch * m.pieces(BAND).value + self.index(first // BAND)
        leads = (fx.lane_id() < QUAD) & (first < m.value)
        for j in dict.fromkeys(j for _, j in terms):
            upper, lower = (_masked(terms[i, j], patch.at(i, None).live, partial) for i in rows)
            state = warp_reduce(partial.reducer.combine(upper, lower), partial.reducer, BAND // 2, QUAD)
            at = patch.at(None, j)
            partial.leave(Spot(at.batch, at.row, at.col, at.live.where(leads)), part, state)

    def finish(self, batch: Value, bands: Sequence[Value], run: Value, states: Sequence[State]) -> None:
        """Leaves the row reduction's results after a run of tiles."""
        if (along := self.epilogue.along_rows) is None:
            return
        index, lane = self.index, fx.Uint32(fx.lane_id())
        for k, state in enumerate(states):
            row = index(bands[k // 2]) + index(lane // QUAD) + k % 2 * (BAND // 2)
            live = Live().where((lane % QUAD == 0) & (row < self.shape[0].value))
            along.leave(Spot(index(batch), row, index(0), live), index(run), warp_reduce(state, along.reducer, QUAD))

    def leave_totals(self, tile: Value, block: Value, warp: Value, warps: int | None = None) -> None:
        """After the last tile. `tile` is their number in N, and `block` counts the blocks that have the same.

        With `tile_totals` it comes after each tile, `block` is that one's row, and `warps` counts its warps.
        """
        if (down := self.epilogue.down_columns) is None:
            return
        index, zero = self.index, self.index(0)
        for pair, leads, state in self._totals.results():
            col = index(tile) * (self.bn // PAIR) + index(pair)
            live = Live.of(col, PAIR, self.shape[1]) if self.is_ragged[1] else Live(PAIR)
            part = index(block) * (warps or self.warps) + index(warp)
            down.leave(Spot(zero, zero, col, live.where(leads)), part, state)

    def drain(self) -> None:
        """Call it last: TMA must have read the buffers before the block ends."""
        if self._uses_tma:
            fx.branch(fx.lane_id() == 0, lambda: nvvm.bulk_wait(0, read=True))


def _stage(matrices: Any, pairs: Sequence[Value], buffer: Any) -> None:
    """Puts a piece into shared memory."""
    copy, registers = band_copy(matrices, buffer.dtype, len(pairs) * QUAD)
    for k, pair in enumerate(pairs):
        fx.make_view(fx.get_iter(registers) + k * PAIR, fx.make_layout(PAIR)).store(pair)
    fx.copy(copy, copy.retile(registers), copy.partition_D(buffer))


def _masked(terms: Sequence[Value], live: Live, partial: Partial) -> State:
    return tuple(live.select(term, splat(i, PAIR)) for term, i in zip(terms, partial.reducer.identity, strict=True))
