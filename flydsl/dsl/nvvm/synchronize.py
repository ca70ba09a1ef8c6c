"""How warps with different roles meet: mbarriers, named barriers, fences, register budgets and elections."""

from __future__ import annotations

from typing import Any

from flydsl.dsl import arithmetic, gpu, trace
from flydsl.dsl.numeric import Boolean, Int32, Int64, Uint32, as_numeric
from flydsl.dsl.nvvm.operands import execute, integer, mbarrier_pointer, require, static_integer
from flydsl.errors import ArgumentError

_MOST = 2**20 - 1  # of an mbarrier's arrivals or bytes


def mbarrier_init(mbarrier: Any, count: Any) -> None:
    """Each phase will end after `count` arrivals. Follow with `fence_mbarrier_init` and a barrier."""
    arrivals = integer(count, "count", 1, _MOST)
    execute("mbarrier_init", "mbarrier_init", mbarrier_pointer(mbarrier).ir_value(), arrivals.ir_value())


def fence_mbarrier_init() -> None:
    """Makes this thread's initialised mbarriers ready for TMA and for the rest of the cluster."""
    execute("fence_mbarrier_init", "fence_mbarrier_init")


def mbarrier_arrive(mbarrier: Any, *, expect_tx: Any = None) -> None:
    """One arrival. With `expect_tx`, the phase also waits for that many more bytes of bulk copies."""
    address = mbarrier_pointer(mbarrier).ir_value()
    if expect_tx is None:
        execute("mbarrier_arrive", "mbarrier_arrive", address)
    else:
        count = integer(expect_tx, "expect_tx", 0, _MOST)
        execute("mbarrier_arrive", "mbarrier_arrive_expect", address, count.ir_value())


def mbarrier_expect_tx(mbarrier: Any, nbytes: Any) -> None:
    """Makes the phase wait for `nbytes` more bytes, without arriving."""
    count = integer(nbytes, "nbytes", 0, _MOST)
    execute("mbarrier_expect_tx", "mbarrier_expect", mbarrier_pointer(mbarrier).ir_value(), count.ir_value())


def mbarrier_arrive_remote(mbarrier: Any, rank: Any, *, publish: bool = True) -> None:
    """One arrival at the same mbarrier in the block `rank` of the cluster.

    Without `publish`, that block need not see this thread's stores. That is far cheaper, and enough to free a buffer.
    """
    name = "mbarrier_arrive_cluster" if publish else "mbarrier_signal_cluster"
    require("mbarrier_arrive_remote", name)
    trace.instruction(name, gpu.cluster_map(mbarrier_pointer(mbarrier), rank).ir_value())


def store_remote(pointer: Any, value: Any, mbarrier: Any, rank: Any) -> None:
    """Writes 32 bits to the same shared address in the block `rank`, and counts 4 bytes at its `mbarrier`.

    A thread that has waited for that phase sees them. Neither side needs a fence.
    """
    require("store_remote", "store_remote")
    there = gpu.cluster_map(pointer, rank)
    if there.dtype.width != 32:
        raise ArgumentError(f"pointer: store_remote writes 32-bit elements, not {there.dtype}")
    word, signal = there.dtype(value).bitcast(Int32), gpu.cluster_map(mbarrier_pointer(mbarrier), rank)
    trace.instruction("store_remote", there.ir_value(), word.ir_value(), signal.ir_value())


def mbarrier_wait(mbarrier: Any, parity: Any, *, cluster: bool = False, timeout_ms: int | None = None) -> None:
    """Waits until the phase whose number has this parity is over. On a new mbarrier, parity 1 passes at once.

    With `cluster`, it also sees the stores that other blocks published. After `timeout_ms`, a GPU aborts the kernel.
    """
    operands = mbarrier_pointer(mbarrier).ir_value(), (integer(parity, "parity", 0, 1) & 1).ir_value()
    if timeout_ms is None:
        execute("mbarrier_wait", "mbarrier_wait_cluster" if cluster else "mbarrier_wait", *operands)
    else:
        limit = Int64(static_integer(timeout_ms, "timeout_ms", 1, 2**31 - 1) * 10**6).ir_value()
        execute("mbarrier_wait", "mbarrier_wait_bounded", *operands, limit, scope=".acquire.cluster" * bool(cluster))


def _named(name: str, number: Any, threads: Any) -> None:
    operands = integer(number, "number", 0, 15), integer(threads, "threads", 32, 1024, 32)
    execute(name, name, *(operand.ir_value() for operand in operands))


def named_barrier(number: Any, threads: Any) -> None:
    """Waits until `threads` threads have reached the barrier `number`. `fx.barrier` uses number 0."""
    _named("named_barrier", number, threads)


def named_barrier_arrive(number: Any, threads: Any) -> None:
    """Counts at a named barrier, and goes on."""
    _named("named_barrier_arrive", number, threads)


def fence_proxy_async(space: str = "shared") -> None:
    """Lets TMA and `wgmma` see ordinary stores to "shared", "global" or "all" memory. Put it before the barrier."""
    suffixes = {"shared": ".shared::cta", "global": ".global", "all": ""}
    if space not in suffixes:
        raise ArgumentError(f"space: {space!r} is not one of {', '.join(map(repr, suffixes))}")
    execute("fence_proxy_async", "fence_proxy_async", space=suffixes[space])


def meet_warpgroup(what: object) -> None:
    execute(what, "warpgroup_meeting")


def _set_registers(direction: str, count: int) -> None:
    count = static_integer(count, "count", 24, 256, 8)
    meet_warpgroup(f"setmaxnreg_{direction}")
    trace.instruction("setmaxnreg", direction=direction, count=count)


def setmaxnreg_dec(count: int) -> None:
    """Each thread of the warpgroup gives up all but `count` registers. Launch with `min_blocks_per_unit`."""
    _set_registers("dec", count)


def setmaxnreg_inc(count: int) -> None:
    """Waits until other warpgroups have given up enough for each thread of this one to have `count` registers."""
    _set_registers("inc", count)


def warp_uniform(value: Any) -> Any:
    """Lane 0's value. The assembler then knows that the whole warp agrees, as `wgmma` under a branch needs."""
    require("warp_uniform", "shfl.idx")
    return gpu.shuffle_idx(value, 0, 32)


def ballot(condition: Any) -> Uint32:
    """Bit i says whether `condition` holds in lane i. The whole warp must ask."""
    vote = arithmetic.truth(as_numeric(condition, "condition")).ir_value()
    return Uint32.wrap(execute("ballot", "vote", Int32(-1).ir_value(), vote)[0])


def elect_one() -> Boolean:
    """True in exactly one thread of the warp, all of which must ask."""
    return Int32.wrap(execute("elect_one", "elect")[0]) != 0
