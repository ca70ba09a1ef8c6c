"""Where AMD's matrix instructions keep each element, and the product that they compute from that.

The rules restate AMD's matrix instruction calculator and, for gfx950's and gfx1250's new shapes, AMD's rocjitsu
emulator. They go from an element to its register, and share nothing with the layouts of the kernel language's atoms.
"""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from flydsl.isa.meaning import Array, reinterpret

Unit = Literal["mfma", "gfx1100", "gfx1201", "gfx1250"]

_NARROW_BITS = {"float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4, "int4": 4, "uint4": 4}


class Places(NamedTuple):
    """For each element of a matrix, its lane and its number among that lane's elements."""

    lane: Array
    slot: Array


def numpy_type(name: str) -> np.dtype[Any]:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def bits_of(name: str) -> int:
    return _NARROW_BITS.get(name) or 8 * numpy_type(name).itemsize


@functools.cache
def input_places(unit: Unit, side: int, depth: int, bits: int) -> Places:
    """Of A as (M, K), and equally of B as (N, K). Runs of K are dealt in turn to groups of `side` lanes."""
    row, k = np.indices((side, depth))
    if unit == "gfx1100":  # and again, sixteen lanes up
        return Places(row, k)
    groups = (64 if unit == "mfma" else 32) // side
    run = min(depth // groups, 32 if bits < 8 else (64 if unit == "gfx1201" else 128) // bits)
    turn, group = np.divmod(k // run, groups)
    return Places(row + side * group, turn * run + k % run)


@functools.cache
def output_places(unit: Unit, side: int, bits: int) -> Places:
    """Of C and D as (M, N). Runs of rows are dealt in turn to groups of `side` lanes."""
    row, column = np.indices((side, side))
    groups = (64 if unit == "mfma" else 32) // side
    run = 1 if unit == "gfx1100" or bits == 64 else 4 if unit == "mfma" else 8
    turn, group = np.divmod(row // run, groups)
    spread = 32 // bits if unit == "gfx1100" else 1  # there, each element has a register to itself
    return Places(column + side * group, (turn * run + row % run) * spread)


def elements(registers: Array, name: str) -> Array:
    """An operand's bits as (slots, waves, lanes) of the named type."""
    size, bits = registers.dtype.itemsize * (len(registers) if registers.ndim == 3 else 1), bits_of(name)
    if bits >= 8:
        return reinterpret(registers, numpy_type(name), 8 * size // bits)
    stream = np.unpackbits(reinterpret(registers, np.uint8, size), axis=0, bitorder="little")
    fields = stream[: len(stream) // bits * bits].reshape(-1, bits, *stream.shape[1:])
    return np.packbits(fields, axis=1, bitorder="little")[:, 0].view(numpy_type(name))


def gather(slots: Array, places: Places) -> Array:
    """Each wave's matrix, as (waves, rows, columns) in float64."""
    return np.moveaxis(slots[places.slot, :, places.lane], 2, 0).astype(np.float64, order="C")


def gather_input(unit: Unit, side: int, depth: int, registers: Array, name: str) -> Array:
    slots, places = elements(registers, name), input_places(unit, side, depth, bits_of(name))
    matrix = gather(slots, places)
    if unit == "gfx1100":  # the result is undefined where the two half-waves disagree
        matrix[matrix != gather(slots, Places(places.lane + 16, places.slot))] = np.nan
    return matrix


def scatter(matrix: Array, places: Places, into: Array) -> Array:
    """The reverse of `gather`, on a copy of `into`."""
    slots = into.copy()
    slots[places.slot, :, places.lane] = np.moveaxis(matrix.astype(slots.dtype), 0, 2)
    return slots


def scales(unit: Unit, side: int, depth: int, registers: Array, select: int) -> Array:
    """The factor of each element of A or B. MFMA's `select` picks a byte, and WMMA's a half of the wave."""
    row, k = np.indices((side, depth))
    slots = elements(registers, "float8_e8m0fnu")
    if unit == "mfma":
        return gather(slots, Places(row + side * (k // 32), np.full_like(k, select)))
    return gather(slots, Places(row + 16 * select, k // (depth // len(slots))))
