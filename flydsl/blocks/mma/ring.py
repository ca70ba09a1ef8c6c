"""How the warpgroups of a Hopper kernel work together: their roles, a ring of stages, and taking turns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value
from flydsl.expr import nvvm

WARPGROUP = 128
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # for the producer and for each consumer, by the number of consumers


def _mbarriers(allocator: Any, count: int, arrivals: int) -> Any:
    first = nvvm.allocate_mbarriers(allocator, count)

    def initialise() -> None:
        for k in range(count):
            nvvm.mbarrier_init(first + k, arrivals)

    fx.branch(fx.thread_idx.x == 0, initialise)
    return first


class Ring:
    """Guards `stages` buffers that TMA fills and that `readers` warpgroups read, in each of `cluster` blocks.

    Both sides number the fills 0, 1, 2 and so on. A reader may skip fills only if it knows that they have landed,
    because an mbarrier tells just two phases apart. A fill has landed after so many `writers` have arrived.
    """

    def __init__(self, allocator: Any, stages: int, readers: int, cluster: int = 1, writers: int = 1) -> None:
        self.stages, self.cluster = stages, cluster
        self._full = _mbarriers(allocator, stages, writers)
        self._empty = _mbarriers(allocator, stages, readers * cluster)

    def stage(self, fill: Value) -> Value:
        return fx.Int32(fx.Uint32(fill) % self.stages)

    def _parity(self, fill: Value) -> Value:
        return fx.Uint32(fill) // self.stages & 1

    def acquire(self, fill: Value, nbytes: int) -> Any:
        """In one thread: waits until the buffer is free, and gives the mbarrier on which `nbytes` must land."""
        stage = self.stage(fill)
        nvvm.mbarrier_wait(self._empty + stage, self._parity(fill) ^ 1)
        nvvm.mbarrier_arrive(self._full + stage, expect_tx=nbytes)
        return self._full + stage

    def claim(self, fill: Value) -> Any:
        """As `acquire`, but for any threads. Each writer has to arrive at the mbarrier, once the buffer is filled."""
        stage = self.stage(fill)
        nvvm.mbarrier_wait(self._empty + stage, self._parity(fill) ^ 1)
        return self._full + stage

    def drain(self, fills: Value) -> None:
        """In the producer, after this many fills: waits for every release, so that none arrives after the end."""
        for k in range(self.stages):
            nvvm.mbarrier_wait(self._empty + self.stage(fills + k), self._parity(fills + k) ^ 1)

    def wait(self, fill: Value) -> Value:
        """Waits until the fill has landed, and gives its stage."""
        stage = self.stage(fill)
        nvvm.mbarrier_wait(self._full + stage, self._parity(fill))
        return stage

    def release(self, fill: Value, when: Value = True) -> None:
        """In a whole warpgroup, after the `wgmma_wait` that covers its last read of the fill."""
        thread, empty = fx.thread_idx.x & WARPGROUP - 1, self._empty + self.stage(fill)
        if self.cluster == 1:
            fx.branch((thread == 0) & when, lambda: nvvm.mbarrier_arrive(empty))
        else:
            fx.branch((thread < self.cluster) & when, lambda: nvvm.mbarrier_arrive_remote(empty, thread, publish=False))

    def release_in_warp(self, fill: Value) -> None:
        """In a whole warp that has read the fill with its own loads. `readers` then counts warps, in one block."""
        nvvm.fence_proxy_async()
        fx.wave_barrier()
        fx.branch(fx.lane_id() == 0, lambda: nvvm.mbarrier_arrive(self._empty + self.stage(fill)))


class Turns:
    """Lets `groups` warpgroups use the tensor cores one after another, so that the others can do something else."""

    def __init__(self, allocator: Any, groups: int) -> None:
        self.groups = groups
        self._signals = _mbarriers(allocator, groups, WARPGROUP // fx.num_warp_threads())

    def take(self, group: Value, number: Value) -> None:
        """Waits for the group's turn with this number, counted from 0."""
        nvvm.mbarrier_wait(self._signals + group, (number ^ fx.Int32(group == 0)) & 1)

    def hand_on(self, group: Value) -> None:
        following = self._signals + fx.where(group == self.groups - 1, 0, group + 1)
        fx.branch(fx.lane_id() == 0, lambda: nvvm.mbarrier_arrive(following))


def specialize(
    produce: Callable[[], Any],
    consume: Callable[[Value], Any],
    consumers: int,
    cluster: int = 1,
    *,
    registers: tuple[int, int] | None = None,
    producers: int = 1,
) -> None:
    """Runs `produce()` in `producers` threads of the first warpgroups, and `consume(group)` in each of the others.

    Make every `Ring` and `Turns` first, and launch with `min_blocks_per_unit=1`. `produce` has to end by draining
    each ring that the cluster shares. `registers` replaces the usual budgets of the producer and of each consumer.
    """
    producing = -(-producers // WARPGROUP)
    registers = registers or _REGISTERS.get(consumers)

    def meet() -> None:
        fx.cluster_arrive(relaxed=True)  # a release would take a microsecond, and only mbarriers are shared
        fx.cluster_wait()

    def producer() -> None:
        if registers:
            nvvm.setmaxnreg_dec(registers[0])
        thread = fx.thread_idx.x
        fx.branch(thread == 0 if producers == 1 else producers % WARPGROUP == 0 or thread < producers, produce)

    def consumer() -> None:
        if registers:
            nvvm.setmaxnreg_inc(registers[1])
        consume(role - producing)

    role = nvvm.warp_uniform(fx.Int32(fx.Uint32(fx.thread_idx.x) // WARPGROUP))
    nvvm.fence_mbarrier_init()
    fx.barrier()
    if cluster > 1:
        meet()
    fx.branch(role == 0 if producing == 1 else role < producing, producer, consumer)
    if cluster > 1:
        meet()  # no block may leave while another can still signal it
