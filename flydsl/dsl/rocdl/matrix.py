"""AMD's matrix operations: MFMA, WMMA and their block-scaled forms."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.layout.types import Layout
from flydsl.dsl.mma.atom import MmaAtom, MmaOp, MmaOperand, OperandSpec
from flydsl.dsl.numeric import Float32, Float64, Int32, Int64, Numeric, Uint8, as_numeric_type
from flydsl.dsl.tensor import Tensor, contiguous_run
from flydsl.dsl.vector import Vector
from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError, TargetError
from flydsl.isa import build
from flydsl.isa.amd_matrix import INSTRUCTIONS, MatrixInstruction
from flydsl.targets import Target, get_target

_SCALE_OF_ONE = 127  # in E8M0
# The 32x16x128 product: the last mode of a lane's values picks rows 0 to 15 or rows 16 to 31.
_STACKED_A = Layout(((16, 2), (32, 2, 2)), ((1, 32 * 32), (32, 64 * 32, 16)))
_STACKED_C = Layout(((16, 2), (8, 2)), ((32, 8), (1, 16)))


def _dealt(side: int, groups: int, run: int, values: int, step: int) -> Layout:
    """Each group of `side` lanes holds runs of elements that lie `step` apart, and the groups' runs alternate."""
    across = side if step == 1 else 1
    return Layout(((side, groups), (run, values // run)), ((across, run * step), (step, groups * run * step)))


@functools.cache
def _input_layout(entry: MatrixInstruction, bits: int) -> Layout:
    side = entry.side
    if entry.target == "gfx1100":  # both half-waves hold everything
        return Layout(((16, 2), 16), ((1, 0), 16))
    groups = get_target(entry.target).wave // side
    values = entry.depth // groups
    longest_run = 32 if bits < 8 else (64 if entry.target == "gfx1201" else 128) // bits
    if values <= longest_run:
        return Layout(((side, groups), values), ((1, side * values), side))
    return _dealt(side, groups, longest_run, values, side)


@functools.cache
def _output_layout(entry: MatrixInstruction) -> Layout:
    if entry.target == "gfx1100":
        return Layout(((16, 2), 8), ((16, 1), 2))
    if entry.unit != "mfma":
        return Layout(((16, 2), 8), ((16, 8), 1))
    if entry.c_type == "float64":
        return Layout(((16, 4), 4), ((16, 1), 4))
    return _dealt(entry.side, 64 // entry.side, 4, entry.side**2 // 64, 1)


def as_carried(entry: MatrixInstruction, value: Any, name: str, count: int) -> Any:
    """The bits of `count` elements of a type, in the type that LLVM's intrinsic takes."""
    carrier, lanes = entry.carrier(name, count)
    dtype = as_numeric_type(as_dtype(carrier))
    if value.dtype is dtype and isinstance(value, Vector) == (lanes > 1):
        return value
    cast = (value if isinstance(value, Vector) else Vector.from_elements([value])).bitcast(dtype)
    return cast if lanes > 1 else cast[0]


def call(entry: MatrixInstruction, given: Mapping[str, Any]) -> Any:
    """Emits the instruction, from its operands and any constants that are not zero. The result is like `c`."""
    operands = [
        trace.constant(int(given.get(name, 0)), kind) if kind else given[name].ir_value()
        for name, kind in entry.parameters
    ]
    # LLVM reads two literal zeros as a request for the MFMA that has no scales.
    scales = [given[name].ir_value() for name in ("scale_a", "scale_b") if name in given and entry.unit == "mfma"]
    notes = {"unscaled": True} if [build.constant_value(scale) for scale in scales] == [0, 0] else {}
    return given["c"].with_value(trace.instruction(entry.name, *operands, **notes)[0])


@functools.cache
def _candidates(family: str, shape: tuple[int, int, int], types: tuple[str, ...]) -> dict[str, MatrixInstruction]:
    a, b, c = types
    return {
        entry.target: entry
        for entry in INSTRUCTIONS
        if entry.family == family
        and (entry.side * entry.stacks, entry.side, entry.depth) == shape
        and (a in entry.a_types and b in entry.b_types and c == entry.c_type)
    }


@dataclass(frozen=True, init=False, repr=False)
class _AmdMatrixOp(MmaOp):
    """`family` is that of its instructions. `constants` are the immediates that it sets."""

    family: str
    m: int
    n: int
    k: int
    types: tuple[type[Numeric], type[Numeric], type[Numeric]]
    constants: tuple[tuple[str, int], ...]
    arch: str | None

    def _describe(
        self, family: str, shape: tuple[Any, ...], inputs: Any, acc: Any, arch: str | None = None, **constants: int
    ) -> None:
        if not all(isinstance(extent, int) for extent in shape):
            raise ArgumentError(f"m, n, k: {shape!r} are not static integers")
        pair = inputs if isinstance(inputs, tuple) and len(inputs) == 2 else (inputs, inputs)
        a, b = (as_numeric_type(dtype, "the type of A and B") for dtype in pair)
        usual = Float64 if a is Float64 else Float32 if a.is_float else Int32
        types = (a, b, usual if acc is None else as_numeric_type(acc, "elem_ty_acc"))
        vars(self).update(zip("mnk", map(int, shape), strict=True))
        vars(self).update(family=family, types=types, constants=tuple(constants.items()), arch=arch)
        if not self._entries():
            raise TargetError(f"{arch or 'no target'} has {'no ' if arch else ''}{self}; {self._alternatives(arch)}")

    def __repr__(self) -> str:
        a, b, c = self.types
        inputs = f"{a if a is b else f'{a} x {b}'}{' as XF32' if self.family == 'xf32' else ''}"
        return f"{type(self).__name__}({self.m}x{self.n}x{self.k}, {inputs} -> {c})"

    def _entries(self) -> dict[str, MatrixInstruction]:
        found = _candidates(self.family, (self.m, self.n, self.k), tuple(dtype.numpy_name for dtype in self.types))
        return {target: entry for target, entry in found.items() if self.arch in (None, target)}

    def _alternatives(self, target: str | None) -> str:
        a, b, _ = self.types
        names = {
            entry.name + (" (xf32=True)" if entry.family == "xf32" else ""): None
            for entry in INSTRUCTIONS
            if target in (None, entry.target) and a.numpy_name in entry.a_types and b.numpy_name in entry.b_types
        }
        if names:
            return f"for these inputs there is {', '.join(names)}"
        flavour = get_target(target).fp8 if target and a.is_storage_only and a.width == 8 else None
        hint = f", and its 8-bit floats are the {flavour.upper()} ones" if flavour else ""
        return f"it has no AMD matrix instruction for these inputs{hint}" if target else "none reads these inputs"

    def check(self, target: Target) -> None:
        if target.isa not in self._entries():
            needed = " or ".join(self._entries())
            raise TargetError(f"{target} has no {self} atom, which needs {needed}; {self._alternatives(target.isa)}")

    def _entry(self) -> MatrixInstruction:
        entries = self._entries()
        if trace.active() is not None:
            self.check(trace.current_target())
            return entries[trace.current_target().isa]
        if len({entry.unit for entry in entries.values()}) > 1:
            raise TargetError(f"{self} is laid out differently on {' and '.join(entries)}; outside a trace, give arch=")
        return next(iter(entries.values()))

    def operand(self, which: MmaOperand) -> OperandSpec:
        entry, dtype = self._entry(), self.types[min(which, MmaOperand.C)]
        if entry.stacks > 1 and which != MmaOperand.B:
            return OperandSpec(dtype, _STACKED_A if which == MmaOperand.A else _STACKED_C)
        return OperandSpec(dtype, _output_layout(entry) if which >= MmaOperand.C else _input_layout(entry, dtype.width))

    def read(self, atom: MmaAtom, which: MmaOperand, tensor: Any) -> Any:
        spec = self.operand(which)
        if which >= MmaOperand.C:
            return super().read(atom, which, tensor)
        if spec.dtype.width < 8:  # as bytes, because LLVM takes vectors of narrower elements apart bit by bit
            tensor = _as_bytes(tensor)
        value = tensor[0] if spec.values == 1 else tensor.load()
        return as_carried(self._entry(), value, spec.dtype.numpy_name, spec.values)

    def _scales(self, atom: MmaAtom) -> dict[str, Any]:
        return {}

    def emit(self, atom: MmaAtom, a: Any, b: Any, c: Any) -> Any:
        entry, (a_type, b_type, c_type) = self._entry(), self.types
        is_spread = entry.target == "gfx1100" and c_type.width == 16  # each value is the low half of a register
        sums = c.shuffle(c, [slot // 2 for slot in range(16)]) if is_spread else c
        given = {"a": a, "b": b, "c": as_carried(entry, sums, entry.c_type, sums.numel)}
        given["format_a"] = entry.a_types.index(a_type.numpy_name)
        given["format_b"] = entry.b_types.index(b_type.numpy_name)
        result = call(entry, given | dict(self.constants) | self._scales(atom)).bitcast(c_type)
        return result[::2] if is_spread else result


def _as_bytes(tensor: Any) -> Any:
    size = tensor.static_size("fx.gemm")
    if tensor.dtype.width >= 8 or contiguous_run(tensor.layout) != size:
        return tensor
    return Tensor(tensor.iter_at(0).recast(Uint8), Layout(size * tensor.dtype.width // 8, 1))


class MFMA(_AmdMatrixOp):
    """CDNA's product by 64 lanes. `elem_ty_ab` may be a pair, to mix the two 8-bit floats.

    `xf32` picks gfx942's faster product of `Float32`, which ignores the last 13 bits of each input.
    """

    def __init__(self, m: int, n: int, k: int, elem_ty_ab: Any, elem_ty_acc: Any = None, *, xf32: bool = False) -> None:
        self._describe("xf32" if xf32 else "mfma", (m, n, k), elem_ty_ab, elem_ty_acc)


class WMMA(_AmdMatrixOp):
    """The product by 32 lanes of gfx1100, gfx1201 and gfx1250. `elem_ty_ab` may be a pair.

    Integers are signed as their type says, unless `sign_a` or `sign_b` does. `clamp` saturates an integer sum.
    `arch` names the chip, for asking about layouts outside a trace.
    """

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        elem_ty_ab: Any,
        elem_ty_acc: Any = None,
        *,
        sign_a: bool | None = None,
        sign_b: bool | None = None,
        clamp: bool = False,
        arch: str | None = None,
    ) -> None:
        options = {"format_a": sign_a, "format_b": sign_b, "clamp": clamp or None}
        constants = {name: int(bool(value)) for name, value in options.items() if value is not None}
        self._describe("wmma", (m, n, k), elem_ty_ab, elem_ty_acc, arch and get_target(arch, "arch").isa, **constants)
        if self.types[0].is_float and any(constants.values()):
            raise ArgumentError(f"sign_a, sign_b, clamp: they are for integers, and {self} multiplies floats")


def _selectors(opsel_a: Any, opsel_b: Any, choices: int) -> dict[str, int]:
    for argument, value in ("opsel_a", opsel_a), ("opsel_b", opsel_b):
        if not isinstance(value, int) or not 0 <= value < choices:
            raise ArgumentError(f"{argument}: {value!r} is not a static integer from 0 to {choices - 1}")
    return {"select_a": opsel_a, "select_b": opsel_b}


def scale_word(value: Any, argument: str, word: type[Numeric] = Int32) -> Any:
    """A register of E8M0 bytes: from an integer of its width, a vector of bytes, or one byte for every place."""
    if isinstance(value, int):
        return word(value)
    scale = arithmetic.as_operand(Uint8(_SCALE_OF_ONE) if value is None else value)
    if not scale.dtype.is_float or scale.dtype.numpy_name == "float8_e8m0fnu":
        bits = scale.dtype.width * getattr(scale, "numel", 1)
        if bits == word.width:
            return scale.bitcast(word)[0] if isinstance(scale, Vector) else scale.bitcast(word)
        if bits == 8 and not isinstance(scale, Vector):
            return scale.bitcast(Uint8).to(word) * word(int("01" * (word.width // 8), 16))
    raise ArgumentError(f"{argument}: expected one E8M0 byte, or {word.width} bits of them, but found {value!r}")


class MFMAScale(_AmdMatrixOp):
    """gfx950's product of 8-, 6- and 4-bit floats, in which each 32 elements along K share a power of two.

    Lane l gives the scale of row `l % m` and block `l // m`, in byte `opsel` of the field `scale_a` or `scale_b`.
    """

    fields: ClassVar[Mapping[str, Any]] = {"scale_a": None, "scale_b": None}

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        elem_ty_a: Any,
        elem_ty_b: Any = None,
        elem_ty_acc: Any = None,
        *,
        opsel_a: int = 0,
        opsel_b: int = 0,
    ) -> None:
        inputs = (elem_ty_a, elem_ty_a if elem_ty_b is None else elem_ty_b)
        self._describe("mfma_scale", (m, n, k), inputs, elem_ty_acc, None, **_selectors(opsel_a, opsel_b, 4))

    def _scales(self, atom: MmaAtom) -> dict[str, Any]:
        if all(scale is None for scale in atom.state.values()):
            return dict.fromkeys(self.fields, Int32(0))
        return {name: scale_word(scale, name) for name, scale in atom.state.items()}


MFMA_Scale = MFMAScale


class WMMAScale(_AmdMatrixOp):
    """gfx1250's product of 8-, 6- and 4-bit floats, in which each `block_size` elements along K share a power of two.

    Lane `row + 16 * opsel` gives all the scales of a row, as the bytes of the field `scale_a` or `scale_b`.
    FP4 also has the shape 32x16x128. `mod_c` adds -C for 1, |C| for 2 and -|C| for 3. `reuse_a` and `reuse_b` tell the
    hardware that the next product has the same operand.
    """

    fields: ClassVar[Mapping[str, Any]] = {"scale_a": None, "scale_b": None}

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        elem_ty_a: Any,
        elem_ty_b: Any = None,
        elem_ty_acc: Any = None,
        *,
        opsel_a: int = 0,
        opsel_b: int = 0,
        mod_c: int = 0,
        reuse_a: bool = False,
        reuse_b: bool = False,
        block_size: int = 32,
    ) -> None:
        if mod_c not in range(4):
            raise ArgumentError(f"mod_c: {mod_c!r} is not 0, 1, 2 or 3")
        if m == 32 and opsel_a:
            raise ArgumentError("opsel_a: it must be 0 with 32 rows, whose scales take every lane")
        modifiers = {"modify_c": mod_c, "reuse_a": int(bool(reuse_a)), "reuse_b": int(bool(reuse_b))}
        if block_size not in (16, 32):
            raise ArgumentError(f"block_size: {block_size!r} is not 16 or 32")
        family = "wmma_scale" if block_size == 32 else "wmma_scale16"
        inputs = (elem_ty_a, elem_ty_a if elem_ty_b is None else elem_ty_b)
        self._describe(family, (m, n, k), inputs, elem_ty_acc, None, **_selectors(opsel_a, opsel_b, 2), **modifiers)

    def _scales(self, atom: MmaAtom) -> dict[str, Any]:
        word = Int32 if self.family == "wmma_scale" else Int64
        return {name: scale_word(scale, name, word) for name, scale in atom.state.items()}
