"""Holds a plan to the target's resources, and finds the nearest plans that fit when it does not."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from flydsl.errors import Refusal, ScheduleError
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.records import DotPlan
from flydsl.schedule.plans.limits import WORKING_REGISTERS
from flydsl.targets import Target

MAX_RESIDENT = 16
MANY_STAGES = 32

P = TypeVar("P", bound=DotPlan)


class Flaw(NamedTuple):
    """What is wrong with a plan, and the fields to blame, the likeliest first."""

    message: str
    kind: Refusal
    names: tuple[str, ...]


class Needs(NamedTuple):
    """A block's threads and bytes of shared memory, and each thread's registers."""

    threads: int
    shared: int
    registers: int

    def resident(self, target: Target) -> int:
        """How many such blocks a unit holds."""
        threads = max(self.threads, target.wave)
        by_registers = target.register_file // (threads * (self.registers + WORKING_REGISTERS))
        return max(
            min(by_registers, target.shared_bytes // self.shared, target.threads_per_unit // threads, MAX_RESIDENT), 1
        )


def resource_flaw(target: Target, threads: int, shared: int, registers: int, room: int) -> Flaw | None:
    if threads > target.max_threads:
        message = f"this makes blocks of {threads:,} threads; {target} has {target.max_threads:,}"
        return Flaw(message, "too big", ("warps_m", "tm", "bm", "bn"))
    if shared > target.shared_bytes:
        message = f"this needs {shared:,} B of shared memory; {target} has {target.shared_bytes:,} B"
        return Flaw(message, "too big", ("stages", "bk", "bm", "bn"))
    if registers > room:
        message = f"this needs {registers:,} registers for each of {threads} threads; {target} has {room}"
        return Flaw(message, "too big", ("bm", "bn", "tm", "warps_m", "bk"))
    return None


@dataclass(frozen=True)
class Search(Generic[P]):
    """`candidates(pins)` yields complete plans that honour the pins, and `flaw(plan)` checks one."""

    candidates: Callable[[Pins], Iterable[P]]
    flaw: Callable[[P], Flaw | None]

    def fitting(self, pins: Pins) -> list[P]:
        """Raises ScheduleError if there are none."""
        plans = {plan: self.flaw(plan) for plan in dict.fromkeys(self.candidates(pins))}
        if found := [plan for plan, flaw in plans.items() if not flaw]:
            return found
        # The flaw to report is one that the pins cause, rather than a candidate's own poor choices.
        flaws = list(filter(None, reversed(plans.values())))
        raise self._refusal(pins, min(flaws, key=lambda f: (f.kind != "too big", f.names[0] not in pins.values)))

    def _refusal(self, pins: Pins, flaw: Flaw) -> ScheduleError:
        message = flaw.message
        blamed = next((pins.lines[name] for name in flaw.names if name in pins.lines), None)
        if (tile := pins.lines.get("bm") or pins.lines.get("bn")) and tile != blamed:
            message += f". The tile was set at {tile}"
        if flaw.kind == "too big" and pins.values and (fixes := list(self._fixes(pins))):
            message += f". These fit: {', or '.join(fixes)}"
        return pins.refusal(message, flaw.kind, *flaw.names)

    def _fixes(self, pins: Pins) -> Iterator[str]:
        """Changes of one decision each; failing that, sizes that the heuristics would choose."""
        found = False
        for names in (("stages",), ("bk",), ("bm", "bn"), ("tm", "tn"), ("warps_m", "warps_n")):
            values = {name: pins.values[name] for name in names if name in pins.values}
            while values and max(values.values()) > 1:
                largest = max(reversed(values), key=values.__getitem__)
                size = values[largest]
                values[largest] = min(size - 1, MANY_STAGES) if largest == "stages" else size // 2
                if any(not self.flaw(plan) for plan in self.candidates(replace(pins, values=pins.values | values))):
                    found = True
                    yield _spelled(values)
                    break
        if not found:
            for plan in [plan for plan in self.candidates(Pins()) if not self.flaw(plan)][:1]:
                yield _spelled({name: value for name, value in plan.pinned().items() if name in pins.values})


def _spelled(values: dict[str, int]) -> str:
    return " with ".join(f"{name}={value}" for name, value in values.items())
