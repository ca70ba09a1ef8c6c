"""What a search of `f.tune` found, and its form in the disk cache."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from flydsl.runtime.export.forms import conformed, record_of
from flydsl.schedule.language.recorded import RecordedSchedule

FORMAT = 1


@dataclass(frozen=True)
class Report:
    """What was measured. The times are the whole program's, from one run in which the two took turns."""

    device: str
    seconds: float  # that the search was given
    default_microseconds: float
    microseconds: float
    timed: int
    rejected: tuple[str, ...]  # candidates that did not compile or gave another result, each with the reason
    finished: bool
    remembered: bool = field(default=False, compare=False)

    @property
    def outcome(self) -> str:
        kept = f"the default, {self.microseconds:.1f} us, was not beaten"
        faster = f"{self.microseconds:.1f} us, from {self.default_microseconds:.1f} us"
        counts = f"{self.timed} candidates timed, {len(self.rejected)} rejected"
        return f"{faster if self.microseconds < self.default_microseconds else kept} ({counts})"

    def __str__(self) -> str:
        return f"tuned on {self.device}{' earlier' * self.remembered}: {self.outcome}"


def with_origin(schedule: RecordedSchedule | None, report: Report) -> RecordedSchedule | None:
    return schedule and dataclasses.replace(schedule, origin=f"tuning on {report.device}")


def tuning_to_json(schedule: RecordedSchedule | None, report: Report) -> dict[str, Any]:
    """`schedule` is None if the default plans won."""
    return {"format": FORMAT, "schedule": schedule and schedule.to_json(), "report": dataclasses.asdict(report)}


def tuning_from_json(entry: Any) -> tuple[RecordedSchedule | None, Report]:
    report = record_of(Report, entry["report"] | {"remembered": True})
    text = conformed(entry["schedule"], str | None, "schedule")
    return with_origin(None if text is None else RecordedSchedule.from_json(text), report), report
