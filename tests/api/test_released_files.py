"""The files in `released` were written by commit 1296aae, for `weave`. They must never be written again."""

import runpy
from pathlib import Path

import numpy as np

import flydsl
import flydsl.graph as fg
import flydsl.schedule

FOLDER = Path(__file__).parent / "released"
X = np.random.default_rng(0).standard_normal(77, np.float32)
EXPECTED = np.concatenate([X[::2], X[1::2]]) * 2


@fg.jit
def weave(x):
    return fg.concat([x[::2], x[1::2]]) * 2


def test_a_program_with_dynamic_sizes_runs_and_can_be_ejected(tmp_path):
    program = flydsl.load(FOLDER / "weave.fly")
    (tmp_path / "ejected.py").write_text(program.source())
    for run in (program, runpy.run_path(str(tmp_path / "ejected.py"))["run"]):
        np.testing.assert_array_equal(run(X), EXPECTED)


def test_a_schedule_and_a_tuning_result_keep_their_plans():
    for name in ("weave.schedule.json", "weave.tuning.json"):
        schedule = flydsl.schedule.load(FOLDER / name)
        program = weave.compile(X, schedule=schedule)
        np.testing.assert_array_equal(program(X), EXPECTED)
        assert program.kernels[0].plan.pinned().items() >= schedule.kernels[0].plan.pinned().items()
    assert program.kernels[0].plan.unroll == 4
