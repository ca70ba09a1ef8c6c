"""The tensor cores' atoms: `mma.sync` for a warp, and `wgmma` for four warps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from flydsl.dsl import arithmetic, numeric, trace
from flydsl.dsl.layout import leaves
from flydsl.dsl.layout.types import Layout
from flydsl.dsl.mma.atom import MmaAtom, MmaOp, MmaOperand, OperandSpec
from flydsl.dsl.numeric import Float32, Float64, Int32, Numeric, Uint32, Uint64, as_numeric_type
from flydsl.dsl.nvvm.operands import execute, pointer_in, require, static_integer
from flydsl.dsl.nvvm.synchronize import meet_warpgroup
from flydsl.dsl.nvvm.tiles import PLAIN, SharedTile
from flydsl.dsl.pointer import AddressSpace, ptrtoint
from flydsl.dsl.tensor import Tensor, as_tensor
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError
from flydsl.targets import TARGETS, Target

if TYPE_CHECKING:
    from mlir import ir

_PTX_TYPES: dict[type[Numeric], str] = {
    numeric.Float16: "f16",
    numeric.BFloat16: "bf16",
    numeric.Float32: "tf32",
    numeric.Float64: "f64",
    numeric.Float8E4M3FN: "e4m3",
    numeric.Float8E5M2: "e5m2",
    numeric.Int8: "s8",
    numeric.Uint8: "u8",
}
_SWIZZLE_MODES = {PLAIN: 0, 128: 1, 64: 2, 32: 3}


def _registers(values: Any) -> list[ir.Value]:
    """Sums stay single floats: ptxas serialises `wgmma` if anything has to repack them."""
    vector = values if isinstance(values, Vector) else Vector.from_elements([values])
    return [element.ir_value() for element in (vector if vector.dtype.width >= 32 else vector.bitcast(Int32))]


def _words(values: Any) -> list[ir.Value]:
    return _registers(values.bitcast(Int32) if values.dtype is Float32 else values)


def _vector(registers: Sequence[ir.Value], dtype: type[Numeric]) -> Vector:
    held = dtype if dtype.width >= 32 else Int32
    return Vector.from_elements([held.wrap(register) for register in registers]).bitcast(dtype)


@dataclass(frozen=True, init=False, repr=False)
class _TensorCore(MmaOp):
    m: int
    n: int
    k: int
    a: type[Numeric]
    b: type[Numeric]
    sums: type[Numeric]

    def __init__(self, m: int, n: int, k: int, elem_ty_ab: Any, elem_ty_acc: Any, elem_ty_b: Any) -> None:
        a = as_numeric_type(elem_ty_ab, "elem_ty_ab")
        b = a if elem_ty_b is None else as_numeric_type(elem_ty_b, "elem_ty_b")
        if a not in _PTX_TYPES:
            raise ArgumentError(f"elem_ty_ab: the tensor cores take {', '.join(map(str, _PTX_TYPES))}, not {a}")
        if b is not a and not (b in _PTX_TYPES and a.width == b.width == 8 and a.is_float == b.is_float):
            raise ArgumentError(f"elem_ty_b: only 8-bit floats or 8-bit integers may be mixed, not {a} and {b}")
        sums = Float64 if a is Float64 else Float32 if a.is_float else Int32
        if elem_ty_acc is not None and as_numeric_type(elem_ty_acc, "elem_ty_acc") is not sums:
            raise ArgumentError(f"elem_ty_acc: products of {a} are summed in {sums}, not {elem_ty_acc}")
        m, n, k = (static_integer(size, name, 1, 256) for size, name in zip((m, n, k), "mnk", strict=True))
        vars(self).update(m=m, n=n, k=k, a=a, b=b, sums=sums)

    def __repr__(self) -> str:
        types = self.a if self.a is self.b else f"{self.a}, elem_ty_b={self.b}"
        return f"{type(self).__name__}({self.m}, {self.n}, {self.k}, {types})"

    def _fragment(self, rows: int, columns: int, packed: int) -> Layout:
        """Four lanes share a row, `packed` neighbours at a time. A warp has up to 16 rows, as two halves of 8."""
        warps, halves = max(rows // 16, 1), min(rows // 8, 2)
        threads = Layout((4, 8, warps), (packed * rows, 1, 16))
        values = Layout((packed, halves, columns // (4 * packed)), (rows, 8, 4 * packed * rows))
        return Layout.of_modes(
            Layout.of_leaves([leaf for leaf in mode.leaves() if leaf[0] > 1]) for mode in (threads, values)
        )

    def operand(self, which: MmaOperand) -> OperandSpec:
        if which >= MmaOperand.C:
            return OperandSpec(self.sums, self._fragment(self.m, self.n, 2))
        dtype, rows = (self.a, self.m) if which is MmaOperand.A else (self.b, self.n)
        return OperandSpec(dtype, self._fragment(rows, self.k, max(32 // dtype.width, 1)))


class MmaSync(_TensorCore):
    """One warp's product of registers. `Float32` operands are read as TF32: their last 13 bits are ignored."""

    def __init__(
        self, m: int, n: int, k: int, elem_ty_ab: Any, elem_ty_acc: Any = None, *, elem_ty_b: Any = None
    ) -> None:
        super().__init__(m, n, k, elem_ty_ab, elem_ty_acc, elem_ty_b)
        shapes = [(rows, 8, depth) for rows in (8, 16) for depth in (4, 8, 16, 32)]
        shapes = [shape for shape in shapes if trace.isa.has(self._instruction(*shape), TARGETS["sm_90"])]
        if (m, n, k) not in shapes:
            raise ArgumentError(f"m, n, k: mma.sync of {self.a} has the shapes {shapes}, not {(m, n, k)}")

    def _instruction(self, m: int, n: int, k: int) -> str:
        return f"mma.m{m}n{n}k{k}.{_PTX_TYPES[self.a]}.{_PTX_TYPES[self.b]}"

    def check(self, target: Target) -> None:
        require(self, self._instruction(self.m, self.n, self.k), target)

    def emit(self, atom: MmaAtom, a: Any, b: Any, c: Any) -> Vector:
        name = self._instruction(self.m, self.n, self.k)
        return _vector(trace.instruction(name, *_words(a), *_words(b), *_registers(c)), self.sums)


class _Descriptor(NamedTuple):
    bits: Numeric
    is_mn_major: bool


class _FirstSums(NamedTuple):
    """C as it is before a `gemm`'s first step along K, which is the only step that `accumulate` affects."""

    values: Vector


def _describe(tensor: Tensor, rows: int, argument: str) -> _Descriptor:
    """Reads the two distances of a descriptor off the layout, and checks that they account for all of it."""
    tile = SharedTile.of(tensor, argument)
    offsets = tile.offsets.reshape(-1, rows).T * tile.size
    is_mn_major = bool(offsets[0, 1] != tile.size)
    if is_mn_major and tile.size != 2:
        raise ArgumentError(f"{argument}: wgmma needs K contiguous, except in 16-bit types, but found {tensor}")
    lines = offsets.T if is_mn_major else offsets  # each is contiguous, up to the width of a strip
    strip = tile.width // tile.size
    between_groups = int(lines[8, 0]) if len(lines) > 8 else 0
    between_strips = int(lines[0, strip]) if lines.shape[1] > strip else 0
    (group, line), (strips, within) = np.divmod(np.arange(len(lines)), 8), np.divmod(np.arange(lines.shape[1]), strip)
    expected = (group * between_groups + line * tile.width)[:, None] + strips * between_strips + within * tile.size
    if (lines != expected).any() or any(gap % 16 or gap < 0 for gap in (between_groups, between_strips)):
        raise ArgumentError(f"{argument}: wgmma cannot read the layout of {tensor}; see fx.nvvm.swizzled_layout")
    leading, stride = between_strips, between_groups
    if is_mn_major and tile.width == PLAIN:
        leading, stride = stride, leading

    start = leaves.mul(tile.origin, tile.size)
    stray = 15 | (0 if tile.width == PLAIN else 7 * tile.width)
    leaves.require(start & stray == 0, f"{argument}: a wgmma operand starts on 16 bytes, in the first of 8 rows")
    # Both parts count 16 bytes. A shared address may have its block's rank in the high bits.
    address = ((ptrtoint(tile.base) & 0x3FFFF) >> 4) + Int32(tile.origin >> (PLAIN // tile.size).bit_length() - 1)
    low = (address + (max(leading // 16, 1) << 16)).to(Uint32).to(Uint64)
    return _Descriptor(low | Uint64(_SWIZZLE_MODES[tile.width] << 62 | stride // 16 << 32), is_mn_major)


@dataclass(frozen=True, init=False, repr=False)
class WGMMA(_TensorCore):
    """A warpgroup's asynchronous product. B is in shared memory, and so is A unless `a_in_registers`.

    Call `wgmma_fence` before `fx.gemm`, and `wgmma_commit` and `wgmma_wait` after it.
    Where the field `accumulate` is false, `fx.gemm` ignores C. B may have `b_rows` rows, of which n are read.
    """

    a_in_registers: bool
    b_rows: int

    fields: ClassVar[Mapping[str, Any]] = {"accumulate": True}

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        elem_ty_ab: Any,
        elem_ty_acc: Any = None,
        *,
        elem_ty_b: Any = None,
        a_in_registers: bool = False,
        b_rows: int | None = None,
    ) -> None:
        super().__init__(m, n, k, elem_ty_ab, elem_ty_acc, elem_ty_b)
        rows = self.n if b_rows is None else static_integer(b_rows, "b_rows", self.n, 256)
        vars(self).update(a_in_registers=bool(a_in_registers), b_rows=rows)
        if self.a is Float64:
            raise ArgumentError("elem_ty_ab: wgmma has no Float64; use MmaSync")
        step, depth = 8 if self.a.is_float or n <= 32 else 16, 256 // self.a.width
        if m != 64 or n % step or k != depth:
            raise ArgumentError(
                f"m, n, k: wgmma of {self.a} takes (64, a multiple of {step}, {depth}), not {(m, n, k)}"
            )

    def check(self, target: Target) -> None:
        require(self, "wgmma", target)

    def operand(self, which: MmaOperand) -> OperandSpec:
        if which >= MmaOperand.C or (which is MmaOperand.A and self.a_in_registers):
            return super().operand(which)
        dtype, rows = (self.a, self.m) if which is MmaOperand.A else (self.b, self.b_rows)
        return OperandSpec(dtype, Layout((128, (rows, self.k)), (0, (1, rows))), in_shared=True)

    def read(self, atom: MmaAtom, which: MmaOperand, tensor: Tensor) -> Any:
        if self.operand(which).in_shared:
            return _describe(tensor, self.m if which is MmaOperand.A else self.b_rows, which.name.lower())
        values = super().read(atom, which, tensor)
        return _FirstSums(values) if which is MmaOperand.C else values

    def emit(self, atom: MmaAtom, a: Any, b: Any, c: Any) -> Vector:
        is_first = isinstance(c, _FirstSums)
        if is_first:
            meet_warpgroup(self)
        accumulate = arithmetic.truth(atom.state["accumulate"] if is_first else True).to(Int32)
        results = trace.instruction(
            "wgmma",
            *_registers(c.values if is_first else c),
            *(_words(a) if self.a_in_registers else [a.bits.ir_value()]),
            b.bits.ir_value(),
            accumulate.ir_value(),
            n=self.n,
            a=_PTX_TYPES[self.a],
            b=_PTX_TYPES[self.b],
            a_mn_major=not self.a_in_registers and a.is_mn_major,
            b_mn_major=b.is_mn_major,
        )
        return _vector(results, self.sums)


def _through(name: str, fragments: Sequence[Any], **immediates: int) -> None:
    """Makes the fragments operands and results of the instruction, so that nothing that uses them crosses it."""
    meet_warpgroup(name)
    tensors = [as_tensor(fragment, "fragments") for fragment in fragments]
    for tensor in tensors:
        pointer_in(AddressSpace.Register, tensor.iter, "fragments")
        if tensor.dtype.width > 32:
            raise ArgumentError(f"fragments: no wgmma has an operand like {tensor}")
    held = [_registers(tensor.load()) for tensor in tensors]
    results = iter(trace.instruction(name, *(register for part in held for register in part), **immediates))
    for tensor, part in zip(tensors, held, strict=True):
        tensor.store(_vector([next(results) for _ in part], tensor.dtype))


def wgmma_fence(*fragments: Any) -> None:
    """Comes before a batch of `wgmma`s. Pass their accumulators, and A if it is in registers."""
    _through("wgmma_fence", fragments)


def wgmma_commit() -> None:
    """Closes the warpgroup's group of `wgmma`s."""
    execute("wgmma_commit", "wgmma_commit")


def wgmma_wait(pending: int = 0, *fragments: Any) -> None:
    """Waits until at most the `pending` newest groups are unfinished. Pass the accumulators that are then read."""
    _through("wgmma_wait", fragments, pending=static_integer(pending, "pending", 0, 7))
