"""The search for one kernel's plan: outwards from the default, always from the fastest plans so far."""

from __future__ import annotations

import logging
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from flydsl.runtime.tuning.trials import Timer, Trial
from flydsl.schedule.language.recorded import spelled
from flydsl.schedule.plans.candidates import Candidate, Space
from flydsl.schedule.plans.records import Plan

BATCH = 8  # candidates that are compiled together, and then timed in turns with the default
PROMISING = 1.15  # the neighbours of a plan are tried if it takes at most this multiple of the best time
FINALISTS = 3
LEAST_GAIN = 0.02
SAMPLING_MICROSECONDS = 20_000  # for each candidate
_log = logging.getLogger("flydsl")


def wins(samples: Sequence[float], rival: Sequence[float]) -> bool:
    """Whether the median is lower by `LEAST_GAIN`, and by three standard errors of the difference."""

    def standard_error(times: Sequence[float]) -> float:
        low, _, high = statistics.quantiles(times, n=4)
        return 0.93 * (high - low) / math.sqrt(len(times))  # of a median, from a normal distribution's quartiles

    noise = 3 * math.hypot(standard_error(samples), standard_error(rival))
    return statistics.median(rival) - statistics.median(samples) > max(noise, LEAST_GAIN * statistics.median(rival))


def rounds_for(microseconds: float) -> int:
    return min(max(int(SAMPLING_MICROSECONDS / max(microseconds, 1)), 5), 15)


@dataclass
class _Tried:
    candidate: Candidate
    ratio: float  # its time over the default's
    neighbours: Iterator[Candidate]


@dataclass
class Tally:
    """What the searches of one program have come to."""

    timed: int = 0
    rejected: list[str] = field(default_factory=list)
    finished: bool = True  # none had anything promising left, so more time would not help


@dataclass
class Search:
    """`trial` prints and traces a candidate, and `is_right` runs one. `microseconds` is the default's time."""

    space: Space
    default: Candidate
    microseconds: float
    trial: Callable[[Candidate], Trial]
    is_right: Callable[[Trial], bool]
    timer: Timer
    tally: Tally

    def run(self, deadline: float, show: Callable[[float], None]) -> Plan | None:
        """The winner, if any beats the default. `show` hears the best time so far, over the default's."""
        tried = [_Tried(self.default, 1.0, self.space.neighbours(self.default))]
        baseline, rounds = self.trial(self.default), rounds_for(self.microseconds)
        texts = {tuple(step.source for step in baseline.steps)}
        finished = False
        with ThreadPoolExecutor(min(os.cpu_count() or 1, BATCH)) as pool:
            while not finished and time.monotonic() < deadline:
                built: list[tuple[Candidate, Future[Trial]]] = []
                while len(built) < BATCH and time.monotonic() < deadline and (candidate := _next(tried)):
                    trial = self._attempt(candidate, self.trial, candidate)
                    if trial and (text := tuple(step.source for step in trial.steps)) not in texts:
                        texts.add(text)
                        built.append((candidate, pool.submit(trial.build)))
                finished = not built and time.monotonic() < deadline
                right = self._checked(built)
                ratios = self._race(baseline, [trial for _, trial in right], rounds)
                for (candidate, _), (ratio, _) in zip(right, ratios, strict=True):
                    tried.append(_Tried(candidate, ratio, self.space.neighbours(candidate)))
                tried.sort(key=lambda each: each.ratio)
                self.tally.timed += len(right)
                show(tried[0].ratio)
        self.tally.finished &= finished
        # The lowest of many noisy times is too low, so the best few are timed afresh.
        finalists = [each.candidate for each in tried[:FINALISTS] if each.ratio < 1]
        results = self._race(baseline, [self.trial(each) for each in finalists], 3 * rounds)
        winners = {each.plan: ratio for each, (ratio, won) in zip(finalists, results, strict=True) if won}
        return min(winners, key=winners.__getitem__, default=None)

    def _checked(self, built: Sequence[tuple[Candidate, Future[Trial]]]) -> list[tuple[Candidate, Trial]]:
        right = []
        for candidate, future in built:
            if trial := self._attempt(candidate, future.result):
                if self.is_right(trial):
                    right.append((candidate, trial))
                else:
                    self._reject(candidate, "its result differs from the default's")
        return right

    def _attempt(self, candidate: Candidate, make: Callable[..., Trial], *arguments: object) -> Trial | None:
        try:
            return make(*arguments)
        except Exception as error:  # a plan that nobody asked for must not cost the user a program that works
            self._reject(candidate, f"{type(error).__name__}: {error}")
            return None

    def _reject(self, candidate: Candidate, why: str) -> None:
        self.tally.rejected.append(f"{spelled(candidate.plan)}: {why}")
        _log.info("tuning rejects %s", self.tally.rejected[-1])

    def _race(self, baseline: Trial, trials: Sequence[Trial], rounds: int) -> list[tuple[float, bool]]:
        """Each one's time over the baseline's, which is timed beside them because clocks drift; and whether it wins."""
        if not trials:
            return []
        rival, *others = self.timer([baseline, *trials], rounds)
        return [(statistics.median(times) / statistics.median(rival), wins(times, rival)) for times in others]


def _next(tried: Sequence[_Tried]) -> Candidate | None:
    promising = (each for each in tried if each.ratio <= PROMISING * tried[0].ratio or each.ratio == 1)
    return next((candidate for each in promising for candidate in each.neighbours), None)
