"""Older functional spellings of the vector operations, with the parameters of MLIR's own builders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flydsl.dsl import trace
from flydsl.dsl.elements import stored_bytes
from flydsl.dsl.pointer import AddressSpace, Pointer
from flydsl.dsl.typing import VectorAlias
from flydsl.dsl.vector import Vector, checked_index
from flydsl.errors import ArgumentError

_KINDS = {"maximumf": "max", "minimumf": "min", "maxsi": "max", "minsi": "min", "maxui": "max", "minui": "min"}


def _alias(vector_type: Any) -> VectorAlias:
    if isinstance(vector_type, VectorAlias):
        return vector_type
    if not hasattr(vector_type, "element_type"):
        raise ArgumentError(f"result_type: expected a vector type such as fx.T.f32x4, got {vector_type!r}")
    return VectorAlias(vector_type.element_type, vector_type.shape[0])


def _position(static_position: Any, dynamic_position: Any) -> Any:
    given = dynamic_position if isinstance(dynamic_position, list | tuple) and dynamic_position else static_position
    positions = given if isinstance(given, list | tuple) else [given]
    if len(positions) != 1 or positions[0] is None:
        raise ArgumentError(f"static_position: expected one lane, got {given!r}")
    return positions[0]


def broadcast(result_type: Any, source: Any) -> Vector:
    return _alias(result_type)(source)


def from_elements(result_type: Any, elements: Sequence[Any]) -> Vector:
    return _alias(result_type)(list(elements))


def bitcast(result_type: Any, source: Any) -> Vector:
    alias = _alias(result_type)
    return alias(Vector(source).bitcast(alias.dtype))


def extract(source: Any, static_position: Any = None, dynamic_position: Any = None) -> Any:
    return Vector(source)[_position(static_position, dynamic_position)]


def insert(value: Any, dest: Any, static_position: Any = None, dynamic_position: Any = None) -> Vector:
    """`dest` with one lane replaced."""
    dest = Vector(dest)
    chosen, value = checked_index(_position(static_position, dynamic_position), dest.numel), dest.dtype(value)
    lanes = Vector.from_elements(range(dest.numel)) == chosen
    return dest.with_value(lanes.ir_value(), lanes.dtype).select(value, dest)


def _memory(memref: Any, dtype: Any) -> Any:
    """A bare LLVM pointer, which is what `as_ir_value` leaves of a tensor, is taken to point at `dtype`."""
    if not trace.is_ir_value(memref):
        return memref
    space = AddressSpace.Shared if str(memref.type).endswith("<3>") else AddressSpace.Global
    return Pointer(memref, dtype, space, stored_bytes(dtype))


def load(result_type: Any, memref: Any, indices: Any) -> Vector:
    alias = _alias(result_type)
    return Vector.load(alias, _memory(memref, alias.dtype), indices)


def store(value: Any, memref: Any, indices: Any, *, alignment: int | None = None) -> None:
    vector = Vector(value)
    vector.store(_memory(memref, vector.dtype), indices, alignment=alignment)


def shuffle(first: Any, second: Any, mask: Sequence[int]) -> Vector:
    return Vector(first).shuffle(second, mask)


def reduction(result_type: Any, kind: Any, source: Any, *, acc: Any = None, fastmath: Any = None) -> Any:
    name = str(getattr(kind, "name", kind)).lower()
    return Vector(source).reduce(_KINDS.get(name, name), acc, fastmath=fastmath).to(result_type)
