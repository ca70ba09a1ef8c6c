"""A product with few rows, which is as fast as B can be read. Both operands go from memory straight to registers.

A matrix instruction does not care which term stands where along K, so long as A and B agree, nor which column is
which. So each lane takes whatever lies together in memory, and nothing has to be rearranged between lanes.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.matmul.epilogue import Epilogue, Sharing, Sums
from flydsl.blocks.memory.access import Live, Value, element, join, load, shared_array, store
from flydsl.blocks.mma.operands import Operand, Source, Spot
from flydsl.blocks.mma.tiling import Place, Tiling
from flydsl.blocks.reduce.gathering import ClusterGather
from flydsl.blocks.reduce.reducers import tree

PADDING = 8  # elements after each row of partial sums, against bank conflicts
HALF_TILE = 8
MOST_PRELOADED = 8  # elements that a thread loads for the epilogue ahead of the main loop

Fetched = list[list[Value]]  # for each vector, a value from each source


def _as_words(value: Value) -> Value:
    """Carried around a loop, a vector of bytes would take a register for each."""
    is_packed = isinstance(value, fx.Vector) and value.dtype.width == 8 and len(value) % 4 == 0
    return value.bitcast(fx.Int32) if is_packed else value


class LaneMap:
    """One of an atom's thread-value layouts, over a matrix of `rows` rows.

    `row` and `col` are this lane's own offsets, and `values` has the (row, col) that each value adds to them.
    """

    def __init__(self, layout: Any, rows: int) -> None:
        lanes, values = layout[0], layout[1]

        def places(mode: Any) -> list[tuple[int, int]]:
            offsets = (int(fx.get_scalar(fx.crd2idx(k, mode))) for k in range(int(fx.get_scalar(fx.size(mode)))))
            return [(offset % rows, offset // rows) for offset in offsets]

        self.col, self.row = divmod(fx.Uint32(fx.get_scalar(fx.crd2idx(fx.lane_id(), lanes))), rows)
        self.values = places(values)
        self.lane_rows, self.lane_cols = (sorted(set(axis)) for axis in zip(*places(lanes), strict=True))
        self.value_rows, self.value_cols = (sorted(set(axis)) for axis in zip(*self.values, strict=True))


class _Stream:
    """A warp's part of an operand: `rows` rows of the tile from row `first` on, and `depth` terms of each step.

    A lane has `slots` of those rows, and in each of them takes `run` neighbouring terms at a time. It does not load
    the slots that lie past the operand's `most` rows.
    """

    def __init__(
        self, operand: Operand, side: int, atom: Any, first: Value, rows: int, depth: int, run: int, most: int
    ) -> None:
        self.operand, self.side, self.first, self.run = operand, side, first, run
        self.map = LaneMap((atom.layout_A_tv, atom.layout_B_tv)[side], (atom.op.m, atom.op.n)[side])
        self.dtype = atom.op.operand(fx.MmaOperand(side)).dtype
        self.lanes, self.groups = len(self.map.lane_rows), len(self.map.lane_cols)
        self.slots, self.terms = rows // self.lanes, depth // self.groups
        self.down, self.across = (operand.width, 1) if operand.along == "rows" else (1, operand.width)
        used = range(0, min(self.slots, -(-most // (self.lanes * self.down)) * self.down), self.down)
        self.vectors = list(itertools.product(used, range(0, self.terms, self.across)))
        self.group = self.map.col // self.map.lane_cols[1] if self.groups > 1 else fx.Uint32(0)

    def row(self, slot: int, lane_row: Value) -> Value:
        """Which row of the tile a lane has in a slot."""
        return self.first + lane_row * self.down + (slot // self.down * self.down * self.lanes + slot % self.down)

    def spots(self, tiling: Tiling, place: Place, start: Value, exists: Value) -> list[Spot]:
        """Of the lane's vectors in the step whose terms begin at `start`."""
        index, width = tiling.index, self.operand.width
        rows, size, depth = tiling.extents[1 + self.side], tiling.tile[self.side], tiling.extents[3]
        top = (place.row, place.col)[self.side] * size
        left = start // self.across + index(self.group) * (self.run // self.across)
        spots = []
        for slot, term in self.vectors:
            row = (top + index(self.row(slot, self.map.row))) // self.down
            col = left + (term // self.run * self.run * self.groups + term % self.run) // self.across
            live = Live(width)
            if rows.is_ragged(size) and rows.is_ragged(self.down):
                live = Live.of(row, width, rows)
            elif rows.is_ragged(size):
                row = fx.min(row, index(rows.value // self.down - 1))  # such a row's sums are never used
            if depth.is_ragged(tiling.tile[2]):
                live = Live.of(col, width, depth) if self.across > 1 else live.where(col < depth.value)
            spots.append(Spot(place.batch, row, col, live.where(exists)))
        return spots

    def fetch(self, spots: Sequence[Spot]) -> Fetched:
        vectors = [self.operand.fetch(at) for at in spots]
        self._types = [value.dtype for value in vectors[0]]
        return [[_as_words(value) for value in values] for values in vectors]

    def fragment(self, spots: Sequence[Spot], fetched: Fetched) -> Any:
        """The registers that `fx.gemm` takes."""
        fetched = [
            [v if v.dtype is t else v.bitcast(t) for v, t in zip(values, self._types, strict=True)]
            for values in fetched
        ]
        finished = (vector.to(self.dtype) for vector in map(self.operand.finish, spots, fetched))
        vectors = dict(zip(self.vectors, finished, strict=True))
        rows, cols = self.map.value_rows, self.map.value_cols
        repeats = self.slots // len(rows), self.terms // len(cols)
        fragment = fx.make_rmem_tensor((len(self.map.values), *repeats), self.dtype)
        for repeat, call in itertools.product(*map(range, repeats)):
            values = []
            for row, col in self.map.values:
                slot, term = repeat * len(rows) + rows.index(row), call * len(cols) + cols.index(col)
                within = slot % self.down, term % self.across
                values.append(element(vectors.get((slot - within[0], term - within[1]), self.dtype(0)), sum(within)))
            fragment[None, repeat, call].store(fx.Vector.from_elements(values))
        return fragment


def few_rows(
    tiling: Tiling,
    a: Operand,
    bs: Sequence[Operand],
    epilogue: Epilogue,
    *,
    operation: Any,
    warps: tuple[int, int],
    stages: int = 2,
    run: int = 1,
    ready: Callable[[], None] | None = None,
    early: bool = False,
    resident: bool = False,
    cluster: bool = False,
    block: Value | None = None,
    shared: Any = None,
    scratch: Any = None,
) -> None:
    """Multiplies `a`, whose vectors run along K, by the transpose of each of `bs`, with a matrix `operation`.

    `warps` counts those that share the tile's columns, and those that share its terms. Each has `stages` steps of loads
    in flight, and a lane takes at least `run` neighbouring terms. The tile's sizes are powers of two.

    `ready()` comes before any load but, if `early`, the first ones of B. A `resident` A is in shared memory, and is not
    loaded ahead. With `cluster`, the splits of a tile are the blocks of one, whose first runs the epilogue on the sum.
    `block` stands for the block's number, and `shared` is the kernel's allocator, if it has one already. Products
    that share a kernel can share the `scratch` memory of their warps' sums.
    """
    atom, (bm, bn, bk), wave = fx.make_mma_atom(operation), tiling.tile, fx.num_warp_threads()
    warp_k, warp_n = divmod(fx.Uint32(fx.thread_idx.x) // wave, warps[0])
    columns, depth = bn // warps[0], bk // warps[1]
    run = max([run, *(operand.width for operand in (a, *bs) if operand.along == "cols")])
    streams = [_Stream(a, 0, atom, fx.Uint32(0), bm, depth, run, tiling.extents[1].most)]
    streams += [_Stream(b, 1, atom, warp_n * columns, columns, depth, run, columns) for b in bs]
    results = LaneMap(atom.layout_C_tv, atom.op.m)
    dtype = atom.op.operand(fx.MmaOperand.C).dtype
    pitch, allocator = bn + PADDING, shared or fx.SharedAllocator()
    # Where a lane's first values cover all the rows, the others are dropped.
    height = len(results.lane_rows) if tiling.extents[1].most <= len(results.lane_rows) == HALF_TILE else bm
    if scratch is None:
        scratch = shared_array(allocator, dtype, len(bs) * warps[1] * height * pitch)
    partials = [scratch + number * warps[1] * height * pitch for number in range(len(bs))]
    finishing = min(warps[0] * warps[1] * wave, height * bn // epilogue.width)  # the threads that run the epilogue
    per_thread = len(bs) * height * bn // finishing
    peers = ClusterGather(allocator, dtype, tiling.splits, per_thread, finishing) if cluster else None
    steps = tiling.pieces[2]
    count = steps.pieces(tiling.splits * stages)
    rounds = count.value if count.least else fx.max(count.value, 1)
    is_even = steps.least > 0 and not steps.is_ragged(tiling.splits * stages)

    def one_tile(place: Place) -> None:
        sums = [fx.make_rmem_tensor((len(results.values), bm // atom.op.m, columns // atom.op.n), dtype) for _ in bs]
        for fragment in sums:
            fragment.fill(0)

        def step_of(number: Value, stage: int) -> tuple[Value, Value]:
            """Where its terms begin, and whether there is such a step."""
            # Blocks start at different terms, or they would all crowd the same few channels of memory.
            if count.is_static:
                turn = (tiling.index(number) + place.col) % rounds
            else:  # this division is the same in every round
                turn = tiling.index(number) + place.col % rounds
                turn = fx.where(turn < rounds, turn, turn - rounds)
            step = turn * stages + stage
            return (place.first + step) * bk, True if is_even else step < place.steps

        def spots(number: Value, stage: int, which: Sequence[_Stream]) -> list[list[Spot]]:
            start, exists = step_of(number, stage)
            return [stream.spots(tiling, place, start + tiling.index(warp_k) * depth, exists) for stream in which]

        def fetch(number: Value, stage: int, which: Sequence[_Stream] = streams[resident:]) -> list[Fetched]:
            return list(map(_Stream.fetch, which, spots(number, stage, which)))

        def multiply(number: Value, stage: int, fetched: list[Fetched]) -> None:
            fetched = fetch(number, stage, streams[:resident]) + fetched
            left, *rights = map(_Stream.fragment, streams, spots(number, stage, streams), fetched)
            for total, right in zip(sums, rights, strict=True):
                fx.gemm(atom, total, left, right, total)

        def one_round(number: Value, waiting: list[list[Fetched]]) -> list[list[Fetched]]:
            later = []
            for stage, fetched in enumerate(waiting):
                multiply(number, stage, fetched)
                later.append(fetch(number + 1, stage))
            return later

        first = [fetch(0, stage, streams[1:]) for stage in range(stages)] if early else []
        if ready and tiling.blocks is None:
            ready()
        if early:
            waiting = [fetch(0, stage, streams[resident:1]) + first[stage] for stage in range(stages)]
        else:
            waiting = [fetch(0, stage) for stage in range(stages)]
        added = _added(partials, (height, bn), warps[1], finishing, epilogue.width)
        loaded = _preloaded(epilogue, tiling, place, added)
        if count.most > 1:
            waiting = fx.loop(0, rounds - 1, 1, one_round, waiting, unroll=1)
        for stage, fetched in enumerate(waiting):
            multiply(rounds - 1, stage, fetched)

        for total, stream, array in zip(sums, streams[1:], partials, strict=True):
            for down, slot in itertools.product(range(bm // atom.op.m), range(stream.slots)):
                for value, (row, col) in zip(total[None, down, slot].load(), results.values, strict=True):
                    if (top := down * atom.op.m + row) < height:
                        line = warp_k * height + results.row + top
                        store(array, line * pitch + stream.row(slot, results.col + col), value, Live())
        fx.barrier()
        if peers:
            peers.meet()

        def finish() -> None:
            if peers:
                _add_splits(peers, added, epilogue.width, partial(loaded.run, tiling, place))
            else:
                loaded.run(tiling, place, added)

        fx.branch(finishing == warps[0] * warps[1] * wave or fx.thread_idx.x < finishing, finish)

    if tiling.blocks is not None:
        if ready:
            ready()
        tiling.for_each(one_tile)
        return
    number = fx.Uint32(fx.block_idx.x if block is None else block)
    if cluster:  # `Tiling` numbers all of a matrix's tiles before their next split
        tile, split = divmod(number, tiling.splits)
        tiles = (tiling.pieces[0] * tiling.pieces[1]).to(fx.Uint32)
        number = (tile // tiles * tiling.splits + split) * tiles + tile % tiles
    one_tile(tiling.place(number))


def _add_splits(peers: ClusterGather, sums: Sums, width: int, epilogue: Callable[[Sums], None]) -> None:
    """The cluster's first block calls `epilogue` with the totals."""
    own = {place: sums.values(*place) for place in itertools.product(range(len(sums.rows)), range(len(sums.cols)))}

    def finish(words: Sequence[Sequence[Value]]) -> None:
        totals = (sum(others, first) for first, *others in zip(*words, strict=True))
        added = {place: [join([next(totals) for _ in range(width)]) for _ in own[place]] for place in own}
        epilogue(replace(sums, values=lambda i, j: added[i, j]))

    peers.gather([element(vector, k) for vectors in own.values() for vector in vectors for k in range(width)], finish)


def _preloaded(epilogue: Epilogue, tiling: Tiling, place: Place, sums: Sums) -> Epilogue:
    """Makes the epilogue's loads now, if they are few, and gives an epilogue that takes them from registers."""
    if not 0 < len(epilogue.sources) * len(sums.rows) * len(sums.cols) * epilogue.width <= MOST_PRELOADED:
        return epilogue
    values: deque[Value] = deque()

    def keep(source: Source, at: Spot) -> Value:
        values.append(source.read(at))
        return values[-1]

    keeping = [replace(source, read=partial(keep, source)) for source in epilogue.sources]
    Epilogue(epilogue.width, lambda *_: (), (), keeping).run(tiling, place, replace(sums, values=lambda i, j: ()))
    return replace(epilogue, sources=[replace(each, read=lambda at: values.popleft()) for each in epilogue.sources])


def _added(partials: Sequence[Any], tile: tuple[int, int], parts: int, threads: int, width: int) -> Sums:
    """Deals the tile to the first `threads`, each of which adds up the warps' partial sums in a fixed order."""
    (bm, bn), wave, thread = tile, fx.num_warp_threads(), fx.Uint32(fx.thread_idx.x) % threads
    lanes, count = min(bn // width, wave), threads // wave
    rows = [thread // lanes + first for first in range(0, bm, count * wave // lanes)]
    cols = [thread % lanes * width + first for first in range(0, bn, lanes * width)]

    def values(i: int, j: int) -> list[Value]:
        offsets = [(rows[i] + k * bm) * (bn + PADDING) + cols[j] for k in range(parts)]
        loaded = [tuple(load(array, offset, Live(width)) for array in partials) for offset in offsets]
        return list(tree(loaded, lambda left, right: tuple(x + y for x, y in zip(left, right, strict=True))))

    return Sums(rows, cols, values, Sharing(lanes, 1), Sharing(wave // lanes, lanes, count, thread // wave))
