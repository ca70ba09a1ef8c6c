"""`program.source()`: the texts of a program's steps as one module, with a function that runs them in order."""

from __future__ import annotations

import ast
import itertools
import keyword
import re
import sys
import textwrap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.errors import ArgumentError
from flydsl.runtime.export.launchers import Interface, number
from flydsl.runtime.program.executable import Executable, OutputSlot
from flydsl.runtime.program.execution import literal_bytes
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, Buffer, row_major
from flydsl.schedule.report.lines import format_lines
from flydsl.sizes import is_dynamic, lower_bound, upper_bound
from flydsl.sizes.signature import Signature

if TYPE_CHECKING:
    from flydsl.lower.steps import Step

MAX_LISTED = 1024  # a larger constant is written as its bytes
_RESERVED = ("run", "arrays", "flyc", "fx", "blocks", "bytes", "float", "stream")


def _fresh(wish: str, taken: Container[str]) -> str:
    """An identifier near `wish`, which may be any text."""
    base = re.sub(r"\W+", "_", wish, flags=re.ASCII).strip("_")[:60] or "value"
    base = f"v{base}" if base[0].isdigit() else f"{base}_" if keyword.iskeyword(base) else base
    candidates = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(1)))
    return next(name for name in candidates if name not in taken)


def _renamed(text: str, names: Mapping[str, str]) -> str:
    """Renames variables and functions, but not attributes or keywords, and leaves the layout and comments alone."""
    lines, places = [line.encode() for line in text.split("\n")], set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Name | ast.arg):
            places.add((node.lineno - 1, node.col_offset, node.id if isinstance(node, ast.Name) else node.arg))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            start = node.col_offset + len("def " if isinstance(node, ast.FunctionDef) else "class ")
            places.add((node.lineno - 1, start, node.name))
    for row, column, name in sorted(places, reverse=True):
        if name in names:
            lines[row] = lines[row][:column] + names[name].encode() + lines[row][column + len(name.encode()) :]
    return b"\n".join(lines).decode()


def _statements(text: str) -> Iterable[tuple[str | None, str]]:
    """Each top-level statement with the comments above it, and the name that it defines (None for an import)."""
    lines, start = text.split("\n"), 0
    for node in ast.parse(text).body:
        body, start = "\n".join(lines[start : node.end_lineno]).strip("\n"), node.end_lineno or start
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield None, body
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, body
        elif not isinstance(node, ast.Expr):
            for target in ast.walk(node):
                if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                    yield target.id, body


class _Module:
    """Gathers definitions. An equal one is shared, and another of the same name is renamed."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.imports = dict.fromkeys(["import flydsl.compiler as flyc"])
        self.definitions: dict[str, str] = {}
        self._words = set(_RESERVED).union(
            *(set(re.findall(r"\w+", step.source)) - set(step.captured) for step in steps)
        )
        self._captured: dict[int, str] = {}
        self._launchers: dict[tuple[str, tuple[int, ...]], str] = {}
        self._checked: dict[tuple[str, str], str] = {}

    def add(self, step: Step) -> str:
        """Returns the name of the step's jit function."""
        key = (step.source, tuple(map(id, step.captured.values())))
        if key not in self._launchers:
            names = {name: self._capture(value) for name, value in step.captured.items()}
            names["launch"] = self._launchers[key] = self.name(f"unchecked_{step.name}")
            own = {name for name, _ in _statements(step.source) if name in self.definitions}
            while True:  # renaming one definition changes the text of those that use it
                statements = list(_statements(_renamed(step.source, names)))
                clashes = [name for name, text in statements if name in own and self.definitions[name] != text]
                if not clashes:
                    break
                names |= {name: self.name(name) for name in clashes if name}
            self.imports |= dict.fromkeys(text for name, text in statements if name is None)
            self.definitions |= {name: text for name, text in statements if name is not None}
        return self._launchers[key]

    def add_checked(self, step: Step, interface: Interface, inner: str, constants: Mapping[Buffer, str]) -> str:
        """Returns the name of a checked launcher around `inner`. Steps share one that differs only in its names."""

        def text(wishes: Iterable[str]) -> tuple[str, str]:
            names: list[str] = []
            for wish in wishes:
                names.append(_fresh(wish, {*_RESERVED, inner, *names, *constants.values(), *interface.symbols}))
            reads = dict(zip(interface.inputs, names, strict=False))
            return interface.text(
                inner, reads, dict(zip(interface.outputs, names[len(reads) :], strict=True)), constants
            )

        wishes = [buffer.name for buffer in interface.inputs]
        wishes += [f"new_{x.name}" if x in interface.inputs else x.name for x in interface.outputs]
        if (key := text("x" * len(wishes))) not in self._checked:
            name = self._checked[key] = self.name(f"launch_{step.name}")
            decorator, rest = text(wishes)
            self.definitions[name] = f"{decorator}\ndef {name}{rest}"
        return self._checked[key]

    def name(self, wish: str) -> str:
        name = _fresh(wish, self._words)
        self._words.add(name)
        return name

    def _capture(self, function: Any) -> str:
        """The user's own function is imported where it can be, and else left for them to supply."""
        if id(function) not in self._captured:
            home, own = getattr(function, "__module__", ""), getattr(function, "__name__", "function")
            name = self._captured[id(function)] = self.name(own)
            importable = home != "__main__" and all(part.isidentifier() for part in (*str(home).split("."), own))
            if importable and getattr(sys.modules.get(home), own, None) is function:
                self.imports[f"from {home} import {own}" + (f" as {name}" if name != own else "")] = None
            else:
                self.definitions[name] = f"# Define `{name}` here: the graph calls it, and it cannot be imported."
        return self._captured[id(function)]


def _layout(buffer: Buffer) -> str:
    text = f'{tuple(buffer.shape)}, "{buffer.dtype}"'
    if tuple(buffer.strides) != row_major(buffer.shape):
        text += f", strides={tuple(buffer.strides)}"
    if buffer.role == "input" and buffer.alignment != ALLOCATION_ALIGNMENT:
        text += f", alignment={buffer.alignment}"
    return text + ", dynamic=True" * is_dynamic(*buffer.shape)


def _sizes(signature: Signature, inputs: Sequence[str]) -> Iterator[str]:
    """Reads the symbols off the inputs, and checks what the kernels assume of them."""
    for name, (position, field, axis, size, multiple, offset) in signature.sources.items():
        of = f', of="{field}"' * (field != "shape")
        bounds = f"{lower_bound(size)}, {upper_bound(size)}"
        text = f'arrays.size("{inputs[position]}", {inputs[position]}, {axis}, {bounds}{of})'
        text = f"({text} {'-' if offset > 0 else '+'} {abs(offset)})" if offset else text
        yield f"{name} = {text}{f' // {multiple}' * (multiple != 1)}"
    for guard in signature.guards:
        yield f'arrays.require({guard}, "{guard}")'


def _constant(buffer: Buffer) -> str:
    data = literal_bytes(buffer)
    values = np.frombuffer(data, buffer.dtype.numpy)
    if buffer.dtype.is_float:
        values = values.astype(np.float64)
    if values.size <= MAX_LISTED and np.isfinite(values).all():
        rows = textwrap.wrap(" ".join(f"{value!r}," for value in values.tolist()), 112, break_on_hyphens=False)
        return "(\n" + "".join(f"    {row}\n" for row in rows) + ")"
    digits = data.hex()
    return "bytes.fromhex(\n" + "".join(f'    "{digits[at : at + 112]}"\n' for at in range(0, len(digits), 112)) + ")"


def _result(shape: Any, outputs: list[str]) -> str:
    if isinstance(shape, OutputSlot):
        return f"arrays.result({outputs[shape.position]})"
    if isinstance(shape, dict):
        return (
            "{" + ", ".join(f"{_result(key, outputs)}: {_result(item, outputs)}" for key, item in shape.items()) + "}"
        )
    if isinstance(shape, tuple | list):
        items = ", ".join(_result(item, outputs) for item in shape)
        return f"[{items}]" if isinstance(shape, list) else f"({items}{',' if len(shape) == 1 else ''})"
    if type(shape) in (bool, int, float, str, type(None)):
        return number(shape)
    raise ArgumentError(f"the program returns {shape!r}, which cannot be written as source; return arrays and numbers")


def module_text(program: Executable) -> str:
    plan = program.buffers
    module = _Module(plan.steps)
    constants = {buffer: module.name(buffer.name.upper()) for buffer in plan.literals}
    needed = {*plan.outputs, *(buffer for step in plan.steps for buffer in (*step.reads, *step.updates))}
    interfaces = [Interface(program, step, needed) for step in plan.steps]
    launchers = [
        module.add_checked(step, interface, module.add(step), constants)
        for step, interface in zip(plan.steps, interfaces, strict=True)
    ]
    symbols = program.signature.symbols if program.signature else {}
    taken, variables = {*_RESERVED, *launchers, *constants.values(), *symbols}, {}
    for buffer in plan.buffers:
        variables[buffer] = _fresh(buffer.name, taken)
        taken.add(variables[buffer])

    def new(buffer: Buffer) -> str:
        call = f"constant({constants[buffer]}, " if buffer in constants else "empty("
        return f"{variables[buffer]} = arrays.{call}{_layout(buffer)})"

    body = list(_sizes(program.signature, [variables[item] for item in plan.inputs])) if program.signature else []
    body += [
        f'{variables[item]} = arrays.input("{variables[item]}", {variables[item]}, {_layout(item)})'
        for item in plan.inputs
    ]
    made = set(plan.inputs)
    for step, interface, launcher in zip(plan.steps, interfaces, launchers, strict=True):
        body += [f"# {format_lines(step.lines)!r}".replace("'", "")] if step.lines else []
        used = (*interface.inputs, *interface.outputs)
        body += [new(buffer) for buffer in dict.fromkeys(used) if buffer not in made]
        made.update(used)
        body.append(f"{launcher}({', '.join([*interface.passed, *(variables[buffer] for buffer in used)])})")
    body += [new(buffer) for buffer in plan.outputs if buffer not in made]
    body.append(f"return {_result(program.result_shape(), [variables[buffer] for buffer in plan.outputs])}")

    heading = f'"""{_fresh(program.name, ())}, for {program.target}. Each `launch_` function checks its arrays."""'
    run = [
        f"def run({', '.join(variables[buffer] for buffer in plan.inputs)}):",
        f'    with flyc.Arrays(target="{program.target}") as arrays:',
        *(f"        {line}" for line in body),
    ]
    parts = [
        heading + "\n\n" + "\n".join(module.imports),
        *(f"{name} = {_constant(buffer)}" for buffer, name in constants.items()),
        *dict.fromkeys(module.definitions.values()),
        "\n".join(run),
    ]
    return "\n\n\n".join(parts) + "\n"
