"""The matrix instructions as plain functions of registers, under LLVM's names, such as `mfma_f32_16x16x16f16`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.numeric import Int32, Int64
from flydsl.dsl.rocdl.matrix import as_carried, call, scale_word
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError, TargetError
from flydsl.isa.amd_lane_maps import bits_of
from flydsl.isa.amd_matrix import INSTRUCTIONS, MatrixInstruction

# How many values each constant may have. Any other must be zero.
_CHOICES = {"format_a": 5, "format_b": 5, "select_a": 4, "select_b": 4, "modify_c": 4}
_CHOICES |= dict.fromkeys(("clamp", "reuse_a", "reuse_b"), 2)
_WMMA_OPTIONS = {"modc": "modify_c", "clamp": "clamp", "opsel": "high_half"} | {
    keyword.format(side): f"{parameter}_{side}"
    for side in "ab"
    for keyword, parameter in (
        ("fmt{}", "format"),
        ("sign{}", "format"),
        ("reuse{}", "reuse"),
        ("scale{}type", "select"),
        ("fmtscale{}", "scale_format"),
    )
}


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


def multiply(entry: MatrixInstruction, given: Mapping[str, Any]) -> Vector:
    """One instruction, from its parameters by name. Those left out are zero, and the result has the type of `c`."""
    word, operands = Int64 if "scale16" in entry.name else Int32, {}
    for parameter, kind in entry.parameters:
        if parameter not in ("a", "b", "c"):
            value = given.get(parameter, 0)
            operands[parameter] = _constant(parameter, value) if kind else scale_word(value, parameter, word)
    wave = trace.current().target.wave
    inputs = entry.depth if entry.target == "gfx1100" else entry.side * entry.depth // wave
    outputs = entry.stacks * entry.side**2 // wave * (32 // bits_of(entry.c_type) if entry.target == "gfx1100" else 1)
    operands["a"] = _registers(
        entry, "a", given["a"], entry.a_types[operands.get("format_a", 0)], entry.stacks * inputs
    )
    operands["b"] = _registers(entry, "b", given["b"], entry.b_types[operands.get("format_b", 0)], inputs)
    operands["c"] = _registers(entry, "c", given["c"], entry.c_type, outputs)
    return call(entry, operands)


def entry_for(name: str, entries: Mapping[str, MatrixInstruction]) -> MatrixInstruction:
    target = trace.current_kernel(name).target
    if target.isa not in entries:
        raise TargetError(f"{target} has no {name} instruction; it needs {' or '.join(entries)}")
    return entries[target.isa]


def _mfma(name: str, entries: dict[str, MatrixInstruction]) -> Callable[..., Vector]:
    def intrinsic(result_type: Any, operands: Sequence[Any]) -> Vector:
        """`operands` are the intrinsic's; constants left off the end are zero. The result has the type of `c`."""
        entry = entry_for(name, entries)
        names = [parameter for parameter, _ in entry.parameters]
        if not isinstance(operands, list | tuple) or not 3 <= len(operands) <= len(names):
            raise ArgumentError(f"operands: {name} takes the list [{', '.join(names)}], not {operands!r}")
        return multiply(entry, dict(zip(names, operands, strict=False)))

    intrinsic.__name__ = intrinsic.__qualname__ = name
    return intrinsic


def _wmma(name: str, entries: dict[str, MatrixInstruction]) -> Callable[..., Vector]:
    def intrinsic(result_type: Any, a: Any, b: Any, c: Any, *scales: Any, **options: Any) -> Vector:
        entry = entry_for(name, entries)
        if len(scales) != (wanted := 2 * ("scale_a" in dict(entry.parameters))):
            raise ArgumentError(f"{name} takes {wanted} scales after c, not {len(scales)}; give options by keyword")
        given = {"format_a": 4, "format_b": 4} if "f8f6f4" in name else {}
        for option, value in options.items():
            parameter = _WMMA_OPTIONS.get(option.replace("_", "").lower())
            if parameter not in dict(entry.parameters):
                raise ArgumentError(f"{option}: {name} on {entry.target} has no such option")
            given[parameter] = value or 0
        return multiply(
            entry, given | dict(zip(("a", "b", "c", "scale_a", "scale_b"), (a, b, c, *scales), strict=False))
        )

    return intrinsic


def llvm_name(entry: MatrixInstruction) -> str:
    return entry.spelling.removeprefix("llvm.amdgcn.").replace(".", "_")


def _by_name(prefix: str) -> dict[str, dict[str, MatrixInstruction]]:
    found: dict[str, dict[str, MatrixInstruction]] = {}
    for entry in INSTRUCTIONS:
        if entry.name.startswith(prefix):
            found.setdefault(llvm_name(entry), {})[entry.target] = entry
    return found


MFMA_INTRINSICS = {name: _mfma(name, entries) for name, entries in _by_name("mfma").items()}
WMMA_INTRINSICS = {name: _wmma(name, entries) for name, entries in _by_name("wmma").items()}
