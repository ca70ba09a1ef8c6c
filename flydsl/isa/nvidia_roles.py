"""What warps with different roles need: signals across a cluster, proxy fences, register budgets and elections."""

from __future__ import annotations

import numpy as np

from flydsl.isa.meaning import CLUSTER, SHARED, Array, Blocking, Bulk, Effect, Lanes
from flydsl.isa.table import HOPPER, annotation, ptx

WARPGROUP = 128

# The simulator lets warps drift apart, and this gathers the four that make the next instruction together.
annotation("warpgroup_meeting", HOPPER, Blocking(lambda lanes: lanes.complete_groups(WARPGROUP)))

ptx(
    "mbarrier_expect",
    HOPPER,
    "mbarrier.expect_tx.shared::cta.b64 [$0], $1;",
    (),
    Effect(lambda lanes, pointer, nbytes: lanes.mbarrier_update(SHARED, pointer, 0, nbytes)),
)
# Unlike `mbarrier_arrive_cluster`, this does not first wait for the thread's stores to reach the cluster.
ptx(
    "mbarrier_signal_cluster",
    HOPPER,
    "mbarrier.arrive.shared::cluster.b64 _, [$0];",
    (),
    Effect(lambda lanes, pointer: lanes.mbarrier_update(CLUSTER, pointer, 1)),
)


def _send(lanes: Lanes, address: Array, word: Array, mbarrier: Array) -> None:
    lanes.store(CLUSTER, address, word)
    lanes.mbarrier_update(CLUSTER, mbarrier, 0, np.int32(-4))


ptx(
    "store_remote",
    HOPPER,
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];",
    (),
    Effect(_send, data=(1,)),
)
# The third operand is the nanoseconds after which it traps. A wait that passes at once never reads the clock.
_TRY = "mbarrier.try_wait.parity<scope>.shared::cta.b64 p, [$0], $1; @p bra D;"
ptx(
    "mbarrier_wait_bounded",
    HOPPER,
    f"{{ .reg .pred p; .reg .b64 t, u; {_TRY} mov.u64 t, %globaltimer; W: {_TRY} "
    "mov.u64 u, %globaltimer; sub.s64 u, u, t; setp.lt.s64 p, u, $2; @p bra W; trap; D: }",
    (),
    Blocking(lambda lanes, pointer, parity, limit, scope: lanes.mbarrier_test(pointer, parity)),
)
ptx("fence_mbarrier_init", HOPPER, "fence.mbarrier_init.release.cluster;", (), Effect(lambda lanes: None))
ptx("fence_proxy_async", HOPPER, "fence.proxy.async<space>;", (), Bulk(lambda engine, space: engine.fence_proxy()))
ptx(
    "setmaxnreg",
    HOPPER,
    "setmaxnreg.<direction>.sync.aligned.u32 <count>;",
    (),
    Bulk(lambda engine, direction, count: engine.groups(WARPGROUP)),
)


def _elect(lanes: Lanes) -> Array:
    lanes.fault(~lanes.complete_groups(32), "elect_one needs every thread of the warp")
    return lanes.index("lane_id") == 0


ptx("elect", HOPPER, "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 $0, 1, 0, p; }", ("i32",), Effect(_elect))
