"""Checks that NVIDIA's instructions share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flydsl.dsl import trace
from flydsl.dsl.numeric import Int32, Numeric, as_numeric
from flydsl.dsl.pointer import AddressSpace, Pointer, as_pointer
from flydsl.errors import ArgumentError, TargetError
from flydsl.targets import TARGETS, Target

if TYPE_CHECKING:
    from mlir import ir


def require(what: object, instruction: str, target: Target | None = None) -> None:
    """Refuses `what` by name where its instruction is missing. Without a target, it must be in a kernel."""
    target = target or trace.current_kernel(f"fx.nvvm.{what}").target
    if not trace.isa.has(instruction, target):
        others = " or ".join(name for name, other in TARGETS.items() if trace.isa.has(instruction, other))
        raise TargetError(f"{target} has no fx.nvvm.{what}; it needs {others}")


def execute(what: object, instruction: str, *operands: ir.Value, **immediates: Any) -> list[ir.Value]:
    require(what, instruction)
    return trace.instruction(instruction, *operands, **immediates)


def pointer_in(space: AddressSpace, value: Any, argument: str) -> Pointer:
    pointer = as_pointer(value, argument)
    if pointer.address_space is not space or type(pointer) is not Pointer:
        raise ArgumentError(f"{argument}: expected a pointer to {space.name.lower()} memory, but found {pointer}")
    return pointer


def mbarrier_pointer(value: Any) -> Pointer:
    pointer = pointer_in(AddressSpace.Shared, value, "mbarrier")
    if pointer.alignment < 8:
        raise ArgumentError(f"mbarrier: {pointer} is not known to be aligned to 8 bytes; point at Int64 elements")
    return pointer


def integer(value: Any, argument: str, low: int, high: int, multiple: int = 1) -> Numeric:
    """An Int32, which is checked if it is static."""
    number = as_numeric(value, argument)
    if number.is_float or (number.is_static() and int(number) not in range(low, high + 1, multiple)):
        kind = "an integer" if multiple == 1 else f"a multiple of {multiple}"
        raise ArgumentError(f"{argument}: expected {kind} from {low} to {high}, but found {value!r}")
    return number.to(Int32)


def static_integer(value: Any, argument: str, low: int, high: int, multiple: int = 1) -> int:
    number = integer(value, argument, low, high, multiple)
    if not number.is_static():
        raise ArgumentError(f"{argument}: it must be known while tracing, but it is {value!r}")
    return int(number)
