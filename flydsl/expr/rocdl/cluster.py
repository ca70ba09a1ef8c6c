"""The barrier of a gfx1250 cluster, and a block's place in it."""

from flydsl.compat.amd import cluster_barrier, cluster_signal_once_per_wg, compute_cluster_position, is_wave_leader
from flydsl.dsl.gpu import cluster_wait

__all__ = [
    "cluster_barrier",
    "cluster_signal_once_per_wg",
    "cluster_wait",
    "compute_cluster_position",
    "is_wave_leader",
]
