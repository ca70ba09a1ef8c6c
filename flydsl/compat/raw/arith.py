"""The helpers that ROCm/FlyDSL's `fx.arith` has beside MLIR's dialect. They give MLIR values."""

from __future__ import annotations

from typing import Any

from flydsl.compat.arith import ArithValue
from flydsl.compat.raw.builders import as_type, as_value
from flydsl.compat.raw.values import raw, select
from flydsl.dsl import arithmetic
from flydsl.dsl.fastmath import resolve_flags
from flydsl.dsl.numeric import Index
from flydsl.dsl.pointer import loaded_type
from flydsl.dsl.vector import Vector

__all__ = ["ArithValue", "_to_raw", "constant", "current_fastmath", "index", "select", "trunc_f", "unwrap"]


def constant(value: Any, type: Any = None, *, index: bool = False) -> Any:
    """Without a type, an int is an i32 and a float an f32."""
    if type is None and not index:
        return raw(arithmetic.as_operand(value))
    dtype, count = loaded_type(Index if index else type)
    return raw(dtype(value) if count is None else Vector.filled(count, value, dtype))


def index(value: Any) -> Any:
    return constant(value, index=True)


def unwrap(val: Any, *, type: Any = None, index: bool = False) -> Any:
    """The MLIR value of anything that has one. A Python number becomes a constant."""
    return constant(val, type, index=index) if isinstance(val, int | float) else as_value(val)


_to_raw = unwrap


def trunc_f(target_type: Any, value: Any) -> Any:
    return as_value(value).truncf(as_type(target_type))


def current_fastmath() -> Any:
    return resolve_flags() or None
