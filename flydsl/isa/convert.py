"""The conversions to and from float32 that a target has in hardware and LLVM does not pick by itself.

`pack_<dtype>` takes four f32 and gives an i32 of four bytes, the first lowest. It rounds to nearest even and does not
saturate: what overflows becomes infinity, or NaN in a format without one. `unpack_<dtype>` is the reverse.
`saturate_<integer dtype>` truncates an f32 to that dtype's range, with NaN giving 0, and gives it in an i32.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.isa import build
from flydsl.isa.meaning import Array, Lanewise, vector
from flydsl.isa.table import AMD, NVIDIA, NVIDIA_FP8, Instruction, composite, define, emit, intrinsic, ptx
from flydsl.targets import TARGETS, Target

if TYPE_CHECKING:
    from mlir import ir


def _pack(dtype: DType, *values: Array) -> Array:
    word: Array = np.uint32(0)
    for position, value in enumerate(values):
        byte = np.asarray(value).astype(dtype.numpy).view(np.uint8)
        word = word | byte.astype(np.uint32) << np.uint32(8 * position)
    return word.view(np.int32)


def _unpack_pair(dtype: DType, word: Array, high: Array = False) -> Array:
    half = np.where(high, word >> 8 >> 8, word)
    return vector(
        *(np.asarray(byte).astype(np.uint8).view(dtype.numpy).astype(np.float32) for byte in (half, half >> 8))
    )


def _insert_pair(dtype: DType, first: Array, second: Array, old: Array, high: Array) -> Array:
    pair = _pack(dtype, first, second)
    return np.where(high, pair << 16 | old & 0xFFFF, pair | old & ~0xFFFF)


def _elements(pair: ir.Value) -> list[ir.Value]:
    from mlir.dialects import vector as vector_dialect

    return [vector_dialect.extract(pair, [], [position]) for position in range(2)]


def _define_amd(dtype: DType, flavour: str, mnemonic: str) -> None:
    """The instructions have the same names in both flavours. They saturate only in a mode that kernels never set."""
    targets = [name for name in AMD if TARGETS[name].fp8 == flavour]
    insert, extract = f"insert_{dtype}_pair", f"extract_{dtype}_pair"
    meaning = Lanewise(functools.partial(_insert_pair, dtype))
    intrinsic(insert, targets, f"llvm.amdgcn.cvt.pk.{mnemonic}.f32", ("i32",), meaning)
    meaning = Lanewise(functools.partial(_unpack_pair, dtype))
    intrinsic(extract, targets, f"llvm.amdgcn.cvt.pk.f32.{mnemonic}", ("vector<2xf32>",), meaning)

    @composite(f"pack_{dtype}", targets)
    def pack(target: Target, *values: ir.Value) -> list[ir.Value]:
        (low,) = emit(insert, target, *values[:2], build.constant(0), build.constant(0, "i1"))
        return emit(insert, target, *values[2:], low, build.constant(1, "i1"))

    @composite(f"unpack_{dtype}", targets)
    def unpack(target: Target, word: ir.Value) -> list[ir.Value]:
        pairs = [emit(extract, target, word, build.constant(high, "i1"))[0] for high in (0, 1)]
        return [element for pair in pairs for element in _elements(pair)]


def _pack_on_nvidia(dtype: DType, *values: Array) -> Array:
    """The hardware has one NaN."""
    word = _pack(dtype, *values)
    for position, value in enumerate(values):
        byte = np.uint32(0xFF << 8 * position).view(np.int32)
        word = np.where(np.isnan(value), word & ~byte | np.int32(0x7F << 8 * position), word)
    return word


def _define_nvidia(dtype: DType, mnemonic: str, overflows: str, limit: float) -> None:
    """The instruction always saturates, and the code after the largest finite one is the one for overflow.

    LLVM would turn each predicated addition into a select and an addition, hence the assembly.
    """
    threshold = f"0f{np.float32(limit).view(np.uint32):08X}"
    lines = [
        ".reg .b16 low, high; .reg .b32 word; .reg .f32 size; .reg .pred over;",
        f"cvt.rn.satfinite.{mnemonic}x2.f32 low, $2, $1;",
        f"cvt.rn.satfinite.{mnemonic}x2.f32 high, $4, $3;",
        "mov.b32 word, {low, high};",
    ]
    for position in range(4):
        lines.append(f"abs.f32 size, ${position + 1}; setp.{overflows}.f32 over, size, {threshold};")
        lines.append(f"@over add.u32 word, word, {1 << 8 * position};")
    text = " ".join(["{", *lines, "mov.b32 $0, word;", "}"])
    ptx(f"pack_{dtype}", NVIDIA_FP8, text, ("i32",), Lanewise(functools.partial(_pack_on_nvidia, dtype)))

    widen = f"widen_{dtype}_pair"
    meaning = Lanewise(functools.partial(_unpack_pair, dtype))
    intrinsic(widen, NVIDIA_FP8, f"llvm.nvvm.{mnemonic}x2.to.f16x2.rn", ("vector<2xf16>",), meaning)

    @composite(f"unpack_{dtype}", NVIDIA_FP8)
    def unpack(target: Target, word: ir.Value) -> list[Any]:
        from mlir.dialects import arith

        i16, f32 = build.types(["i16", "f32"])
        halves = [arith.trunci(i16, half) for half in (word, arith.shrui(word, build.constant(16)))]
        return [arith.extf(f32, element) for half in halves for element in _elements(emit(widen, target, half)[0])]


def _fence(target: Target, x: ir.Value) -> list[ir.Value]:
    """Gives its operand back at no cost, but hides where it came from.

    LLVM merges a float32 product and its narrowing into v_fma_mixlo with +0 added, which turns a -0 into +0. Its own
    `llvm.arithmetic.fence` would keep them apart, but does not compile for a value that a whole wave shares.
    """
    return build.assembly("", ["=v", "0"], [x.type], [x], pure=True)


define(Instruction("fence", AMD, _fence, "assembly", "", Lanewise(lambda x: x)))


def _permute_bytes(low: Array, high: Array, picks: Array) -> Array:
    """Each of four nibbles picks one of the eight bytes, or with its top bit, that byte's sign."""
    both = np.asarray(high).astype(np.int64) << 32 | np.asarray(low).astype(np.int64) & 0xFFFF_FFFF
    word: Array = np.int64(0)
    for position in range(4):
        nibble = np.asarray(picks).astype(np.int64) >> 4 * position
        byte = both >> 8 * (nibble & 7) & 0xFF
        word = word | np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return np.asarray(word).astype(np.int32)


intrinsic("permute_bytes", NVIDIA, "llvm.nvvm.prmt", ("i32",), Lanewise(_permute_bytes))


def _saturate(dtype: DType, x: Array) -> Array:
    limits = np.iinfo(dtype.numpy)
    return np.clip(np.where(np.isnan(x), 0, x).astype(np.float64), limits.min, limits.max).astype(np.int64)


for _dtype in (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.uint8, dtypes.uint16, dtypes.uint32):
    _text = f"cvt.rzi.{'s' if _dtype.kind == 'int' else 'u'}{_dtype.bits}.f32 $0, $1;"
    ptx(f"saturate_{_dtype}", NVIDIA, _text, ("i32",), Lanewise(functools.partial(_saturate, _dtype)))

_define_amd(dtypes.float8_e4m3fn, "ocp", "fp8")
_define_amd(dtypes.float8_e5m2, "ocp", "bf8")
_define_amd(dtypes.float8_e4m3fnuz, "fnuz", "fp8")
_define_amd(dtypes.float8_e5m2fnuz, "fnuz", "bf8")
# Each limit is halfway from the largest finite value to the next; the tie goes to the even one.
_define_nvidia(dtypes.float8_e4m3fn, "e4m3", "gt", 464.0)
_define_nvidia(dtypes.float8_e5m2, "e5m2", "ge", 61440.0)
