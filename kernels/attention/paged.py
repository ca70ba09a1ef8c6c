"""One new token's attention over a paged cache, written by hand. It is bound by reading the cache, once.

A wave takes some of one key head's keys, for all the query heads that share it. Keys and values go from memory straight
to the matrix instructions, as their first operand: Sᵀ = K Qᵀ and Oᵀ = Vᵀ Pᵀ. A lane then has the same heads in both
results, so the running softmax needs no exchange but the maximum's. An instruction does not care which feature stands
where, so each lane takes those that lie together in memory. The waves of a block meet only at the end.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.blocks.reduce.rescaling import normalised, rescaling, shift_for
from flydsl.errors import TargetError
from flydsl.kernels import mma
from flydsl.kernels.common import (
    Check,
    Live,
    load,
    maximum,
    shape_of,
    shared_array,
    store,
    strides_of,
    total,
    warp_reduce,
)

WIDTH = 8  # 16-bit elements in the widest load
WAVES = 4  # in a block, unless their sums would take more than this much shared memory:
_SHARED_BYTES = 32 << 10


class _Fragments:
    """Which keys, heads and features a lane has. Keys come `tile` at a time, and heads `heads` at a time."""

    def __init__(self, dtype: Any, features: int) -> None:
        self.atom, self.dtype = fx.make_mma_atom(mma.half_operation(dtype, features)), dtype
        self.rows, self.heads, self.tile = self.atom.op.m, self.atom.op.n, self.atom.op.k
        self.a, self.c = mma.LaneMap(self.atom.layout_A_tv, self.rows), mma.LaneMap(self.atom.layout_C_tv, self.rows)
        self.b = mma.LaneMap(self.atom.layout_B_tv, self.heads)
        self.lines, self.groups, self.features = len(self.a.lane_rows), len(self.a.lane_cols), features

    def terms(self, row: Any, side: mma.LaneMap) -> list[Any]:
        """Loads this lane's features of a query or a key."""
        group = side.col // side.lane_cols[1] if self.groups > 1 else 0
        return self._share(row, group, self.groups)

    def outputs(self, row: Any) -> list[Any]:
        """Loads this lane's features of a value."""
        return self._share(row, self.a.row, self.lines)

    def _share(self, row: Any, mine: Any, among: int) -> list[Any]:
        width = math.gcd(self.features // among, WIDTH)
        starts = range(0, self.features, among * width)
        vectors = [load(row + mine * width, start, Live(width), cache="readonly") for start in starts]
        return vectors if width == 1 else [vector.bitcast(fx.Int32) for vector in vectors]

    def unpacked(self, loaded: list[Any]) -> list[Any]:
        """The features in what `terms` or `outputs` gave. Until now they were words, which no loop has to repack."""
        return [x for part in loaded for x in (part.bitcast(self.dtype) if isinstance(part, fx.Vector) else [part])]

    def feature(self, row: Any) -> Any:
        """The feature that `outputs` puts in a row of Oᵀ."""
        width, (slot, line) = math.gcd(self.features // self.lines, WIDTH), divmod(row, self.lines)
        return (slot // width * self.lines + line) * width + slot % width

    def operand(self, side: mma.LaneMap, grid: tuple[int, int], element: Any) -> Any:
        """From `element(i, j)`, which numbers the rows and the terms that this lane has."""
        rows, cols = side.value_rows, side.value_cols
        fragment = fx.make_rmem_tensor((len(side.values), *grid), self.dtype)
        for i, j in itertools.product(*map(range, grid)):
            values = [element(i * len(rows) + rows.index(r), j * len(cols) + cols.index(c)) for r, c in side.values]
            fragment[None, i, j].store(fx.Vector.from_elements(values))
        return fragment

    def sums(self, rows: int) -> Any:
        fragment = fx.make_rmem_tensor((len(self.c.values), rows // self.rows, 1), fx.Float32)
        fragment.fill(0)
        return fragment

    def of_head(self, head: int, rows: int) -> list[tuple[tuple[int, int, int], Any]]:
        """The place in `sums`, and the row, of what this lane has for one of its heads."""
        mine = [(value, row) for value, (row, col) in enumerate(self.c.values) if col == head]
        return [((v, i, 0), self.c.row + (i * self.rows + row)) for i in range(rows // self.rows) for v, row in mine]

    def over_rows(self, value: Any, reducer: Any) -> Any:
        lanes = len(self.c.lane_rows)
        return warp_reduce((value,), reducer, lanes, fx.num_warp_threads() // lanes)[0]


class _Pages:
    """Finds the keys of one sequence, which has at least one."""

    def __init__(self, table: Any, sequence: Any, length: Any, shape: tuple[int, ...], tile: int) -> None:
        self.table, self.sequence, self.last, self.tile = table, sequence, length - 1, tile
        self.count, self.size = shape[:2]
        self.in_cache = Check()

    def find(self, start: Any, offsets: list[Any]) -> list[tuple[Any, Any]]:
        """The page and the place in it of some keys of a tile. Those past the end repeat the last."""
        keys = [fx.min(start + offset, self.last) for offset in offsets]
        if self.size % self.tile == 0:
            page = self._page(fx.min(start, self.last))
            return [(page, key % self.size) for key in keys]
        return [(self._page(key), key % self.size) for key in keys]

    def _page(self, key: Any) -> Any:
        return fx.Int32(self.table[self.sequence, key // self.size])

    def rows(self, cache: Any, head: Any, places: list[tuple[Any, Any]]) -> list[Any]:
        strides, rows = strides_of(cache), []
        for page, place in places:
            page = self.in_cache.at_most(fx.Uint32(page), self.count - 1)
            rows.append(cache.iter + sum(fx.Int64(i) * n for i, n in zip((page, place, head), strides, strict=False)))
        return rows


class _Meeting:
    """Where a block's waves leave their sums for `heads` heads, and their peaks and totals."""

    def __init__(self, allocator: Any, waves: int, heads: int, features: int) -> None:
        self.waves, self.heads, self.features = waves, heads, features
        self.sums = shared_array(allocator, fx.Float32, waves * heads * features)
        self.statistics = shared_array(allocator, fx.Float32, waves * heads * 2)

    def merged(self, head: Any, feature: Any, width: int) -> tuple[Any, Any, Any]:
        """A vector of a head's weighted mean, and the head's peak and total."""
        rows = [head + wave * self.heads for wave in range(self.waves)]
        pairs = [load(self.statistics, row * 2, Live(2)) for row in rows]
        peak = fx.max(fx.Float32(-math.inf), *(pair[0] for pair in pairs))
        shares = [rescaling(pair[0], peak) for pair in pairs]
        weight = sum(share * pair[1] for share, pair in zip(shares, pairs, strict=True))
        parts = [load(self.sums, row * self.features + feature, Live(width)) for row in rows]
        sums = sum(part * share for part, share in zip(parts, shares, strict=True))
        return normalised(sums, weight), peak, weight


@flyc.kernel
def paged_decode_kernel(
    q: fx.Tensor,
    keys: fx.Tensor,
    values: fx.Tensor,
    table: fx.Tensor,
    lengths: fx.Tensor,
    scale: Any,
    means: fx.Tensor,
    statistics: fx.Tensor,
) -> None:
    (_, heads, splits, _), (_, page_size, key_heads, features) = shape_of(statistics), shape_of(keys)
    f, group, threads = _Fragments(q.dtype, features), heads // key_heads, fx.known_block_size()[0]
    chunks, tile, waves = -(-group // f.heads), f.tile, threads // fx.num_warp_threads()
    rest, chunk = divmod(fx.Uint32(fx.block_idx.x), chunks)
    rest, key_head = divmod(rest, key_heads)
    sequence, split = divmod(rest, splits)
    wave, room = fx.Uint32(fx.thread_idx.x) // fx.num_warp_threads(), shape_of(table)[1] * page_size
    in_table = Check()
    length = fx.Uint32(in_table.at_most(fx.max(lengths[sequence], 0), room))

    strides, head = strides_of(q), key_head * group + fx.min(chunk * f.heads + f.b.row, group - 1)
    query = f.unpacked(f.terms(q.iter + (fx.Int64(sequence) * strides[0] + fx.Int64(head) * strides[1]), f.b))
    queries = f.operand(f.b, (1, features // tile), _of([query]))
    pitch, shared = tile + WIDTH, fx.SharedAllocator()
    chances = shared_array(shared, q.dtype, waves * f.heads * pitch) + wave * (f.heads * pitch)
    meeting = _Meeting(shared, waves, min(group, f.heads), features)
    own_keys = [f.a.row + (first + row) for first in fx.range_constexpr(0, tile, f.rows) for row in f.a.value_rows]
    own_values = [f.a.col + col for col in f.a.value_cols]
    output = f.sums(features)
    peaks, totals = [fx.Float32(-math.inf) for _ in f.c.value_cols], [fx.Float32(0) for _ in f.c.value_cols]

    def keys_at(places: Any) -> list[Any]:
        return [f.terms(row, f.a) for row in pages.rows(keys, key_head, places[: len(own_keys)])]

    def values_at(places: Any) -> list[Any]:
        return [f.outputs(row) for row in pages.rows(values, key_head, places[len(own_keys) :])]

    # The next tile is asked for as soon as registers are free for it, and its pages a whole step before that.
    pages = _Pages(table, sequence, length, shape_of(keys), tile)
    begin, stride = (split * waves + wave) * tile, splits * waves * tile
    if begin < length:
        first, places = (pages.find(start, own_keys + own_values) for start in (begin, begin + stride))
        k, v = keys_at(first), values_at(first)
        for start in range(begin, length, stride, unroll=1):  # type: ignore[call-overload]
            scores = f.sums(tile)
            left = f.operand(f.a, (tile // f.rows, features // tile), _of(list(map(f.unpacked, k))))
            fx.gemm(f.atom, scores, left, queries, scores)
            k, later = keys_at(places), pages.find(start + 2 * stride, own_keys + own_values)
            for number, col in enumerate(f.c.value_cols):
                mine = f.of_head(col, tile)
                powers = [fx.where(start + key < length, scores[at] * scale, -math.inf) for at, key in mine]
                peak = f.over_rows(fx.max(peaks[number], *powers), maximum())
                base, decay = shift_for(peak), rescaling(peaks[number], peak)
                peaks[number], totals[number] = peak, totals[number] * decay
                for power, (_, key) in zip(powers, mine, strict=True):
                    chance = fx.exp2(power - base).to(q.dtype)
                    totals[number] += chance.to(fx.Float32)
                    chances[(f.c.col + col) * pitch + key] = chance
                for at, _ in f.of_head(col, features):
                    output[at] *= decay

            fx.wave_barrier()
            right = f.operand(f.b, (1, 1), _of([[chances[f.b.row * pitch + f.b.col + c] for c in f.b.value_cols]]))
            fx.wave_barrier()
            left = f.operand(f.a, (features // f.rows, 1), _of(list(zip(*map(f.unpacked, v), strict=True))))
            fx.gemm(f.atom, output, left, right, output)
            v, places = values_at(places), later

    for number, col in enumerate(f.c.value_cols):
        row, weight = wave * meeting.heads + f.c.col + col, f.over_rows(totals[number], total())
        if f.c.col + col < meeting.heads:
            for at, place in f.of_head(col, features):
                store(meeting.sums, row * features + f.feature(place), output[at], Live())
            pair = fx.Vector.from_elements([peaks[number], weight])
            store(meeting.statistics, row * 2, pair, Live(2).where(f.c.row == 0))
    fx.barrier()

    width, members = 4, fx.min(group - chunk * f.heads, meeting.heads)
    for vector in range(fx.Uint32(fx.thread_idx.x), members * (features // width), threads):
        member, column = divmod(vector, features // width)
        mean, *both = meeting.merged(member, column * width, width)
        head = key_head * group + chunk * f.heads + member
        line = (fx.Int64(sequence) * heads + fx.Int64(head)) * splits + fx.Int64(split)
        store(means.iter + line * features, column * width, mean.to(means.dtype), Live(width))
        store(statistics.iter, line * 2, fx.Vector.from_elements(both), Live(2).where(column == 0))
    in_table.report("lengths counts more keys than page_table has room for")
    pages.in_cache.report("page_table names a page that the cache lacks")


def _of(rows: Any) -> Any:
    return lambda i, j: rows[i][j]


@flyc.jit
def launch(
    q: fx.Tensor,
    keys: fx.Tensor,
    values: fx.Tensor,
    table: fx.Tensor,
    lengths: fx.Tensor,
    scale: fx.Constexpr,
    means: fx.Tensor,
    statistics: fx.Tensor,
    stream: fx.Stream,
) -> None:
    """For each split of the keys, leaves the values' weighted mean in `means`, (sequences, heads, splits, features).

    A weight is 2 ** (scale * q·k - peak). `statistics` gets the peak and the sum of the weights.
    """
    (sequences, heads, splits, _), (key_heads, features) = shape_of(statistics), shape_of(keys)[2:]
    operation, target = mma.half_operation(q.dtype, features), fx.current_target()
    if features % operation.k:
        raise TargetError(f"q: on {target} the head size must be a multiple of {operation.k}, not {features}")
    group = heads // key_heads
    waves = min(WAVES, _SHARED_BYTES // (4 * min(group, operation.n) * features))
    paged_decode_kernel(q, keys, values, table, lengths, scale, means, statistics).launch(
        grid=sequences * splits * key_heads * -(-group // operation.n), block=waves * target.wave, stream=stream
    )
