"""Inline AMD assembly. LLVM here has no assembler, so each line becomes the instruction table's entry or plain MLIR.

The results are the same, but the compiler allocates registers, orders the instructions and adds waits itself.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from flydsl.compat.raw.mnemonics import Line, Registers, execute, reinterpreted
from flydsl.compat.raw.values import as_operand, raw
from flydsl.dsl import trace
from flydsl.dsl.control import branch
from flydsl.dsl.numeric import Boolean
from flydsl.dsl.pointer import loaded_type
from flydsl.dsl.rocdl.cross_lane import ballot
from flydsl.errors import ArgumentError, TraceError

_MODIFIER = re.compile(r"\b([a-z_]\w*)(?::\[([^\]]*)\]|:(\S+)|\((\d+)\))")
_FLAG = re.compile(r"\b(offen|lds|glc|slc|dlc|sc0|sc1|nt|clamp)\b")


def _parse(text: str) -> Line:
    mnemonic, rest = (*text.split(maxsplit=1), "")[:2]
    modifiers = {name: "".join(value) for name, *value in _MODIFIER.findall(rest)}
    rest = _MODIFIER.sub("", rest)
    modifiers |= dict.fromkeys(_FLAG.findall(rest), "1")
    operands = _FLAG.sub("", rest).replace(",", " ").replace("&", " ").split()
    return Line(text, re.sub(r"_e(32|64)$", "", mnemonic), operands, modifiers)


def _run(lines: Sequence[Line], registers: Registers) -> None:
    """A branch may only skip forward, to a label in the same statement."""
    for number, line in enumerate(lines):
        if line.mnemonic in ("s_cbranch_scc0", "s_cbranch_scc1"):
            rest, label = lines[number + 1 :], re.sub(r"^(\d+)f$", r"\1", "".join(line.operands)) + ":"
            end = next((place for place, later in enumerate(rest) if later.mnemonic == label), None)
            if end is None:
                raise TraceError(f"inline assembly can branch only to a later label of its own: {line.text!r}")
            _run_if(registers.mask("scc") == line.mnemonic.endswith("0"), rest[:end], registers)
            return _run(rest[end:], registers)
        if not line.mnemonic.endswith(":"):
            execute(line, registers)


def _run_if(condition: Any, lines: Sequence[Line], registers: Registers) -> None:
    before = dict(registers.values)

    def taken() -> dict[str, Any]:
        _run(lines, registers)
        after = registers.values
        return {
            name: old if after[name] is old else reinterpreted(after[name], old.type) for name, old in before.items()
        }

    registers.values = branch(condition, taken, lambda: before)


def _result_types(res: Any) -> list[Any]:
    if res is None or str(res) == "!llvm.void":
        return []
    members = re.fullmatch(r"!llvm\.struct<\((.*)\)>", str(res))
    return [trace.parse_type(text) for text in members[1].split(", ")] if members else [res]


def translate(res: Any, operands: Sequence[Any], text: str, constraints: str) -> Any:
    """Gives None, a value, or a tuple in place of a struct."""
    types = _result_types(res)
    entries = [entry.strip() for entry in constraints.split(",") if entry.strip() and "~" not in entry]
    inputs = [entry for entry in entries if not entry.startswith("=")]
    if (len(entries) - len(inputs), len(inputs)) != (len(types), len(operands)):
        raise ArgumentError(
            f"constraints: {constraints!r} is not for {len(types)} results and {len(operands)} operands"
        )
    registers = Registers(dict(enumerate(types)))
    for number, (entry, operand) in enumerate(zip(inputs, operands, strict=True), len(types)):
        if entry.isdigit():
            registers.aliases[f"${number}"] = f"${entry}"
        registers[f"${number}"] = operand if str(operand.type).startswith("!") else as_operand(operand)

    lines = [_parse(line) for each in text.splitlines() if (line := re.split(r";|//", each)[0].strip())]
    _run(lines, registers)
    results = []
    for number, type in enumerate(types):
        value = registers[f"${number}"]
        if getattr(value, "dtype", None) is Boolean and loaded_type(type)[0] is not Boolean:  # a comparison's lane mask
            value = ballot(type, value)
        value = raw(reinterpreted(value, type))
        # An empty statement is there to hide where a value came from.
        results.append(value if lines else trace.instruction("fence", value)[0])
    return tuple(results) if str(res).startswith("!llvm.struct") else next(iter(results), None)
