"""The call path of `@fg.jit`: one lookup from the arguments to prepared launches."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from flydsl.abi import TensorSpec
from flydsl.graph.ir.outlines import handwritten_code
from flydsl.graph.tracing.interception import probe
from flydsl.graph.tracing.retracing import compile_either
from flydsl.graph.tracing.traced import Traced
from flydsl.runtime import placement
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.guards import Guards, Hint
from flydsl.runtime.launch.arguments import constant_key
from flydsl.runtime.program.executable import MAX_PREPARED, Pack
from flydsl.runtime.program.execution import Execution
from flydsl.runtime.program.program import Program, compile_function
from flydsl.runtime.program.shortcut import Repeat, shortcut
from flydsl.targets import Target, get_target

if TYPE_CHECKING:
    from flydsl.graph.autodiff.recording import Recording

Trace = Callable[[tuple[TensorSpec, ...], Any, bool], Traced]  # of specs, static arguments, and whether to record
Key = tuple[tuple[TensorSpec, ...], Hashable, Target]

_MOST_EARLIER = 64


class _Handwritten:
    """The hand-written functions of a graph, as they are now. Equal graphs say nothing about what those do."""

    def __init__(self, code: list[Any]) -> None:
        self._key, self.guards = constant_key(code), Guards(code)

    def is_still(self, code: list[Any]) -> bool:
        return self._key == constant_key(code) and self.guards.hold()


@dataclass
class _Entry:
    program: Program
    traced: Traced
    code: _Handwritten
    recorded: tuple[Recording, _Handwritten] | None = None


@dataclass(frozen=True, slots=True)
class Call:
    """What runs arguments of one layout."""

    execution: Execution
    pack: Pack
    traced: Traced
    recording: Recording | None


class _Shortcut(NamedTuple):
    execution: Execution
    pack: Pack
    needs_pytorch: Callable[[], Any]
    repeat: Repeat  # quicker, for as long as the arguments stay alike


class Dispatcher:
    """The programs of one function.

    Unless guards prove that all which `watch` reads is unchanged, the function is traced again before a program runs.
    An equal graph keeps its program.
    """

    def __init__(
        self, trace: Trace, schedule: Any = None, target: str | Target | None = None, watch: Any = None
    ) -> None:
        self._trace, self._schedule, self._watch = trace, schedule, watch
        self._target = None if target is None else get_target(target)
        self._guards = self._schedule_guards = Guards()
        self._guarded: list[Hashable] = []  # the static arguments that the guards cover
        self._entries: dict[Key, _Entry] = {}
        self._earlier: dict[Key, _Entry] = {}  # those that await a new trace
        self._calls: dict[Hashable, Call] = {}
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        # Repeats an earlier call on GPU tensors without taking its arguments apart. It gives None if there was none.
        self.recall: Repeat = self._look_up
        self._hint = Hint()

    @property
    def programs(self) -> list[Program]:
        return [entry.program for entry in self._entries.values()]

    def __call__(
        self, values: Sequence[Any], static: Hashable, names: Sequence[str], given: Sequence[Any] | None = None
    ) -> Any:
        """`given`, if the call had no keywords, is its arguments as they came: `recall` will know them again."""
        key, addresses, owners = arrays.scan(values, names)
        call = self._call(key, values, static, names, False)
        if given is not None and call.execution.needs_only_addresses:
            seen = arrays.glance(given)
            if seen is not None and seen[1] == addresses:  # not so where a default is an array
                needs_pytorch = _needs_pytorch(values)
                holds = functools.partial(self._still_holds, self._shortcuts)
                repeat = shortcut(given, call.execution, call.pack, needs_pytorch, holds, self._look_up)
                self._shortcuts[seen[0]] = _Shortcut(call.execution, call.pack, needs_pytorch, repeat)
        return call.pack(call.execution(values, addresses, owners))

    def run(
        self, values: Sequence[Any], static: Hashable, names: Sequence[str], record: bool
    ) -> tuple[list[Any], Call]:
        """The flat results, and what gave them. With `record`, that has the recording of this very graph."""
        key, addresses, owners = arrays.scan(values, names)
        call = self._call(key, values, static, names, record)
        return call.execution(values, addresses, owners), call

    def _look_up(self, args: Sequence[Any]) -> Any:
        seen = arrays.glance(args) if (shortcuts := self._shortcuts) else None
        if seen is None or (found := shortcuts.get(seen[0])) is None:
            return None
        if found.needs_pytorch() or not self._still_holds(shortcuts):
            return None
        self.recall = found.repeat
        return found.pack(found.execution.run_addresses(seen[1]))

    def _still_holds(self, shortcuts: object) -> bool:
        """Of what was found among `shortcuts`, which another thread may have dropped since."""
        return (
            shortcuts is self._shortcuts
            and self._guards.hold()
            and (self._schedule is None or self._schedule_guards.hold(True))
        )

    def _forget_calls(self) -> None:
        self._calls, self._shortcuts, self.recall = {}, {}, self._look_up

    def adopt(
        self, program: Program, traced: Traced, values: Sequence[Any], static: Hashable, names: Sequence[str]
    ) -> None:
        """Has later calls with arguments like these run `program`."""
        self._check_guards()
        code = _Handwritten(handwritten_code(traced.function.nodes))
        self._enter((tuple(map(arrays.describe, values, names)), static, program.target), _Entry(program, traced, code))
        self._forget_calls()

    def _check_guards(self) -> None:
        """A schedule cannot change what is computed, so one that is in doubt counts as unchanged."""
        if self._schedule is not None and not self._schedule_guards.hold(True):
            self._earlier = {}
        elif not self._guards.hold():
            self._earlier = dict(
                list((self._earlier | self._entries).items())[-max(_MOST_EARLIER, len(self._entries)) :]
            )
        else:
            return
        self._entries = {}
        self._forget_calls()

    def _call(self, key: Hashable, values: Sequence[Any], static: Hashable, names: Sequence[str], record: bool) -> Call:
        self._check_guards()
        call = self._calls.get((key, static))
        if call is None or (record and call.recording is None):
            if len(self._calls) >= MAX_PREPARED:
                self._forget_calls()
            entry = self._entry(values, static, names, record)
            execution = entry.program.execution_for(key, values)
            call = Call(execution, _quick_pack(entry.traced), entry.traced, entry.recorded and entry.recorded[0])
            self._calls[key, static] = call
        return call

    def _entry(self, values: Sequence[Any], static: Hashable, names: Sequence[str], record: bool) -> _Entry:
        given = list(map(arrays.view, values, names))
        key = tuple(array.spec for array in given), static, self._target or placement.choose_target(given)
        known = _find(self._entries, key)
        if known is not None and (known.recorded or not record):
            return known
        traced = self._trace(key[0], static, record)
        code, old = handwritten_code(traced.function.nodes), known or _find(self._earlier, key)
        if old is not None and old.traced.outline == traced.outline and old.code.is_still(code):
            entry = _Entry(old.program, old.traced, old.code)
        else:
            traced, program = compile_either(
                traced,
                lambda: self._trace(key[0], static, record),
                lambda each: compile_function(each.function, key[2], self._schedule, lazy=True),
            )
            entry = _Entry(program, traced, _Handwritten(code))
        if traced.recording is not None:
            entry.recorded = _recorded(traced.recording, old.recorded if old and old.program is entry.program else None)
        self._enter(key, entry)
        return entry

    def _enter(self, key: Key, entry: _Entry) -> None:
        self._earlier.pop(key, None)
        self._entries.pop(key, None)
        self._entries[key] = entry
        self._schedule_guards = Guards(self._schedule)
        statics = [static for _, static, _ in list(self._entries)]
        if self._guards.doubt is None or statics != self._guarded or not self._guards.hold(True):
            self._guards, self._guarded = Guards(self._watch, *statics), statics
        self._hint.after_trace(entry.program.name, self._guards.doubt)


def _needs_pytorch(values: Sequence[Any]) -> Callable[[], Any]:
    """Gives a test of whether autograd or a transform has to see a call on tensors like these."""
    if (torch := sys.modules.get("torch")) is None:
        return bool
    is_watched = probe(torch)
    return (lambda: torch.is_grad_enabled() or is_watched()) if any(x.requires_grad for x in values) else is_watched


def _recorded(new: Recording, old: tuple[Recording, _Handwritten] | None) -> tuple[Recording, _Handwritten]:
    """An equal recording is kept, with the derivatives that have been compiled from it."""
    code = handwritten_code(new.nodes)
    if old is not None and old[0].outline == new.outline and old[1].is_still(code):
        return old
    handwritten = _Handwritten(code)
    new.is_code_unchanged = lambda: handwritten.guards.hold(True)
    return new, handwritten


def _find(entries: dict[Key, _Entry], key: Key) -> _Entry | None:
    """A dynamic program is kept under its first arguments. Of several, the latest wins, since it may be tuned."""
    for other, entry in reversed(list(entries.items())):
        if entry.program.signature and other[1:] == key[1:] and entry.program.is_meant_for(key[0]):
            return entry
    return entries.get(key)


def _quick_pack(traced: Traced) -> Pack:
    """The usual results, one array or a flat tuple, need no walk over a tree."""
    if traced.results.kind == "array":
        return operator.itemgetter(0)
    is_flat = traced.results.kind is tuple and all(child.kind == "array" for child in traced.results.children)
    return tuple if is_flat else traced
