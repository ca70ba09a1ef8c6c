"""Moves between the lanes of a wave.

`shuffle` works within segments of `width` lanes. As in CUDA and HIP, a lane keeps its own value when its source lies
beyond its segment (for "xor", when it lies in a later segment), and "idx" wraps.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flydsl.errors import ArgumentError
from flydsl.isa import build
from flydsl.isa.meaning import KEEP, ZERO, Array, Permute, Wavewide
from flydsl.isa.table import ALL, AMD, NVIDIA, RDNA, composite, emit, intrinsic
from flydsl.targets import Target

if TYPE_CHECKING:
    from mlir import ir

_PTX_MODES = {"xor": "bfly", "up": "up", "down": "down", "idx": "idx"}
# DPP controls. Those below 0x100 permute each four lanes; the others work on rows of sixteen.
_ROW_SHIFT_LEFT, _ROW_SHIFT_RIGHT, _ROW_ROTATE_RIGHT = 0x100, 0x110, 0x120
_ROW_MIRROR, _ROW_HALF_MIRROR, _ROW_SHARE, _ROW_XOR = 0x140, 0x141, 0x150, 0x160
_XOR_CONTROLS = {1: 0xB1, 2: 0x4E, 3: 0x1B, 7: _ROW_HALF_MIRROR, 8: _ROW_ROTATE_RIGHT + 8, 15: _ROW_MIRROR}


def _shfl(mode: str) -> Permute:
    def source(lane: Array, members: Array, value: Array, offset: Array, control: Array) -> Array:
        offset, segment = offset & 31, (control >> 8) & 31
        bound = (lane & segment) | (control & 31 & ~segment)
        if mode == "up":
            return np.where(lane - offset >= bound, lane - offset, lane)
        if mode == "idx":
            wanted = (lane & segment) | (offset & ~segment)
        else:
            wanted = lane + offset if mode == "down" else lane ^ offset
        return np.where(wanted <= bound, wanted, lane)

    return Permute(source, data=1)


def _dpp_pattern(lane: Array, control: int) -> Array:
    """The lane that each lane reads, or -1 where the pattern has none."""
    row, column, kind, amount = lane & ~15, lane & 15, control & ~15, control & 15
    if control < 0x100:
        return lane & ~3 | (control >> 2 * (lane & 3)) & 3
    if kind in (_ROW_SHIFT_LEFT, _ROW_SHIFT_RIGHT):
        shifted = column + (amount if kind == _ROW_SHIFT_LEFT else -amount)
        return np.where(shifted >> 4 == 0, row | shifted, -1)
    patterns = {
        _ROW_ROTATE_RIGHT + amount: row | (lane - amount) & 15,
        _ROW_SHARE + amount: row | amount,
        _ROW_XOR + amount: lane ^ amount,
        _ROW_MIRROR: lane ^ 15,
        _ROW_HALF_MIRROR: lane ^ 7,
        # Only CDNA has these: the whole wave shifted or rotated by one, and the broadcasts of lanes 15 and 31.
        0x130: np.where(lane < 63, lane + 1, -1),
        0x134: (lane + 1) & 63,
        0x138: lane - 1,
        0x13C: (lane - 1) & 63,
        0x142: row - 1,
        0x143: np.where(lane >= 32, 31, -1),
    }
    if control not in patterns:
        raise NotImplementedError(f"DPP control {control:#x}")
    return patterns[control]


def _dpp_source(lane: Array, old: Array, value: Array, control: Array, rows: Array, banks: Array, zero: Array) -> Array:
    """The masks pick the rows of sixteen lanes, and the fours within each row, that are written."""
    source = _dpp_pattern(lane, int(control))
    is_written = (rows >> (lane >> 4)) & (banks >> (lane >> 2 & 3)) & 1 != 0
    return np.where(is_written, np.where(source < 0, ZERO if zero else KEEP, source), KEEP)


def _swizzle_source(lane: Array, value: Array, pattern: Array) -> Array:
    if pattern >= 0x8000:
        raise NotImplementedError(f"swizzle pattern {pattern:#x}")
    return lane & 32 | ((lane & pattern | pattern >> 5) ^ pattern >> 10) & 31


def _vote(members: Array, predicate: Array) -> Array:
    bits = (predicate != 0).astype(np.uint32) << np.arange(32, dtype=np.uint32)
    return np.bitwise_or.reduce(bits, axis=-1, keepdims=True).repeat(32, axis=-1)


for _mode, _suffix in _PTX_MODES.items():
    intrinsic(f"shfl.{_mode}", NVIDIA, f"llvm.nvvm.shfl.sync.{_suffix}.i32", ("i32",), _shfl(_mode))
intrinsic("vote", NVIDIA, "llvm.nvvm.vote.ballot.sync", ("i32",), Wavewide(_vote))
intrinsic("dpp", AMD, "llvm.amdgcn.update.dpp", ("i32",), Permute(_dpp_source, data=1))
intrinsic("ds_swizzle", AMD, "llvm.amdgcn.ds.swizzle", ("i32",), Permute(_swizzle_source))
intrinsic("ds_bpermute", AMD, "llvm.amdgcn.ds.bpermute", ("i32",), Permute(lambda lane, byte, _: byte >> 2, data=1))


@composite("shuffle", ALL)
def _shuffle(target: Target, value: ir.Value, offset: ir.Value, mode: str, width: int | None = None) -> list[ir.Value]:
    width = target.wave if width is None else width
    if not 1 <= width <= target.wave or width & (width - 1):
        raise ArgumentError(f"width: {width} is not a power of two up to {target.wave}, the wave size of {target}")
    if target.vendor == "nvidia":
        control = (32 - width) << 8 | (0 if mode == "up" else 31)
        return emit(f"shfl.{mode}", target, build.constant(-1), value, offset, build.constant(control))
    distance = build.constant_value(offset)
    if mode == "xor" and distance is not None and 0 < distance < min(width, 32):
        return _xor_by_constant(target, value, distance)
    return _permute(target, value, offset, mode, width)


def _xor_by_constant(target: Target, value: ir.Value, distance: int) -> list[ir.Value]:
    """DPP stays in the registers; a swizzle at least needs no address."""
    control = _ROW_XOR + distance if target.isa in RDNA and 3 < distance < 16 else _XOR_CONTROLS.get(distance)
    if control is None:
        return emit("ds_swizzle", target, value, build.constant(distance << 10 | 31))
    zero, everywhere = build.constant(0), build.constant(15)
    return emit("dpp", target, zero, value, build.constant(control), everywhere, everywhere, build.constant(1, "i1"))


def _permute(target: Target, value: ir.Value, offset: ir.Value, mode: str, width: int) -> list[ir.Value]:
    from mlir.dialects import arith

    (lane,) = emit("lane_id", target)
    first = arith.andi(lane, build.constant(-width))
    # NVIDIA reads only the low bits of an offset; doing the same keeps one meaning for both vendors.
    offset = arith.andi(offset, build.constant((width if mode == "idx" else target.wave) - 1))
    if mode == "idx":
        source = arith.ori(first, offset)
    else:
        wanted = {"xor": arith.xori, "up": arith.subi, "down": arith.addi}[mode](lane, offset)
        if mode == "up":
            inside = arith.cmpi(arith.CmpIPredicate.sge, wanted, first)
        else:
            inside = arith.cmpi(arith.CmpIPredicate.slt, wanted, arith.addi(first, build.constant(width)))
        source = arith.select(inside, wanted, lane)
    return emit("ds_bpermute", target, arith.shli(source, build.constant(2)), value)
