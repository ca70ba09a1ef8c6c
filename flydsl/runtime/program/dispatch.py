"""The call path of `@fg.jit`: one lookup from the arguments to prepared launches."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from flydsl.abi import TensorSpec
from flydsl.graph.ir.core import Function
from flydsl.runtime import placement
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.launch.guards import Guards
from flydsl.runtime.program.executable import MAX_PREPARED, Pack, single_or_tuple
from flydsl.runtime.program.execution import Execution
from flydsl.runtime.program.program import Program, compile_function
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
        self._shortcuts: dict[Hashable, tuple[Execution, Pack]] = {}

    def __call__(
        self,
        values: Sequence[Any],
        static: Hashable = (),
        names: Sequence[str] | None = None,
        given: Sequence[Any] | None = None,
    ) -> Any:
        """`given`, if the call had no keywords, is its arguments as they came: `recall` will know them again."""
        key, addresses, owners = arrays.scan(values, names)
        if not self._guards.hold():
            self._programs, self._calls, self._shortcuts = {}, {}, {}
        call = self._calls.get((key, static))
        if call is None:
            if len(self._calls) >= MAX_PREPARED:
                self._calls, self._shortcuts = {}, {}
            call = self._calls[key, static] = self._prepare(values, static, names)
        if given is not None and call[0].needs_only_addresses:
            seen = arrays.glance(given)
            if seen is not None and seen[1] == addresses:  # not so where a default is an array
                self._shortcuts[seen[0]] = call
        return call[1](call[0](values, addresses, owners))

    def recall(self, args: Sequence[Any]) -> Any:
        """Repeats an earlier call on GPU tensors without taking its arguments apart. None if there was none."""
        seen = arrays.glance(args) if self._shortcuts else None
        call = None if seen is None else self._shortcuts.get(seen[0])
        if seen is None or call is None or not self._guards.hold():
            return None
        return call[1](call[0].run_addresses(seen[1]))

    def adopt(self, program: Program, values: Sequence[Any], static: Hashable, names: Sequence[str]) -> None:
        """Has later calls with arguments like these run `program`."""
        if not self._guards.hold():
            self._programs = {}
        specs = tuple(map(arrays.describe, values, names))
        self._enter(specs, static, program, program.pack)
        self._calls, self._shortcuts = {}, {}

    def _enter(self, specs: Hashable, static: Hashable, program: Program, pack: Pack | None) -> tuple[Program, Pack]:
        self._guards = Guards(self._watch, self._schedule, static, *(seen for _, seen, _ in list(self._programs)))
        entry = (program, _quick_pack(pack, len(program.function.outputs)))
        self._programs.pop((specs, static, program.target), None)
        self._programs[specs, static, program.target] = entry
        return entry

    def _find(self, specs: Sequence[TensorSpec], static: Hashable, target: Target) -> tuple[Program, Pack] | None:
        """A dynamic program is kept under its first arguments. Of several, the latest wins, since it may be tuned."""
        for (_, *rest), entry in reversed(list(self._programs.items())):
            if entry[0].signature and rest == [static, target] and entry[0].is_meant_for(specs):
                return entry
        return self._programs.get((specs, static, target))

    def _prepare(self, values: Sequence[Any], static: Hashable, names: Sequence[str] | None) -> tuple[Execution, Pack]:
        given = [arrays.view(value, names[at] if names else f"argument {at}") for at, value in enumerate(values)]
        specs, target = tuple(array.spec for array in given), self._target or placement.choose_target(given)
        entry = self._find(specs, static, target)
        if entry is None:
            function, pack = self._trace(specs, static)
            entry = self._enter(specs, static, compile_function(function, target, self._schedule, lazy=True), pack)
        return entry[0].prepare(values), entry[1]


def _quick_pack(pack: Pack | None, count: int) -> Pack:
    """The usual results, one array or a flat tuple, need no walk over a tree."""
    marks = [object() for _ in range(count)]
    shape = (pack or single_or_tuple)(list(marks))
    if shape is marks[0]:
        return operator.itemgetter(0)
    return tuple if type(shape) is tuple and shape == tuple(marks) else pack or single_or_tuple
