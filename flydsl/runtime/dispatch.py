"""The call path of `@fg.jit`: one lookup from the arguments to prepared launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from flydsl.abi import TensorSpec
from flydsl.graph.ir import Function
from flydsl.runtime import arrays, placement
from flydsl.runtime.execution import Execution
from flydsl.runtime.guards import Guards
from flydsl.runtime.program import Pack, Program, compile_function, single_or_tuple
from flydsl.targets import Target, get_target

Trace = Callable[[tuple[TensorSpec, ...], Any], tuple[Function, Pack | None]]


class Dispatcher:
    """The programs of one function. They are dropped when a constant that the function `watch` reads has changed."""

    def __init__(
        self, trace: Trace, schedule: Any = None, target: str | Target | None = None, watch: Any = None
    ) -> None:
        self._trace, self._schedule, self._watch = trace, schedule, watch
        self._target = None if target is None else get_target(target)
        self._guards = Guards()
        self._programs: dict[tuple[Hashable, Hashable, Target], tuple[Program, Pack]] = {}
        self._calls: dict[Hashable, tuple[Execution, Pack]] = {}

    def __call__(self, values: Sequence[Any], static: Hashable = (), names: Sequence[str] | None = None) -> Any:
        key, addresses, _held = arrays.scan(values, names)
        if not self._guards.hold():
            self._programs, self._calls = {}, {}
        call = self._calls.get((key, static))
        if call is None:
            call = self._calls[key, static] = self._prepare(values, static, names)
        return call[1](call[0](values, addresses))

    def _prepare(self, values: Sequence[Any], static: Hashable, names: Sequence[str] | None) -> tuple[Execution, Pack]:
        given = [arrays.view(value, names[at] if names else f"argument {at}") for at, value in enumerate(values)]
        specs, target = tuple(array.spec for array in given), self._target or placement.choose_target(given)
        entry = self._programs.get((specs, static, target))
        if entry is None:
            function, pack = self._trace(specs, static)
            program = compile_function(function, target, self._schedule, lazy=True)
            self._guards = Guards(self._watch, self._schedule, static, *(seen for _, seen, _ in list(self._programs)))
            entry = self._programs[specs, static, target] = (program, pack or single_or_tuple)
        return entry[0].prepare(values), entry[1]
