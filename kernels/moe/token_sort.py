"""A stable counting sort of a router's choices into tiles, written by hand so that it is one launch.

Each expert has a block, and one more takes the choices of no expert. Every block counts all the choices for itself,
which tells it where its tiles start, so no block waits for another.
"""

from __future__ import annotations

import math
from typing import Any, cast

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.kernels.common import Live, Reducer, Team, load, shape_of, shared_array, store, warp_reduce, warp_scan

MAX_EXPERTS = 8192  # each has a count in shared memory
MAX_WIDTH = 16  # choices that a thread takes at a time


def _counting() -> Reducer:
    return Reducer(lambda a, b: (a[0] + b[0],), (fx.Int32(0),))


class _Choices:
    """Each warp has one run of the choices, which it takes in `turns`. In each, a lane has `width` neighbours."""

    def __init__(self, choices: Any, experts: int, team: Team) -> None:
        self.pointer, self.experts, self.count = choices.iter, experts, math.prod(shape_of(choices))
        self.width = min(1 << ((self.count - 1) // team.lanes).bit_length(), MAX_WIDTH)
        self.turns = -(-self.count // (team.lanes * self.width))
        self.first = team.warp * (self.turns * team.shuffled) + team.lane % team.shuffled

    def take(self, turn: Any) -> list[tuple[Any, Any]]:
        """The place of each, and its block. Past the end, that is one which does not exist."""
        vector = self.first + fx.Uint32(turn) * fx.num_warp_threads()
        values, found = load(self.pointer, vector * self.width, Live.of(vector, self.width, self.count)), []
        for k, value in enumerate(values if self.width > 1 else [values]):
            place = fx.Int32(vector * self.width + k)
            block = fx.Int32(fx.where((value >= 0) & (value < self.experts), value, self.experts))
            found.append((place, fx.where(place < self.count, block, self.experts + 1)))
        return found


@flyc.kernel
def sort_tokens_kernel(
    choices: fx.Tensor, slots: fx.Tensor, tokens: fx.Tensor, owners: fx.Tensor, used: fx.Tensor, experts: Any
) -> None:
    (tiles, rows), threads, wave = shape_of(tokens), fx.known_block_size()[0], fx.num_warp_threads()
    expert, thread, shared = fx.block_idx.x, fx.thread_idx.x, fx.SharedAllocator()
    team, counts = Team(shared, 1, threads), shared_array(shared, fx.Int32, experts)
    mine, is_expert = _Choices(choices, experts, team), expert < experts
    for other in range(thread, expert, threads):
        counts[other] = 0
    fx.barrier()

    own = fx.Int32(0)
    for turn in range(mine.turns):
        for _, block in mine.take(turn):
            own += fx.Int32(block == expert)
            if block < expert:
                fx.atomic_add(counts + block, 1, syncscope=fx.rocdl.SyncScope.Workgroup)
    fx.barrier()
    earlier = fx.Int32(0)
    for other in range(thread, expert, threads):
        earlier += (counts[other] + (rows - 1)) // rows
    (first,) = team.reduce((earlier,), _counting())
    (slot,), (count,) = team.prefix(warp_reduce((own,), _counting(), wave), _counting())

    slot += first * rows
    for turn in range(mine.turns):
        taken = [(place, block == expert) for place, block in mine.take(turn)]
        (before,), (together,) = warp_scan((sum(fx.Int32(is_own) for _, is_own in taken),), _counting(), wave)
        for place, is_own in taken:
            store(slots.iter, place, fx.where(is_expert, slot + before, -1), Live().where(is_own))
            store(tokens.iter, slot + before, place // shape_of(choices)[1], Live().where(is_own & is_expert))
            before += fx.Int32(is_own)
        slot += together

    # The last block fills the tiles that nobody uses.
    last = fx.where(is_expert, first + (count + (rows - 1)) // rows, tiles)
    for row in range(first * rows + fx.where(is_expert, count, 0) + thread, last * rows, threads):
        store(tokens.iter, row, fx.Int32(-1), Live())
    for tile in range(first + thread, last, threads):
        owners[tile] = fx.min(expert, experts - 1)
    if thread == 0 and not is_expert:
        used[0] = first


@flyc.jit
def launch(
    choices: fx.Tensor,
    experts: fx.Constexpr,
    slots: fx.Tensor,
    tokens: fx.Tensor,
    owners: fx.Tensor,
    used: fx.Tensor,
    stream: fx.Stream,
) -> None:
    """`choices` is (tokens, k). The results are the fields of `moe.Sorted`."""
    target, count = fx.current_target(), math.prod(shape_of(choices))
    threads = min(max(1 << ((count - 1) // 4).bit_length(), target.wave), target.max_threads)
    sort_tokens_kernel(choices, slots, tokens, owners, used, experts).launch(
        grid=cast(int, experts) + 1, block=threads, stream=stream
    )
