"""Schedules a graph after the rewrites that replace its stages, unless the schedule fits it only as it was written."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from flydsl.errors import Location, ScheduleError
from flydsl.graph.ir.core import Function
from flydsl.graph.passes.row_chunks import Indivisible, in_row_chunks
from flydsl.graph.passes.row_picks import picks_as_selections
from flydsl.lower.loops import Lower, place_loops, with_scans_as_loops
from flydsl.schedule.language.catalogue import ChunksWanted
from flydsl.schedule.language.recorded import RecordedSchedule
from flydsl.schedule.migration import schedule_any_format
from flydsl.schedule.pipeline import Scheduled, ScheduleFunction
from flydsl.schedule.plans.loop.planning import TooLarge
from flydsl.targets import Target


def _is_older(schedule: ScheduleFunction | None) -> bool:
    """Whether it was saved before these rewrites existed."""
    return isinstance(schedule, RecordedSchedule) and schedule.version == 1


def schedule_with_loops(
    function: Function, target: Target, schedule: ScheduleFunction | None, attempt: Callable[[Function], Scheduled]
) -> Scheduled:
    """Scans become loops before `attempt` simplifies the graph, which would turn some of their dots into attention."""
    if _is_older(schedule) or (looped := with_scans_as_loops(function, target)) is function:
        return attempt(function)
    try:
        return attempt(looped)
    except ScheduleError:
        with contextlib.suppress(ScheduleError):
            return attempt(function)
        raise


def schedule_rewritten(
    function: Function, target: Target, schedule: ScheduleFunction | None, lower: Lower
) -> Scheduled:
    """`lower` compiles the body of a loop that does not fit on the chip."""

    def attempt(graph: Function) -> Scheduled:
        try:
            return schedule_any_format(place_loops(graph, target, lower), target, schedule)
        except TooLarge:  # a loop that fits with row-major operands does not fit with its own
            return schedule_any_format(place_loops(graph, target, lower, on_chip=False), target, schedule)

    if _is_older(schedule):
        return attempt(function)
    asked: dict[str, int] = {}
    lines: dict[str, Location | None] = {}
    rewritten = picks_as_selections(function)
    while True:
        try:
            return attempt(chunked := in_row_chunks(rewritten, asked))
        except ChunksWanted as wanted:
            if wanted.stage in asked:
                raise ScheduleError(f"chunk: {wanted.stage} is given two counts", location=wanted.location) from None
            asked[wanted.stage], lines[wanted.stage] = wanted.count, wanted.location
        except Indivisible as error:
            message = f"chunk: the rows of {error.stage} cannot be taken in chunks: {error}"
            raise ScheduleError(message, kind="no plan", location=lines[error.stage]) from None
        except ScheduleError:
            if chunked is not function and not asked:
                with contextlib.suppress(ScheduleError, ChunksWanted):
                    return attempt(function)
            raise
