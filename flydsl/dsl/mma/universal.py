"""The matrix operation that every target has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flydsl.dsl.layout.types import Layout
from flydsl.dsl.math.functions import fma
from flydsl.dsl.mma.atom import MmaAtom, MmaOp, MmaOperand, OperandSpec
from flydsl.dsl.numeric import Boolean, Numeric, as_numeric_type
from flydsl.errors import ArgumentError


@dataclass(frozen=True, init=False, repr=False)
class UniversalFMA(MmaOp):
    """One thread's multiply-add of single elements, with one rounding."""

    ty: type[Numeric]
    m = n = k = 1

    def __init__(self, ty: Any) -> None:
        dtype = as_numeric_type(ty, "ty")
        if dtype.is_storage_only or dtype is Boolean:
            raise ArgumentError(f"ty: there is no arithmetic in {dtype}; convert the operands to a wider type")
        vars(self).update(ty=dtype)

    def __repr__(self) -> str:
        return f"UniversalFMA({self.ty})"

    def operand(self, which: MmaOperand) -> OperandSpec:
        return OperandSpec(self.ty, Layout((1, 1), (0, 0)))

    def emit(self, atom: MmaAtom, a: Any, b: Any, c: Any) -> Any:
        return (fma(a, b, c) if self.ty.is_float else a * b + c).to(self.ty)
