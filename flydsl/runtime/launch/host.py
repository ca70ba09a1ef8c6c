"""A launcher's host program as plain data, and the Python function that is made from it.

A block is `{"arguments", "statements"}`. A statement is `{"op", "operands", "results", "types", "blocks"}`, with
`"value"` for a constant, `"kernel"` and perhaps `"dependent"` for a launch, and `"format"` for a print or a
requirement. Values are numbered, and only numbers reach the generated text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flydsl.errors import ArgumentError
from flydsl.isa.nvidia_tensor_map import TensorMap
from flydsl.runtime.launch import host_arithmetic

HostProgram = dict[str, Any]
Statement = dict[str, Any]


def python_factory(
    program: HostProgram, kernels: int, each_turn: Callable[[], object] | None = None
) -> Callable[..., Callable[..., None]]:
    """Returns `bind(show, launch_0, launch_1, ...)`, which returns `host(current_stream, *arguments)`.

    Every turn of a loop calls `each_turn`, which can end it by raising.
    """
    writer = _Writer(kernels, each_turn)
    writer.line(0, f"def bind(show, {', '.join(f'launch_{index}' for index in range(kernels))}):")
    writer.line(1, f"def host(current, {writer.names(program['arguments'])}):")
    writer.block(2, program, ())
    writer.line(1, "return host")
    exec(compile("\n".join(writer.lines), __file__ + ":generated", "exec"), writer.scope)
    return writer.scope["bind"]


def show(format: str, *values: Any) -> None:
    """C's printf. Integers are 32 bits wide unless their conversion has `ll`."""
    remaining = iter(values)

    def convert(match: re.Match[str]) -> str:
        options, wide, letter = match.groups()
        if letter == "%":
            return "%"
        value = next(remaining)
        return f"%{options}{letter}" % (value % (1 << (64 if wide else 32)) if letter in "uxXo" else value)

    print(re.sub(r"%([-+ #.\d]*)(ll)?([a-zA-Z%])", convert, format), end="")


class _Writer:
    def __init__(self, kernels: int, each_turn: Callable[[], object] | None) -> None:
        self._kernels, self._each_turn = range(kernels), each_turn
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self._constants: dict[int, str] = {}

    def line(self, depth: int, text: str) -> None:
        self.lines.append("    " * depth + text)

    def loop(self, depth: int, heading: str) -> None:
        self.line(depth, heading)
        if self._each_turn:
            self.line(depth + 1, f"{self.captured(self._each_turn)}()")

    def name(self, number: int) -> str:
        return self._constants.get(number) or f"v{number:d}"

    def names(self, numbers: Iterable[int]) -> str:
        return "".join(f"{self.name(number)}, " for number in numbers)

    def captured(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def assign(self, depth: int, targets: Sequence[int], values: Sequence[int]) -> None:
        self.line(depth, f"{self.names(targets)}= {self.names(values)}" if targets else "pass")

    def block(self, depth: int, block: HostProgram, targets: Sequence[int]) -> None:
        """Assigns what the block yields to `targets`."""
        *statements, last = block["statements"]
        for statement in statements:
            self.statement(depth, statement)
        self.assign(depth, targets, last["operands"][len(last["operands"]) - len(targets) :])

    def statement(self, depth: int, statement: Statement) -> None:
        op, operands, results, blocks = (statement[key] for key in ("op", "operands", "results", "blocks"))
        if op == "constant":
            value = statement["value"]
            text = self.captured(float.fromhex(value)) if isinstance(value, str) else f"{value:d}"
            self._constants[results[0]] = text
        elif op == "launch":
            self.launch(depth, statement)
        elif op == "tensor_map":
            self.line(depth, f"{self.name(results[0])} = {self.captured(TensorMap.of)}({self.names(operands)})")
        elif op == "print":
            self.line(depth, f"show({self.captured(statement['format'])}, {self.names(operands)})")
        elif op == "require":
            error = f"{self.captured(ArgumentError)}({self.captured(statement['format'])})"
            self.line(depth, f"if not {self.name(operands[0])}: raise {error}")
        elif op == "scf.if":
            for heading, block in zip((f"if {self.name(operands[0])}:", "else:"), blocks, strict=False):
                self.line(depth, heading)
                self.block(depth + 1, block, results)
        elif op == "scf.for":
            self.for_loop(depth, statement)
        elif op == "scf.while":
            before, after = blocks
            self.assign(depth, before["arguments"], operands)
            self.loop(depth, "while True:")
            self.block(depth + 1, before, results)
            self.line(depth + 1, f"if not {self.name(before['statements'][-1]['operands'][0])}: break")
            self.assign(depth + 1, after["arguments"], results)
            self.block(depth + 1, after, before["arguments"])
        else:
            function = self.captured(host_arithmetic.operation(op, statement["types"]))
            self.line(depth, f"{self.name(results[0])} = {function}({self.names(operands)})")

    def for_loop(self, depth: int, statement: Statement) -> None:
        (body,), operands = statement["blocks"], statement["operands"]
        counter, *carried = body["arguments"]
        bits, unsigned = host_arithmetic.TYPES[statement["types"][0]], statement["unsigned"]
        wrap = host_arithmetic.rounder(statement["types"][0])

        def steps(*bounds: int) -> Iterable[int]:
            start, stop, step = (bound % (1 << bits) if unsigned else bound for bound in bounds)
            return map(wrap, range(start, stop, step)) if step > 0 else ()

        self.assign(depth, carried, operands[3:])
        self.loop(depth, f"for {self.name(counter)} in {self.captured(steps)}({self.names(operands[:3])}):")
        self.block(depth + 1, body, carried)
        self.assign(depth, statement["results"], carried)

    def launch(self, depth: int, statement: Statement) -> None:
        operands, arguments = statement["operands"], ""
        for number, type_ in zip(operands[8:], statement["types"][8:], strict=True):
            if type_ == "bf16":
                arguments += f"{self.captured(host_arithmetic.bitcast)}({self.name(number)}, 'bf16', 'i16'), "
            else:
                arguments += f"{self.name(number)}{' != 0' if type_ == 'i1' else ''}, "
        geometry, stream = self.names(operands[:7]), self.name(operands[7])
        index = self._kernels.index(statement["kernel"])
        option = ", dependent=True" * bool(statement.get("dependent"))
        self.line(depth, f"launch_{index}(({geometry}), {stream} or current, ({arguments}){option})")
