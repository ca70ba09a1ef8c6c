"""Names for types: vector aliases, MLIR types, and the annotations of jit and kernel parameters."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.numeric import SCALAR_TYPES, Index, Numeric, as_numeric_type
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir


class VectorAlias:
    """A vector type such as `Float32x4`. Call it with a scalar to repeat, a list of lanes, or a vector."""

    def __init__(self, alias_dtype: Any, lanes: int) -> None:
        if not isinstance(lanes, int) or lanes < 1:
            raise ArgumentError(f"lanes: expected a positive integer, got {lanes!r}")
        self.dtype: type[Numeric] = as_numeric_type(alias_dtype, "alias_dtype")
        self.lanes = lanes
        self.width = self.dtype.width * lanes
        self.__name__ = f"{self.dtype}x{lanes}"

    @property
    def ir_type(self) -> ir.Type:
        return Vector.make_type(self.lanes, self.dtype)

    def __call__(self, value: Any) -> Vector:
        if isinstance(value, list | tuple):
            value = Vector.from_elements(value, self.dtype)
        elif trace.is_ir_value(value) and value.type == self.ir_type:
            return Vector.wrap(value, self.lanes, self.dtype)
        value = arithmetic.cast(value, self.dtype)
        if not isinstance(value, Vector):
            return Vector.filled(self.lanes, value, self.dtype)
        if value.numel != self.lanes:
            raise ArgumentError(f"value: {self} has {self.lanes} lanes, not {value.numel}")
        return value

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Vector) and value.dtype is self.dtype and value.numel == self.lanes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorAlias) and (self.dtype, self.lanes) == (other.dtype, other.lanes)

    def __hash__(self) -> int:
        return hash((self.dtype, self.lanes))

    def __repr__(self) -> str:
        return self.__name__


VECTOR_ALIASES = {
    f"{dtype}x{lanes}": VectorAlias(dtype, lanes)
    for dtype in SCALAR_TYPES
    for lanes in (1, 2, 4, 8, 16, 32, 64)
    if dtype is not Index and dtype.width * lanes <= 1024
}


class _IrTypes:
    """`T.f32`, `T.i8x16`, `T.vec(4, T.f32)`. A scalar or vector name may also be called, as in `T.f32()`."""

    def __getattr__(self, name: str) -> ir.Type:
        match = re.fullmatch(r"(index|bf16|f16|f32|f64|i1|i4|i8|i16|i32|i64|i128)(?:x([1-9]\d*))?", name)
        if match is None:
            raise AttributeError(f"fx.T has no type {name!r}")
        element = match[1].replace("index", Index.ir_name)
        return _callable_type(f"vector<{match[2]}x{element}>" if match[2] else element)

    def vec(self, n: int, elem: Any) -> ir.Type:
        return Vector.make_type(n, elem)


def _callable_type(text: str) -> ir.Type:
    plain = trace.parse_type(text)
    return type(type(plain).__name__, (type(plain),), {"__call__": lambda self: plain})(plain)


T = _IrTypes()


class Constexpr:
    """Annotates a parameter whose Python value the trace sees. Each value is compiled separately.

    `Constexpr[int]` is a subclass whose `value_type` is `int`.
    """

    value_type: Any = None

    def __class_getitem__(cls, value_type: Any) -> type[Constexpr]:
        name = getattr(value_type, "__name__", value_type)
        return type(f"Constexpr[{name}]", (Constexpr,), {"value_type": value_type})


def is_constexpr(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Constexpr)


@dataclass(frozen=True, eq=False)
class Stream:
    """A stream to launch on: None for the caller's current one, a raw handle, or an object with `.cuda_stream`.

    Inside a trace, `value` is the run-time handle.
    """

    value: Any = None
