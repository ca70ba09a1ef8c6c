"""AMD's range-checked buffer accesses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flydsl.isa import build
from flydsl.isa.meaning import GLOBAL, Array, Effect, Lanes, Lanewise, reinterpret, unsigned, vector
from flydsl.isa.table import AMD, CDNA, GFX12, GFX950, GFX1250, composite, emit, intrinsic
from flydsl.targets import Target

if TYPE_CHECKING:
    from mlir import ir

NONTEMPORAL = 2
WORD = 4

# Word 3 of a raw descriptor: a format that marks it as bound, and on RDNA the choice of the check on bytes.
_FLAGS = dict.fromkeys(CDNA, 0x27000) | {"gfx1100": 0x31027000, "gfx1201": 0x31027000, "gfx1250": 0}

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
    return emit("make_buffer_rsrc", target, base, build.constant(0, "i16"), nbytes, build.constant(_FLAGS[target.isa]))


def cache_bits(target: Target, modifier: int) -> int:
    """gfx12 numbers its cache policies differently."""
    return 1 if modifier == NONTEMPORAL and target.isa in GFX12 else modifier


def _places(descriptor: Array, offset: Array, soffset: Array, size: int) -> list[tuple[Array, Array]]:
    """The address of each separately checked part of an access, and the lanes for which it is in range."""
    base, limit = descriptor
    start, step = unsigned(offset).astype(np.int64) + unsigned(soffset), min(size, WORD)
    return [(base + start + part, start + part + step <= limit) for part in range(0, size, step)]


def read(lanes: Lanes, descriptor: Array, offset: Array, soffset: Array, size: int) -> Array:
    """A vector of words, or of one narrower integer."""
    places, element = _places(descriptor, offset, soffset, size), np.dtype(f"i{min(size, WORD)}")
    (address, first), (_, last) = places[0], places[-1]
    if np.array_equal(first, last):
        return lanes.load(GLOBAL, address, element, len(places), where=first, align=1)
    return vector(*(lanes.load(GLOBAL, address, element, where=inside, align=1) for address, inside in places))


def _load(lanes: Lanes, descriptor: Array, offset: Array, soffset: Array, cache: Array = 0) -> Array:
    ((dtype, count),) = lanes.result_types
    return reinterpret(read(lanes, descriptor, offset, soffset, dtype.itemsize * (count or 1)), dtype, count)


def _store(lanes: Lanes, data: Array, descriptor: Array, offset: Array, soffset: Array, cache: Array) -> None:
    size = data.dtype.itemsize * (len(data) if data.ndim == 3 else 1)
    places = _places(descriptor, offset, soffset, size)
    parts = reinterpret(data, f"i{min(size, WORD)}", len(places))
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
BUFFER = "llvm.amdgcn.raw.ptr.buffer"
intrinsic("buffer_load", AMD, f"{BUFFER}.load", ("i32",), Effect(_load))
intrinsic("buffer_store", AMD, f"{BUFFER}.store", (), Effect(_store, data=(0,)))

_INTEGER_ATOMICS = {"add": "add", "and": "and", "or": "or", "max": "smax", "min": "smin", "umax": "umax"}
_INTEGER_ATOMICS |= {"umin": "umin", "uinc_wrap": "inc", "udec_wrap": "dec"}
_FLOAT_ATOMICS = {
    ("fadd", "f32"): AMD,
    ("fadd", "f64"): CDNA | {"gfx1250"},
    ("fadd", "vector<2xf16>"): CDNA | GFX12,
    ("fadd", "vector<2xbf16>"): GFX950 | GFX12,
}
for _operation, _spelling in (_INTEGER_ATOMICS | {"fadd": "fadd"}).items():
    intrinsic(f"buffer_atomic.{_operation}", AMD, f"{BUFFER}.atomic.{_spelling}", (0,), _atomic(_operation))


def has_buffer_atomic(target: Target, operation: str, type: str) -> bool:
    """`operation` is named as in `llvm.atomicrmw`. Emitting one that the chip lacks would end the process."""
    if operation in _INTEGER_ATOMICS:
        return type in ("i32", "i64")
    return target.isa in _FLOAT_ATOMICS.get((operation, type), ())


def _scalar_load(lanes: Lanes, words: Array, offset: Array, cache: Array) -> Array:
    base, records = reinterpret(words, np.int64, 2)
    return _load(lanes, vector(base & (1 << 48) - 1, records & 0xFFFFFFFF), offset, np.int32(0))


# It takes the descriptor as four words.
intrinsic("s_buffer_load", AMD - GFX1250, "llvm.amdgcn.s.buffer.load", ("i32",), Effect(_scalar_load))
