"""Grouped products on Hopper. Resident blocks take the tiles that the groups' lengths call for, and TMA clips them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.matmul.groups import Groups, last_not_above
from flydsl.blocks.matmul.hopper.epilogue import FragmentEpilogue
from flydsl.blocks.matmul.hopper.product import ROWS, HopperProduct, HopperTiling
from flydsl.blocks.memory.access import Live, Value, shared_array, store
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.mma.fragments import BAND, WARP
from flydsl.blocks.mma.ring import specialize
from flydsl.blocks.mma.tma_tiles import Matrices
from flydsl.blocks.reduce.reducers import Reducer
from flydsl.blocks.reduce.scan import warp_scan
from flydsl.expr import nvvm

REACH = 1 << 30  # no axis that is cut is longer
_WRAPPING_BYTES = (1 << 64) // REACH


def clipped_view(matrix: Any, axis: int) -> Any:
    """In a jit function: a matrix as `Clipped` wants it described, for tiles that end anywhere along a strided axis.

    That axis becomes three modes. At (REACH, e, i) is the matrix's e + i - REACH, since addresses wrap at 64 bits, and
    i is below REACH. So a tile has nothing from e on, which TMA then reads as zeros and does not write. To move the
    base address back instead would be simpler, but TMA faults if that is not mapped.
    """
    shape, strides = matrix.layout.shape.unpack(), matrix.layout.stride.unpack()
    inner = tuple(REACH if mode == axis else extent for mode, extent in enumerate(shape))
    back = _WRAPPING_BYTES * 8 // matrix.dtype.width - strides[axis]
    layout = fx.make_layout((REACH + 1, shape[axis] + 1, *inner), (back, strides[axis], *strides))
    return fx.make_view(fx.get_iter(matrix), layout)


class Clipped(NamedTuple):
    """Stands for `Matrices`, with an atom over a `clipped_view`: the matrix from `first` to `stop` along `axis`.

    If a product has few `rows` in all, its atom may fetch only so many of a tile's. The others reach no result.
    """

    atom: Any
    axis: int
    first: Value = 0
    stop: Value = 0
    rows: int | None = None

    @property
    def dtype(self) -> Any:
        return self.atom.op.dtype

    @property
    def contiguous(self) -> int:
        return 1 - self.axis

    def tile(self, batch: Value, corner: tuple[Value, Value], shape: tuple[int, int], split: Value = 0) -> Any:
        place = list(map(fx.Int32, corner))
        stop = fx.Int32(self.stop)
        place[self.axis] += fx.Int32(self.first) - stop + REACH
        return fx.make_view(fx.make_coord(fx.Int32(REACH), stop, *place), fx.make_identity_layout((1, 1, *shape)))


class _Tile(NamedTuple):
    """Its `row` and `column` count tiles within the `group`, which runs from `first` to `stop`. All are `Uint32`."""

    group: Value
    first: Value
    stop: Value
    row: Value
    column: Value
    steps: Value  # at least 1, so that a group with no terms reads zeros


class GroupedProduct(HopperProduct):
    """`tiling` has the shape of the whole product, with a batch of 1, and no splits, sweep or resident tiles.

    Each operand and each TMA outlet that has the axis which is cut is `Clipped`. The others take the group as their
    batch. The epilogue has no reduction and no inlets.
    """

    def __init__(
        self, allocator: Any, tiling: HopperTiling, groups: Groups, left: Any, rights: Sequence[Matrices | Clipped]
    ) -> None:
        super().__init__(allocator, tiling, left, rights)  # type: ignore[arg-type]
        self.left.nbytes = self.left.nbytes * left.rows // tiling.tile[0] if left.rows else self.left.nbytes
        self.left.shape = (left.rows or tiling.tile[0], tiling.tile[2])
        self.groups, self._cuts_rows = groups, groups.cuts == "rows"
        self._height, self._across = tiling.tile[0] * tiling.cluster, Extent.of(tiling.order.across).to(fx.Uint32)
        self._edges = shared_array(allocator, fx.Uint32, groups.total + 1)
        self._above = shared_array(allocator, fx.Uint32, groups.total + 1)  # the stacks of tiles of earlier groups
        fx.branch(fx.thread_idx.x // WARP == 1, self._tabulate)

    def _tabulate(self) -> None:
        groups, lane = self.groups, fx.Uint32(fx.lane_id())
        adding = Reducer(lambda a, b: (a[0] + b[0],), (fx.Uint32(0),))

        def some(turn: Value, earlier: Value) -> Value:
            group = fx.Uint32(turn) * WARP + lane
            groups.verify(group)
            first, live = groups.edge(group), Live().where(group <= groups.total)
            store(self._edges, group, first, live)
            if not self._cuts_rows:
                return earlier
            stacks = (fx.max(groups.edge(group + 1), first) - first + (self._height - 1)) // self._height
            (before,), (total,) = warp_scan((stacks,), adding, WARP)
            store(self._above, group, earlier + before, live)
            return earlier + total

        turns = groups.total // WARP + 1
        fx.loop(0, turns, 1, some, fx.Uint32(0), unroll=min(turns, 8))

    def run(self, epilogue: FragmentEpilogue) -> None:
        t = self.tiling
        specialize(self._feed, lambda group: self._work(group, epilogue), t.consumers, t.cluster)

    def _walk(self, body: Callable[[Value, _Tile, Value], None], uniform: Callable[[Value], Value]) -> Value:
        """Calls `body(serial, tile, fill)` for the block's tiles, each with its first fill. Returns all the fills."""
        t, groups = self.tiling, self.groups
        teams, (team, rank) = t.blocks // t.cluster, divmod(fx.Uint32(fx.block_idx.x), t.cluster)
        down = Extent.of(t.shape[1]).pieces(self._height).to(fx.Uint32)
        stacks = uniform(self._above[groups.total]) if self._cuts_rows else fx.Uint32(down * groups.count)

        def one(serial: Value, fill: Value) -> Value:
            number = team + fx.Uint32(serial) * teams
            if self._cuts_rows:
                group = uniform(last_not_above(lambda g: self._above[g], groups.total, number // self._across))
                above = self._above[group]
                mine = self._above[group + 1] - above
            else:
                group, mine = number // (down * self._across), fx.Uint32(down)
                above = group * down
            high = max(t.band // t.cluster, 1)
            band, rest = divmod(number - above * self._across, self._across * high)
            column, row = divmod(rest, fx.min(mine - band * high, high))
            first = self._edges[group]
            stop = fx.max(self._edges[group + 1], first)
            if self._cuts_rows:
                steps = fx.where(group < groups.count, fx.Int32(t.steps), 1)
            else:
                steps = uniform(fx.Int32(fx.max((stop - first + (t.tile[2] - 1)) // t.tile[2], 1)))
            body(serial, _Tile(group, first, stop, (band * high + row) * t.cluster + rank, column, steps), fill)
            return fill + steps

        count = fx.Int32((stacks * self._across + (teams - 1) - team) // teams)
        return fx.loop(fx.Int32(0), count, 1, one, fx.Int32(0), unroll=1)

    def _feed(self) -> None:
        self.left.prefetch_descriptors()
        self.right.prefetch_descriptors()

        def one_tile(serial: Value, tile: _Tile, fill: Value) -> None:
            left, right = (_within(tiles, tile.first, tile.stop) for tiles in (self.left, self.right))
            past = fx.where(tile.group < self.groups.count, 0, fx.Int32(self.tiling.steps))  # K, for the last rows

            def step(k: Value, nothing: tuple[()]) -> tuple[()]:
                landed, stage = self.ring.acquire(fill + k, left.nbytes + right.nbytes), self.ring.stage(fill + k)
                left.load(stage, tile.group, tile.row, past + k, landed)
                right.load(stage, tile.group, tile.column, past + k, landed)
                return nothing

            fx.loop(0, tile.steps, 1, step, (), unroll=1)

        fills = self._walk(one_tile, lambda value: value)
        if self.tiling.cluster > 1:
            self.ring.drain(fills)

    def _work(self, group: Value, whole: FragmentEpilogue) -> None:
        t, bm = self.tiling, self.tiling.tile[0]
        in_tile = group if t.groups > 1 else 0
        warp = nvvm.warp_uniform(fx.Uint32(fx.thread_idx.x) // WARP)
        first_row = fx.Uint32(in_tile) * ROWS + warp % 4 * BAND

        def one_tile(serial: Value, tile: _Tile, fill: Value) -> None:
            epilogue, batch, top = whole, tile.group, tile.row * bm
            if self._cuts_rows:
                epilogue, batch, top = copy.copy(whole), fx.Uint32(0), top + tile.first
                epilogue.shape = Extent(whole.index(tile.stop), 1, whole.shape[0].most), whole.shape[1]
                epilogue.outlets = [_clipped(outlet, 0, tile.stop) for outlet in whole.outlets]
            bands = [top + first_row + k for k in range(0, bm, ROWS * t.groups)]
            patch = epilogue.patch(batch, 0, bands, tile.column)
            epilogue.ask(batch, bands, tile.column)
            sums = self._multiply(group, in_tile, serial, (fill, tile.steps), None, patch)
            epilogue.run(patch, self._by_product(sums, len(bands)), [], warp - 4)

        def if_mine(serial: Value, tile: _Tile, fill: Value) -> None:
            fx.branch(t.turns == 1 or serial % t.turns == group, lambda: one_tile(serial, tile, fill))

        self._walk(if_mine, nvvm.warp_uniform)
        whole.drain()


def _clipped(matrices: Any, first: Value, stop: Value) -> Any:
    return matrices._replace(first=first, stop=stop) if isinstance(matrices, Clipped) else matrices


def _within(tiles: Any, first: Value, stop: Value) -> Any:
    tiles = copy.copy(tiles)
    tiles.sources = [_clipped(source, first, stop) for source in tiles.sources]
    return tiles
