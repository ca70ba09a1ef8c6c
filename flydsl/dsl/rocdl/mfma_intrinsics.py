"""The MFMA instructions as plain functions of registers, under LLVM's names, such as `mfma_f32_16x16x16f16`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.rocdl.matrix import as_carried, call, scale_word
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError, TargetError
from flydsl.isa.amd_lane_maps import bits_of
from flydsl.isa.amd_matrix import INSTRUCTIONS, MatrixInstruction

_CHOICES = {"format_a": 5, "format_b": 5, "select_a": 4, "select_b": 4}  # any other constant must be zero


def _constant(name: str, value: Any) -> int:
    number, choices = arithmetic.as_operand(value), _CHOICES.get(name, 1)
    if not number.is_static() or not 0 <= int(number) < choices:
        raise ArgumentError(f"{name}: expected a static {' or '.join(map(str, range(choices)))}, but found {value!r}")
    return int(number)


def _registers(entry: MatrixInstruction, argument: str, value: Any, name: str, count: int) -> Any:
    """The elements themselves, or integers that hold their bits."""
    data, bits = arithmetic.as_operand(value), bits_of(name) * count
    if bits_of(name) < 8 and isinstance(data, Vector) and data.numel * data.dtype.width == 256:
        data = data[: bits // data.dtype.width]  # narrow formats may come in eight registers, of which some are unused
    is_other_float = data.dtype.is_float and data.dtype.numpy_name != name
    if is_other_float or data.dtype.width * getattr(data, "numel", 1) != bits:
        raise ArgumentError(f"{argument}: {entry.name} on {entry.target} takes {count} of {name}, not {data!r}")
    return as_carried(entry, data, name, count)


def _intrinsic(name: str, entries: dict[str, MatrixInstruction]) -> Callable[..., Vector]:
    def intrinsic(result_type: Any, operands: Sequence[Any]) -> Vector:
        """`operands` are the intrinsic's; constants left off the end are zero. The result has the type of `c`."""
        target = trace.current_kernel(name).target
        if target.isa not in entries:
            raise TargetError(f"{target} has no {name} instruction; it needs {' or '.join(entries)}")
        entry = entries[target.isa]
        names = [parameter for parameter, _ in entry.parameters]
        if not isinstance(operands, list | tuple) or not 3 <= len(operands) <= len(names):
            raise ArgumentError(f"operands: {name} takes the list [{', '.join(names)}], not {operands!r}")
        given = dict.fromkeys(names, 0) | dict(zip(names, operands, strict=False))
        for parameter, kind in entry.parameters[3:]:
            given[parameter] = (
                _constant(parameter, given[parameter]) if kind else scale_word(given[parameter], parameter)
            )
        inputs, outputs = entry.side * entry.depth // target.wave, entry.side**2 // target.wave
        given["a"] = _registers(entry, "a", given["a"], entry.a_types[given.get("format_a", 0)], inputs)
        given["b"] = _registers(entry, "b", given["b"], entry.b_types[given.get("format_b", 0)], inputs)
        given["c"] = _registers(entry, "c", given["c"], entry.c_type, outputs)
        return call(entry, given)

    intrinsic.__name__ = intrinsic.__qualname__ = name
    return intrinsic


def _all_intrinsics() -> dict[str, Callable[..., Vector]]:
    by_name: dict[str, dict[str, MatrixInstruction]] = {}
    for entry in INSTRUCTIONS:
        if entry.unit == "mfma":
            name = entry.spelling.removeprefix("llvm.amdgcn.").replace(".", "_")
            by_name.setdefault(name, {})[entry.target] = entry
    return {name: _intrinsic(name, entries) for name, entries in by_name.items()}


MFMA_INTRINSICS = _all_intrinsics()
