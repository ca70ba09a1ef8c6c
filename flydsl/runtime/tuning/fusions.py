"""Searches a program's fusion boundaries: it stores a value that was kept on chip, or recomputes a stored one."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flydsl.backend.devices.device import Gpu
from flydsl.errors import ScheduleError
from flydsl.runtime.program.program import Program
from flydsl.runtime.tuning import trials
from flydsl.runtime.tuning.search import Tally, rounds_for, wins
from flydsl.runtime.tuning.trials import Storage, Timer, Trial
from flydsl.schedule.fusion.cost import LAUNCH_BYTES
from flydsl.schedule.fusion.stages import is_anchor
from flydsl.schedule.language.catalogue import Schedule

SMALLEST_KERNEL = LAUNCH_BYTES  # in bytes read; cutting or joining a smaller one only changes the count of launches


class Move(NamedTuple):
    stage: str
    directive: str


def _moves(program: Program) -> Iterator[Move]:
    """Those of the kernels that read most come first."""
    scheduled = program.lowered.scheduled
    groups = {group.members: sum(b.nbytes for b in group.region.reads) for group in scheduled.fused if group.region}
    stored = {value for group in scheduled.fused for value in group.boundaries}
    outputs = {output.value for output in scheduled.function.outputs}

    for members in sorted(groups, key=lambda members: -groups[members]):
        for value in members if groups[members] >= SMALLEST_KERNEL else ():
            if value.node not in scheduled.nodes or value in outputs:
                continue
            if value not in stored:
                yield Move(value.name, "compute_root")
            elif not is_anchor(value):
                yield Move(value.name, "compute_inline")


def _schedule(moves: Sequence[Move]) -> Callable[[Schedule], None]:
    def schedule(s: Schedule) -> None:
        for stage, directive in moves:
            getattr(s[stage], directive)()

    return schedule


def _text(program: Program) -> tuple[str, ...]:
    return tuple(step.source for step in program.lowered.steps)


def search_fusions(
    default: Program,
    addresses: Sequence[int],
    sizes: Mapping[str, int],
    gpu: Gpu | None,
    timer: Timer,
    tally: Tally,
    deadline: float,
) -> Program:
    """Tries one move at a time on the whole program, and keeps each that wins. No input may be written."""
    if not (moves := list(_moves(default))):
        return default
    outputs = [Storage(buffer.at(sizes), gpu) for buffer in default.lowered.outputs]
    relative = trials.tolerance([e.dtype for kernel in default.lowered.scheduled.kernels for e in kernel.exprs])

    def checked(program: Program) -> tuple[Trial, list[np.ndarray]]:
        lowered, places = program.lowered, [*addresses, *(each.address for each in outputs)]
        given = dict(zip((*lowered.inputs, *lowered.outputs), places, strict=True))
        for each in outputs:
            each.reset()
        (trial := Trial(lowered.steps, program.target, gpu, given, sizes)).run()
        return trial, [each.read() for each in outputs]

    best, kept, (champion, expected) = default, list[Move](), checked(default)
    seen, rounds = {_text(default)}, rounds_for(statistics.median(timer([champion], 5)[0]))
    for move in moves:
        if time.monotonic() > deadline:
            tally.finished = False
            break
        try:
            program = default.rescheduled(_schedule([*kept, move]))
        except ScheduleError:
            continue
        if (text := _text(program)) in seen:
            continue
        seen.add(text)
        trial, found = checked(program)
        results = zip(found, expected, outputs, strict=True)
        if not all(trials.agree(ours, theirs, each.buffer.dtype, relative) for ours, theirs, each in results):
            tally.rejected.append(f"{move.stage}.{move.directive}(): its results differ")
            continue
        tally.timed += 1
        before, after = timer([champion, trial], 3 * rounds)
        if wins(after, before):
            best, kept, champion = program, [*kept, move], trial
    return best
