"""Bytes: the host ranges that a launch may touch, and moving values to and from any array of bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from flydsl.isa.meaning import CLUSTER, PRIVATE, SHARED, Array

# A generic pointer into shared or private memory lies in a window far above any host address.
WINDOW_BITS = 60
WINDOWS = {SHARED: 1 << WINDOW_BITS, CLUSTER: 1 << WINDOW_BITS, PRIVATE: 2 << WINDOW_BITS}
# Above these bits, a shared address holds one more than the rank of its block, or zero for the thread's own.
RANK_SHIFT = 32


class Range(NamedTuple):
    address: int
    nbytes: int
    writable: bool
    name: str
    on_store: Callable[[Array, int], None] | None = None


class HostMemory:
    def __init__(self, ranges: Iterable[tuple[Any, ...]]) -> None:
        self.ranges = [Range(int(start), int(size), *rest) for start, size, *rest in ranges]
        self._watched = [span for span in self.ranges if span.on_store]
        self._bytes: dict[Range, Array] = {}
        self._constants: dict[bytes, Array] = {}
        self._around: dict[int, list[Range]] = {}

    def bytes_of(self, span: Range) -> Array:
        if span not in self._bytes:
            raw = (ctypes.c_ubyte * span.nbytes).from_address(span.address)
            self._bytes[span] = np.frombuffer(memoryview(raw), np.uint8)
        return self._bytes[span]

    def note_store(self, memory: Array, offsets: Array, size: int) -> None:
        for span in self._watched:
            if span.on_store and span.address == memory.ctypes.data and span.nbytes:
                span.on_store(offsets, size)

    def constant(self, data: bytes, name: str = "a constant") -> Array:
        """The address of a read-only copy of `data`, aligned for any use."""
        if data not in self._constants:
            room = np.empty(len(data) + 128, np.uint8)
            copy = self._constants[data] = room[-room.ctypes.data % 128 :][: len(data)]
            copy[:] = np.frombuffer(data, np.uint8)
            self.ranges.append(Range(copy.ctypes.data, len(data), False, name))
        return np.int64(self._constants[data].ctypes.data)

    def around(self, pointer: int) -> list[Range]:
        """The ranges that a pointer derived from this one may reach."""
        if pointer not in self._around:
            inside = [span for span in self.ranges if 0 <= pointer - span.address < max(span.nbytes, 1)]
            at_end = [span for span in self.ranges if pointer == span.address + span.nbytes]
            self._around[pointer] = inside + at_end
        return self._around[pointer] or self.ranges


class Piece(NamedTuple):
    """The part of an access that falls in one array of bytes. `active` is None when every lane takes part."""

    space: int
    bytes: Array
    offset: Array
    active: Array


def narrowed(active: Array, shape: tuple[int, ...]) -> Array:
    """Which elements of an array of this shape some active lane uses; None for all."""
    if active is None or not shape:
        return None
    active = active.any(axis=tuple(axis for axis in (0, 1) if shape[axis] == 1), keepdims=True)
    return None if active.all() else np.broadcast_to(active, shape)


def used(value: Array, active: Array) -> Array:
    needed = narrowed(active, value.shape)
    return value if needed is None else value[needed]


def items(memory: Array, size: int) -> Array:
    """Item i of this view is the `size` bytes from offset i, so that one index moves a whole access."""
    return np.ndarray((len(memory) - size + 1,), f"V{size}", memory, strides=(1,))


def unpack(raw: Array, dtype: np.dtype[Any], count: int | None) -> Array:
    """A value from a (blocks, threads) array of items."""
    elements = raw.view(np.uint8) & 1 != 0 if dtype == np.bool_ else raw.view(dtype)
    if count is None:
        return elements[0, 0] if elements.size == 1 else elements
    return np.ascontiguousarray(elements.reshape(*raw.shape, count).transpose(2, 0, 1))


def pack(value: Array) -> Array:
    """The inverse of `unpack`."""
    if value.ndim < 3:
        return np.atleast_2d(value).view(f"V{value.dtype.itemsize}")
    return np.ascontiguousarray(value.transpose(1, 2, 0)).view(f"V{len(value) * value.dtype.itemsize}")[..., 0]


def gather(piece: Piece, size: int) -> Array:
    """Keeps the shape of the offsets, so that what is the same for many lanes is loaded once."""
    offset = np.ascontiguousarray(np.atleast_2d(piece.offset))
    needed = narrowed(piece.active, offset.shape)
    if needed is None:
        return items(piece.bytes, size)[offset]
    raw = np.zeros(offset.shape, f"V{size}")
    raw[needed] = items(piece.bytes, size)[offset[needed]]
    return raw


def flatten(value: Array, active: Array, shape: tuple[int, int]) -> Array:
    """One entry for each active lane, in the order of the lanes."""
    whole = value if value.shape == shape else np.broadcast_to(value, shape)
    return whole.reshape(-1) if active is None else whole[np.broadcast_to(active, shape)]
