"""Attention for a few queries over a short cache, on `mma.sync`. All that counts is how soon it ends.

Every warp takes its own keys, which go from memory straight to registers in whatever order suits the loads, as in
`matmul.few_rows`. The warps' results are then combined in a fixed order: in the block, and across its cluster.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.attention.matrix import Matrix, Memory
from flydsl.blocks.attention.rows import FragmentRows, Results, Rows, Rule
from flydsl.blocks.attention.tiling import Spot, Step, Tiling, Walk
from flydsl.blocks.memory.access import Live, Value, element, join, load, shared_array, store
from flydsl.blocks.reduce.gathering import ClusterGather
from flydsl.blocks.reduce.rescaling import merge_softmaxes

VECTOR = 8  # features in one load
_LINES, _GROUPS, _TERMS = 8, 4, 16  # of the instruction: lanes down a matrix, lanes along a row, and its depth
_STRIP = _LINES * VECTOR  # the features of v that a warp loads at once


def few_queries(
    tiling: Tiling,
    matrices: tuple[Matrix, Matrix, Matrix],
    rule: Rule,
    results: Results,
    *,
    dtype: Any,
    warps: int,
    ready: Callable[[], None],
    prefetch: Sequence[tuple[Memory, int]] = (),
) -> None:
    """`matrices` are q, k and v, in vectors of `VECTOR`. `tiling` has a split for each warp of a cluster.

    `ready()` comes before any load. Before it, L2 is asked for its rows of each (memory, features) in `prefetch`.
    """
    thread, allocator = fx.Uint32(fx.thread_idx.x), fx.SharedAllocator()
    warp, blocks = thread // fx.num_warp_threads(), tiling.splits // warps
    walk = Walk(tiling, fx.Uint32(fx.block_idx.x) * warps + warp)
    height, pitch = min(tiling.tile[0], tiling.extents[2].most), -(-results.features // _STRIP) * _STRIP + 4
    vectors = -(-results.features // results.width)
    means, statistics = (shared_array(allocator, fx.Float32, warps * height * count) for count in (pitch, 2))
    peers = ClusterGather(allocator, fx.Float32, blocks, results.width + 2, height * vectors) if blocks > 1 else None
    for memory, features in prefetch:
        _prefetch(walk, memory, features * dtype.width // 8)
    ready()

    def leave_mean(at: Spot, mean: Value, *_: Value) -> None:
        line = warp * height + fx.Uint32(at.own)
        store(means, line * pitch + fx.Uint32(at.feature) * results.width, mean, Live(results.width))

    def leave_statistics(at: Spot, *both: Value) -> None:
        store(statistics, (warp * height + fx.Uint32(at.own)) * 2, join(both), Live(2).where(at.live.some))

    _walk(walk, matrices, rule, replace(results, store=leave_mean, store_row=leave_statistics), dtype)
    fx.barrier()
    if peers:
        peers.meet()
    row, vector = divmod(thread, vectors)
    exponent = (rule.gain or 1) * math.log2(math.e)

    def finish(mean: Value, peak: Value, total: Value) -> None:
        at = replace(walk.at, own=tiling.index(row), feature=tiling.index(vector))
        if results.store:
            results.store(replace(at, live=Live.of(at.feature, results.width, results.features)), mean, peak, total)
        if results.store_row:
            results.store_row(replace(at, live=Live().where(vector == 0)), peak, total)

    def finish_cluster(words: Sequence[Sequence[Value]]) -> None:
        finish(*merge_softmaxes([(join(each[2:]), each[0], each[1]) for each in words], exponent))

    def combine() -> None:
        parts = []
        for line in (row + number * height for number in range(warps)):
            both = load(statistics, line * 2, Live(2))
            parts.append((load(means, line * pitch + vector * results.width, Live(results.width)), both[0], both[1]))
        mean, peak, total = merge_softmaxes(parts, exponent)
        if peers:
            peers.gather([peak, total, *(element(mean, k) for k in range(results.width))], finish_cluster)
        else:
            finish(mean, peak, total)

    fx.branch(thread < height * vectors, combine)


def _prefetch(walk: Walk, memory: Memory, nbytes: int) -> None:
    """The walk's tiles are neighbours, and it takes the last one first."""
    t, lane = walk.tiling, fx.Uint32(fx.lane_id())
    first = walk.step(walk.count - 1).tile * t.tile[1]
    stop = fx.min((walk.step(0).tile + 1) * t.tile[1], fx.Uint32(t.others))

    def ask(other: Value, carried: tuple[()]) -> tuple[()]:
        fx.prefetch(memory.start(walk.at) + t.index(other) * memory.stride, nbytes)
        return carried

    fx.loop(first + lane, stop, fx.Uint32(fx.num_warp_threads()), ask, unroll=1)


def _fragment(dtype: Any, columns: Sequence[Sequence[Sequence[Value]]]) -> Any:
    """The registers that `fx.gemm` takes, from the values of each repeat and each call."""
    fragment = fx.make_rmem_tensor((len(columns[0][0]), len(columns), len(columns[0])), dtype)
    for repeat, calls in enumerate(columns):
        for call, values in enumerate(calls):
            fragment[None, repeat, call].store(fx.Vector.from_elements(list(values)))
    return fragment


def _left_operand(dtype: Any, rows: Sequence[Sequence[Value]]) -> Any:
    """From a lane's terms in each of its one or two rows, four for each call."""
    upper, lower = rows[0], rows[1] if len(rows) > 1 else [dtype(0)] * len(rows[0])
    calls = range(0, len(upper), 4)
    return _fragment(
        dtype, [[[x[k + j] for k in (at, at + 2) for x in (upper, lower) for j in (0, 1)] for at in calls]]
    )


def _walk(walk: Walk, matrices: tuple[Matrix, Matrix, Matrix], rule: Rule, results: Results, dtype: Any) -> None:
    (q, k, v), t = matrices, walk.tiling
    atom, keys = fx.make_mma_atom(fx.nvvm.MmaSync(16, _LINES, _TERMS, dtype)), t.tile[1]
    line, group = divmod(fx.Uint32(fx.lane_id()), _GROUPS)
    rows = Rows(walk, rule, FragmentRows([line + at for at in range(0, t.tile[0], _LINES)], group, _GROUPS, 1), 2)
    strips = -(-v.features // _STRIP)
    sums = fx.make_rmem_tensor((4, 1, strips * VECTOR), fx.Float32)
    sums.fill(0)

    def terms(matrix: Matrix, at: Spot) -> list[Value]:
        vectors = (matrix.fetch(at, t.index(group + first)) for first in range(0, matrix.padded // VECTOR, _GROUPS))
        return [term for vector in vectors for term in vector.to(dtype)]

    def at_key(step: Step, key: Value) -> Spot:
        """Keys past the end repeat the last, and have no weight."""
        other = t.index(step.tile) * keys + t.index(key)
        return replace(walk.at, other=fx.min(other, t.index(t.others - 1)) if t.is_ragged else other)

    def values(at: Spot, strip: int) -> Value:
        vector = line + strip * _LINES
        exists = (strip + 1) * _STRIP <= v.padded or vector < v.padded // VECTOR
        return v.fetch(at, t.index(vector), exists).to(dtype)

    queries = _left_operand(dtype, [terms(q, at) for at in rows.spots])

    def take_step(number: Value, carried: tuple[()]) -> tuple[()]:
        step = walk.step(number)
        of_keys = [terms(k, at_key(step, line + first)) for first in range(0, keys, _LINES)]
        places = [[at_key(step, 2 * group + first + j) for j in (0, 1, 8, 9)] for first in range(0, keys, _TERMS)]
        of_values = [[[values(at, strip) for at in call] for call in places] for strip in range(strips)]

        scores = fx.make_rmem_tensor((4, 1, keys // _LINES), fx.Float32)
        scores.fill(0)
        right = _fragment(dtype, [[each[at : at + 4] for at in range(0, len(each), 4)] for each in of_keys])
        fx.gemm(atom, scores, queries, right, scores)
        strip = [
            join([scores[2 * row + j, 0, n] for n in range(keys // _LINES) for j in (0, 1)]) for row in range(count)
        ]
        (weights,), factors = rows.weights(number, step, [strip])
        for (row, factor), j, n in itertools.product(enumerate(factors or ()), (0, 1), range(strips * VECTOR)):
            sums[2 * row + j, 0, n] = sums[2 * row + j, 0, n] * factor
        columns = [[[each[e] for each in call] for call in calls] for calls in of_values for e in range(VECTOR)]
        left = _left_operand(dtype, [list(row.to(dtype)) for row in weights])
        fx.gemm(atom, sums, left, _fragment(dtype, columns), sums)
        return carried

    def sums_of(row: int) -> Value:
        places = itertools.product(range(strips), (0, 1), range(VECTOR))
        return join([sums[2 * row + j, 0, strip * VECTOR + e] for strip, j, e in places])

    count = len(rows.spots)
    if t.pieces[1].most <= t.splits:
        take_step(fx.Uint32(0), ())
    else:
        fx.loop(fx.Uint32(0), walk.count, 1, take_step, unroll=1)
    rows.finish(results, [sums_of], 2 * VECTOR)
