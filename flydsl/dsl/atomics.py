"""Atomic operations, fences, and loads and stores with an ordering or a cache hint."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.elements import stored_bytes
from flydsl.dsl.numeric import Boolean, Numeric, integer_type
from flydsl.dsl.pointer import AddressSpace, Pointer, as_pointer, loaded_type
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir


class AtomicOrdering(enum.IntEnum):
    NotAtomic = 0
    Unordered = 1
    Monotonic = 2
    Acquire = 4
    Release = 5
    AcqRel = 6
    SeqCst = 7


class AtomicOp(enum.Enum):
    Add = "add"
    Max = "max"
    Min = "min"
    And = "and"
    Or = "or"
    Inc = "uinc_wrap"
    Dec = "udec_wrap"


class SyncScope:
    """Which threads an atomic operation or a fence is ordered with."""

    System = ""
    SingleThread = "singlethread"


_ACQUIRING = (AtomicOrdering.Acquire, AtomicOrdering.AcqRel, AtomicOrdering.SeqCst)
_RELEASING = (AtomicOrdering.Release, AtomicOrdering.AcqRel, AtomicOrdering.SeqCst)
_UPDATING = tuple(ordering for ordering in AtomicOrdering if ordering >= AtomicOrdering.Monotonic)
_LOADING = tuple(ordering for ordering in AtomicOrdering if ordering not in _RELEASING[:2])
_STORING = tuple(ordering for ordering in AtomicOrdering if ordering not in _ACQUIRING[:2])

# Scopes have AMD's names. NVIDIA has none as narrow as a wave, and a wider scope is always right.
_NVIDIA_SCOPES = {"": "", "agent": "device", "workgroup": "block", "wavefront": "block", "singlethread": "block"}
# In the order of `llvm.atomicrmw`'s numbering.
_OPERATIONS = "xchg add sub and nand or xor max min umax umin fadd fsub fmax fmin uinc_wrap udec_wrap".split()  # noqa: SIM905
# Without these promises, which hold for ordinary device memory, LLVM turns AMD's atomics into compare-and-swap loops.
_DEVICE_MEMORY = ("rocdl.no_fine_grained_memory", "rocdl.no_remote_memory", "rocdl.ignore_denormal_mode")


def _is_nvidia() -> bool:
    return trace.current_kernel("an atomic operation or a fence").target.vendor == "nvidia"


def _scope(syncscope: Any) -> dict[str, ir.Attribute]:
    name = "" if syncscope is None else syncscope
    plain = name.removesuffix("one-as").removesuffix("-") if isinstance(name, str) else None
    if plain not in _NVIDIA_SCOPES:
        raise ArgumentError(f"syncscope: {syncscope!r} is not a member of fx.SyncScope or fx.rocdl.SyncScope")
    name = _NVIDIA_SCOPES[plain] if _is_nvidia() else name
    return {"syncscope": trace.parse_attribute(f'"{name}"')} if name else {}


def _ordering(ordering: Any, allowed: tuple[AtomicOrdering, ...], argument: str = "ordering") -> ir.Attribute:
    if not isinstance(ordering, AtomicOrdering) or ordering not in allowed:
        names = ", ".join(choice.name for choice in allowed)
        raise ArgumentError(f"{argument}: {getattr(ordering, 'name', ordering)} is not one of AtomicOrdering.{names}")
    return trace.parse_attribute(str(ordering.value))


def _location(ptr: Any) -> Pointer:
    pointer = as_pointer(ptr)
    if pointer.address_space is AddressSpace.Register:
        raise ArgumentError("ptr: an atomic operation needs global or shared memory, not registers")
    return pointer


def _operand(pointer: Pointer, value: Any, argument: str) -> Any:
    dtype = pointer.dtype
    if dtype.is_storage_only or dtype.width not in (8, 16, 32, 64):
        raise ArgumentError(f"ptr: there are no atomic operations on {dtype}")
    if isinstance(value, int) or (isinstance(value, float) and dtype.is_float):
        return dtype(value)
    operand = arithmetic.as_operand(value, argument)
    if operand.dtype is not dtype:
        raise ArgumentError(f"{argument}: it is {operand.dtype}, but ptr points to {dtype}; convert it with .to()")
    return operand


def typed_operation(operation: str, dtype: type[Numeric]) -> str:
    """The name that `llvm.atomicrmw` has for an operation on this type."""
    if operation == "xchg":
        return operation
    if not dtype.is_float:
        return "u" + operation if operation in ("min", "max") and not dtype.signed else operation
    if operation not in ("add", "sub", "min", "max"):
        raise ArgumentError(f"ptr: an atomic {operation} needs integers, not {dtype}")
    return "f" + operation


def update(
    operation: str, ptr: Any, value: Any, syncscope: Any = None, ordering: Any = AtomicOrdering.Monotonic
) -> Any:
    """One read-modify-write, giving the old value. Each element of a vector is atomic by itself."""
    pointer = _location(ptr)
    operand = _operand(pointer, value, "value")
    if operation == "sub" and operand.dtype.is_float:
        operation, operand = "add", -operand  # only the addition is an instruction
    name = typed_operation(operation, operand.dtype)
    count = operand.numel if isinstance(operand, Vector) else 1
    if isinstance(operand, Vector) and not (name == "fadd" and count == 2 and operand.dtype.width == 16):
        return Vector.from_elements(
            update(operation, pointer + lane, operand[lane], syncscope, ordering) for lane in range(count)
        )
    attributes = {
        "bin_op": trace.parse_attribute(str(_OPERATIONS.index(name))),
        "ordering": _ordering(ordering, _UPDATING),
        "alignment": trace.parse_attribute(str(stored_bytes(operand.dtype, count))),
        **_scope(syncscope),
    }
    if not _is_nvidia():
        attributes |= dict.fromkeys(_DEVICE_MEMORY, trace.parse_attribute("unit"))
    # LLVM drops the ordering of NVIDIA's read-modify-writes, so fences say it again.
    if _is_nvidia() and ordering in _RELEASING:
        memory_fence(syncscope=syncscope, ordering=max(ordering, AtomicOrdering.AcqRel))
    new = operand.ir_value()
    old = trace.op("llvm.atomicrmw", new.type, pointer.ir_value(), new, **attributes)
    if _is_nvidia() and ordering in _ACQUIRING:
        memory_fence(syncscope=syncscope, ordering=AtomicOrdering.AcqRel)
    return operand.with_value(old)


def _atomic(operation: str) -> Any:
    def atomic(ptr: Any, value: Any, *, syncscope: Any = None, ordering: Any = AtomicOrdering.Monotonic) -> Any:
        return update(operation, ptr, value, syncscope, ordering)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{operation}"
    atomic.__doc__ = f"Applies {operation} to the element at `ptr` and `value` as one step, and gives the old element."
    return atomic


atomic_add, atomic_sub, atomic_min, atomic_max = map(_atomic, ("add", "sub", "min", "max"))
atomic_and, atomic_or, atomic_xor, atomic_xchg = map(_atomic, ("and", "or", "xor", "xchg"))


def _float_extreme(operation: str, ptr: Any, value: Any, is_positive: Any, syncscope: Any, ordering: Any) -> Any:
    pointer = _location(ptr)
    if not pointer.dtype.is_float:
        raise ArgumentError(f"ptr: it points to {pointer.dtype}; use atomic_{operation} for integers")
    if not isinstance(is_positive, bool):
        return update(operation, pointer, value, syncscope, ordering)
    # Against a value of known sign, floats order as signed integers (positive) or as unsigned ones reversed.
    bits = integer_type(pointer.dtype.width, signed=is_positive)
    operation = operation if is_positive else {"min": "max", "max": "min"}[operation]
    operand = _operand(pointer, value, "value").bitcast(bits)
    return update(operation, pointer.recast(bits), operand, syncscope, ordering).bitcast(pointer.dtype)


def atomic_fmin(
    ptr: Any, value: Any, *, is_positive: Any = None, syncscope: Any = None, ordering: Any = AtomicOrdering.Monotonic
) -> Any:
    """Ignores NaN. A Python bool for `is_positive` promises the sign of `value`, and no NaN: one instruction then."""
    return _float_extreme("min", ptr, value, is_positive, syncscope, ordering)


def atomic_fmax(
    ptr: Any, value: Any, *, is_positive: Any = None, syncscope: Any = None, ordering: Any = AtomicOrdering.Monotonic
) -> Any:
    """Ignores NaN. A Python bool for `is_positive` promises the sign of `value`, and no NaN: one instruction then."""
    return _float_extreme("max", ptr, value, is_positive, syncscope, ordering)


def atomic_cas(
    ptr: Any,
    cmp: Any,
    val: Any,
    *,
    syncscope: Any = None,
    success_ordering: Any = AtomicOrdering.Monotonic,
    failure_ordering: Any = AtomicOrdering.Monotonic,
    weak: bool = False,
) -> tuple[Any, Any]:
    """Stores `val` if the element has the bits of `cmp`. Gives the old element, and whether it had."""
    pointer = _location(ptr)
    operands = [_operand(pointer, cmp, "cmp"), _operand(pointer, val, "val")]
    if any(isinstance(operand, Vector) for operand in operands):
        raise ArgumentError("cmp, val: a compare-and-swap takes scalars, not vectors")
    bits = integer_type(pointer.dtype.width)
    attributes = {
        "success_ordering": _ordering(success_ordering, _UPDATING, "success_ordering"),
        "failure_ordering": _ordering(failure_ordering, _LOADING[2:], "failure_ordering"),
        **_scope(syncscope),
        **_flags(weak=weak),
    }
    values = [operand.bitcast(bits).ir_value() for operand in operands]
    pair_type = trace.parse_type(f"!llvm.struct<({bits.ir_name}, i1)>")
    pair = trace.op("llvm.cmpxchg", pair_type, pointer.ir_value(), *values, **attributes)

    def field(position: int, dtype: type[Numeric]) -> Numeric:
        where = trace.parse_attribute(f"array<i64: {position}>")
        return dtype.wrap(trace.op("llvm.extractvalue", dtype.ir_type, pair, position=where))

    return field(0, bits).bitcast(pointer.dtype), field(1, Boolean)


def memory_fence(*, syncscope: Any = None, ordering: Any = AtomicOrdering.SeqCst) -> None:
    trace.create("llvm.fence", attributes={"ordering": _ordering(ordering, _UPDATING[1:]), **_scope(syncscope)})


def _flags(**flags: bool) -> dict[str, ir.Attribute]:
    return {name: trace.parse_attribute("unit") for name, is_set in flags.items() if is_set}


def _access(
    pointer: Pointer,
    dtype: type[Numeric],
    count: int | None,
    order: Any,
    allowed: tuple[AtomicOrdering, ...],
    syncscope: Any,
) -> tuple[int, dict[str, ir.Attribute]]:
    """The alignment and the attributes of a load or a store."""
    ordering, scope = _ordering(order, allowed, "memory_order"), _scope(syncscope)
    if order is AtomicOrdering.NotAtomic:
        return pointer.alignment, {}
    if count is not None or stored_bytes(dtype) > 8:
        raise ArgumentError(f"memory_order: only a scalar of up to 64 bits can be accessed as {order.name}")
    _location(pointer)
    if order is AtomicOrdering.Unordered:
        ordering = _ordering(AtomicOrdering.Monotonic, allowed)  # NVIDIA has nothing weaker
    return stored_bytes(dtype), {"ordering": ordering, **scope}


def generic_load(
    ptr: Any,
    *,
    dtype: Any = None,
    count: int | None = None,
    memory_order: Any = AtomicOrdering.NotAtomic,
    syncscope: Any = None,
    nontemporal: bool = False,
    volatile: bool = False,
) -> Any:
    """A scalar, or a vector if `count` is above 1 or `dtype` is a vector type."""
    pointer = as_pointer(ptr)
    element, lanes = loaded_type(pointer.dtype if dtype is None else dtype)
    if count is not None and (not isinstance(count, int) or count < 1 or lanes not in (None, count)):
        raise ArgumentError(f"count: {count!r} is not a positive, static integer that agrees with dtype")
    lanes = count if count is not None and count > 1 else lanes
    alignment, attributes = _access(pointer, element, lanes, memory_order, _LOADING, syncscope)
    return pointer.fetch(element, lanes, alignment, **attributes, **_flags(nontemporal=nontemporal, volatile_=volatile))


def generic_store(
    ptr: Any,
    value: Any,
    *,
    memory_order: Any = AtomicOrdering.NotAtomic,
    syncscope: Any = None,
    nontemporal: bool = False,
    volatile: bool = False,
) -> None:
    pointer = as_pointer(ptr)
    data = pointer.converted(value)
    alignment, attributes = _access(
        pointer, data.dtype, getattr(data, "numel", None), memory_order, _STORING, syncscope
    )
    pointer.put(data, alignment, **attributes, **_flags(nontemporal=nontemporal, volatile_=volatile))
