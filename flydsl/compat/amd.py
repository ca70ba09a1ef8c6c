"""AMD's clusters and stochastic rounding, under ROCm/FlyDSL's names."""

from __future__ import annotations

from typing import Any

from flydsl.dsl import gpu, trace
from flydsl.dsl.numeric import BFloat16, Boolean, Float32, Index, Int32
from flydsl.dsl.vector import Vector


def is_wave_leader() -> Boolean:
    """Whether this is the block's first wave."""
    trace.current_kernel("is_wave_leader")
    return Int32(*trace.instruction("wave_id")) == 0


def cluster_signal_once_per_wg() -> None:
    """The first wave arrives at the cluster's barrier for its whole block, without waiting for the other waves."""
    trace.current_kernel("cluster_signal_once_per_wg")
    trace.instruction("cluster_signal")


def cluster_barrier() -> None:
    gpu.cluster_arrive()
    gpu.cluster_wait()


def compute_cluster_position() -> tuple[Index, Index]:
    """This block's place in its cluster, along x and y."""
    width, height, _ = trace.current_kernel("compute_cluster_position").cluster
    return (gpu.block_idx.x % width).to(Index), (gpu.block_idx.y % height).to(Index)


def cvt_sr_f32_to_bf16(x: Any, rand: Any) -> BFloat16:
    """Rounds up with a probability that grows with the dropped bits, as the low 16 bits of `rand` decide."""
    trace.current_kernel("cvt_sr_f32_to_bf16")
    operands = Vector.filled(2, 0, BFloat16), Float32(x), Int32(rand), Boolean(False)
    return Vector(*trace.instruction("cvt_sr_bf16_f32", *(operand.ir_value() for operand in operands)))[0]
