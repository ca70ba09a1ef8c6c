"""Every kernel leads back to the user's lines."""

import re

import numpy as np

import flydsl
import flydsl.graph as fg


@fg.jit
def twice(x):
    y = fg.exp(x)
    y = y / y.sum(0)
    z = fg.exp(y.T)
    return z / z.sum(0), y


def apart(s):
    for name in ("div0", "div1"):
        s[name].compute_root()


@fg.jit
def equal_kernels(x, y):
    first = fg.exp(x).sum(-1)
    second = fg.exp(y).sum(-1)
    return first, second


TWICE, EQUAL = (function.function.__code__.co_firstlineno + 2 for function in (twice, equal_kernels))
X = fg.spec((8, 8), fg.float32)


def numbers(program):
    return [[location.line for location in kernel.lines] for kernel in program.kernels]


def test_in_explanations_source_and_saved_programs(tmp_path):
    program = twice.compile(X, target="sm_90", schedule=apart)
    expected = [f"test_lines.py:{TWICE}-{TWICE + 1}", f"test_lines.py:{TWICE + 2}-{TWICE + 3}"]
    program.save(tmp_path / "saved")
    for each in (program, flydsl.load(tmp_path / "saved")):
        assert numbers(each) == [[TWICE, TWICE + 1], [TWICE + 2, TWICE + 3]]
        assert re.findall(r"\n  lines +(.*)", each.explain()) == expected
        assert re.findall(r"# (.*)\n(?:.* = arrays.*\n)* +launch_", each.source()) == expected


def test_equal_kernels_keep_their_own_lines_and_compile_once():
    program = equal_kernels.compile(X, X, target="sm_90", schedule=lambda s: s["reduce0"].compute_root())
    assert numbers(program) == [[EQUAL], [EQUAL + 1]]
    assert program.kernels[0].kernel is program.kernels[1].kernel


def test_in_the_names_of_the_machine_code_on_request(monkeypatch, target):
    monkeypatch.setenv("FLYDSL_LINES_IN_NAMES", "1")
    x = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    program = twice.compile(x, schedule=apart)
    assert f"_at_test_lines_{TWICE + 2}_to_{TWICE + 3}".encode() in program.kernels[1].binary
    np.testing.assert_allclose(program(x)[0], twice.reference(x)[0], rtol=1e-5)
