"""AMD's packing and scaled conversions that kernels call by name. `convert` has those that `x.to(dtype)` uses."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from flydsl.isa.amd_lane_maps import bits_of, numpy_type
from flydsl.isa.meaning import Array, Lanewise, reinterpret, unsigned, vector
from flydsl.isa.table import AMD, GFX950, GFX1250, intrinsic

_WIDE = ("f32", "f16", "bf16")
_NARROW = {"fp4": "float4_e2m1fn", "fp8": "float8_e4m3fn", "bf8": "float8_e5m2"}


def _power_of_two(scale: Array) -> Array:
    """Only the exponent of a scale counts, as an E8M0."""
    exponent = unsigned(scale) >> 23 & 0xFF
    return np.where(exponent == 0xFF, np.nan, np.exp2(exponent.astype(np.float64) - 127))


def _widen_pair(name: str, word: Array, scale: Array, select: Array) -> Array:
    bits = bits_of(name)
    codes = (unsigned(word) >> np.uint32((2 * int(select) + place) * bits) & (1 << bits) - 1 for place in range(2))
    values = (np.asarray(code).astype(np.uint8).view(numpy_type(name)).astype(np.float64) for code in codes)
    return vector(*(value * _power_of_two(scale) for value in values))


def _narrow_pair(name: str, old: Array, *operands: Array) -> Array:
    """Replaces one pair of `old`. FP4 saturates; the 8-bit formats overflow, as in `convert`."""
    *sources, scale, select = operands
    bits, word = bits_of(name), reinterpret(old, np.uint32)
    for place, value in enumerate(sources if len(sources) == 2 else sources[0]):
        scaled = np.asarray(value.astype(np.float64) / _power_of_two(scale))
        code = scaled.astype(numpy_type(name)).view(np.uint8).astype(np.uint32)
        shift = np.uint32((2 * int(select) + place) * bits)
        word = word & ~(np.uint32((1 << bits) - 1) << shift) | code << shift
    return reinterpret(word, old.dtype, len(old) if old.ndim == 3 else None)


def _define(name: str, targets: frozenset[str], result: str | int, meaning: Lanewise) -> None:
    intrinsic(name, targets, f"llvm.amdgcn.{name.replace('_', '.')}", (result,), meaning)


# Widening takes (word, scale, which pair). Narrowing takes (old, two f32 or one vector of two, scale, which pair).
for _wide, (_narrow, _name) in itertools.product(_WIDE, _NARROW.items()):
    _pair = f"vector<2x{_wide}>"
    _define(f"cvt_scalef32_pk_{_wide}_{_narrow}", GFX950, _pair, Lanewise(functools.partial(_widen_pair, _name)))
    _define(f"cvt_scalef32_pk_{_narrow}_{_wide}", GFX950, 0, Lanewise(functools.partial(_narrow_pair, _name)))


def _round_stochastically(old: Array, value: Array, random: Array, high: Array) -> Array:
    """Adds 16 random bits below the result's last place, and truncates."""
    bits = np.where(np.isnan(value), 0x7FC0, (unsigned(value) + (unsigned(random) & 0xFFFF)) >> 16)
    rounded = bits.astype(np.uint16).view(old.dtype)
    return vector(old[0], rounded) if high else vector(rounded, old[1])


def _permute(high: Array, low: Array, selectors: Array) -> Array:
    """A selector below 8 picks a byte, 8 to 11 the sign of an odd byte, 12 zero, and any other all ones."""
    both, word = high.astype(np.int64) << 32 | unsigned(low), np.int64(0)
    for shift in range(0, 32, 8):
        selector = selectors.astype(np.int64) >> shift & 0xFF
        sign = (both >> 16 * (selector & 3) + 15 & 1) * 0xFF
        byte = np.select(
            [selector < 8, selector < 12, selector == 12], [both >> 8 * (selector & 7) & 0xFF, sign, 0], 0xFF
        )
        word = word | byte << shift
    return word


_define("cvt_sr_bf16_f32", GFX950, 0, Lanewise(_round_stochastically))
_define("cvt_off_f32_i4", AMD - GFX1250, "f32", Lanewise(lambda word: (word << 28 >> 28) / 16))
_define("perm", AMD, "i32", Lanewise(_permute))
