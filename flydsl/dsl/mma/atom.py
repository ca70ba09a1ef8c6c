"""What a matrix operation must define, and the atom that carries its state."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from flydsl.dsl.atom_state import Stateful
from flydsl.dsl.layout import tuples
from flydsl.dsl.layout.int_tuple import wrap
from flydsl.dsl.layout.types import Layout
from flydsl.dsl.numeric import Numeric
from flydsl.dsl.tensor import Tensor
from flydsl.errors import ArgumentError
from flydsl.targets import Target


class MmaOperand(enum.IntEnum):
    A = 0
    B = 1
    C = 2
    D = 3

    @property
    def axes(self) -> tuple[int, int]:
        """Which two of (M, N, K) the operand has."""
        return ((0, 2), (1, 2), (0, 1), (0, 1))[self]


class OperandSpec(NamedTuple):
    """`layout_tv` maps (thread, value) to a position in the operand, counted first mode fastest.

    An operand that is `in_shared` memory is seen whole by every thread: its layout's thread mode has stride 0.
    """

    dtype: type[Numeric]
    layout_tv: Layout
    in_shared: bool = False

    @property
    def values(self) -> int:
        return tuples.product(self.layout_tv.extents[1])


class MmaOp:
    """D = A Bᵀ + C, for A of (M, K) and B of (N, K), computed by some threads together.

    A subclass is a frozen dataclass that has `m`, `n` and `k`, and defines `operand` and `emit`.
    """

    m: int
    n: int
    k: int
    fields: ClassVar[Mapping[str, Any]] = {}  # the state that `set_value` may set, with its defaults

    def operand(self, which: MmaOperand) -> OperandSpec:
        """D has the layout of C."""
        raise NotImplementedError

    def check(self, target: Target) -> None:
        """Raises TargetError if the target cannot do this."""

    def read(self, atom: MmaAtom, which: MmaOperand, tensor: Tensor) -> Any:
        """What `emit` gets for one call's part of an operand. A `gemm` reads each part once.

        By default that is a vector, a scalar if there is just one value, or the tensor if it is in shared memory.
        """
        spec = self.operand(which)
        if spec.in_shared:
            return tensor
        if tensor.dtype is not spec.dtype:  # narrow elements, packed in integers
            return tensor.load().bitcast(spec.dtype)
        return tensor[0] if spec.values == 1 else tensor.load().reshape(spec.values)

    def emit(self, atom: MmaAtom, a: Any, b: Any, c: Any) -> Any:
        """One call, which gives D in the form in which it gets C."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class MmaAtom(Stateful):
    """A matrix operation, with the values of its `fields`."""

    op: MmaOp
    state: dict[str, Any]

    @property
    def shape_mnk(self) -> Any:
        return wrap((self.op.m, self.op.n, self.op.k))

    @property
    def thr_layout(self) -> Layout:
        return Layout(tuples.product(self.layout_C_tv.extents[0]), 1)

    @property
    def layout_A_tv(self) -> Layout:
        return self.op.operand(MmaOperand.A).layout_tv

    @property
    def layout_B_tv(self) -> Layout:
        return self.op.operand(MmaOperand.B).layout_tv

    @property
    def layout_C_tv(self) -> Layout:
        return self.op.operand(MmaOperand.C).layout_tv

    @property
    def type(self) -> MmaAtomType:
        return MmaAtomType(self.op)

    def __repr__(self) -> str:
        return f"MmaAtom<{self.op}>"


@dataclass(frozen=True)
class MmaAtomType:
    """A matrix atom without its state."""

    mma_op: MmaOp

    @classmethod
    def get(cls, mma_op: MmaOp) -> MmaAtomType:
        return make_mma_atom(mma_op).type


def make_mma_atom(mma_op_type: Any) -> MmaAtom:
    """An operation that the target lacks is refused when the atom is first used."""
    operation = mma_op_type.mma_op if isinstance(mma_op_type, MmaAtomType) else mma_op_type
    if not isinstance(operation, MmaOp):
        raise ArgumentError(f"mma_op_type: {mma_op_type!r} is not an operation such as fx.UniversalFMA(fx.Float32)")
    return MmaAtom(operation, dict(operation.fields))


def as_mma_atom(value: Any) -> MmaAtom:
    """An atom itself, or a tiled MMA's."""
    atom = getattr(value, "mma_atom", value)
    if not isinstance(atom, MmaAtom):
        raise ArgumentError(f"mma_atom: expected the result of fx.make_mma_atom, but found {value!r}")
    return atom
