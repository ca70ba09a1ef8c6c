"""AMD's matrix instructions: MFMA on CDNA, and WMMA on gfx1100, gfx1201 and gfx1250."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from flydsl.isa import amd_lane_maps as maps
from flydsl.isa import build
from flydsl.isa.amd_lane_maps import Unit
from flydsl.isa.meaning import Array, Wavewide, as_tf32, reinterpret
from flydsl.isa.table import CDNA, composite, emit, intrinsic
from flydsl.targets import TARGETS, Target

if TYPE_CHECKING:
    from mlir import ir

# The element types of the "f8f6f4" instructions, in the order of their format codes.
FORMATS = ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")

_TYPES = {
    "f64": ("float64",),
    "f32": ("float32",),
    "xf32": ("float32",),
    "f16": ("float16",),
    "bf16": ("bfloat16",),
    "i32": ("int32",),
    "i8": ("int8",),
    "iu8": ("uint8", "int8"),
    "iu4": ("uint4", "int4"),
    "f4": FORMATS[-1:],
    "f8f6f4": FORMATS,
}
_FP8_TYPES = {
    "ocp": {"fp8": ("float8_e4m3fn",), "bf8": ("float8_e5m2",)},
    "fnuz": {"fp8": ("float8_e4m3fnuz",), "bf8": ("float8_e5m2fnuz",)},
}
_FP8_PAIRS = ["_".join(pair) for pair in itertools.product(("fp8", "bf8"), repeat=2)]

# An intrinsic's parameters. Any that the meaning does not read, but for the hints to reuse, is always zero.
_MFMA = "a b c cbsz:i32 abid:i32 blgp:i32"
_MFMA_SCALED = "a b c format_a:i32 format_b:i32 select_a:i32 scale_a select_b:i32 scale_b"
_INTEGER = "format_a:i1 a format_b:i1 b c"
_REUSE = "reuse_a:i1 reuse_b:i1"
_SCALES = f"select_a:i32 scale_format_a:i32 scale_a select_b:i32 scale_format_b:i32 scale_b {_REUSE}"
_NEGATE, _ABSOLUTE = 1, 2  # the bits of modify_c


@dataclass(frozen=True)
class MatrixInstruction:
    """One instruction on one target. Where A or B has several possible types, its format code indexes them."""

    name: str
    target: str
    spelling: str
    side: int
    depth: int
    a_types: tuple[str, ...]
    b_types: tuple[str, ...]
    c_type: str
    parameters: tuple[tuple[str, str], ...]  # each a name, and the type of a constant or else ""
    stacks: int = 1  # with 2, A and C have twice the rows: two squares, one after the other in each lane's registers

    @property
    def unit(self) -> Unit:
        return "mfma" if self.target in CDNA else self.target  # type: ignore[return-value]

    @property
    def family(self) -> str:
        """What the name has before the type of C. XF32, which a user must ask for, is a family of its own."""
        return "xf32" if self.name.endswith("_xf32") else re.split(r"_(?:b?f|i)\d", self.name)[0]

    def carrier(self, name: str, count: int) -> tuple[str, int]:
        """The element type and the count in which LLVM takes `count` elements of a type."""
        bits = maps.bits_of(name) * count
        if name == "bfloat16" and self.depth * self.side < 512:
            return "int16", count
        if maps.bits_of(name) > 8:
            return name, count
        return ("int64", 1) if self.unit == "mfma" and bits == 64 else ("int32", bits // 32)

    def multiply(self, *operands: Array, unscaled: bool = False) -> Array:
        """Sums in float64 and rounds once; the hardware's own order of rounding is not published."""
        given = {name: operand for (name, _), operand in zip(self.parameters, operands, strict=True)}
        if self.stacks == 1:
            return self._square(given, unscaled)
        halves = zip(np.split(given["a"], 2), np.split(given["c"], 2), strict=True)
        squares = [given | {"a": a, "c": c, "select_a": np.array(half)} for half, (a, c) in enumerate(halves)]
        return np.concatenate([self._square(square, unscaled) for square in squares])

    def _square(self, given: dict[str, Array], unscaled: bool) -> Array:
        def constant(name: str) -> int:
            return int(given[name].flat[0]) if name in given else 0

        def factor(which: str, types: tuple[str, ...]) -> Array:
            name = types[constant(f"format_{which}")]
            registers = as_tf32(given[which]) if self.family == "xf32" else given[which]
            matrix = maps.gather_input(self.unit, self.side, self.depth, registers, name)
            if f"scale_{which}" in given and not unscaled:
                select = constant(f"select_{which}")
                matrix *= maps.scales(self.unit, self.side, self.depth, given[f"scale_{which}"], select)
            return matrix

        sums = maps.elements(given["c"], self.c_type)
        places = maps.output_places(self.unit, self.side, maps.bits_of(self.c_type))
        addend = maps.gather(sums, places)
        addend = np.abs(addend) if constant("modify_c") & _ABSOLUTE else addend
        addend = -addend if constant("modify_c") & _NEGATE else addend
        total = factor("a", self.a_types) @ factor("b", self.b_types).swapaxes(1, 2) + addend
        if self.c_type == "int32":
            total = (total.clip(-(2**31), 2**31 - 1) if constant("clamp") else total).astype(np.int64)
        return reinterpret(maps.scatter(total, places, sums), given["c"].dtype, len(sums))


def _describe(target: str, name: str, parameters: str, spelling: str = "") -> MatrixInstruction:
    """From AMD's name for it: the family, the type of C, the shape, and the types of A and B."""
    _, c, shape, *inputs = name.replace("_scale16", "").replace("_scale", "").split("_")
    rows, side, depth = map(int, shape.split("x"))
    types = _TYPES | _FP8_TYPES.get(TARGETS[target].fp8 or "", {})
    return MatrixInstruction(
        name=name,
        target=target,
        spelling="llvm.amdgcn." + (spelling or name.replace("_", ".")),
        side=side,
        depth=depth,
        a_types=types[inputs[0]],
        b_types=types[inputs[-1]],
        c_type=types[c][0],
        parameters=tuple(parameter.partition(":")[::2] for parameter in parameters.split()),
        stacks=rows // side,
    )


def _mfma() -> Iterator[MatrixInstruction]:
    for target, side in itertools.product(sorted(CDNA), (16, 32)):
        # LLVM spells the oldest ones without a dot before the type.
        for values, kind, suffix in (1, "f32", "f32"), (4, "f16", "f16"), (4, "bf16", "bf16.1k"):
            shape = f"{side}x{side}x{values * 64 // side}"
            yield _describe(target, f"mfma_f32_{shape}_{kind}", _MFMA, f"mfma.f32.{shape}{suffix}")
        if side == 16:
            yield _describe(target, "mfma_f64_16x16x4_f64", _MFMA, "mfma.f64.16x16x4f64")
        if target == "gfx90a":
            shape = f"{side}x{side}x{4 * 64 // side}"
            yield _describe(target, f"mfma_i32_{shape}_i8", _MFMA, f"mfma.i32.{shape}i8")
            continue
        eight, sixteen, thirty_two = (f"{side}x{side}x{values * 64 // side}" for values in (8, 16, 32))
        names = [f"mfma_i32_{eight}_i8", *(f"mfma_f32_{eight}_{pair}" for pair in _FP8_PAIRS)]
        if target == "gfx942":
            names.append(f"mfma_f32_{side}x{side}x{2 * 64 // side}_xf32")
        if target == "gfx950":
            names += [f"mfma_f32_{eight}_f16", f"mfma_f32_{eight}_bf16", f"mfma_i32_{sixteen}_i8"]
            yield _describe(target, f"mfma_scale_f32_{thirty_two}_f8f6f4", _MFMA_SCALED)
        yield from (_describe(target, name, _MFMA) for name in names)


def _rdna() -> Iterator[MatrixInstruction]:
    for target in "gfx1100", "gfx1201":
        for kind in "f16", "bf16":
            yield _describe(target, f"wmma_f32_16x16x16_{kind}", "a b c")
            yield _describe(target, f"wmma_{kind}_16x16x16_{kind}", "a b c high_half:i1")
        for shape in "16x16x16_iu8", "16x16x16_iu4", *["16x16x32_iu4"] * (target == "gfx1201"):
            yield _describe(target, f"wmma_i32_{shape}", f"{_INTEGER} clamp:i1")
    yield from (_describe("gfx1201", f"wmma_f32_16x16x16_{pair}", "a b c") for pair in _FP8_PAIRS)


def _gfx1250() -> Iterator[MatrixInstruction]:
    for name in "f32_16x16x4_f32", "f32_16x16x32_f16", "f32_16x16x32_bf16", "f16_16x16x32_f16", "bf16_16x16x32_bf16":
        yield _describe("gfx1250", f"wmma_{name}", f"negate_a:i1 a negate_b:i1 b modify_c:i16 c {_REUSE}")
    for result, depth, pair in itertools.product(("f32", "f16"), (64, 128), _FP8_PAIRS):
        yield _describe("gfx1250", f"wmma_{result}_16x16x{depth}_{pair}", f"a b modify_c:i16 c {_REUSE}")
    yield _describe("gfx1250", "wmma_i32_16x16x64_iu8", f"{_INTEGER} {_REUSE} clamp:i1")
    for family in "wmma_scale", "wmma_scale16":
        formats = "format_a:i32 a format_b:i32 b"
        yield _describe("gfx1250", f"{family}_f32_16x16x128_f8f6f4", f"{formats} modify_c:i16 c {_SCALES}")
        yield _describe("gfx1250", f"{family}_f32_32x16x128_f4", f"a b modify_c:i16 c {_SCALES}")
    yield _describe("gfx1250", "wmma_i32_16x16x32_iu4", f"{_INTEGER} clamp:i1")


INSTRUCTIONS = (*_mfma(), *_rdna(), *_gfx1250())


def _four_bits_as_bytes(target: Target, *operands: ir.Value) -> list[ir.Value]:
    """LLVM has no 4-bit product for gfx1250. The 8-bit one gives the same sums, from widened operands and zeros."""
    from mlir.dialects import arith, vector

    def widened(is_signed: ir.Value, nibbles: ir.Value) -> ir.Value:
        words = [vector.extract(nibbles, [], [place]) for place in range(2)]
        words += [arith.shrui(word, build.constant(4)) for word in words]
        words = [arith.andi(word, build.constant(0x0F0F0F0F)) for word in words]
        if build.constant_value(is_signed):
            signs = [arith.andi(word, build.constant(0x08080808)) for word in words]
            words = [
                arith.ori(word, arith.muli(sign, build.constant(0xF0 // 8)))
                for word, sign in zip(words, signs, strict=True)
            ]
        return vector.from_elements(*build.types(["vector<8xi32>"]), words + [build.constant(0)] * 4)

    sign_a, a, sign_b, b, c, clamp = operands
    no = build.constant(0, "i1")
    return emit(
        "wmma_i32_16x16x64_iu8", target, sign_a, widened(sign_a, a), sign_b, widened(sign_b, b), c, no, no, clamp
    )


for _entry in INSTRUCTIONS:
    if (_entry.target, _entry.name) == ("gfx1250", "wmma_i32_16x16x32_iu4"):
        composite(_entry.name, [_entry.target])(_four_bits_as_bytes)
        continue
    _like_c = _entry.parameters.index(("c", ""))
    intrinsic(_entry.name, [_entry.target], _entry.spelling, (_like_c,), Wavewide(_entry.multiply))
