"""Programs as files: a line with the format's name and version, a line with a checksum, and JSON."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from flydsl import dtypes
from flydsl.errors import ArgumentError, CompileError, FlyError, Location, TargetError
from flydsl.files import write_atomically
from flydsl.lower.steps import Step
from flydsl.runtime.arrays.description import span
from flydsl.runtime.export.forms import MISREAD, conformed
from flydsl.runtime.launch.kernel import binary_from_json, binary_to_json
from flydsl.runtime.launch.launcher import Launcher
from flydsl.runtime.program import steps
from flydsl.runtime.program.executable import Executable, OutputSlot
from flydsl.runtime.program.execution import BufferPlan, literal_bytes
from flydsl.schedule.ir.buffers import Buffer, row_major
from flydsl.schedule.plans.records import Plan
from flydsl.sizes import is_dynamic, storing
from flydsl.targets import Target, get_target, target_of_chip
from flydsl.version import __version__

MAGIC = b"flydsl-program"
FORMAT = 1
MAX_RANK = 64
_OF_CARD = ("units", "shared_bytes", "threads_per_unit")  # where a card may differ from its target's usual one
_PLAIN = (bool, int, str, type(None))


class SavedProgram(Executable):
    """It takes its arrays flat, by position or by the names in `inputs`, laid out as they were when it was compiled."""

    def __init__(self, data: dict[str, Any], target: Target) -> None:
        sizes = storing.Reader(data["sizes"])
        plan = read_plan(data, sizes, lambda entry: _read_launcher(entry, target))
        self._explanation = str(data["explain"])
        result, names = data["result"], [str(name) for name in data["names"]]
        _require(len(set(names)) == len(names), "two inputs share a name")
        super().__init__(str(data["name"]), names, target, plan, None, lambda outputs: _decode(result, outputs))
        self.result_shape()
        plan.at(self.signature.example if self.signature else {}).fills(poison=False)
        _require(self.signature is not None or not sizes.symbols, "no input has a dynamic size")

    def explain(self) -> str:
        return self._explanation

    def source(self) -> str:
        try:
            return super().source()
        except (SyntaxError, UnicodeError) as error:
            raise ArgumentError(f"the source that was saved with {self.name} is not Python ({error})") from error


def plan_to_json(program: Executable, write_launcher: Callable[[Launcher], Any]) -> dict[str, Any]:
    """A program's sizes, buffers, steps and launchers."""
    plan = program.buffers
    launchers = {launcher: index for index, launcher in enumerate(dict.fromkeys(plan.launchers))}
    return {
        "sizes": storing.signature_to_json(program.signature),
        "buffers": [_write_buffer(buffer) for buffer in plan.buffers],
        "inputs": [plan.slots[buffer] for buffer in plan.inputs],
        "outputs": [plan.slots[buffer] for buffer in plan.outputs],
        "steps": [
            _write_step(step, plan) | {"launcher": launchers[launcher]}
            for step, launcher in zip(plan.steps, plan.launchers, strict=True)
        ],
        "launchers": list(map(write_launcher, launchers)),
    }


def read_plan(data: dict[str, Any], sizes: storing.Reader, read_launcher: Callable[[Any], Launcher]) -> BufferPlan:
    buffers = [_read_buffer(entry, sizes) for entry in data["buffers"]]
    filled = {buffer for buffer in buffers if buffer.role == "input"}
    found = [_read_step(entry, buffers, sizes, filled) for entry in data["steps"]]
    launchers = list(map(read_launcher, data["launchers"]))
    used = [launchers[_index(entry["launcher"], launchers)] for entry in data["steps"]]
    _check_launchers(found, used)
    plan = BufferPlan(_pick(data["inputs"], buffers), _pick(data["outputs"], buffers), found, used)
    _require(all(buffer.role != "input" for buffer in (*plan.fresh, *plan.temporaries)), "an input is not listed")
    _require(len(plan.slots) == len(plan.buffers), "a buffer is listed twice")
    _require(all(buffer in plan.first_use for buffer in plan.fresh if buffer.size), "no step writes an output")
    return plan


def save(program: Executable, path: str | os.PathLike[str]) -> None:
    _check_launchers(program.buffers.steps, program.buffers.launchers)
    data = {
        "flydsl": __version__,
        "name": program.name,
        "target": program.target.name,
        "card": {name: getattr(program.target, name) for name in _OF_CARD},
        "names": list(program.inputs),
        "result": _encode(program.result_shape()),
        **plan_to_json(program, _write_launcher),
        "explain": program.explain(),
    }
    try:
        write_atomically(Path(path).resolve(), seal(json.dumps(data, allow_nan=False).encode()))
    except OSError as error:
        raise ArgumentError(f"path: cannot write {path}: {error.strerror}") from error


def seal(body: bytes) -> bytes:
    return b"%s %d\n%s\n%s" % (MAGIC, FORMAT, hashlib.sha256(body).hexdigest().encode(), body)


def _unseal(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(os.fspath(path), "rb") as file:
            magic, _, version = file.readline(64).partition(b" ")
            if magic != MAGIC or not version.endswith(b"\n") or not version[:-1].isdigit():
                raise ArgumentError(f"path: {path} is not a saved flydsl program")
            if int(version) != FORMAT:
                advice = "upgrade flydsl" if int(version) > FORMAT else "compile and save it again"
                raise ArgumentError(
                    f"path: {path} is in format {int(version)}, and this flydsl reads {FORMAT}; {advice}"
                )
            checksum, body = file.readline(65), file.read()
    except OSError as error:
        raise ArgumentError(f"path: cannot read {path}: {error.strerror}") from error
    if checksum != hashlib.sha256(body).hexdigest().encode() + b"\n":
        raise ArgumentError(f"path: {path} is truncated or altered: its checksum does not match")
    return body


def load(path: str | os.PathLike[str], target: str | Target | None = None) -> SavedProgram:
    body, wanted = _unseal(path), None if target is None else get_target(target)
    try:
        data = json.loads(body, parse_float=_no_float, parse_constant=_no_float)
        own = target_of_chip(data["target"])
        if own is not None and (wanted is None or wanted.name == own.name):
            card = {name: data["card"][name] for name in _OF_CARD} if "card" in data else {}
            _require(all(type(count) is int and count > 0 for count in card.values()), "its card is impossible")
            return SavedProgram(data, dataclasses.replace(own, **card))
    except (FlyError, *MISREAD) as error:
        reason = error.message if isinstance(error, FlyError) else f"{type(error).__name__}: {error}"
        raise ArgumentError(f"path: {path} is not a well-formed program ({reason[:200]})") from error
    raise TargetError(f"path: {path} was compiled for {data['target']!s:.40}, not for {wanted or 'any known target'}")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _no_float(text: str) -> NoReturn:
    raise ValueError(f"{text} stands where a whole number, or a float in hexadecimal, belongs")


def _index(value: Any, items: Sequence[Any]) -> int:
    _require(type(value) is int and 0 <= value < len(items), f"the index {value!r} is out of range")
    return value


def _pick(indices: Sequence[Any], buffers: Sequence[Buffer]) -> tuple[Buffer, ...]:
    return tuple(buffers[_index(index, buffers)] for index in indices)


def _encode(value: Any) -> Any:
    """Nested results and plan fields. JSON has no tuples, infinities or keys other than strings."""
    if isinstance(value, OutputSlot):
        return {"output": value.position}
    if isinstance(value, tuple | list):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, float):
        return {"float": value.hex()}
    if type(value) not in _PLAIN:
        raise ArgumentError(f"{value!r} cannot be saved; a saved program returns arrays, numbers and strings")
    return value


def _decode(value: Any, outputs: Sequence[Any] = ()) -> Any:
    if type(value) in _PLAIN:
        return value
    ((kind, content),) = value.items()
    if kind == "output":
        return outputs[_index(content, outputs)]
    if kind == "float":
        return float.fromhex(content)
    if kind == "dict":
        return {_decode(key): _decode(item, outputs) for key, item in content}
    return {"tuple": tuple, "list": list}[kind](_decode(item, outputs) for item in content)


def _write_buffer(buffer: Buffer) -> dict[str, Any]:
    entry = {name: getattr(buffer, name) for name in ("name", "role", "alignment")}
    entry |= {name: list(map(storing.extent_to_json, getattr(buffer, name))) for name in ("shape", "strides")}
    data = base64.b64encode(literal_bytes(buffer)).decode() if buffer.role == "literal" else None
    return entry | {"dtype": buffer.dtype.name, "data": data}


def _read_buffer(entry: dict[str, Any], sizes: storing.Reader) -> Buffer:
    dtype, role, alignment = dtypes.BY_NAME[entry["dtype"]], entry["role"], entry["alignment"]
    shape, strides = (tuple(map(sizes.extent, conformed(entry[name], list, name))) for name in ("shape", "strides"))
    _require(role in ("input", "literal", "output", "temporary"), f"{role!r} is not a buffer's role")
    _require(len(shape) == len(strides) <= MAX_RANK and all(n >= 0 for n in shape), "a shape is impossible")
    _require(is_dynamic(*shape) or not is_dynamic(*strides), "a static shape has dynamic strides")
    largest = Buffer("", role, dtype, shape, strides).largest
    numbers = (*largest.shape, *map(abs, largest.strides), largest.size, span(dtype, largest.shape, largest.strides)[1])
    _require(max(numbers) < 2**63 and type(alignment) is int and alignment > 0, "a size or an alignment is impossible")
    data = None
    if role == "literal":
        data = np.frombuffer(base64.b64decode(entry["data"], validate=True), dtype.numpy).reshape(shape)
        _require(strides == row_major(shape), "a constant is not row-major")
    return Buffer(str(entry["name"]), role, dtype, shape, strides, alignment, data)


def _write_step(step: Step, plan: BufferPlan) -> dict[str, Any]:
    return {
        "name": step.name,
        "plan": type(step.plan).__name__,
        "fields": _encode(step.plan.pinned()),
        "source": step.source,
        "reads": [plan.slots[buffer] for buffer in step.reads],
        "writes": [plan.slots[buffer] for buffer in step.writes],
        "fills": [[plan.slots[buffer], _encode(value)] for buffer, value in step.fills],
        "updates": [plan.slots[buffer] for buffer in step.updates],
        "early": [plan.slots[buffer] for buffer in step.early],
        "captured": list(step.captured),
        "lines": list(map(_write_location, step.lines)),
        "origins": {} if step.captured else {text: _write_location(line) for text, line in step.origins.items()},
        "sizes": list(map(str, step.sizes)),
    }


def _write_location(location: Location) -> tuple[str, int]:
    return os.path.basename(location.file), location.line


def _read_location(entry: Any) -> Location:
    return Location(*conformed(entry, tuple[str, int], "a line"))


def _records(base: type[Plan]) -> dict[str, type[Plan]]:
    """Also those that no schedule can name, such as the copies ahead of a dot."""
    own = (record for record in base.__subclasses__() if record.__module__.startswith("flydsl."))
    return {name: each for record in own for name, each in {record.__name__: record, **_records(record)}.items()}


def _read_step(entry: dict[str, Any], buffers: Sequence[Buffer], sizes: storing.Reader, filled: set[Buffer]) -> Step:
    _require(entry["plan"] in (known := _records(Plan)), f"{entry['plan']!r} is not a plan")
    record = known[entry["plan"]]
    source = conformed(entry["source"], str, "source")
    steps.register_source(source)  # for fault reports to quote; it is never run
    fills = tuple((buffers[_index(slot, buffers)], _decode(value)) for slot, value in entry["fills"])
    reads, writes = _pick(entry["reads"], buffers), _pick(entry["writes"], buffers)
    _require(all(buffer in writes and type(value) in (bool, int, float) for buffer, value in fills), "a fill is wrong")
    for buffer in (buffer.largest for buffer, _ in fills):
        room = span(buffer.dtype, buffer.shape, buffer.strides)[1]
        _require(buffer.size * buffer.dtype.itemsize <= room, "a fill runs past its buffer")
    captured = {str(name): object() for name in entry["captured"]}  # the functions are compiled in, and gone
    plan, symbols = record(**_decode(entry["fields"])), tuple(sizes.symbols[name] for name in entry["sizes"])
    # Where a file does not list them, any array may be updated that already holds something.
    updates = _pick(entry["updates"], buffers) if "updates" in entry else tuple(x for x in writes if x in filled)
    _require(set(updates) <= set(writes), "a step updates a buffer that it does not write")
    filled.update(writes)
    early = _pick(entry.get("early", []), buffers)
    origins = {text: _read_location(line) for text, line in entry.get("origins", {}).items()}
    lines = tuple(map(_read_location, entry.get("lines", ())))
    return Step(
        str(entry["name"]), plan, source, reads, writes, fills, captured, origins, symbols, updates, lines, early
    )


def _check_launchers(steps: Sequence[Step], launchers: Sequence[Launcher]) -> None:
    """Steps that share a launcher and its sizes share the check, which runs the whole host program."""
    examples = (tuple(symbol.example for symbol in step.sizes) for step in steps)
    for launcher, sizes in dict.fromkeys(zip(launchers, examples, strict=True)):
        launcher.check_ends(sizes)


def _write_launcher(launcher: Launcher) -> dict[str, Any]:
    binaries = []
    for kernel in launcher.kernels:
        if any(library.post_load for library in kernel.ir.libraries):
            raise CompileError(f"{kernel.ir.name} has post-load processors, which are Python code and cannot be saved")
        whole = dataclasses.replace(kernel.binary, assembly=kernel.assembly, usage=kernel.usage)
        binaries.append(binary_to_json(whole))
    return launcher.to_json() | {"binaries": binaries}


def _read_launcher(entry: dict[str, Any], target: Target) -> Launcher:
    return Launcher.from_json(entry, target, [binary_from_json(item) for item in entry["binaries"]])
