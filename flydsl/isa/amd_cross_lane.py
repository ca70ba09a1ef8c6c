"""AMD's instructions that read other lanes of a wave, beyond those that `shuffle` is made of."""

from __future__ import annotations

import numpy as np

from flydsl.isa.meaning import Array, Effect, Lanes, Permute, Wavewide
from flydsl.isa.table import AMD, GFX950, GFX1250, intrinsic


def _ballot(lanes: Lanes, predicate: Array) -> Array:
    """A lane that is switched off votes no."""
    votes, lane = np.broadcast_arrays(lanes.mask & predicate, np.atleast_2d(lanes.index("lane_id")))
    bits = votes.astype(np.uint64) << lane.astype(np.uint64)
    wave = lanes.target.wave
    return np.bitwise_or.reduce(bits.reshape(len(bits), -1, wave), axis=2).repeat(wave, axis=1)


def _swap(size: int) -> Wavewide:
    """Exchanges the odd groups of `size` lanes in the first register with the even groups in the second."""

    def swap(first: Array, second: Array, fetch_inactive: Array, bound_control: Array) -> tuple[Array, Array]:
        lane = np.arange(first.shape[-1])
        is_odd = lane & size != 0
        return np.where(is_odd, second[:, lane ^ size], first), np.where(is_odd, second, first[:, lane ^ size])

    return Wavewide(swap)


intrinsic("ballot", AMD, "llvm.amdgcn.ballot", ("i64",), Effect(_ballot))
intrinsic("readlane", AMD, "llvm.amdgcn.readlane", (0,), Permute(lambda lane, value, source: lane * 0 + source))
intrinsic("permlane16_swap", GFX950 | GFX1250, "llvm.amdgcn.permlane16.swap", ("i32", "i32"), _swap(16))
intrinsic("permlane32_swap", GFX950, "llvm.amdgcn.permlane32.swap", ("i32", "i32"), _swap(32))
