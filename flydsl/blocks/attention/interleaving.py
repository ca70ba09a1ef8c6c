"""Spreads other work among a wave's MFMAs, in an order that the compiler has to keep."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flydsl.expr as fx
from flydsl.blocks.attention.rows import span
from flydsl.blocks.attention.waves import Reader, Wave
from flydsl.blocks.memory.access import Value

Job = Callable[[], Any]  # traces a few instructions
Runs = list[list[Value]]  # a vector for each of the thread's rows and each chunk of the depth
_LATENCY, _MOST_AHEAD = 8, 3  # the MFMAs that a read of LDS gets to arrive, and the most vectors on their way


class Product(NamedTuple):
    """The vector that `read` gives for a `call` and a `chunk`, times that chunk of each `own` row, added to `sums`."""

    read: Reader
    call: int
    chunk: int
    own: Runs
    sums: Any


def multiply(wave: Wave, products: Sequence[Product], jobs: Sequence[Job], *, in_order: bool) -> None:
    """Runs the jobs in their order, evenly spaced. The first fills the wait for the first vector.

    Unless they have to stay `in_order`, the compiler may move any of it.
    """
    atom, depth = fx.make_mma_atom(wave.operation), wave.operation.k // wave.groups
    calls = [(part, row) for part in range(wave.width // depth) for row in range(wave.rows)]
    unread, waiting, total = deque(products), deque(jobs), len(products) * len(calls)
    vectors: deque[list[Any]] = deque()
    own: dict[int, list[Any]] = {}  # the fragments of each vector of own rows

    def hold() -> None:
        if in_order:
            fx.rocdl.sched_barrier(0)

    def read_next() -> None:
        if unread:
            product = unread.popleft()
            vectors.append(fragments(product.read(product.call, product.chunk, wave.line, wave.group)))

    def fragments(vector: Value) -> list[Any]:
        registers = fx.make_rmem_tensor(wave.width, wave.dtype)
        registers.store(vector)
        return [span(registers, start, depth) for start in range(0, wave.width, depth)]

    for _ in range(min(-(-_LATENCY // len(calls)), _MOST_AHEAD)):
        read_next()
    for number, product in enumerate(products):
        for k, (part, row) in enumerate(calls):
            while waiting and (len(jobs) - len(waiting)) * total <= (number * len(calls) + k) * len(jobs):
                hold()
                waiting.popleft()()
            hold()
            sums, mine = wave.call(product.sums, row, product.call), product.own[row][product.chunk]
            if id(mine) not in own:
                own[id(mine)] = fragments(mine)
            fx.mma_atom_call(atom, sums, vectors[0][part], own[id(mine)][part], sums)
            if k == 0:
                read_next()
        vectors.popleft()
    for job in waiting:
        job()
