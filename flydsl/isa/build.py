"""Small MLIR builders for the table's emitters. They work at the current insertion point and location."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlir import ir

# The attribute that holds immediates which the hardware never sees, such as the message of a check.
NOTES = "notes"
ANNOTATION = "annotation"  # the note that names an entry which has no instruction of its own

_PTX_REGISTERS = {"i1": "b", "i16": "h", "f16": "h", "bf16": "h", "i32": "r", "i64": "l", "f32": "f", "f64": "d"}


def types(results: Sequence[Any], operands: Sequence[ir.Value] = ()) -> list[ir.Type]:
    """Each result is a type, its text, or the number of the operand whose type it shares."""
    from mlir import ir

    def resolve(result: Any) -> ir.Type:
        if isinstance(result, int):
            return operands[result].type
        return ir.Type.parse(result) if isinstance(result, str) else result

    return [resolve(result) for result in results]


def constant(number: int | float, type: str = "i32") -> ir.Value:
    from mlir.dialects import arith

    return arith.constant(types([type])[0], number)


def constant_value(value: ir.Value) -> int | None:
    """The integer that `value` is, if it is a literal one."""
    from mlir import ir

    if isinstance(value.owner, ir.Block) or value.owner.operation.name not in ("arith.constant", "llvm.mlir.constant"):
        return None
    return int(value.owner.attributes["value"].value)


@functools.lru_cache(maxsize=64)
def ptx_register(type: ir.Type) -> str:
    text = str(type)
    # Pointers are 64 bits wide in every address space.
    return "l" if text.startswith("!llvm.ptr") else _PTX_REGISTERS[text]


def call_intrinsic(
    name: str,
    results: Sequence[ir.Type],
    operands: Sequence[ir.Value],
    limit: int | None = None,
    notes: Mapping[str, int | str] | None = None,
) -> list[ir.Value]:
    from mlir import ir

    attributes = {
        "intrin": ir.StringAttr.get(name),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
    }
    if limit is not None:
        attributes["res_attrs"] = ir.Attribute.parse(f"[{{llvm.range = #llvm.constant_range<i32, 0, {limit}>}}]")
    return _create("llvm.call_intrinsic", results, operands, attributes, notes)


def assembly(
    text: str,
    constraints: Sequence[str],
    results: Sequence[ir.Type],
    operands: Sequence[ir.Value],
    *,
    pure: bool,
    notes: Mapping[str, int | str] | None = None,
) -> list[ir.Value]:
    from mlir import ir

    attributes = {
        "asm_string": ir.StringAttr.get(text),
        "constraints": ir.StringAttr.get(",".join(constraints if pure else [*constraints, "~{memory}"])),
    }
    if not pure:
        attributes["has_side_effects"] = ir.UnitAttr.get()
    return _create("llvm.inline_asm", results, operands, attributes, notes)


def _create(
    name: str,
    results: Sequence[ir.Type],
    operands: Sequence[ir.Value],
    attributes: dict[str, ir.Attribute],
    notes: Mapping[str, int | str] | None,
) -> list[ir.Value]:
    """LLVM calls have one result, so several travel as a struct."""
    from mlir import ir
    from mlir.dialects import llvm

    if notes:
        attributes[NOTES] = ir.StringAttr.get(repr(dict(notes)))
    packed = [llvm.StructType.get_literal(list(results))] if len(results) > 1 else list(results)
    operation = ir.Operation.create(name, packed, list(operands), attributes)
    if len(results) <= 1:
        return list(operation.results)
    struct, places = [operation.result], ({"position": ir.DenseI64ArrayAttr.get([k])} for k in range(len(results)))
    pairs = zip(results, places, strict=True)
    return [ir.Operation.create("llvm.extractvalue", [type], struct, place).result for type, place in pairs]
