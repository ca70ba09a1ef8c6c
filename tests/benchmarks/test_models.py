"""The benchmark of whole models: its check of results, and what it keeps when a contender fails."""

import json

import pytest

from benchmarks import models
from benchmarks.isolation import JobFailed

ANSWERS = {
    "first_call": {"compile_seconds": 2.0, "fallbacks": []},
    "sample": {"milliseconds": 1.0},
    "check": {"error": 0.1, "eager_error": 0.1, "right": True},
}


@pytest.fixture
def jobs(monkeypatch):
    """Workers that only answer. flydsl's fails when it checks a decode step."""
    log = []

    class Worker:
        def call(self, job, *arguments, seconds):
            if job is models.build:
                self.who = arguments[0].phase, arguments[1]
            log.append((job.__name__, *self.who))
            if log[-1] == ("check", "decode", "flydsl"):
                raise JobFailed("a fault")
            return ANSWERS.get(job.__name__, {})

        def close(self):
            pass

    monkeypatch.setattr(models, "Worker", Worker)
    return log


def test_a_failure_loses_no_other_figure(jobs, tmp_path, capsys):
    options = f"--models gpt2 --phases decode train --jobs 2 --json {tmp_path}/rows"
    assert models.main(options.split()) == 1
    rows = json.loads((tmp_path / "rows").read_text())
    assert [row["cold"] for row in rows] == [True] * 4 + [False] * 4
    assert [row.get("failed") for row in rows[:4]] == ["check: a fault", None, None, None]
    assert all(row["milliseconds"] for row in rows)
    assert "FAILED in check: a fault" in capsys.readouterr().out


def test_nothing_is_timed_while_another_compiles_and_contenders_take_turns(jobs):
    assert models.main(["--models", "gpt2", "--phases", "prefill", "train", "--modes", "plain", "--jobs", "2"]) == 0
    assert [job for job, *_ in jobs[:8]] == ["build"] * 4 + ["first_call"] * 4
    timed = [backend for job, _, backend in jobs if job == "sample"]
    assert timed == ["flydsl", "inductor"] * 2 * models.SAMPLES


def test_nothing_starts_after_the_time_is_up(jobs, capsys):
    assert models.main(["--seconds", "0"]) == 1
    assert not jobs and "no time was left" in capsys.readouterr().out


@pytest.mark.parametrize(("steps", "is_right"), [(1 + models.WARM_UP, True), (models.WARM_UP, False)])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_check_notices_a_step_that_was_lost(monkeypatch, steps, is_right):
    pytest.importorskip("transformers")
    case = models.Case("gpt2", "adamw", "plain")
    step = models.make_step(case, tiny=True)
    results = [step() for _ in range(steps)][-1]
    monkeypatch.setattr(models, "_held", {"case": case, "tiny": True, "results": [x.detach() for x in results]})
    monkeypatch.setattr(models.gc, "collect", lambda: 0)
    assert models.check()["right"] == is_right
