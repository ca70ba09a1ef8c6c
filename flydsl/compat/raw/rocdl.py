"""MLIR's `rocdl` dialect. An operation that the instruction table has is emitted through it, so it can be simulated."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from mlir import ir

from flydsl.compat import matrix
from flydsl.compat.raw import builders
from flydsl.compat.raw.builders import as_type, as_value, giving_raw
from flydsl.compat.raw.values import raw
from flydsl.dsl import arithmetic, gpu, trace
from flydsl.dsl.numeric import BFloat16, Int32
from flydsl.dsl.rocdl import cross_lane, hints
from flydsl.dsl.vector import Vector
from flydsl.errors import TargetError
from flydsl.isa import table
from flydsl.isa.buffer import has_buffer_atomic


def entry_name(operation: str) -> str | None:
    """An operation is named after its intrinsic. The entry may be another target's, which `emit` then refuses."""
    spelling = "llvm.amdgcn." + operation.removeprefix("rocdl.").replace("_", ".")
    targets = (trace.current().target.isa, *sorted(table.AMD))
    found = (table.recognize("intrinsic", spelling, target) for target in targets)
    return next((each[0].name for each in found if each), None)


def through_the_table(builder: Any) -> Any:
    is_builder = inspect.isfunction(builder) or (isinstance(builder, type) and issubclass(builder, ir.OpView))
    if not is_builder or (kind := builders.operation_class(builder)) is None:
        return builder
    build = builders.adapted(builder)

    @functools.wraps(builder, updated=())
    def emit(*args: Any, **kwargs: Any) -> Any:
        trace.current_kernel(kind.OPERATION_NAME)
        made, name = build(*args, **kwargs), entry_name(kind.OPERATION_NAME)
        if name is None:
            return made
        # The builder has checked the arguments and typed the attributes, which the intrinsic takes as constants.
        operation = (made.owner if isinstance(made, ir.Value) else made).operation.opview
        types, operands = [result.type for result in operation.results], []
        for parameter in builders.parameters(kind)[len(types) :]:
            member = getattr(operation, parameter, None)
            if isinstance(member, ir.IntegerAttr | ir.BoolAttr):
                operands.append(trace.constant(int(member.value), str(ir.Attribute(member).type)))
            elif isinstance(member, ir.Value):
                operands.append(member)
        operation.erase()
        result = _emit(name, operands, types)
        return result.owner if isinstance(builder, type) and types else result

    return emit


def _emit(name: str, operands: list[Any], types: list[Any]) -> Any:
    """The result; or with none, the operation, on which a kernel may set attributes."""
    results = trace.instruction(name, *operands, results=types)
    return results[0] if results else ir.InsertionPoint.current.block.operations[-1]


def _i32(value: Any) -> ir.Value:
    """Cache bits come as an operand, as an attribute or not at all."""
    return Int32(value.value if isinstance(value, ir.Attribute) else 0 if value is None else value).ir_value()


def _without_aliasing(function: Any) -> Any:
    """What may alias only steers LLVM's scheduler, so it can be left out. Any other unknown keyword is an error."""

    @functools.wraps(function)
    def build(*args: Any, alias_scopes: Any = None, noalias_scopes: Any = None, tbaa: Any = None, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return build


@_without_aliasing
def _buffer_load(res: Any, rsrc: Any, offset: Any, soffset: Any, aux: Any = None) -> Any:
    return _emit("buffer_load", [as_value(rsrc), *map(_i32, (offset, soffset, aux))], [as_type(res)])


@_without_aliasing
def _buffer_store(vdata: Any, rsrc: Any, offset: Any, soffset: Any, aux: Any = None) -> Any:
    return _emit("buffer_store", [*as_value([vdata, rsrc]), *map(_i32, (offset, soffset, aux))], [])


def _buffer_atomic(operation: str) -> Any:
    @_without_aliasing
    def update(vdata: Any, rsrc: Any, offset: Any, soffset: Any, aux: Any = None) -> Any:
        value, target = as_value(vdata), trace.current_kernel("a buffer atomic").target
        if not has_buffer_atomic(target, operation, str(value.type)):
            raise TargetError(f"{target} has no buffer atomic {operation} of {value.type}")
        operands = [value, as_value(rsrc), *map(_i32, (offset, soffset, aux))]
        return _emit(f"buffer_atomic.{operation}", operands, [value.type])

    return update


@_without_aliasing
def _buffer_load_lds(
    rsrc: Any, lds_ptr: Any, size: Any, voffset: Any, soffset: Any, offset: Any, aux: Any = None
) -> Any:
    return _emit("buffer_load_lds", [*as_value([rsrc, lds_ptr]), *map(_i32, (size, voffset, soffset, offset, aux))], [])


@_without_aliasing
def _buffer_load_to_lds(
    rsrc: Any, lds_ptr: Any, voffset: Any, size_bytes: int = 4, soffset: Any = 0, offset: int = 0
) -> Any:
    return _buffer_load_lds(rsrc, lds_ptr, size_bytes, voffset, soffset, offset)


def _perm(src_hi: Any, src_lo: Any, sel: Any) -> Any:
    return trace.instruction("perm", *map(_i32, (src_hi, src_lo, sel)))[0]


def _nibble_sixteenths(src_i32: Any, byte_sel: int | None = None) -> Any:
    """The low four bits of a byte as a signed integer, over 16."""
    return trace.instruction("cvt_off_f32_i4", (Int32(src_i32) >> 8 * (byte_sel or 0)).ir_value())[0]


def _swap(function: Any) -> Any:
    return lambda *args, **kwargs: tuple(map(raw, function(*args, **kwargs)))


def _wave_id() -> Any:
    return trace.instruction("wave_id")[0]


def pack_bf16(src_a_f32: Any, src_b_f32: Any) -> Any:
    pair = Vector.from_elements([arithmetic.as_operand(src_a_f32), arithmetic.as_operand(src_b_f32)])
    return pair.to(BFloat16).bitcast(Int32)[0]


def _mfma(function: Any) -> Any:
    """The dialect takes the operands one by one, and `fx.rocdl` as a list."""
    return lambda res, *operands: function(res, operands[0] if len(operands) == 1 else list(operands))


_FUNCTIONS = {
    "raw_ptr_buffer_load RawPtrBufferLoadOp": _buffer_load,
    "raw_ptr_buffer_store RawPtrBufferStoreOp": _buffer_store,
    "raw_ptr_buffer_load_lds RawPtrBufferLoadLdsOp": _buffer_load_lds,
    "raw_ptr_buffer_atomic_fadd RawPtrBufferAtomicFaddOp": _buffer_atomic("fadd"),
    "raw_ptr_buffer_atomic_smax RawPtrBufferAtomicSmaxOp": _buffer_atomic("max"),
    "raw_ptr_buffer_atomic_umin RawPtrBufferAtomicUminOp": _buffer_atomic("umin"),
    "buffer_load_to_lds": _buffer_load_to_lds,
    "perm_b32": _perm,
    "cvt_off_f32_i4": _nibble_sixteenths,
    "cvt_pk_bf16_f32": pack_bf16,
    "wave_id": _wave_id,
    "permlane16_swap": _swap(cross_lane.permlane16_swap),
    "permlane32_swap": _swap(cross_lane.permlane32_swap),
    "ballot": cross_lane.ballot,
    "readlane": cross_lane.readlane,
    "readfirstlane": cross_lane.readfirstlane,
    "s_waitcnt": hints.s_waitcnt,
    "barrier BarrierOp": gpu.barrier,
    **{name: _mfma(function) for name, function in matrix.MFMA_INTRINSICS.items()},
    **matrix.WMMA_INTRINSICS,
}
REPLACED: dict[str, Any] = {
    name: giving_raw(function) for names, function in _FUNCTIONS.items() for name in names.split()
}
REPLACED |= {"mask_mfma": 0x8, "mask_vmem_rd": 0x20, "mask_dsrd": 0x100, "mask_dswr": 0x200}
