"""How dtypes, numbers and scalar functions are written in `fx`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.graph.ir.core import Function, Number
from flydsl.graph.ir.functions import PRECISE

_OPERATORS = {
    "neg": "-{}",
    "not": "~{}",
    "abs": "abs({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "floordiv": "{} // {}",
    "mod": "{} % {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
}
_RENAMED = {"div": "quotient", "maximum": "max", "minimum": "min"}


def type_name(dtype: DType) -> str:
    special = {dtypes.bool_: "Boolean", dtypes.bfloat16: "BFloat16"}
    kind, _, variant = dtype.name.partition("_")
    return f"fx.{special.get(dtype) or kind.capitalize() + variant.upper()}"


def number(value: Number, dtype: DType) -> str:
    if not dtype.is_float:
        return f"{type_name(dtype)}({bool(value) if dtype.kind == 'bool' else int(value)})"
    return f"{type_name(dtype)}({float(value)!r})" if math.isfinite(value) else f'{type_name(dtype)}(float("{value}"))'


def application(function: str, operands: Sequence[str], dtype: DType) -> str:
    """`operands` are names or calls, and `dtype` is the result's."""
    if function in _OPERATORS:
        return _OPERATORS[function].format(*operands)
    if function in ("cast", "bitcast"):
        return f"{operands[0]}.{'to' if function == 'cast' else 'bitcast'}({type_name(dtype)})"
    if function in PRECISE:
        return f"blocks.coarse.{PRECISE[function]}({operands[0]})"
    if function == "pow":
        function = "powf" if dtype.is_float else "ipowi"
    return f"fx.{_RENAMED.get(function, function)}({', '.join(operands)})"


def tuple_of(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def scalar_function(body: Function, inputs: Sequence[str]) -> list[str]:
    """The lines of a function of rank-0 values, which returns a tuple."""
    names = dict(zip(body.inputs, inputs, strict=True))
    lines: list[str] = []
    for node in body.nodes:
        (value,) = node.results
        if node.op == "constant":
            names[value] = number(node.attrs["value"], value.dtype)
        elif node.op != "input":
            names[value] = f"t{len(lines)}"
            text = application(node.attrs["function"], [names[x] for x in node.operands], value.dtype)
            lines.append(f"{names[value]} = {text}")
    return [*lines, f"return {tuple_of([names[output.value] for output in body.outputs])}"]
