"""Printing at run time, from kernels and from jit functions."""

from __future__ import annotations

import string
from typing import Any

from flydsl.dsl import arithmetic, trace, values
from flydsl.dsl.numeric import Float32, Int32, Int64, Numeric, Uint32, Uint64
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError

_CONVERSIONS = {Int32: "d", Uint32: "u", Int64: "lld", Uint64: "llu"}


def _scalar(x: Numeric, spec: str, operands: list[Numeric]) -> str:
    """C's conversion for one scalar. `spec` is what follows the colon, as in {:08x} or {:.3e}."""
    letter = spec[-1] if spec[-1:].isalpha() else ""
    options = spec.removesuffix(letter)
    if letter not in ("fFeEgG" if x.is_float else "dxXo") or options.strip("+ #.0123456789") or x.width > 64:
        raise ArgumentError(f"format: cannot print {x.dtype} as {{:{spec}}}")
    if x.is_float:
        operands.append(x if x.width >= 32 else x.to(Float32))
        return f"%{options}{letter or 'f'}"
    wide = x.to(((Uint32, Int32), (Uint64, Int64))[x.width > 32][x.signed])
    operands.append(wide)
    conversion = _CONVERSIONS[wide.dtype]
    return f"%{options}{conversion if letter in ('', 'd') else conversion[:-1] + letter}"


def _render(value: Any, spec: str, operands: list[Numeric]) -> str:
    if isinstance(value, Vector | list | tuple):
        items = [_render(item, spec, operands) for item in value]
        return f"({','.join(items)})" if isinstance(value, tuple) else f"[{', '.join(items)}]"
    if hasattr(value, "unpack"):  # an integer tuple or a tile
        return _render(value.unpack(), spec, operands)
    if arithmetic.is_operand(value):
        operand = arithmetic.as_operand(value)
        return _render(operand, spec, operands) if isinstance(operand, Vector) else _scalar(operand, spec, operands)
    if type(value).__name__ == "Layout":
        return f"{_render(value.shape, spec, operands)}:{_render(value.stride, spec, operands)}"
    return str(value).replace("%", "%%")


def printf(format: Any, *args: Any) -> None:
    """Prints one line, with each `{}` replaced by an argument: a scalar, a vector, a tuple, a layout or a constant."""
    if not isinstance(format, str):
        format, args = " ".join(["{}"] * (len(args) + 1)), (format, *args)
    try:
        pieces = list(string.Formatter().parse(format))
    except ValueError as error:
        raise ArgumentError(f"format: {error} in {format!r}") from None
    count = sum(field is not None for _, field, _, _ in pieces)
    if count != len(args) or any(field for _, field, _, _ in pieces):
        raise ArgumentError(f"format: {format!r} needs one plain {{}} for each of the {len(args)} arguments")
    operands: list[Numeric] = []
    text, remaining = "", iter(args)
    for literal, field, spec, _ in pieces:
        text += literal.replace("%", "%%") + ("" if field is None else _render(next(remaining), spec or "", operands))
    text = text.removesuffix("\n") + "\n"
    current, arguments = trace.current(), values.as_ir_value(operands)
    if current.is_kernel:
        trace.instruction("printf", *arguments, format=text)
    else:
        current.state["launcher"].printf(text, arguments)
