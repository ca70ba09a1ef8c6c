"""Reductions among threads: by shuffles inside a warp, through shared memory in a block, and across a cluster."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Live, Value, load, shared_array, store
from flydsl.blocks.memory.extents import Extent
from flydsl.blocks.reduce.reducers import Reducer, State, tree
from flydsl.errors import ArgumentError

_READ_DIRECTLY = 4  # up to this many partial results, every thread reads them all


def warp_reduce(state: State, reducer: Reducer, lanes: int, stride: int = 1) -> State:
    """Gives `lanes` threads, `stride` apart in one warp, the reduction of their states. Both are powers of two."""
    return reducer.among(state, partial(_butterfly, lanes=lanes, stride=stride)) if lanes > 1 else state


def _butterfly(state: State, reducer: Reducer, lanes: int, stride: int) -> State:
    wave = fx.num_warp_threads()
    for distance in (stride << k for k in range(lanes.bit_length() - 1)):
        other = tuple(fx.shuffle_xor(value, distance, wave) for value in state)
        if not reducer.commutative:
            is_right = (fx.lane_id() & distance) != 0
            pairs = list(zip(state, other, strict=True))
            state = tuple(fx.where(is_right, theirs, mine) for mine, theirs in pairs)
            other = tuple(fx.where(is_right, mine, theirs) for mine, theirs in pairs)
        state = reducer.combine(state, other)
    return state


def _new_mbarriers(allocator: Any, count: int) -> list[Any]:
    """Each waits for one arrival. The cluster may use them after its next barrier."""
    first = fx.nvvm.allocate_mbarriers(allocator, count)
    mbarriers = [first + k for k in range(count)]

    def initialize() -> None:
        for mbarrier in mbarriers:
            fx.nvvm.mbarrier_init(mbarrier, 1)
        fx.nvvm.fence_mbarrier_init()

    fx.branch(fx.thread_idx.x == 0, initialize)
    return mbarriers


class Team:
    """Divides a block into `rows` teams of `lanes` threads; in a `cluster`, a team spans all of its blocks.

    A team's threads are neighbours unless it is `interleaved`, when neighbours belong to different teams.
    `lanes` may be a run-time number of whole warps. Every thread of the block has to call `reduce`, and every
    call takes shared memory of its own. In a cluster, the first `exchanges` calls are cheaper if their states are
    32-bit scalars: they signal through an mbarrier each, where others need a barrier with a device-wide fence.
    """

    def __init__(
        self,
        allocator: Any,
        rows: int,
        lanes: int | Extent,
        *,
        interleaved: bool = False,
        cluster: int = 1,
        exchanges: int = 0,
    ) -> None:
        present, lanes = Extent.of(lanes), Extent.of(lanes).most
        self.allocator, self.rows, self.lanes, self.cluster = allocator, rows, lanes, cluster
        self.stride = rows if interleaved else 1
        thread, self._warps_present = fx.Uint32(fx.thread_idx.x), None
        if present.is_static:
            layout = fx.make_layout((rows, lanes), (1, rows) if interleaved else (lanes, 1))
            self.row, self.lane = (fx.Uint32(c) for c in fx.idx2crd(thread, layout).unpack())
        elif interleaved or cluster > 1 or present.is_ragged(fx.num_warp_threads()):
            raise ArgumentError(f"lanes: {present} must be whole warps of neighbours in one block")
        else:
            count = fx.Uint32(present.value)
            self.row, self.lane = (thread // count, thread % count) if rows > 1 else (fx.Uint32(0), thread)
            self._warps_present = count // fx.num_warp_threads()
        self.rank = fx.Uint32(fx.cluster_rank() if cluster > 1 else 0)
        in_warp = max(fx.num_warp_threads() // self.stride, 1) if self.stride & (self.stride - 1) == 0 else 1
        self.shuffled = math.gcd(lanes, in_warp)
        # A "warp" here is the lanes of one team that can shuffle with each other.
        self.warps = lanes // self.shuffled * cluster
        self.warp = self.rank * (lanes // self.shuffled) + self.lane // self.shuffled
        self._peers_running = cluster == 1
        self._mbarriers = _new_mbarriers(allocator, exchanges) if cluster > 1 and exchanges else []
        if cluster > 1:
            fx.cluster_arrive(relaxed=True)

    @property
    def leads(self) -> Value:
        """True in one thread of each team."""
        return True if self.lanes * self.cluster == 1 else (self.lane + self.rank) == 0

    def reduce(self, state: State, reducer: Reducer) -> State:
        """Gives every thread of a team the reduction of their states, taken in the order of (rank, lane)."""
        state = warp_reduce(state, reducer, self.shuffled, self.stride)
        return state if self.warps == 1 else self._exchange(state, reducer)(None)

    def prefix(self, state: State, reducer: Reducer) -> tuple[State, State]:
        """From a state that a warp's threads agree on: the reduction over the team's earlier warps, and over all."""
        if self.warps == 1:
            return reducer.identity, state
        reduce_below = self._exchange(state, reducer)
        return reduce_below(self.warp), reduce_below(None)

    def _exchange(self, state: State, reducer: Reducer) -> Callable[[Value], State]:
        """Shares each warp's state. Returns a function that reduces those of the warps below a number, or of all."""
        count = self.warps
        width = max(len(value) if isinstance(value, fx.Vector) else 1 for value in state)
        slots = [shared_array(self.allocator, value.dtype, count * self.rows * width) for value in state]
        within = self.lane % self.shuffled

        def slot(number: Value) -> Value:
            return (self.row + number * self.rows if self.stride > 1 else self.row * count + number) * width

        self._publish(slots, slot(self.warp), state, Live(width), within)

        readers = 1 if count <= _READ_DIRECTLY else min(self.shuffled, 1 << (count - 1).bit_length())
        each = -(-count // readers)
        numbers = [within % readers * each + k for k in range(each)]
        exists = [True if (readers - 1) * each + k < count else numbers[k] < count for k in range(each)]
        if self._warps_present is not None:
            exists = [number < self._warps_present for number in numbers]
        states = [[load(p, slot(n), Live(width).where(e)) for p in slots] for n, e in zip(numbers, exists, strict=True)]

        def reduce_below(limit: Value) -> State:
            parts = []
            for number, present, values in zip(numbers, exists, states, strict=True):
                live = Live(width).where(present if limit is None else number < limit)
                parts.append(tuple(live.select(v, i) for v, i in zip(values, reducer.identity, strict=True)))
            return warp_reduce(tree(parts, reducer.combine), reducer, readers, self.stride)

        return reduce_below

    def _publish(self, slots: list[Any], offset: Value, state: State, live: Live, within: Value) -> None:
        """Writes a warp's result into every block's slots, and waits for the other warps."""
        if not self._peers_running:
            fx.cluster_wait()  # a block's shared memory exists only once it has started
            self._peers_running = True
        peers = [within + first for first in range(0, self.cluster, self.shuffled)]
        if self._mbarriers and live.width == 1 and all(value.dtype.width == 32 for value in state):
            self._send([pointer + offset for pointer in slots], state, peers)
            return
        for peer in peers:
            for pointer, value in zip(slots, state, strict=True):
                there = fx.cluster_map(pointer, fx.Int32(peer % self.cluster)) if self.cluster > 1 else pointer
                store(there, offset, value, live.where(peer < self.cluster))
        if self.cluster > 1:
            fx.cluster_arrive()
            fx.cluster_wait()
        else:
            fx.barrier()

    def _send(self, places: list[Any], state: State, peers: list[Value]) -> None:
        mbarrier, nbytes = self._mbarriers.pop(), 4 * len(state) * self.warps * self.rows

        def send(peer: Value) -> None:
            for place, value in zip(places, state, strict=True):
                fx.nvvm.store_remote(place, value, mbarrier, peer)

        fx.branch(fx.thread_idx.x == 0, lambda: fx.nvvm.mbarrier_arrive(mbarrier, expect_tx=nbytes))
        for peer in peers:
            fx.branch(peer < self.cluster, partial(send, peer))
        fx.nvvm.mbarrier_wait(mbarrier, 0)
