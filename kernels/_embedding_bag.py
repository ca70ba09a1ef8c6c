"""The forward pass of `embedding_bag`: a thread takes one vector of one bag's features, and walks the bag in order."""

from __future__ import annotations

import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.blocks import Check, Live, load, store
from flydsl.blocks.memory.access import Value, splat

THREADS = 128
IN_FLIGHT = 8  # rows that a thread asks for at once
_SUM, _MEAN, _MAX = range(3)


def _width(features: int, dtype: Any) -> int:
    return math.gcd(features, fx.current_target().access_bytes * 8 // dtype.width)


def _vectors(settings: Any, dtype: Any) -> int:
    return int(settings[0]) // _width(settings[0], dtype)


def _reduce_bag(settings: Any, rows: Any, bag: Value, part: Value, pointers: Any) -> None:
    (features, mode, padding), (table, indices, edges, factors, out, sizes, best) = settings, pointers
    width, check = _width(features, table.dtype), Check()
    column = part * width
    wide, whole, stop = fx.Float64 if table.dtype.width == 64 else fx.Float32, Live(width), edges[bag + 1]

    def some(first: Value, state: Any) -> Any:
        total, size, *places = state
        taken = [fx.min(first + k, stop - 1) for k in range(IN_FLIGHT)]
        numbers = [fx.Int64(check.at_most(fx.Uint64(fx.Int64(indices[at])), fx.Uint64(rows - 1))) for at in taken]
        vectors = [load(table, number * features + column, whole).to(wide) for number in numbers]
        for k, (at, number, vector) in enumerate(zip(taken, numbers, vectors, strict=True)):
            counts = (first + k < stop) & (number != padding)
            if mode == _MAX:
                wins = ((vector > total) | splat(size == 0, width)) & splat(counts, width)
                total, places = fx.where(wins, vector, total), [fx.where(wins, splat(number, width), places[0])]
            else:
                total = fx.where(counts, total + (vector if factors is None else vector * factors[at].to(wide)), total)
            size += fx.Int64(counts)
        return total, size, *places

    start = splat(wide(0), width), fx.Int64(0), *[splat(fx.Int64(-1), width)] * (mode == _MAX)
    total, size, *places = fx.loop(edges[bag], stop, fx.Int64(IN_FLIGHT), some, start, unroll=1)
    if mode == _MEAN:
        total /= fx.max(size, 1).to(wide)
    store(out, bag * features + column, total.to(out.dtype), whole)
    store(sizes, bag, size, Live().where(column == 0))
    if places:
        store(best, bag * features + column, places[0], whole)
    check.report("an index of embedding_bag is out of range")


@flyc.kernel
def embedding_bag_kernel(settings: fx.Constexpr, rows: fx.Int64, bags: fx.Int64, tensors: Any) -> None:
    bag, vector = divmod(
        fx.Uint64(fx.block_idx.x) * THREADS + fx.Uint64(fx.thread_idx.x), _vectors(settings, tensors[0].dtype)
    )
    pointers = [None if tensor is None else fx.get_iter(tensor) for tensor in tensors]
    if fx.Int64(bag) < bags:
        _reduce_bag(settings, rows, fx.Int64(bag), fx.Int64(vector), pointers)


@flyc.jit
def embedding_bag(settings: fx.Constexpr, table: Any, *tensors: Any, stream: Any = None) -> None:
    """`settings` are the number of features, the mode and the padding index.

    `tensors` are the indices, the bags' edges, a factor for each index or None, and then the results.
    Those are the bags, how many indices each has beside the padding, and for a maximum the row of each element.
    """
    rows, bags = (fx.Int64(tensor.layout.shape.unpack()[0]) for tensor in (table, tensors[3]))
    threads = bags * _vectors(settings, table.dtype)
    embedding_bag_kernel(settings, rows, bags, [table, *tensors, None][:7]).launch(
        grid=(threads + (THREADS - 1)) // THREADS, block=THREADS, stream=stream
    )
