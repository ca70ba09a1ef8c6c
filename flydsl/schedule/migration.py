"""Fits a schedule of format 1 to a graph in which some operations have other stages than they had then."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from flydsl.errors import ScheduleError, user_location
from flydsl.graph.ir.core import Function, Value
from flydsl.graph.ir.nodes import keeps_name, operation
from flydsl.graph.ops.revisions import DEPTHWISE, OVERLAP_ADD
from flydsl.schedule.fusion.copies import original_name
from flydsl.schedule.fusion.stages import ANCHORS, is_anchor
from flydsl.schedule.language.recorded import KernelChoice, RecordedSchedule
from flydsl.schedule.pipeline import Scheduled, ScheduleFunction, schedule_function
from flydsl.targets import Target

_NUMBERED = re.compile(r"([a-z]\w*?)_?(\d+)")  # the name of a value that the user did not name


def schedule_any_format(function: Function, target: Target, schedule: ScheduleFunction | None) -> Scheduled:
    try:
        return schedule_function(function, target, schedule)
    except ScheduleError:
        old = schedule if isinstance(schedule, RecordedSchedule) and schedule.version == 1 else None
        if old and (migrated := _Migration(function, target, old).run()):
            return migrated
        raise


def _former_kind(value: Value) -> str | None:
    """What an anchor was in format 1. None if it had no counterpart."""
    node = value.node
    if node.op == "reduce" and node.revised == DEPTHWISE:
        return None if node.operands[0].node.op == "reduce" else "dot"  # a filter's gradient has two levels
    return "scatter" if node.op == "reduce" and node.revised == OVERLAP_ADD else node.op


class _Migration:
    def __init__(self, function: Function, target: Target, old: RecordedSchedule) -> None:
        self._function, self._target, self._old = function, target, old
        self._values = {value.name: value for node in function.nodes for value in node.results}
        self._former: dict[str | None, list[Value]] = defaultdict(list)
        for value in self._values.values():
            if is_anchor(value) and not keeps_name(value) and not value.node.prefix:
                self._former[_former_kind(value)].append(value)
        self._listed: dict[str, list[str]] = defaultdict(list)  # the schedule's unnamed anchors of each kind, in order
        names = (name for choice in old.kernels for name in choice.stages if not self._is_named(name))
        for match in sorted(filter(None, map(_NUMBERED.fullmatch, names)), key=lambda match: int(match[2])):
            if match[1] in ANCHORS:
                self._listed[match[1]].append(match[0])
        self._anchors = {name: self._values.get(name) for names in self._listed.values() for name in names}
        for kind, listed in self._listed.items():
            if len(listed) == len(self._former[kind]):
                self._anchors |= zip(listed, self._former[kind], strict=True)
        self._kept: list[KernelChoice] = []
        self._dropped: list[KernelChoice] = []
        self._result: Scheduled | None = None

    def run(self) -> Scheduled | None:
        """None if revised operations do not explain why the schedule does not fit."""
        nodes = self._function.nodes
        operations = list(dict.fromkeys(node.revised for node in nodes if node.revised))
        if not (operations and self._is_related() and self._settle(self._old.kernels)):
            return None
        if not self._kept and self._old.function != self._function.name:  # nothing says that it is this graph's
            return None
        if self._dropped:
            stages = "; ".join(", ".join(choice.stages) for choice in self._dropped)
            message = (
                f"{self._old.origin or 'a recorded schedule'} has format 1, and since then the stages of "
                f"{', '.join(operations)} have changed. Default plans replace its kernels of {stages}. "
                "Any other kernel keeps its plan. Save program.schedule to end this warning"
            )
            warnings.warn_explicit(message, RuntimeWarning, *(user_location() or ("flydsl", 0)))
        return self._result or self._default

    def _is_named(self, name: str) -> bool:
        return name in self._values and keeps_name(self._values[name])

    def _is_related(self) -> bool:
        """Whether the graph has the stages that the user named, and as many anchors as its operations had then."""
        names = (original_name(name) or name for choice in self._old.kernels for name in choice.stages)
        if not all(name in self._values or _NUMBERED.fullmatch(name) for name in names):
            return False
        if self._old.function == self._function.name != "lambda":  # it may have been cut down by hand
            return True
        convolutions = sum("convolution" in value.node.revised for value in self._values.values() if is_anchor(value))
        for kind in ANCHORS[:-1]:  # launchers are not listed
            extra = len(self._listed[kind]) - len(self._former[kind])
            if not 0 <= extra <= convolutions * (kind == "scatter"):  # the gradient of its images had one
                return False
        return True

    def _settle(self, choices: Sequence[KernelChoice]) -> bool:
        """Keeps or drops each of them. Most fit, so they are tried by halves."""
        forms = [list(self._forms(choice)) for choice in choices]
        if len(choices) > 1:
            half = len(choices) // 2
            fit = all(forms) and self._keep([each[0] for each in forms])
            return fit or (self._settle(choices[:half]) and self._settle(choices[half:]))
        if any(self._keep([form]) for form in forms[0]):
            return True
        self._dropped += choices
        return not self._is_unchanged(choices[0])

    def _now(self, name: str) -> Value | None:
        return self._anchors[name] if name in self._anchors else self._values.get(original_name(name) or name)

    def _is_sure(self, name: str) -> bool:
        """Whether `_now` gives what the name stood for. The number of an elementwise value may have moved."""
        return name in self._anchors or self._is_named(name)

    def _is_unchanged(self, choice: KernelChoice) -> bool:
        """Whether it is about anchors that are what they were, so that it did not fit them in format 1 either."""
        values = [self._now(name) for name in choice.stages if self._is_sure(name)]
        anchored = any(value and is_anchor(value) for value in values)
        return anchored and all(value and not value.node.revised for value in values)

    def _forms(self, choice: KernelChoice) -> Iterator[KernelChoice]:
        """The choice under today's names, and then its sure stages, with and without those that fusion adds."""
        values = {name: self._now(name) for name in choice.stages}
        sure = [value for name, value in values.items() if self._is_sure(name)]
        if not all(value and (not is_anchor(value) or _former_kind(value) == value.node.op) for value in sure):
            return
        today = {name: value.name if value and name in self._anchors else name for name, value in values.items()}
        if all(value and (self._is_sure(name) or self._kept_its_number(value)) for name, value in values.items()):
            yield replace(choice, stages=tuple(today.values()))
        known = {value for value in sure if value}
        if not known or len(sure) == len(values) or any(value.node.revised == "convolution" for value in known):
            return  # a convolution needs the kernels that prepare its operands, which a listed one would absorb
        for group in self._default.fused:
            anchors = {value for value in group.members if is_anchor(value) and not value.node.prefix}
            if anchors <= known <= set(group.members):
                yield replace(choice, stages=tuple(value.name for value in group.members))
        yield replace(choice, stages=tuple(today[name] for name in values if self._is_sure(name)))

    @cached_property
    def _default(self) -> Scheduled:
        return schedule_function(self._function, self._target)

    def _kept_its_number(self, value: Value) -> bool:
        """As far as can be told: no revised operation has a value of its kind ahead of it."""
        nodes = self._function.nodes
        earlier = nodes[: nodes.index(value.node) + 1]
        return not any(node.revised and operation(node) == operation(value.node) for node in earlier)

    def _keep(self, choices: list[KernelChoice]) -> bool:
        schedule = replace(self._old, kernels=(*self._kept, *choices))
        try:
            self._result = schedule_function(self._function, self._target, schedule)
        except ScheduleError:
            return False
        self._kept += choices
        return True
