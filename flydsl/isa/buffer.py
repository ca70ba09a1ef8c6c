"""AMD's range-checked buffer accesses, direct and transposing LDS loads, wait counts and scheduling hints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.isa import build
from flydsl.isa.meaning import GLOBAL, SHARED, Array, Effect, Lanes, Lanewise, reinterpret, unsigned, vector
from flydsl.isa.table import AMD, CDNA, annotation, composite, emit, intrinsic
from flydsl.targets import Target

if TYPE_CHECKING:
    from mlir import ir

GFX950 = frozenset({"gfx950"})
GFX12 = frozenset({"gfx1201", "gfx1250"})
NONTEMPORAL = 2
_WORD = 4
_QUEUE = "asyncmark"
_ALL_LOADS = 0x0F70  # CDNA's encoding of vmcnt(0)

# Word 3 of a raw descriptor: a format that marks it as bound, and on RDNA the choice of the check on bytes.
_FLAGS = {"gfx942": 0x27000, "gfx950": 0x27000, "gfx1100": 0x31027000, "gfx1201": 0x31027000, "gfx1250": 0}

intrinsic(
    "make_buffer_rsrc",
    AMD,
    "llvm.amdgcn.make.buffer.rsrc",
    ("!llvm.ptr<8>",),
    Lanewise(lambda base, stride, records, flags: vector(base, records & 0xFFFFFFFF)),
)


@composite("buffer_descriptor", AMD)
def _descriptor(target: Target, base: ir.Value, nbytes: ir.Value) -> list[ir.Value]:
    """From a global pointer and an i64 count of bytes below 2**32."""
    return emit("make_buffer_rsrc", target, base, build.constant(0, "i16"), nbytes, build.constant(_FLAGS[target.name]))


def cache_bits(target: Target, modifier: int) -> int:
    """gfx12 numbers its cache policies differently."""
    return 1 if modifier == NONTEMPORAL and target.name in GFX12 else modifier


def _places(descriptor: Array, offset: Array, soffset: Array, size: int) -> list[tuple[Array, Array]]:
    """The address of each separately checked part of an access, and the lanes for which it is in range."""
    base, limit = descriptor
    start, step = unsigned(offset).astype(np.int64) + unsigned(soffset), min(size, _WORD)
    return [(base + start + part, start + part + step <= limit) for part in range(0, size, step)]


def _read(lanes: Lanes, descriptor: Array, offset: Array, soffset: Array, size: int) -> Array:
    """A vector of words, or of one narrower integer."""
    places, element = _places(descriptor, offset, soffset, size), np.dtype(f"i{min(size, _WORD)}")
    (address, first), (_, last) = places[0], places[-1]
    if np.array_equal(first, last):
        return lanes.load(GLOBAL, address, element, len(places), where=first, align=1)
    return vector(*(lanes.load(GLOBAL, address, element, where=inside, align=1) for address, inside in places))


def _load(lanes: Lanes, descriptor: Array, offset: Array, soffset: Array, cache: Array = 0) -> Array:
    ((dtype, count),) = lanes.result_types
    return reinterpret(_read(lanes, descriptor, offset, soffset, dtype.itemsize * (count or 1)), dtype, count)


def _store(lanes: Lanes, data: Array, descriptor: Array, offset: Array, soffset: Array, cache: Array) -> None:
    size = data.dtype.itemsize * (len(data) if data.ndim == 3 else 1)
    places = _places(descriptor, offset, soffset, size)
    parts = reinterpret(data, f"i{min(size, _WORD)}", len(places))
    (address, first), (_, last) = places[0], places[-1]
    if np.array_equal(first, last):
        return lanes.store(GLOBAL, address, parts, where=first, align=1)
    for (address, inside), part in zip(places, parts, strict=True):
        lanes.store(GLOBAL, address, part, where=inside, align=1)


def _atomic(operation: str) -> Effect:
    def combine(lanes: Lanes, data: Array, descriptor: Array, offset: Array, soffset: Array, cache: Array) -> Array:
        size = data.dtype.itemsize * (len(data) if data.ndim == 3 else 1)
        places = _places(descriptor, offset, soffset, size)
        address, inside = places[0][0], places[-1][1]
        if data.ndim < 3:
            return lanes.atomic(GLOBAL, address, operation, data, where=inside)
        addresses = (address + index * data.dtype.itemsize for index in range(len(data)))
        pairs = zip(addresses, data, strict=True)
        return vector(*(lanes.atomic(GLOBAL, place, operation, part, where=inside) for place, part in pairs))

    return Effect(combine)


# Each takes (descriptor, lane's byte offset, wave's byte offset, cache bits), after the data if there is any.
_BUFFER = "llvm.amdgcn.raw.ptr.buffer"
intrinsic("buffer_load", AMD, f"{_BUFFER}.load", ("i32",), Effect(_load))
intrinsic("buffer_store", AMD, f"{_BUFFER}.store", (), Effect(_store, data=(0,)))

_INTEGER_ATOMICS = {"add": "add", "and": "and", "or": "or", "max": "smax", "min": "smin", "umax": "umax"}
_INTEGER_ATOMICS |= {"umin": "umin", "uinc_wrap": "inc", "udec_wrap": "dec"}
_FLOAT_ATOMICS = {
    ("fadd", "f32"): AMD,
    ("fadd", "f64"): CDNA | {"gfx1250"},
    ("fadd", "vector<2xf16>"): CDNA | GFX12,
    ("fadd", "vector<2xbf16>"): GFX950 | GFX12,
}
for _operation, _spelling in (_INTEGER_ATOMICS | {"fadd": "fadd"}).items():
    intrinsic(f"buffer_atomic.{_operation}", AMD, f"{_BUFFER}.atomic.{_spelling}", (0,), _atomic(_operation))


def has_buffer_atomic(target: Target, operation: str, type: str) -> bool:
    """`operation` is named as in `llvm.atomicrmw`. Emitting one that the chip lacks would end the process."""
    if operation in _INTEGER_ATOMICS:
        return type in ("i32", "i64")
    return target.name in _FLOAT_ATOMICS.get((operation, type), ())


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
    spacing = 16 if len(words) > 1 else _WORD
    first = _first_lane(lanes, pointer)
    address = first + lanes.index("lane_id") * spacing
    message = f"a load into LDS writes lane i at {spacing} * i bytes from the wave's first address, not at its own"
    lanes.fault((pointer != first) & (pointer != address), message)
    lanes.store(SHARED, address, words, align=_WORD, asynchronous=_QUEUE if later else None)


def _buffer_to_lds(
    lanes: Lanes, descriptor: Array, pointer: Array, size: Array, offset: Array, soffset: Array, *_: Array, later: bool
) -> None:
    _into_lds(lanes, pointer, _read(lanes, descriptor, offset, soffset, int(size)), later)


def _global_to_lds(lanes: Lanes, source: Array, pointer: Array, size: Array, *_: Array, later: bool) -> None:
    _into_lds(lanes, pointer, lanes.load(GLOBAL, source, np.int32, int(size) // _WORD, align=_WORD), later)


intrinsic("buffer_load_lds", CDNA, f"{_BUFFER}.load.lds", (), Effect(_buffer_to_lds))
intrinsic("global_load_lds", CDNA, "llvm.amdgcn.global.load.lds", (), Effect(_global_to_lds))


annotation("asyncmark", GFX950, Effect(lambda lanes: lanes.commit(_QUEUE)))
annotation("retire_asyncmarks", GFX950, Effect(lambda lanes, count: lanes.wait(_QUEUE, count)))


@composite("wait_asyncmark", GFX950)
def _wait_asyncmark(target: Target, count: int) -> list[ir.Value]:
    """LLVM 22 cannot count marks, so the hardware waits for every load. The simulator holds a kernel to `count`."""
    emit("retire_asyncmarks", target, count=count)
    return emit("s_waitcnt", target, build.constant(_ALL_LOADS))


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


def _no_effect(lanes: Lanes, *operands: Any) -> None:
    """The instruction changes timing only."""


intrinsic("readfirstlane", AMD, "llvm.amdgcn.readfirstlane", (0,), Effect(_first_lane, data=(0,)))
intrinsic("sched_barrier", AMD, "llvm.amdgcn.sched.barrier", (), Effect(_no_effect))
intrinsic("sched_group_barrier", AMD, "llvm.amdgcn.sched.group.barrier", (), Effect(_no_effect))
intrinsic("s_waitcnt", AMD - GFX12, "llvm.amdgcn.s.waitcnt", (), Effect(_no_effect))
for _counter in "loadcnt", "dscnt":
    intrinsic(f"s_wait_{_counter}", GFX12, f"llvm.amdgcn.s.wait.{_counter}", (), Effect(_no_effect))
