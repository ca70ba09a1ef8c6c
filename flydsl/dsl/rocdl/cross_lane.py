"""Reading other lanes of a wave. `res` is the type of the result, as in MLIR's `rocdl` dialect."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.numeric import Boolean, Int32, as_numeric, integer_type
from flydsl.dsl.pointer import loaded_type
from flydsl.errors import ArgumentError

if TYPE_CHECKING:
    from mlir import ir


def _read(name: str, res: Any, src: Any, *lane: ir.Value) -> Any:
    trace.current_kernel(name)
    dtype, _ = loaded_type(res)
    value = arithmetic.as_operand(src, "src")
    value = value if value.dtype.ir_name == dtype.ir_name and trace.is_ir_type(res) else value.to(dtype)
    if value.dtype.width > 64:
        raise ArgumentError(f"src: {value.dtype} is wider than 64 bits")

    def read(scalar: Any) -> Any:
        bits = integer_type(scalar.dtype.width)
        word = scalar.bitcast(bits).to(integer_type(max(bits.width, 32)))
        return word.with_value(*trace.instruction(name, word.ir_value(), *lane)).to(bits).bitcast(scalar.dtype)

    return arithmetic.map_lanes(read, value)


def readfirstlane(res: Any, src: Any) -> Any:
    """`src` as the wave's first active lane has it. The compiler then knows it to be uniform."""
    return _read("readfirstlane", res, src)


def readlane(res: Any, src: Any, lane: Any) -> Any:
    """`src` as the lane numbered `lane` has it. `lane` is the same in the whole wave."""
    return _read("readlane", res, src, Int32(lane).ir_value())


def ballot(res: Any, pred: Any) -> Any:
    """An integer whose bit i says whether lane i is active and has a non-zero `pred`."""
    wave, (dtype, count) = trace.current_kernel("ballot").target.wave, loaded_type(res)
    if dtype.is_float or count is not None or dtype.width not in (wave, 64):
        raise ArgumentError(f"res: {res!r} is not an integer type with a bit for each of {wave} lanes")
    vote = arithmetic.truth(as_numeric(pred, "pred")).ir_value()
    return dtype.wrap(*trace.instruction("ballot", vote, results=[dtype.ir_type]))


def _swap(name: str, old: Any, src: Any, *flags: bool) -> tuple[Any, Any]:
    trace.current_kernel(name)
    first, second = as_numeric(old, "old"), as_numeric(src, "src")
    if first.width != 32 or second.width != 32:
        raise ArgumentError(f"old, src: {name} takes two 32-bit scalars, not {first.dtype} and {second.dtype}")
    operands = (first.bitcast(Int32), second.bitcast(Int32), *(Boolean(bool(flag)) for flag in flags))
    low, high = map(Int32.wrap, trace.instruction(name, *(operand.ir_value() for operand in operands)))
    return low.bitcast(first.dtype), high.bitcast(second.dtype)


def permlane16_swap(res: Any, old: Any, src: Any, fi: bool = False, bound_control: bool = False) -> tuple[Any, Any]:
    """`old` and `src` after the odd rows of 16 lanes in `old` trade places with the even rows in `src`.

    Each result has its operand's type, so `res` may be None. Every lane of the wave must take part.
    """
    return _swap("permlane16_swap", old, src, fi, bound_control)


def permlane32_swap(res: Any, old: Any, src: Any, fi: bool = False, bound_control: bool = False) -> tuple[Any, Any]:
    """As `permlane16_swap`, with lanes 32 to 63 of `old` and lanes 0 to 31 of `src`."""
    return _swap("permlane32_swap", old, src, fi, bound_control)
