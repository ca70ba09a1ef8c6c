"""Hooks by which your own types become values in a trace, arguments of a jit function, or contents of memory."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, Self, runtime_checkable

from flydsl.abi import ArgumentSpec, ConstantSpec, Dynamic, GroupSpec, ScalarSpec, TensorSpec
from flydsl.dsl import trace, values
from flydsl.dsl.numeric import as_numeric_type
from flydsl.dsl.storage import dsl_align_of, dsl_size_of, peek_from_ptr, poke_into_ptr
from flydsl.dsl.values import construct_from_ir_values, extract_to_ir_values
from flydsl.runtime.launch.arguments import Arguments, bind_by_value
from flydsl.runtime.launch.host_arithmetic import bitcast

__all__ = [
    "DslType",
    "JitArgument",
    "Storable",
    "c_abi_spec",
    "cache_signature",
    "construct_from_ir_values",
    "dsl_align_of",
    "dsl_size_of",
    "extract_to_ir_values",
    "get_ir_types",
    "peek_from_ptr",
    "poke_into_ptr",
]

_C_TYPES = {"i1": ctypes.c_bool, "f32": ctypes.c_float, "f64": ctypes.c_double}


@runtime_checkable
class DslType(Protocol):
    """A value that can be passed to a kernel, and carried through run-time branches and loops."""

    def __extract_to_ir_values__(self) -> Sequence[Any]: ...

    @classmethod
    def __construct_from_ir_values__(cls, values: Sequence[Any]) -> Self: ...


@runtime_checkable
class JitArgument(Protocol):
    """A host value that can be passed to a jit function, which sees it rebuilt around the traced `children`.

    Each child is itself an argument. Each value of `static` is compiled separately.
    """

    def __fly_flatten__(self) -> tuple[Sequence[Any], Any]: ...

    @classmethod
    def __fly_unflatten__(cls, static: Any, children: list[Any]) -> Self: ...


@runtime_checkable
class Storable(Protocol):
    """A type that can be a field of a struct, or be allocated in shared memory."""

    @classmethod
    def __dsl_size_of__(cls) -> int: ...

    @classmethod
    def __dsl_align_of__(cls) -> int: ...

    @classmethod
    def __peek_from_ptr__(cls, ptr: Any) -> Any: ...

    @classmethod
    def __poke_into_ptr__(cls, ptr: Any, value: Any) -> None: ...


def _bound(argument: Any) -> Arguments:
    arguments = Arguments()
    bind_by_value(arguments, "argument", argument)
    return arguments


def _type_names(spec: ArgumentSpec) -> list[str]:
    if isinstance(spec, GroupSpec):
        return [name for part in spec.parts for name in _type_names(part)]
    if isinstance(spec, TensorSpec):
        return ["i64", *(f"i{entry.bits}" for entry in (*spec.shape, *spec.strides) if isinstance(entry, Dynamic))]
    if isinstance(spec, ScalarSpec):
        return [as_numeric_type(spec.dtype).ir_name]
    return [] if isinstance(spec, ConstantSpec) else ["i64"]


def get_ir_types(value: Any) -> list[Any]:
    """The MLIR types that a traced value is made of or, outside a trace, that an argument is passed as."""
    if trace.active() is not None:
        return [item.type for item in values.extract_to_ir_values(value)]
    return [trace.parse_type(name) for name in _type_names(_bound(value).specs[0])]


def cache_signature(argument: Any) -> Hashable:
    """Equal for arguments that share one compilation."""
    return _bound(argument).key[0]


def c_abi_spec(argument: Any) -> list[Any]:
    """The `ctypes` values that an argument is passed as. An address is an integer, and a narrow float its bits."""
    bound, result = _bound(argument), []
    for name, value in zip(_type_names(bound.specs[0]), bound.values, strict=True):
        if name in ("f16", "bf16"):
            name, value = "i16", bitcast(value, name, "i16")
        result.append((_C_TYPES.get(name) or getattr(ctypes, f"c_int{name[1:]}"))(value))
    return result
