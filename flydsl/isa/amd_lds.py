"""CDNA's loads straight into LDS, its transposing reads from it, and the first lane's value that they go by."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flydsl.isa import build
from flydsl.isa.buffer import BUFFER, WORD, read
from flydsl.isa.meaning import GLOBAL, SHARED, Array, Effect, Lanes, reinterpret, vector
from flydsl.isa.table import AMD, CDNA, GFX950, annotation, composite, emit, intrinsic
from flydsl.targets import Target

if TYPE_CHECKING:
    from mlir import ir

_QUEUE = "asyncmark"
_ALL_LOADS, _MOST_LOADS = 0x0F70, 63  # CDNA's encoding of vmcnt(0), and the largest count


def _gather_lanes(lanes: Lanes, value: Array, source: Array) -> Array:
    """`value` as the thread at column `source` holds it."""
    value, source, _ = np.broadcast_arrays(value, source, np.atleast_2d(lanes.index("lane_id")))
    return np.take_along_axis(value, np.minimum(source, value.shape[1] - 1), axis=1)


def _first_lane(lanes: Lanes, value: Array) -> Array:
    """The value of each wave's lowest lane that is switched on."""
    mask, _ = np.broadcast_arrays(lanes.mask, np.atleast_2d(lanes.index("lane_id")))
    columns, wave = np.arange(mask.shape[1]), lanes.target.wave
    firsts = np.minimum.reduceat(np.where(mask, columns, len(columns)), columns[::wave], axis=1)
    return _gather_lanes(lanes, value, firsts[:, columns // wave])


def _into_lds(lanes: Lanes, pointer: Array, words: Array, later: bool) -> None:
    # The wave shares one address, from which its lanes are spaced evenly; three words take the room of four.
    spacing = 16 if len(words) > 1 else WORD
    first = _first_lane(lanes, pointer)
    address = first + lanes.index("lane_id") * spacing
    message = f"a load into LDS writes lane i at {spacing} * i bytes from the wave's first address, not at its own"
    lanes.fault((pointer != first) & (pointer != address), message)
    lanes.store(SHARED, address, words, align=WORD, asynchronous=_QUEUE if later else None)


def _buffer_to_lds(lanes: Lanes, descriptor: Array, pointer: Array, *operands: Array, later: bool = False) -> None:
    size, offset, soffset, immediate, _ = operands  # the immediate offset moves both addresses
    _into_lds(lanes, pointer + immediate, read(lanes, descriptor, offset + immediate, soffset, int(size)), later)


def _global_to_lds(lanes: Lanes, source: Array, pointer: Array, *operands: Array, later: bool = False) -> None:
    size, immediate, _ = operands
    words = lanes.load(GLOBAL, source + immediate, np.int32, int(size) // WORD, align=WORD)
    _into_lds(lanes, pointer + immediate, words, later)


intrinsic("buffer_load_lds", CDNA, f"{BUFFER}.load.lds", (), Effect(_buffer_to_lds))
intrinsic("global_load_lds", CDNA, "llvm.amdgcn.global.load.lds", (), Effect(_global_to_lds))


annotation("asyncmark", GFX950, Effect(lambda lanes: lanes.commit(_QUEUE)))
annotation("retire_asyncmarks", GFX950, Effect(lambda lanes, count: lanes.wait(_QUEUE, count)))


def _count_loads(lanes: Lanes, bitfield: Array, for_marks: bool = False) -> None:
    """Loads finish in order. Ordinary ones are left out of the count, since the compiler may move them."""
    if not for_marks:
        lanes.wait(_QUEUE, int(bitfield) & 15 | int(bitfield) >> 14 << 4, by_access=True)


intrinsic("s_waitcnt", GFX950, "llvm.amdgcn.s.waitcnt", (), Effect(_count_loads))


@composite("wait_asyncmark", GFX950)
def _wait_asyncmark(target: Target, count: int, loads: int = 0) -> list[ir.Value]:
    """LLVM 22 cannot count marks, so the hardware counts `loads`. The simulator holds a kernel to `count`."""
    high, low = divmod(min(loads, _MOST_LOADS), 16)
    emit("retire_asyncmarks", target, count=count)
    return emit("s_waitcnt", target, build.constant(_ALL_LOADS | high << 14 | low), for_marks=True)


def _transposing(bits: int) -> Effect:
    """Each 16 lanes read rows of 16 elements, 64 bits a lane, and each lane receives one column."""
    rows = 64 // bits

    def load(lanes: Lanes, pointer: Array) -> Array:
        ((dtype, count),) = lanes.result_types
        lanes.fault(~_gather_lanes(lanes, lanes.mask, _columns(lanes) ^ 15), "a transposing load needs whole waves")
        fetched = lanes.load(SHARED, pointer, f"i{bits // 8}", rows)
        group, column = np.divmod(_columns(lanes), 16)
        received = []
        for row in range(rows):
            source = 16 * group + (16 * row + column) // rows
            received.append(np.choose(column % rows, [_gather_lanes(lanes, part, source) for part in fetched]))
        return reinterpret(vector(*received), dtype, count)

    return Effect(load)


def _columns(lanes: Lanes) -> Array:
    return np.arange(np.shape(lanes.index("lane_id"))[-1])


intrinsic("ds_read_tr16_b64", GFX950, "llvm.amdgcn.ds.read.tr16.b64", ("vector<4xi16>",), _transposing(16))
intrinsic("ds_read_tr8_b64", GFX950, "llvm.amdgcn.ds.read.tr8.b64", ("vector<2xi32>",), _transposing(8))


intrinsic("readfirstlane", AMD, "llvm.amdgcn.readfirstlane", (0,), Effect(_first_lane, data=(0,)))
