"""Saved programs, schedules and cache entries with random damage, and a checksum that hides it.

`FLYDSL_TEST_FUZZ=20` tries twenty times as many.
"""

import contextlib
import json
import os
import random

import numpy as np
import pytest

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import ArgumentError, CompileError, ScheduleError, TargetError
from flydsl.lower import lower
from flydsl.runtime import cache
from flydsl.runtime.export import saved
from flydsl.runtime.launch import kernel
from flydsl.runtime.program import steps
from flydsl.runtime.tuning import trials, tuner
from flydsl.schedule import RecordedSchedule, ReductionTree, Scan
from flydsl.schedule.language.recorded import record
from flydsl.targets import TARGETS
from tests.support.sample_programs import SAMPLES, inputs, reverse_kernel, sample

TIMES = int(os.environ.get("FLYDSL_TEST_FUZZ", "1"))
ODD = [None, True, 0, -1, 3, 2**31 - 1, 2**70, 0.5, float("nan"), "", "1/0", "\0\ud800", [], {}, [[]], [1] * 99]


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield value, key
        yield from places(item)


def damaged(text, count):
    """JSON texts that differ from `text` in one value, or in a few bytes."""
    chooser = random.Random(0)
    for _ in range(count * TIMES):
        root = [json.loads(text)]
        found = list(places(root))
        # By key first, or the long lists would take nearly all of the damage.
        name = chooser.choice(sorted({str(key) for _, key in found}))
        container, key = chooser.choice([place for place in found if str(place[1]) == name])
        old, how = container[key], chooser.randrange(8)
        if how == 0:
            at = chooser.randrange(len(text))
            yield text[:at] + chooser.choice([b"", b"\xff", b"[" * 5000, b"9" * 5000, b'"']) + text[at + 1 :]
            continue
        if how == 1 and container is not root:
            del container[key]
        elif how == 2:
            other, other_key = chooser.choice(found)
            container[key] = json.loads(json.dumps(other[other_key]))
        elif how in (3, 4) and isinstance(old, int | str | list):
            container[key] = old * 2 if how == 3 else old + 1 if isinstance(old, int) else old[: len(old) // 2]
        else:
            container[key] = chooser.choice(ODD)
        yield json.dumps(root[0]).encode()


def body_of(program, path):
    program.save(path)
    return path.read_bytes().split(b"\n", 2)[2]


@pytest.mark.parametrize("name", ["atomic", "in place"] if TIMES == 1 else SAMPLES)
def test_a_saved_program_is_refused_or_usable(name, tmp_path):
    path, refused, count = tmp_path / "program.fly", 0, 80
    for body in damaged(body_of(sample(name, target="gfx942"), path), count):
        path.write_bytes(saved.seal(body))
        try:
            program = flydsl.load(path)
        except (ArgumentError, TargetError):
            refused += 1
            continue
        program.save(tmp_path / "again.fly")
        assert flydsl.load(tmp_path / "again.fly").explain() == program.explain()
        assert all(str(each.resources) for each in program.kernels)
        with contextlib.suppress(ArgumentError):
            program.source()
    assert 0.5 < refused / (count * TIMES) < 1


@flyc.jit
def often(x, out):
    for _ in range(fx.Int32(77)):
        reverse_kernel(x, out).launch(block=40)


def test_a_saved_launcher_cannot_loop_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr("flydsl.runtime.launch.launcher.MAX_STORED_TURNS", 100)
    x, path = fg.spec((40,), fg.float32), tmp_path / "program.fly"
    program = fg.jit(lambda y: fg.kernel_call(often, y, out=x)).compile(x)
    body = body_of(program, path)
    assert len(flydsl.load(path).kernels) == 77
    path.write_bytes(saved.seal(body.replace(b'"value": 77', b'"value": 2147483647')))
    with pytest.raises(ArgumentError, match="loops take at most 100 turns"):
        flydsl.load(path)
    monkeypatch.setattr("flydsl.runtime.launch.launcher.MAX_STORED_TURNS", 50)
    with pytest.raises(CompileError, match="loops take at most 50 turns"):
        program.save(path)


@pytest.mark.parametrize("target", ["gfx942"] if TIMES == 1 else ["gfx942", "sm_90"])
@pytest.mark.parametrize("name", ["layered", "rank2"] if TIMES == 1 else SAMPLES)
def test_a_schedule_is_refused_or_obeyed(name, target):
    function, refused, count = SAMPLES[name][0].trace(*inputs()), 0, 100
    for text in damaged(record(lower(function, TARGETS[target], SAMPLES[name][1]).scheduled).to_json().encode(), count):
        try:
            schedule = RecordedSchedule.from_json(text)
            lowered = lower(function, TARGETS[target], schedule)
        except (ArgumentError, ScheduleError):
            refused += 1
            continue
        plans = [step.plan for step in lowered.steps]
        for wanted in (choice.plan for choice in schedule.kernels if choice.plan):
            alike = (plan for plan in plans if type(plan) is type(wanted))
            assert any(wanted.pinned().items() <= plan.pinned().items() for plan in alike)
    assert 0.5 < refused / (count * TIMES) < 1


@pytest.mark.parametrize("plan", [ReductionTree(blocks=2**70), Scan(blocks=2**31 - 1, items=1), Scan(turns=10**6)])
def test_a_pin_with_far_more_parts_than_work_is_refused(plan):
    function = fg.jit(fg.cumulative_sum if isinstance(plan, Scan) else fg.sum).trace(fg.spec((999,), fg.float32))
    with pytest.raises(ScheduleError, match="parts, and there is enough for"):
        lower(function, TARGETS["gfx942"], lambda s: s.outputs[0].plan(plan))


@pytest.fixture
def entry_of(tmp_path, monkeypatch):
    """Runs `work` once with an empty cache, and then again for each damaged form of the entry of this kind."""
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")

    def afresh(work):
        steps._cached.cache_clear()
        kernel._interned.cache_clear()
        return work()

    def run(kind, count, work):
        afresh(work)
        (path,) = (tmp_path / kind).iterdir()
        for body in damaged(path.read_bytes().partition(b"\n")[2], count):
            path.write_bytes(cache._checksum(path, body) + b"\n" + body)
            yield afresh(work)

    yield run
    afresh(int)


X = np.arange(64, dtype=np.float32)


@pytest.mark.parametrize("kind", ["binaries", "launchers"])
def test_a_cache_entry_that_makes_no_sense_is_rebuilt(kind, entry_of, caplog):
    def work():
        with contextlib.suppress(CompileError):  # for damage inside the MLIR, which is not parsed until it is needed
            return str(fg.jit(lambda x: x * 2).compile(X, target="gfx942").kernels[0].resources)

    results = list(entry_of(kind, 20, work))
    assert caplog.text.count("rebuilding") > len(results) / 3 and results.count(None) < len(results) / 5


def test_a_tuning_result_that_makes_no_sense_is_searched_again(entry_of, monkeypatch):
    program = fg.jit(lambda x: x * 2).compile(X, target="gfx942")
    found = program.schedule, tuner.Report("the simulator", 600, 20.0, 15.0, 9, ("a reason",), True)
    monkeypatch.setattr(trials, "timer_for", lambda gpu, target: print)
    monkeypatch.setattr(tuner._Session, "run", lambda *_: found)
    results = list(entry_of("tuning", 60, lambda: program.tune(X, seconds=600)))
    assert all(each.kernels[0].plan == program.kernels[0].plan and "tuned on" in str(each.tuning) for each in results)
    assert {tuned.tuning.remembered for tuned in results} == {False, True}
