"""gfx1250's tensor data mover (TDM), with which a wave copies a tile of up to five axes to or from LDS.

The descriptor is four groups of 4, 8, 4 and 4 words, of which two axes need only the first two. Axis 0 is contiguous.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from flydsl.isa.meaning import GLOBAL, SHARED, Array, Effect, Lanes, unsigned
from flydsl.isa.table import GFX1250, intrinsic

GROUP_WORDS = (4, 8, 4, 4)
AXES = 5

_QUEUE = "tensorcnt"

# Each field's group, its first bit there, and its width.
FIELDS = {
    "count": (0, 0, 2),
    "shared_address": (0, 32, 32),
    "global_address": (0, 64, 57),
    "type": (0, 126, 2),
    "workgroup_mask": (1, 0, 16),  # the blocks of the cluster that make this same load, and may be served together
    "log2_bytes": (1, 16, 2),
    "padded": (1, 20, 1),
    "early_timeout": (1, 21, 1),  # a shared load does not wait long for the other blocks
    "pad_interval": (1, 22, 3),  # after every 8 << this many bytes,
    "pad_amount": (1, 25, 7),  # this many words and one more are skipped
    "extent_0": (1, 48, 32),
    "extent_1": (1, 80, 32),
    "tile_0": (1, 112, 16),
    "tile_1": (1, 128, 16),
    "tile_2": (1, 144, 16),
    "stride_1": (1, 160, 48),
    "stride_2": (1, 208, 48),
    "extent_2": (2, 0, 32),
    "extent_3": (2, 32, 32),
    "stride_3": (2, 64, 48),
    "tile_3": (2, 112, 16),
    "stride_4": (3, 0, 48),
    "extent_4": (3, 48, 32),
    "tile_4": (3, 80, 16),
}


def _field(groups: tuple[Array, ...], name: str) -> Array:
    group, start, width = FIELDS[name]
    if group >= len(groups):
        return np.zeros((1, 1), np.int64)
    words = unsigned(groups[group][start // 32 : (start + width + 31) // 32]).astype(np.uint64)
    joined = words[0] | words[1] << 32 if len(words) > 1 else words[0]
    return ((joined >> start % 32) & ((1 << width) - 1)).astype(np.int64)


def _require_one_descriptor_a_wave(lanes: Lanes, groups: tuple[Array, ...]) -> None:
    mask, _, *words = np.broadcast_arrays(lanes.mask, lanes.index("lane_id"), *(w for group in groups for w in group))
    first = np.arange(mask.shape[1]) // lanes.target.wave * lanes.target.wave
    whole = np.logical_and.reduceat(mask, np.unique(first), axis=1)[:, first // lanes.target.wave]
    lanes.fault(~whole, "a tensor copy needs every lane of a wave, but some are switched off")
    differs = np.any([word != word[:, first] for word in words], axis=0)
    lanes.fault(differs, "a tensor copy needs the same addresses, extents and predicate in every lane of a wave")


def _copy(lanes: Lanes, *operands: Array, loading: bool) -> None:
    """The lanes take the elements in turn. Outside the extents, a load gives zero and a store is dropped."""
    groups = operands[:-1]
    _require_one_descriptor_a_wave(lanes, groups)
    field = functools.cache(functools.partial(_field, groups))
    if loading and (blocks := field("workgroup_mask")).any():
        is_left_out = (blocks != 0) & (blocks >> lanes.index("cluster_rank") & 1 == 0)
        lanes.fault(is_left_out, "the workgroup_mask of a tensor copy leaves out the block that makes it")
    size = 1 << int(field("log2_bytes").max())
    tile = [max(int(field(f"tile_{axis}").max()), 1) for axis in range(AXES)]
    for start in range(0, math.prod(tile), lanes.target.wave):
        number = rest = start + lanes.index("lane_id").astype(np.int64)
        moves = inside = (field("count") != 0) & (number < math.prod(tile))
        address = field("global_address")
        for axis, extent in enumerate(tile):
            if axis == 0 or field(f"tile_{axis}").any():
                rest, index = np.divmod(rest, extent)
                inside = inside & (index < field(f"extent_{axis}"))
                address = address + index * size * (field(f"stride_{axis}") if axis else 1)
        shared = field("shared_address") + number * size
        if loading:  # only loads are padded
            gaps = field("padded") * (number * size // (8 << field("pad_interval")))
            data = lanes.load(GLOBAL, address, f"i{size}", where=inside)
            lanes.store(SHARED, shared + gaps * 4 * (field("pad_amount") + 1), data, where=moves, asynchronous=_QUEUE)
        else:
            data = lanes.load(SHARED, shared, f"i{size}", where=inside, asynchronous=_QUEUE)
            lanes.store(GLOBAL, address, data, where=inside)
    lanes.commit(_QUEUE)


def _wait(lanes: Lanes, pending: Array) -> None:
    lanes.wait(_QUEUE, int(pending))
    lanes.synchronize_wave()


for _name, _loading in ("tensor_load_to_lds", True), ("tensor_store_from_lds", False):
    for _entry in _name, f"{_name}_d2":
        _meaning = Effect(functools.partial(_copy, loading=_loading))
        intrinsic(_entry, GFX1250, f"llvm.amdgcn.{_entry.replace('_', '.')}", (), _meaning)

intrinsic("s_wait_tensorcnt", GFX1250, "llvm.amdgcn.s.wait.tensorcnt", (), Effect(_wait))
