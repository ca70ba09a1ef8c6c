"""The steps of a chain, and what running them has in common on all matrix instructions.

A block takes some rows through all the steps. A step has either whole rows, or one tile of their columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.matmul.epilogue import Epilogue
from flydsl.blocks.matmul.hopper.epilogue import CHUNK
from flydsl.blocks.memory.access import Live, Value, element, join, splat
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.operands import Source, Spot
from flydsl.blocks.mma.tma_tiles import Matrices
from flydsl.blocks.reduce.reducers import Reducer, State

Cell = tuple[int, int]  # which of a thread's rows, and which of its vectors in that row


class Columns(NamedTuple):
    """Rows of `extent` columns, of which a block holds `width`: all of them and some padding, unless it is `tiled`."""

    extent: int
    width: int
    tiled: bool = False

    @property
    def is_ragged(self) -> bool:
        return self.extent % self.width != 0


@dataclass(frozen=True)
class ChainTiling:
    """Blocks take `bm` rows of `shape` (batch, m), and a run of `sweep` of the `tiles` along the columns.

    Runs go down bands of `group` tiles of rows. Coordinates are of the unsigned type `index`.
    """

    shape: tuple[Any, Any]  # each an int or an Extent
    bm: int
    tiles: int = 1
    sweep: int = 1
    group: int = 1
    index: Any = fx.Uint32

    @property
    def rows(self) -> Extent:
        return Extent.of(self.shape[1])


@dataclass(frozen=True, eq=False)
class Product:
    """`a` times the transpose of `b`, over `terms` terms in steps of `bk`. Without an `a`, it takes a `Tile`.

    A product that accumulates over a loop takes a `part` of its terms each time.
    """

    a: Any
    b: Any
    columns: Columns
    terms: int
    bk: int
    part: int = 0

    @property
    def steps(self) -> int:
        return -(-(self.part or self.terms) // self.bk)


@dataclass(frozen=True, eq=False)
class Pass:
    """Elementwise work on tiles. The epilogue's `compute(spot, *tiles, *loaded)` returns a value for each store, then
    the terms of `reducer`, then `kept` values for later steps. It reduces whole rows, or each `segment` of columns.

    On Hopper, `outlets` are those of `FragmentEpilogue`, and TMA brings the sources in `staged` to shared memory,
    `span` pieces at a time. A pass that `settles` ends before the next product starts, which frees its inputs.
    """

    columns: Columns
    epilogue: Epilogue
    kept: int = 0
    reducer: Reducer | None = None
    segment: int = 0
    outlets: Sequence[Any] = ()
    staged: Mapping[Source, Matrices] = field(default_factory=dict)
    span: int = 1
    settles: bool = False

    @property
    def piece(self) -> int:
        """The columns of a staged source that TMA brings at once."""
        return math.gcd(self.columns.width, CHUNK)

    @property
    def spans(self) -> list[range]:
        pieces = range(self.columns.width // self.piece)
        return [pieces[first : first + self.span] for first in pieces[:: self.span]]

    @property
    def reduced(self) -> int:
        return len(self.reducer.identity) if self.reducer else 0


class Tile(NamedTuple):
    """A thread's part of a value: `at(i, j)` is its vector in one cell, or a scalar for the whole vector.

    `live` says which elements of the thread's `j`th vectors are not padding.
    """

    at: Callable[[int, int], Value]
    live: Mapping[int, Live] = {}

    def or_zeros(self, i: int, j: int, width: int, dtype: Any) -> Value:
        """As terms of a product, to which padding has to add nothing."""
        zeros = splat(dtype(0), width)
        return self.live[j].select(splat(self.at(i, j), width).to(dtype), zeros) if j in self.live else zeros


class Block:
    """Runs steps on one block's rows. In `each_tile` and `each_part`, tiled steps have the tile number `column`.

    A thread has `rows` rows, and vectors of `run` columns. Every `period` columns hold `vectors` of those.
    """

    rows: int
    run: int
    period: int
    vectors: int

    def __init__(self, tiling: ChainTiling, batch: Value, row: Value, run: Value) -> None:
        self.tiling, self.batch, self.row, self._first = tiling, batch, row, fx.Uint32(run) * tiling.sweep
        self.column: Value = self._first
        self._carried: dict[Product | Pass, Any] = {}  # the registers of a loop's sums and states

    def _accumulators(self, product: Product) -> Any:
        """A tensor of registers."""
        raise NotImplementedError

    def _multiply(self, product: Product, a: Tile | None, sums: Any, adds: bool) -> None:
        """Sets the accumulators to the product, or `adds` it to them."""
        raise NotImplementedError

    def _as_tile(self, product: Product, sums: Any) -> Tile:
        raise NotImplementedError

    def multiply(self, product: Product, a: Tile | None = None) -> Tile:
        """The product's accumulators."""
        self._multiply(product, a, sums := self._accumulators(product), adds=False)
        return self._as_tile(product, sums)

    def accumulate(self, product: Product, a: Tile) -> None:
        """In `each_part`: adds one part's terms."""
        self._multiply(product, a, self._carried[product], adds=True)

    def each_part(self, count: int, body: Callable[[], None], *carried: Product | Pass) -> list[Tile]:
        """Runs `body` on `count` parts of long rows. Returns the results of the `carried` reductions and products."""
        for step in carried:
            if isinstance(step, Product):
                self._carried[step] = self._accumulators(step)
                self._carried[step].fill(0)
            elif step.reducer:
                self._carried[step] = [fx.make_rmem_tensor(self.rows, x.dtype) for x in step.reducer.identity]
                for registers, identity in zip(self._carried[step], step.reducer.identity, strict=True):
                    registers.fill(identity)

        def one(number: Value, _: Any) -> None:
            self.column = number
            body()

        fx.loop(fx.Uint32(0), count, 1, one, unroll=1)
        return [
            tile
            for step in carried
            for tile in (
                [self._as_tile(step, self._carried[step])]
                if isinstance(step, Product)
                else self._reduced(step, self._states(step))
            )
        ]

    def _states(self, step: Pass) -> dict[tuple[int, int], State]:
        """Of each row and segment, as far as a loop has carried them."""
        rows = range(self.rows if step in self._carried else 0)
        return {(i, 0): tuple(registers[i] for registers in self._carried[step]) for i in rows}

    def _segment(self, step: Pass, j: int) -> int:
        return j // (step.segment // self.period * self.vectors) if step.segment else 0

    def _reduced(self, step: Pass, states: Mapping[tuple[int, int], State]) -> list[Tile]:
        joined = self._join_rows(step, step.reducer, [states[key] for key in sorted(states)]) if step.reducer else []
        totals = dict(zip(sorted(states), joined, strict=True))
        return [Tile(partial(lambda k, i, j: totals[i, self._segment(step, j)][k], k)) for k in range(step.reduced)]

    def _each_cell(self, step: Pass, epilogue: Epilogue) -> None:
        """Runs the epilogue, with each `Cell` as its sums."""
        raise NotImplementedError

    def _join_rows(self, step: Pass, reducer: Reducer, states: Sequence[State]) -> list[State]:
        """From the thread's state in each segment of each of its rows, to that of all the threads that share it."""
        raise NotImplementedError

    def tile_of(self, columns: Columns) -> Value:
        return self.column if columns.tiled else fx.Uint32(0)

    def apply(self, step: Pass, *tiles: Tile) -> list[Tile]:
        """The results of the pass's reduction, unless a loop carries that, and then its kept values."""
        e, columns, reducer = step.epilogue, step.columns, step.reducer
        stored = len(e.stores)
        kept: dict[Cell, Sequence[Value]] = {}
        lives: dict[int, Live] = {}
        states = self._states(step)

        def compute(at: Spot, cell: Cell, *loaded: Value) -> Sequence[Value]:
            i, j = cell
            results = e.compute(at, *(tile.at(i, j) for tile in tiles), *loaded)
            kept[cell] = results[stored + step.reduced :]
            if j not in lives:
                lives[j] = Live.of(at.col, e.width, columns.extent) if columns.is_ragged else Live(e.width)
            if reducer:
                pairs = zip(results[stored:], reducer.identity, strict=False)
                terms = tuple(lives[j].select(splat(x, e.width), splat(identity, e.width)) for x, identity in pairs)
                key = i, self._segment(step, j)
                states[key] = reducer.absorb(states.get(key, reducer.identity), [terms], along=True)
            return results[:stored]

        self._each_cell(step, replace(e, compute=compute))
        tiles_kept = [Tile(partial(lambda k, i, j: kept[i, j][k], k), lives) for k in range(step.kept)]
        if step not in self._carried:
            return self._reduced(step, states) + tiles_kept
        for (i, _), state in states.items():
            for registers, value in zip(self._carried[step], state, strict=True):
                registers[i] = value
        return tiles_kept

    def moved(self, tile: Tile, shifts: Sequence[Sequence[int]]) -> Tile:
        """Element e of each vector in period p comes from the column `shifts[p][e]` further on, in the same thread."""

        def at(i: int, j: int) -> Value:
            places = (divmod(e + shift, self.period) for e, shift in enumerate(shifts[j // self.vectors]))
            return join([element(tile.at(i, j + periods * self.vectors), e) for periods, e in places])

        return Tile(at)

    def each_tile(self, *sections: tuple[int, Callable[[], None]]) -> None:
        """Each section is a count of tiles and their steps. The sections lie side by side, and make up `tiles`."""

        def section(number: Value, first: int, rest: Sequence[tuple[int, Callable[[], None]]]) -> None:
            def own() -> None:
                self.column = number - first
                rest[0][1]()

            stop = first + rest[0][0]
            fx.branch(len(rest) == 1 or number < stop, own, lambda: section(number, stop, rest[1:]))

        if self.tiling.sweep == 1:
            section(self._first, 0, sections)
        else:
            fx.loop(self._first, self._first + self.tiling.sweep, 1, lambda k, _: section(k, 0, sections), unroll=1)

    def apply_once(self, step: Pass, *tiles: Tile) -> None:
        """For a pass that only stores what all the tiles of a row agree on."""

        def first() -> None:
            self.apply(step, *tiles)

        fx.branch(self.column == 0, first)
