"""Threads, barriers, shuffles, clusters and shared memory."""

from flydsl.dsl.dependent_launch import launch_dependents, wait_for_dependencies
from flydsl.dsl.gpu import (
    barrier,
    block_dim,
    block_id,
    block_idx,
    cluster_arrive,
    cluster_map,
    cluster_rank,
    cluster_wait,
    grid_dim,
    known_block_size,
    lane_id,
    num_warp_threads,
    shuffle_down,
    shuffle_idx,
    shuffle_up,
    shuffle_xor,
    smem_space,
    thread_id,
    thread_idx,
    wave_barrier,
)
from flydsl.dsl.hints import prefetch, sleep
from flydsl.dsl.phases import phase
from flydsl.dsl.shared import SharedAllocator
from flydsl.dsl.trace import current_target

__all__ = [
    "SharedAllocator",
    "barrier",
    "block_dim",
    "block_id",
    "block_idx",
    "cluster_arrive",
    "cluster_map",
    "cluster_rank",
    "cluster_wait",
    "current_target",
    "grid_dim",
    "known_block_size",
    "lane_id",
    "launch_dependents",
    "num_warp_threads",
    "phase",
    "prefetch",
    "shuffle_down",
    "shuffle_idx",
    "shuffle_up",
    "shuffle_xor",
    "sleep",
    "smem_space",
    "thread_id",
    "thread_idx",
    "wait_for_dependencies",
    "wave_barrier",
]
