"""Programs in the disk cache, so that another process neither plans them nor traces their kernels."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flydsl.errors import Location
from flydsl.graph.ir.core import Function
from flydsl.graph.ir.identity import Unidentified, identity
from flydsl.runtime import cache, dump
from flydsl.runtime.export import saved
from flydsl.runtime.launch.launcher import Launcher
from flydsl.runtime.program import workers
from flydsl.runtime.program.executable import Executable
from flydsl.runtime.program.execution import BufferPlan
from flydsl.runtime.program.program import Program, compile_function, lines_in_names
from flydsl.runtime.tuning.results import tuning_from_json, tuning_to_json
from flydsl.sizes import domain_of, storing
from flydsl.targets import Target

if TYPE_CHECKING:
    from flydsl.lower.steps import Lowered
    from flydsl.sizes.domain import Domain


class StoredProgram(Program):
    """It is planned only when something asks about its plans."""

    def __init__(self, function: Function, target: Target, buffers: BufferPlan) -> None:
        self.function, self.tuning, self._variants = function, None, []
        self._schedule = self._own_schedule = None
        Executable.__init__(self, function.name, [value.name for value in function.inputs], target, buffers, None, None)

    @functools.cached_property
    def _planned(self) -> Program:
        return self.rescheduled(None)

    @functools.cached_property
    def lowered(self) -> Lowered:  # type: ignore[override]
        return self._planned.lowered

    def source(self) -> str:
        return self._planned.source()


def recall_or_compile(
    function: Function, target: Target, tag: object = "", tune: Callable[[Program], Program] | None = None
) -> Program:
    """Under the default schedule, or as `tune` leaves it. `tag` is one more part of the key, and tells how it tunes.

    Binaries are made when they are needed.
    """

    def make() -> Program:
        program = compile_function(function, target, lazy=True)
        return tune(program) if tune else program

    domain = domain_of(extent for value in function.inputs for extent in value.shape)
    try:
        graph, lines = identity(function)
    except Unidentified:
        return make()
    key = cache.digest(graph, _ranges(domain), dataclasses.astuple(target), tag, lines_in_names() and lines)
    read = functools.partial(_read, function, target, domain, lines)
    if not dump.wanted() and (program := cache.load("programs", key, read)):
        return program
    if (program := make()).tuning or not tune:  # without a GPU, nothing is tuned
        workers.afterwards(functools.partial(_store, key, program, lines))
    return program


def _store(key: str, program: Program, lines: list[Location]) -> None:
    if not any(kernel.ir.libraries for launcher in program.buffers.launchers for kernel in launcher.kernels):
        tuning = program.tuning and tuning_to_json(program._own_schedule, program.tuning)
        plan = saved.plan_to_json(program, Launcher.to_json)
        cache.store("programs", key, {"lines": list(map(str, lines)), "tuning": tuning, **plan})


def _ranges(domain: Domain | None) -> object:
    """What tracing has assumed. The example is left out, so that a process may begin with any size in the ranges."""
    if domain is None:
        return None
    return [symbol.bounds for symbol in domain.symbols.values()], list(map(str, domain.guards.values()))


def _read(
    function: Function, target: Target, domain: Domain | None, lines: list[Location], entry: dict[str, Any]
) -> StoredProgram | None:
    """None if an assertion names a line that has moved, or if planning assumed sizes that this example lacks."""
    now = dict(zip(entry["lines"], lines, strict=True))
    moved = [old for old, line in now.items() if old != str(line)]
    texts = [kernel["text"] for launcher in entry["launchers"] for kernel in launcher["kernels"]]
    if any(old in text for old in moved for text in texts):
        return None
    sizes = storing.Reader(entry["sizes"], domain)
    if not sizes.fits_example:
        return None
    for step in entry["steps"]:
        step["lines"] = [now.get(str(Location(*old)), old) for old in step["lines"]]
        step["origins"] = {text: now.get(str(Location(*old)), old) for text, old in step["origins"].items()}
    program = StoredProgram(function, target, saved.read_plan(entry, sizes, lambda x: Launcher.from_json(x, target)))
    if entry["tuning"]:
        program._own_schedule, program.tuning = tuning_from_json(entry["tuning"])
    return program
