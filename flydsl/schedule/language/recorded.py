"""`program.schedule`: the kernels that a program ended up with, as a schedule that can be printed, saved and reused."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flydsl.errors import ArgumentError, Location, ScheduleError
from flydsl.files import write_atomically
from flydsl.graph.passes.row_chunks import chunks_of
from flydsl.schedule.language.catalogue import Schedule
from flydsl.schedule.plans.families import pinnable
from flydsl.schedule.plans.records import ElementwisePack, KernelCall, Plan

if TYPE_CHECKING:
    from flydsl.schedule.pipeline import Fused, Scheduled

NAME, VERSION = "flydsl-schedule", 2
LINE_LENGTH = 120


class Origin(Location):
    """Stands for a line, where directives come from something other than Python text."""

    def __str__(self) -> str:
        return self.file


def records() -> dict[str, type[Plan]]:
    """Every plan record, by its name."""
    return {record.__name__: record for record in (*pinnable(), ElementwisePack, KernelCall)}


def _settings(plan: Plan) -> list[str]:
    return [f"{name}={value!r}".replace("'", '"') for name, value in plan.pinned().items()]


def spelled(plan: Plan) -> str:
    return f"{type(plan).__name__}({', '.join(_settings(plan))})"


@dataclass(frozen=True)
class KernelChoice:
    """The arguments of one `Schedule.kernel`."""

    stages: tuple[str, ...]
    plan: Plan | None = None
    transposed: bool = False
    order: tuple[int, ...] | None = None


@dataclass(frozen=True, repr=False)
class RecordedSchedule:
    """A schedule function as data. `str` gives its Python text. `function` and `target` say what it was made for."""

    function: str
    target: str
    kernels: tuple[KernelChoice, ...]
    origin: str | None = None  # what `explain()` and errors name in place of a line
    version: int = VERSION  # of the format, which says what the names of unnamed stages stand for
    persistent: int | None = None  # the blocks of `Schedule.persistent`, or 0 for its default
    chunks: tuple[tuple[str, int], ...] = ()  # the arguments of each `Schedule.chunk`

    def __call__(self, s: Schedule) -> None:
        location = Origin(self.origin or "a recorded schedule", 0)
        if self.persistent is not None:
            s.persistent(self.persistent or None)
        for name, count in self.chunks:
            s.add_chunks(name, count, location)
        for choice in self.kernels:
            try:
                s.add_kernel(choice.stages, choice.plan, choice.transposed, choice.order, location)
            except ScheduleError as error:
                message = f"{location}, made for {self.function} on {self.target}, does not fit: {error.message}"
                raise ScheduleError(message, kind=error.kind) from None

    def __repr__(self) -> str:
        used = sorted({type(choice.plan).__name__ for choice in self.kernels if choice.plan})
        lines = [f"from flydsl.schedule import {', '.join(used)}", "", ""] if used else []
        lines.append("def schedule(s):")
        lines += [f"    s.persistent({self.persistent or ''})"] * (self.persistent is not None)
        lines += [f"    s.chunk({json.dumps(name, ensure_ascii=False)}, {count})" for name, count in self.chunks]
        for choice in self.kernels:
            lines += _call(choice)
        return "\n".join(lines + ["    pass"] * (not self.kernels)) + "\n"

    def to_json(self) -> str:
        kernels = [
            {"stages": choice.stages}
            | ({"plan": type(choice.plan).__name__, "fields": choice.plan.pinned()} if choice.plan else {})
            | ({"transposed": True} if choice.transposed else {})
            | ({"order": choice.order} if choice.order else {})
            for choice in self.kernels
        ]
        data = {"format": NAME, "version": self.version, "function": self.function, "target": self.target}
        data |= {} if self.persistent is None else {"persistent": self.persistent}
        data |= {"chunks": dict(self.chunks)} if self.chunks else {}
        return json.dumps(data | {"kernels": kernels}, indent=2) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, which `flydsl.schedule.load` reads."""
        try:
            write_atomically(Path(path).resolve(), self.to_json().encode())
        except OSError as error:
            raise ArgumentError(f"path: cannot write {path}: {error.strerror}") from error

    @staticmethod
    def from_json(text: str | bytes, origin: str = "JSON text") -> RecordedSchedule:
        try:
            # As bytes, its encoding is detected and a byte order mark skipped.
            data = json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=_without_repeats)
            return _read(data, origin)
        except json.JSONDecodeError as error:
            problem = f"line {error.lineno}, column {error.colno} is not JSON ({error.msg})"
        except ScheduleError as error:
            problem = error.message
        except (ValueError, RecursionError) as error:
            problem = str(error)
        raise ArgumentError(f"{origin} cannot be read as a schedule: {problem[:300]}")


def load(path: str | os.PathLike[str]) -> RecordedSchedule:
    """Reads what `program.schedule.save` wrote, or a tuning result of the disk cache. It gives a schedule function."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ArgumentError(f"path: cannot read {path}: {error.strerror}") from error
    if re.match(rb"[0-9a-f]{64}\n", data):  # the cache's checksum
        return _of_tuning(data[65:], Path(path).name)
    return RecordedSchedule.from_json(data, Path(path).name)


def _of_tuning(body: bytes, origin: str) -> RecordedSchedule:
    try:
        entry = json.loads(body)
    except (ValueError, RecursionError):
        entry = None
    match entry:
        case {"format": 1, "schedule": str(text)}:
            return RecordedSchedule.from_json(text, origin)
        case {"format": 1, "schedule": None}:  # the default plans won
            return RecordedSchedule("any function", "any target", (), origin)
    raise ArgumentError(f"{origin} cannot be read as a schedule: it is not a tuning result of format 1")


def record(scheduled: Scheduled, better: Mapping[int, Plan] | None = None) -> RecordedSchedule:
    """`better` replaces the plans of some of `scheduled.fused`, by position."""
    packed = {part for kernel in scheduled.kernels for part in kernel.parts}
    kernels = []
    for position, group in enumerate(scheduled.fused):
        if choice := choice_of(group, scheduled):
            plan = None if group.kernels[0] in packed else choice.plan  # a pinned kernel would leave its pack
            kernels.append(replace(choice, plan=(better or {}).get(position, plan)))
    persistent = scheduled.persistent.arguments["blocks"] or 0 if scheduled.persistent else None
    chunks = tuple(chunks_of(scheduled.function).items())
    made_for = scheduled.function.name, scheduled.target.name
    return RecordedSchedule(*made_for, tuple(kernels), persistent=persistent, chunks=chunks)


def _call(choice: KernelChoice) -> list[str]:
    names = [json.dumps(name, ensure_ascii=False) for name in choice.stages]
    extras = ["transposed=True"] * choice.transposed + [f"order={choice.order}"] * bool(choice.order)
    plan = [f"plan={spelled(choice.plan)}"] if choice.plan else []
    if len(line := f"    s.kernel({', '.join(names + plan + extras)})") <= LINE_LENGTH:
        return [line]
    planned = _filled(plan, 8)
    if choice.plan and len(planned[0]) > LINE_LENGTH:
        planned = [f"        plan={type(choice.plan).__name__}(", *_filled(_settings(choice.plan), 12), "        ),"]
    return ["    s.kernel(", *_filled(names, 8), *planned, *_filled(extras, 8), "    )"]


def _filled(arguments: list[str], indent: int) -> list[str]:
    lines: list[str] = []
    for argument in arguments:
        if lines and len(lines[-1]) + len(argument) + 2 <= LINE_LENGTH:
            lines[-1] += f" {argument},"
        else:
            lines.append(f"{' ' * indent}{argument},")
    return lines


def choice_of(group: Fused, scheduled: Scheduled) -> KernelChoice | None:
    """None for what a schedule cannot name: a hand-written launcher."""
    names = tuple(value.name for value in group.members)
    if group.region is None:
        return None
    space = group.region.space
    transposed = bool(group.region.products) and space.col_axes != (2,)
    order = (*space.row_axes, *space.col_axes) if group.reordered else None
    return KernelChoice(names, group.main.plan, transposed, order)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _entries(data: Any, where: str, required: Mapping[str, type], optional: Mapping[str, type]) -> dict[str, Any]:
    """An unknown key is refused, since it may be a misspelt directive. A null is a key left out."""
    if not isinstance(data, dict):
        raise ValueError(f"{where} is not an object")
    kinds, given = {**required, **optional}, {key: _whole(value) for key, value in data.items() if value is not None}
    for key, value in given.items():
        if key not in kinds:
            raise ValueError(f"{where} has the unknown key {key!r}; it takes {', '.join(kinds) or 'none'}")
        if not isinstance(value, kinds[key]):
            raise ValueError(f"{where} has {key!r}: {value!r}, which is not of type {kinds[key].__name__}")
    for key in required.keys() - given.keys():
        raise ValueError(f"{where} lacks {key!r}")
    return given


def _whole(value: Any) -> Any:
    """JSON does not tell 4 from 4.0, and has no tuples."""
    if isinstance(value, list):
        return tuple(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read(data: Any, origin: str) -> RecordedSchedule:
    if not isinstance(data, dict) or data.get("format") != NAME:
        raise ValueError(f'it lacks "format": "{NAME}"')
    version = _whole(data.get("version"))
    if type(version) is not int or not 1 <= version <= VERSION:
        advice = "; upgrade flydsl" if type(version) is int and version > VERSION else ""
        raise ValueError(f"its version is {version!r}, and this flydsl reads 1 to {VERSION}{advice}")
    required = {"format": str, "version": int, "kernels": tuple}
    top = _entries(data, "the file", required, {"function": str, "target": str, "persistent": int, "chunks": dict})
    kernels = tuple(_read_kernel(entry, f"kernels[{k}]") for k, entry in enumerate(top["kernels"]))
    chunks = _entries(top.get("chunks", {}), "chunks", {}, dict.fromkeys(top.get("chunks", ()), int))
    made_for = top.get("function", "a graph"), top.get("target", "any target")
    return RecordedSchedule(*made_for, kernels, origin, version, top.get("persistent"), tuple(chunks.items()))


def _read_kernel(data: Any, where: str) -> KernelChoice:
    entry = _entries(data, where, {"stages": tuple}, {"plan": str, "fields": dict, "transposed": bool, "order": tuple})
    if not entry["stages"] or not all(isinstance(name, str) for name in entry["stages"]):
        raise ValueError(f"{where} needs a list of names as its stages, not {data['stages']!r}")
    plan = None
    if "plan" in entry or "fields" in entry:
        if (kind := records().get(entry.get("plan", ""))) is None:
            raise ValueError(f"{where} has the plan {entry.get('plan')!r}; use one of {', '.join(records())}")
        known = {field.name: object for field in fields(kind)}
        plan = kind(**_entries(entry.get("fields", {}), f"{where}.fields", {}, known))
    return KernelChoice(entry["stages"], plan, entry.get("transposed", False), entry.get("order"))
