"""The names of MLIR's modules that mean something else here, where there is no `index` type and no memref."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from flydsl.compat import vector
from flydsl.compat.raw import assembly, fly
from flydsl.compat.raw.builders import adapted, as_type, as_value, giving_raw
from flydsl.compat.raw.values import raw
from flydsl.dsl import gpu, trace
from flydsl.dsl.numeric import Index
from flydsl.dsl.tensor import memref_load, memref_store
from flydsl.expr import math as fly_math


class IndexType(ir.IndexType):
    @staticmethod
    def get(context: Any = None) -> ir.Type:
        return Index.ir_type


class MemRefType(ir.MemRefType):
    def __init__(self, cast_from_type: Any) -> None:
        if not isinstance(cast_from_type, ir.Type):  # the type of a tensor; MLIR's casts fail with ValueError
            raise ValueError(f"Cannot cast type to MemRefType (from {cast_from_type!r})")
        super().__init__(cast_from_type)


def in_context(function: Any) -> Any:
    """Lets a type be made outside a trace, as an annotation is."""
    if not inspect.isfunction(function):
        return function

    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        with trace.context(), trace.location():
            return function(*args, **kwargs)

    return make


def _index_cast(out: Any, in_: Any) -> Any:
    return raw(as_value(in_).index_cast(as_type(out)))


def _index_castui(out: Any, in_: Any) -> Any:
    return raw(as_value(in_).extui(as_type(out)))


def _extractvalue(res: Any, container: Any, position: Any) -> Any:
    """An instruction with several results gives them as a tuple, in place of a struct."""
    if isinstance(container, tuple):
        return container[position[0]]
    return adapted(llvm.extractvalue)(res, container, position)


def _inline_asm(res: Any, operands_: Any, asm_string: str, constraints: str, **options: Any) -> Any:
    if trace.current_kernel("inline assembly").target.vendor != "amd":
        return adapted(llvm.inline_asm)(res, operands_, asm_string, constraints, **options)
    return assembly.translate(as_type(res), as_value(list(operands_)), asm_string, constraints)


def _coordinate(indices: Any) -> Any:
    return indices[0] if len(indices) == 1 else tuple(indices)


def _builders(**functions: Any) -> dict[str, Any]:
    """Each under its own name, and under any others that follow it after a double underscore."""
    return {name: giving_raw(function) for names, function in functions.items() for name in names.split("__")}


REPLACED: dict[str, dict[str, Any]] = {
    "ir": {"IndexType": IndexType, "MemRefType": MemRefType},
    "extras.types": {"index": IndexType.get, "dynamic": lambda: ir.ShapedType.get_dynamic_size()},
    "dialects.arith": _builders(index_cast__IndexCastOp=_index_cast, index_castui__IndexCastUIOp=_index_castui),
    "dialects.llvm": _builders(extractvalue__ExtractValueOp=_extractvalue, inline_asm__InlineAsmOp=_inline_asm),
    "dialects.math": _builders(**{name: getattr(fly_math, name) for name in fly_math.__all__}),
    "dialects.gpu": _builders(
        barrier__BarrierOp=gpu.barrier,
        thread_id=gpu.thread_id,
        block_id=gpu.block_id,
        block_dim=functools.partial(gpu.along, gpu.block_dim),
        grid_dim=functools.partial(gpu.along, gpu.grid_dim),
    ),
    "dialects.memref": _builders(
        load__LoadOp=lambda memref, indices: memref_load(memref, _coordinate(indices)),
        store__StoreOp=lambda value, memref, indices: memref_store(value, memref, _coordinate(indices)),
        extract_aligned_pointer_as_index=lambda source: fly.extract_aligned_pointer_as_index(Index.ir_type, source),
    ),
    "dialects.vector": _builders(
        extract=vector.extract,
        insert=vector.insert,
        load__LoadOp=vector.load,
        store__StoreOp=vector.store,
        reduction__ReductionOp=vector.reduction,
    ),
}
