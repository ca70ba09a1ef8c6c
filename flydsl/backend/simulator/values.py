"""Types, and the record of which lanes of a value are undefined. `flydsl.isa.meaning` says how values are shaped."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np

from flydsl.isa.meaning import Array

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_SCALARS: dict[str, np.dtype[Any]] = {
    "i1": np.dtype(bool),
    "bf16": BFLOAT16,
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
BUFFER_DESCRIPTOR = 8  # the address space whose pointers are records and not numbers


class Unsupported(Exception):
    """Something in a kernel that has no simulated meaning."""


@dataclass(frozen=True)
class Type:
    dtype: np.dtype[Any]
    count: int | None = None  # of a vector's elements
    space: int | None = None  # of a pointer
    odd_bits: int | None = None  # the width of an integer that NumPy lacks

    @property
    def bits(self) -> int:
        return self.odd_bits or (1 if self.dtype == np.bool_ else 8 * self.dtype.itemsize)

    @property
    def size(self) -> int:
        return self.dtype.itemsize * (self.count or 1)

    @property
    def alignment(self) -> int:
        return 1 << (self.size - 1).bit_length()

    def garbage(self) -> Array:
        """All bits set: NaN in every float type."""
        shape = () if self.count is None else (self.count, 1, 1)
        if self.dtype == np.bool_:
            return np.ones(shape, bool)[()]
        return np.frombuffer(b"\xff" * self.size, self.dtype).reshape(shape)[()]


@functools.cache
def parse_type(text: str) -> Type:
    text = text.strip().removeprefix("!llvm.")
    if text in _SCALARS:
        return Type(_SCALARS[text])
    if match := re.fullmatch(r"ptr(?:<(\d+)>)?", text):
        return Type(np.dtype(np.int64), space=int(match[1] or 0))
    if match := re.fullmatch(r"vector<(\d+)x(\w+)>", text):
        return replace(parse_type(match[2]), count=int(match[1]))
    if re.fullmatch(r"i([2-7]|128)", text):
        return Type(np.dtype("V16" if text == "i128" else np.int8), odd_bits=int(text[1:]))
    raise Unsupported(f"the type {text}")


def array_element(text: str) -> tuple[int, str] | None:
    """The length and element type of an LLVM array."""
    match = re.fullmatch(r"(?:!llvm\.)?array<(\d+) x (.*)>", text)
    return (int(match[1]), match[2]) if match else None


def size_in_memory(text: str) -> int:
    """The distance between neighbours of this type."""
    if array := array_element(text):
        return array[0] * size_in_memory(array[1])
    return parse_type(text).alignment


class Cause(IntEnum):
    """Why a value is undefined. Where causes meet, the larger is kept."""

    PENDING = 1
    ABSENT_LANE = 2
    REGISTER = 3
    SHARED = 4


SITE_BITS = 16
DEFINED = np.int32(0)


def origin_of(cause: Cause, site: int = 0) -> np.int32:
    return np.int32(cause << SITE_BITS | site)


class Tainted:
    """A value that is undefined in some lanes. Only the sanitizer makes one.

    `origin` is shaped like a value. It is zero where `value` is defined, and elsewhere packs a cause and a site.
    """

    __slots__ = ("origin", "value")

    def __init__(self, value: Array, origin: Array) -> None:
        self.value, self.origin = value, origin


def taint(value: Array, origin: Array) -> Array:
    if origin is None or not origin.any():
        return value
    return Tainted(value, fit(origin, value))


def bare(value: Array) -> Array:
    return value.value if type(value) is Tainted else value


def origins(value: Array) -> Array:
    if type(value) is Tainted:
        return value.origin
    return np.zeros((len(value), 1, 1), np.int32) if value.ndim == 3 else DEFINED


def collapse(origin: Array) -> Array:
    """One origin for each lane."""
    return origin.max(axis=0) if origin.ndim == 3 else origin


def fit(origin: Array, value: Array) -> Array:
    """Origins for the elements of `value`, taking both to cover the same bits."""
    return regroup(origin, len(value)) if value.ndim == 3 else collapse(origin)


def regroup(origin: Array, want: int) -> Array:
    """Origins for `want` equal parts of the same bits."""
    if origin.ndim != 3:
        origin = np.atleast_2d(origin)[None]
    have = len(origin)
    if have == want:
        return origin
    if have % want == 0:
        return origin.reshape(want, have // want, *origin.shape[1:]).max(axis=1)
    if want % have:
        origin = origin.max(axis=0, keepdims=True)
    return origin.repeat(want // len(origin), axis=0)


def spread(result: Array, operands: Sequence[Array]) -> Array:
    """The usual rule: a result is undefined wherever an operand is."""
    fitted = [fit(operand.origin, result) for operand in operands if type(operand) is Tainted]
    return functools.reduce(np.maximum, fitted) if fitted else None


def choose(condition: Array, first: Array, second: Array) -> Array:
    """`np.where` for values that may be tainted."""
    if first is second:
        return first
    if type(first) is Tainted or type(second) is Tainted:
        return taint(choose(condition, bare(first), bare(second)), np.where(condition, origins(first), origins(second)))
    if first.ndim == second.ndim == 0 and first.tobytes() == second.tobytes():
        return first
    return np.where(condition, first, second)
