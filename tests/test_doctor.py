"""`flydsl doctor`."""

from pathlib import Path

import pytest

import flydsl
from flydsl import schedule
from flydsl.backend.devices import device
from flydsl.cli import main
from flydsl.doctor import checks, report
from flydsl.doctor.probes import PROBES
from flydsl.targets import TARGETS


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_plan_has_a_probe():
    plans = {each for each in vars(schedule).values() if isinstance(each, type) and issubclass(each, schedule.Plan)}
    assert {probe.plan for probe in PROBES} == plans - {schedule.Plan, schedule.KernelCall}


def test_it_checks_every_target_and_plan(capsys):
    assert main(["doctor"]) == 0
    text = Path("flydsl-doctor.txt").read_text()
    assert capsys.readouterr().out.startswith(text) and text.startswith(f"flydsl {flydsl.__version__}")
    assert text.count("compiles, and runs on") == len(TARGETS) and text.count("right to") >= len(PROBES)


@pytest.mark.emulated
def test_it_describes_a_gpu_and_runs_on_it(device, monkeypatch):
    monkeypatch.setattr(report, "TARGETS", {})
    monkeypatch.setattr(report, "PROBES", PROBES[:2])
    monkeypatch.setattr(report, "_pytorch_for", lambda gpu: None)
    assert main(["doctor", "--time", "-o", "mine.txt"]) == 0
    text = Path("mine.txt").read_text()
    assert f"{device.target.units} units" in text and f"Plans for {device.target} on {device}" in text
    assert ("libamdhip64" if device.vendor == "amd" else "libcuda") in text and "Nothing was timed" in text


def test_faults_are_reported_and_the_other_checks_still_run(monkeypatch):
    calls = iter(range(1, 9))
    unsteady = PROBES[0]._replace(ours=lambda x: flydsl.graph.sum(x, 1) * next(calls))  # its reference differs
    monkeypatch.setattr(report, "TARGETS", {})
    monkeypatch.setattr(report, "PROBES", [unsteady, PROBES[0]])
    monkeypatch.setattr(device, "_found", {"amd": (), "nvidia": ()})
    monkeypatch.setattr(device, "_failures", {"amd": "hipInit failed"})
    assert main(["doctor"]) == 1
    text = Path("flydsl-doctor.txt").read_text()
    assert "FAILS: hipInit failed" in text and "FAILS: WRONG RESULT" in text and text.count("right to") == 1
    assert text.endswith("2 checks failed.\n")


def test_a_check_that_ends_the_process_is_on_record(monkeypatch):
    def crash(target):
        raise SystemExit

    monkeypatch.setattr(checks, "runs_on_target", crash)
    with pytest.raises(SystemExit):
        main(["doctor"])
    assert Path("flydsl-doctor.txt").read_text().split()[-4:] == ["gfx942", "DID", "NOT", "FINISH"]
