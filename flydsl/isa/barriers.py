"""Waiting for other threads: wave, block, named and cluster barriers, mbarriers, and the memory of a cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flydsl.isa import build
from flydsl.isa.meaning import CLUSTER, SHARED, Array, Blocking, Effect, Lanes
from flydsl.isa.table import AMD, CDNA, GFX12, GFX1250, HOPPER, NVIDIA, composite, emit, intrinsic, ptx
from flydsl.targets import Target

if TYPE_CHECKING:
    from mlir import ir


def _arrive(lanes: Lanes, number: Array = 0, threads: Array = None) -> None:
    lanes.arrive(number, threads)


def _passed(lanes: Lanes, number: Array = 0, threads: Array = None) -> Array:
    return lanes.passed(number)


_BARRIER = Blocking(_passed, _arrive)
_SYNCHRONIZE_WAVE = Effect(lambda lanes, *members: lanes.synchronize_wave())

intrinsic("s_barrier", AMD, "llvm.amdgcn.s.barrier", (), _BARRIER)
intrinsic("wave_barrier.unfenced", AMD, "llvm.amdgcn.wave.barrier", (), _SYNCHRONIZE_WAVE)
intrinsic("bar.warp.sync", NVIDIA, "llvm.nvvm.bar.warp.sync", (), _SYNCHRONIZE_WAVE)
intrinsic("bar.sync", NVIDIA, "llvm.nvvm.barrier.cta.sync.aligned.all", (), _BARRIER)
# These two take the barrier's number (0 to 15) and how many threads it waits for.
intrinsic("named_barrier", NVIDIA, "llvm.nvvm.barrier.cta.sync.aligned.count", (), _BARRIER)
intrinsic("named_barrier_arrive", NVIDIA, "llvm.nvvm.barrier.cta.arrive.aligned.count", (), Effect(_arrive))


def _fenced(name: str, target: Target, scope: str) -> list[ir.Value]:
    """AMD's barriers only meet; it is the fences that order memory."""
    from mlir.dialects import llvm

    llvm.fence(llvm.AtomicOrdering.release, syncscope=scope)
    emit(name, target)
    llvm.fence(llvm.AtomicOrdering.acquire, syncscope=scope)
    return []


@composite("s_barrier.after_writes", AMD)
def _barrier_after_writes(target: Target) -> list[ir.Value]:
    """At the head of a loop, LLVM 22 drops a fence's waits if only the way round the loop needs them. These stay."""
    if target.isa in GFX12:
        for counter in "storecnt", "dscnt":
            emit(f"s_wait_{counter}", target, build.constant(0, "i16"))
    else:
        emit("s_waitcnt", target, build.constant(0xC07F if target.isa in CDNA else 0xFC07))  # lgkmcnt(0)
    return emit("s_barrier", target)


composite("barrier", AMD)(lambda target: _fenced("s_barrier.after_writes", target, "workgroup"))
composite("barrier", NVIDIA)(lambda target: emit("bar.sync", target, build.constant(0)))
composite("wave_barrier", AMD)(lambda target: _fenced("wave_barrier.unfenced", target, "wavefront"))
composite("wave_barrier", NVIDIA)(lambda target: emit("bar.warp.sync", target, build.constant(-1)))

intrinsic(
    "cluster_arrive.release",
    HOPPER,
    "llvm.nvvm.barrier.cluster.arrive",
    (),
    Effect(lambda lanes: lanes.arrive("cluster", cluster=True)),
)
intrinsic(
    "cluster_arrive.relaxed",
    HOPPER,
    "llvm.nvvm.barrier.cluster.arrive.relaxed",
    (),
    Effect(lambda lanes: lanes.arrive("cluster", cluster=True, ordered=False)),
)
intrinsic("cluster_wait", HOPPER, "llvm.nvvm.barrier.cluster.wait", (), Blocking(lambda lanes: lanes.passed("cluster")))
intrinsic(
    "cluster_map",
    HOPPER,
    "llvm.nvvm.mapa.shared.cluster",
    (f"!llvm.ptr<{CLUSTER}>",),
    Effect(lambda lanes, pointer, rank: lanes.map_to_block(pointer, rank), data=(0, 1)),
)


@composite("cluster_arrive", HOPPER)
def _cluster_arrive(target: Target, relaxed: bool = False) -> list[ir.Value]:
    return emit("cluster_arrive.relaxed" if relaxed else "cluster_arrive.release", target)


# gfx12 splits a barrier in two. Barrier -1 is the block's, and on gfx1250 -3 is the cluster's.
BLOCK_BARRIER, CLUSTER_BARRIER = -1, -3


def _signal(lanes: Lanes, number: Array) -> None:
    if number == CLUSTER_BARRIER and lanes.target.isa in GFX1250:
        return lanes.arrive("cluster", cluster=True, for_block=True)
    if number != BLOCK_BARRIER:
        raise NotImplementedError(f"a signal to barrier {number}")
    lanes.arrive(0)


intrinsic("s_barrier_signal", GFX12, "llvm.amdgcn.s.barrier.signal", (), Effect(_signal))
intrinsic(
    "s_barrier_wait",
    GFX12,
    "llvm.amdgcn.s.barrier.wait",
    (),
    Blocking(lambda lanes, number: lanes.passed("cluster" if number == CLUSTER_BARRIER else 0)),
)


@composite("cluster_signal", GFX1250)
def _cluster_signal(target: Target) -> list[ir.Value]:
    """The cluster's barrier counts blocks, so the first wave of each signals for all."""
    from mlir import ir
    from mlir.dialects import arith, scf

    first_wave = scf.IfOp(arith.cmpi(arith.CmpIPredicate.eq, *emit("wave_id", target), build.constant(0)))
    with ir.InsertionPoint(first_wave.then_block):
        emit("s_barrier_signal", target, build.constant(CLUSTER_BARRIER))
        scf.YieldOp([])
    return []


@composite("cluster_arrive", GFX1250)
def _cluster_arrive_amd(target: Target, relaxed: bool = False) -> list[ir.Value]:
    from mlir.dialects import llvm

    if not relaxed:
        llvm.fence(llvm.AtomicOrdering.release, syncscope="cluster")
    emit("s_barrier", target)
    return emit("cluster_signal", target)


@composite("cluster_wait", GFX1250)
def _cluster_wait_amd(target: Target) -> list[ir.Value]:
    from mlir.dialects import llvm

    emit("s_barrier_wait", target, build.constant(CLUSTER_BARRIER, "i16"))
    llvm.fence(llvm.AtomicOrdering.acquire, syncscope="cluster")
    return []


# An mbarrier is eight bytes of shared memory; each of these takes a pointer to it first.
ptx(
    "mbarrier_init",
    HOPPER,
    "mbarrier.init.shared::cta.b64 [$0], $1;",
    (),
    Effect(lambda lanes, pointer, count: lanes.mbarrier_init(pointer, count)),
)
ptx(
    "mbarrier_arrive",
    HOPPER,
    "mbarrier.arrive.shared::cta.b64 _, [$0];",
    (),
    Effect(lambda lanes, pointer: lanes.mbarrier_update(SHARED, pointer, 1)),
)
ptx(
    "mbarrier_arrive_cluster",
    HOPPER,
    "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [$0];",
    (),
    Effect(lambda lanes, pointer: lanes.mbarrier_update(CLUSTER, pointer, 1)),
)
ptx(
    "mbarrier_arrive_expect",
    HOPPER,
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
    (),
    Effect(lambda lanes, pointer, nbytes: lanes.mbarrier_update(SHARED, pointer, 1, nbytes)),
)
# The second form also sees what other blocks of the cluster wrote before they arrived.
for _name, _scope in ("mbarrier_wait", ""), ("mbarrier_wait_cluster", ".acquire.cluster"):
    ptx(
        _name,
        HOPPER,
        f"{{ .reg .pred p; W: mbarrier.try_wait.parity{_scope}.shared::cta.b64 p, [$0], $1; @!p bra W; }}",
        (),
        Blocking(lambda lanes, pointer, parity: lanes.mbarrier_test(pointer, parity)),
    )
