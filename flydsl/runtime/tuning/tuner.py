"""`f.tune`: shares the time among a program's kernels, searches each one's plan, and remembers the result."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from flydsl.backend.devices.device import Gpu
from flydsl.errors import ArgumentError, ScheduleError, user_location
from flydsl.lower import expand
from flydsl.runtime import cache, environment, placement
from flydsl.runtime.arrays import memory
from flydsl.runtime.program.program import Program
from flydsl.runtime.tuning import trials
from flydsl.runtime.tuning.fusions import search_fusions
from flydsl.runtime.tuning.results import FORMAT, Report, tuning_from_json, tuning_to_json, with_origin
from flydsl.runtime.tuning.search import Search, Tally, rounds_for, wins
from flydsl.runtime.tuning.trials import Storage, Timer, Trial
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.language.recorded import RecordedSchedule, choice_of, record
from flydsl.schedule.pipeline import Fused
from flydsl.schedule.plans.candidates import Candidate, Space
from flydsl.schedule.plans.records import Plan

DEFAULT_SECONDS = 30
FUSION_SHARE = 1 / 3  # of the time, at most


def tune(program: Program, values: Sequence[Any], seconds: float | None = None, *, like: Any = None) -> Program:
    """`values` and `like` are as for `program.run`. The arrays are only read."""
    seconds = DEFAULT_SECONDS if seconds is None else seconds
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds: expected a positive number, not {seconds!r}")
    deadline = time.monotonic() + seconds
    given, witnesses = program.check_arguments(values, like)
    place = placement.place(witnesses, program.target)
    timer = None if environment.flag("COMPILE_ONLY") else trials.timer_for(place.gpu, program.target)
    if timer is None:
        message = f"{program.name} was not tuned, since it does not run on a GPU here; it keeps its default plans"
        warnings.warn_explicit(message, RuntimeWarning, *(user_location() or ("flydsl", 0)))
        return program
    if not program.lowered.steps:
        return program

    program, device = program.for_layouts(given), place.gpu.name if place.gpu else "the simulator"
    key = cache.digest("program", device, program.target.name, _identity(program))
    if tuned := cache.load("tuning", key, lambda entry: _recall(program, entry, seconds)):
        return tuned
    if place.gpu:
        place.gpu.synchronize()  # the arguments may still be on their way, on any stream
    with memory.staged(place, given, ()) as moved:
        addresses, sizes, tally, fused = [array.address for array in moved], program.sizes_for(given), Tally(), program
        if program._own_schedule is None and not set(program.lowered.inputs) & set(program.lowered.outputs):
            until = deadline - (1 - FUSION_SHARE) * seconds
            fused = search_fusions(program, addresses, sizes, place.gpu, timer, tally, until)
        inputs = dict(zip(fused.lowered.inputs, addresses, strict=True))
        schedule, report = _Session(fused, place.gpu, inputs, timer, sizes, tally).run(
            program, device, seconds, deadline
        )
    cache.store("tuning", key, tuning_to_json(schedule, report))
    return _with(program, with_origin(schedule, report), report)


def _group_identity(program: Program, group: Fused) -> Hashable:
    """Equal for groups that have the same candidates, and the same times."""
    steps = [expand(kernel, program.lowered.scheduled) for kernel in group.kernels]
    layouts = [(b.dtype, b.shape, b.strides, b.alignment) for step in steps for b in (*step.reads, *step.writes)]
    return repr(([step.source for step in steps], layouts, group.pins.kind, sorted(group.pins.values.items())))


def _identity(program: Program) -> object:
    groups = program.lowered.scheduled.fused
    captured = [kernel.fingerprint for kernel in program.kernels if any(s.captured for s in program.lowered.steps)]
    ranges = [symbol.bounds for symbol in program.signature.symbols.values()] if program.signature else []
    return [_group_identity(program, group) for group in groups], str(program.schedule), captured, ranges


def _recall(program: Program, entry: Any, seconds: float) -> Program | None:
    """A search that ran out of time is repeated when it is given more."""
    if entry["format"] != FORMAT:
        return None
    schedule, report = tuning_from_json(entry)
    return _with(program, schedule, report) if report.finished or report.seconds >= seconds else None


def _with(program: Program, schedule: RecordedSchedule | None, report: Report) -> Program:
    tuned = program.rescheduled(schedule)
    tuned.tuning = report
    return tuned


class _Progress:
    """On a terminal one line is rewritten; elsewhere a line appears every few seconds."""

    def __init__(self, name: str) -> None:
        self._name, self._start, self._last, self._length = name, time.monotonic(), -math.inf, 0

    def show(self, text: str, final: bool = False) -> None:
        now, live = time.monotonic(), sys.stderr.isatty()
        if live or final or now - self._last >= 5:
            line = f"{self._name}, {now - self._start:.0f} s: {text}"
            start, end = ("\r", "\n" * final) if live else ("", "\n")
            print(start + line.ljust(self._length * live), end=end, file=sys.stderr, flush=True)
            self._last, self._length = now, len(line)


class _Session:
    """Each kernel is tried by itself, on the data that the default plans before it leave."""

    def __init__(
        self,
        program: Program,
        gpu: Gpu | None,
        inputs: Mapping[Buffer, int],
        timer: Timer,
        sizes: Mapping[str, int],
        tally: Tally,
    ) -> None:
        self.program, self.gpu, self.inputs, self.timer, self.sizes = program, gpu, inputs, timer, sizes
        scheduled = program.lowered.scheduled
        # A scatter still starts in its result's memory, but no output lies in an input's.
        apart = {buffer: home for buffer, home in scheduled.storage.items() if buffer.role != "output"}
        self.scheduled = dataclasses.replace(scheduled, storage=apart)
        self.live: dict[Buffer, Storage] = {}
        self.progress = _Progress(f"tuning {program.name}")
        self.tally = tally

    def run(
        self, default: Program, device: str, seconds: float, deadline: float
    ) -> tuple[RecordedSchedule | None, Report]:
        self.progress.show(f"timing the default plans on {device}")
        better, microseconds = self._search_all(deadline)
        schedule = record(self.program.lowered.scheduled, better)
        contenders = [default]
        try:
            contenders += [self._assembled(schedule, better)] if better or self.program is not default else []
        except ScheduleError as error:
            self.tally.rejected.append(f"the winners together: {error.message}")
        # Kernels leave data in the cache for each other, so the last word is the whole program's.
        updated = (buffer for buffer in self.inputs if buffer in self.program.lowered.outputs)
        copies = {buffer: Storage(buffer.at(self.sizes), self.gpu) for buffer in updated}
        for buffer, copy in copies.items():
            copy.copy_from(self.inputs[buffer])
        addresses = [copies[buffer].address if buffer in copies else address for buffer, address in self.inputs.items()]
        # A position that the program advances would, over many runs, leave the range of what it indexes.
        counters = [(copy, self.inputs[b]) for b, copy in copies.items() if b.dtype.is_integer and b.dtype.bits >= 32]
        target, whole = self.program.target, []
        for each in (contender.lowered for contender in contenders):
            given = dict(zip(each.inputs, addresses, strict=True))
            whole.append(Trial(each.steps, target, self.gpu, given, self.sizes, counters))
        samples = self.timer(whole, 3 * rounds_for(microseconds))
        won = len(samples) > 1 and wins(samples[1], samples[0])
        times = statistics.median(samples[0]), statistics.median(samples[won])
        report = Report(device, seconds, *times, self.tally.timed, tuple(self.tally.rejected), self.tally.finished)
        self.progress.show(report.outcome, final=True)
        return schedule if won else None, report

    def _assembled(self, schedule: RecordedSchedule, better: Mapping[int, Plan]) -> Program:
        """Only plans that were checked may run, so the schedule has to give exactly those."""
        program = self.program.rescheduled(schedule)
        wanted = [better.get(position, group.main.plan) for position, group in enumerate(self.scheduled.fused)]
        if Counter(wanted) != Counter(group.main.plan for group in program.lowered.scheduled.fused):
            raise ScheduleError("their schedule gives other plans", kind="no plan")
        return program

    def _search_all(self, deadline: float) -> tuple[dict[int, Plan], float]:
        """The winners by position, and the defaults' time. Equal kernels share a search, and slow ones get longer."""
        launched = set(self.scheduled.kernels)  # without the parts of packs, and copies that proved needless
        keys = {
            position: _group_identity(self.program, group)
            for position, group in enumerate(self.scheduled.fused)
            if choice_of(group, self.scheduled) and group.kernels[0] in launched
        }
        times: dict[Hashable, float] = {}
        for position, group in self._walk():
            if position in keys and keys[position] not in times:
                times[keys[position]] = statistics.median(self.timer([self._trial(Candidate(group.kernels))], 5)[0])
        winners: dict[Hashable, Plan | None] = {}
        for position, group in self._walk():
            if position in keys and (key := keys[position]) not in winners:
                left = [each for each in keys.values() if each not in winners]
                share = times[key] * left.count(key) / (sum(times[each] for each in left) or 1)
                until = time.monotonic() + share * (deadline - time.monotonic())
                title = f"kernel {len(winners) + 1} of {len(times)}"
                winners[key] = self._search(group, times[key], until, title)
        better = {position: plan for position, key in keys.items() if (plan := winners[key])}
        return better, sum(times[key] for key in keys.values())

    def _search(self, group: Fused, microseconds: float, deadline: float, title: str) -> Plan | None:
        default, results = Candidate(group.kernels), self._results(group)
        starts = [each.read() if _scatters(group) else None for each in results]

        def run(trial: Trial) -> None:
            for each, start in zip(results, starts, strict=True):
                each.reset(start)
            trial.run()

        @functools.cache
        def expected() -> list[Any]:
            run(self._trial(default))
            return [each.read() for each in results]

        def is_right(trial: Trial) -> bool:
            wanted, relative = expected(), trials.tolerance([e.dtype for k in group.kernels for e in k.exprs])
            run(trial)
            pairs = zip(results, wanted, strict=True)
            return all(trials.agree(each.read(), bits, each.buffer.dtype, relative) for each, bits in pairs)

        def show(ratio: float) -> None:
            best = f"{ratio * microseconds:.1f} us, from {microseconds:.1f} us"
            self.progress.show(f"{title}: {self.tally.timed} candidates timed, best {best}")

        if group.region is None:
            return None
        space = Space(group.region, self.program.target, group.pins, default.plan)
        return Search(space, default, microseconds, self._trial, is_right, self.timer, self.tally).run(deadline, show)

    def _walk(self) -> Iterator[tuple[int, Fused]]:
        """Yields each group with its operands in place, and afterwards runs it to make those of later ones."""
        groups, home = self.scheduled.fused, self.scheduled.memory
        last_use = {home(b): k for k, group in enumerate(groups) for b in _buffers(group)}
        for position, group in enumerate(groups):
            for buffer in map(home, _written(group)):
                if buffer not in self.live:
                    self.live[buffer] = Storage(buffer.at(self.sizes), self.gpu)
                    self.live[buffer].reset()
            starts = [(each, each.read()) for each in self._results(group) if _scatters(group)]
            yield position, group
            for each, start in starts:
                each.reset(start)
            self._trial(Candidate(group.kernels)).run()
            self.live = {buffer: each for buffer, each in self.live.items() if last_use[buffer] > position}

    def _results(self, group: Fused) -> list[Storage]:
        return [self.live[self.scheduled.memory(buffer)] for buffer in _written(group)]

    def _trial(self, candidate: Candidate) -> Trial:
        given = {**self.inputs, **{buffer: each.address for buffer, each in self.live.items()}}
        found = [expand(kernel, self.scheduled) for kernel in candidate.kernels]
        return Trial(found, self.program.target, self.gpu, given, self.sizes)


def _written(group: Fused) -> list[Buffer]:
    """What the group leaves for others, whatever its plan."""
    return [store.buffer for store in group.region.stores] if group.region else list(group.kernels[0].writes)


def _buffers(group: Fused) -> list[Buffer]:
    return [*_written(group), *(buffer for kernel in group.kernels for buffer in kernel.reads)]


def _scatters(group: Fused) -> bool:
    return any(store.scatters for store in group.kernels[0].stores)
