"""A second start reads its traced graphs and its programs from the disk cache, and never gets a stale one."""

import collections
import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
import flydsl.lower
import flydsl.torch
from flydsl.runtime import cache
from flydsl.runtime.tuning import tuner
from flydsl.schedule import ElementwiseVector
from flydsl.torch import compiler
from flydsl.torch.aten import LOWERINGS


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Compiles and calls as a new process would. Gives the result, and how often AOTAutograd and the planner ran."""
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    counts, trace, lower = collections.Counter(), compiler._trace, flydsl.lower.lower
    monkeypatch.setattr(compiler, "_trace", lambda *args: counts.update(["traced"]) or trace(*args))
    monkeypatch.setattr(flydsl.lower, "lower", lambda *args: counts.update(["planned"]) or lower(*args))

    def run(function, *inputs, then=lambda compiled, result: result, dynamic=None, **options):
        torch._dynamo.reset()
        counts.clear()
        compiled = torch.compile(function, backend="flydsl", dynamic=dynamic, options=options)
        return then(compiled, compiled(*inputs)), dict(counts)

    return run


def test_a_training_step_is_neither_traced_nor_planned_again(start, machine):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(machine)
    x, eager = torch.randn(6, 4, device=machine), copy.deepcopy(model)

    def gradients(module, y):
        first = torch.autograd.grad(y.sin().sum(), list(module.parameters()), retain_graph=True)
        return y, first, torch.autograd.grad(y.cos().sum(), list(module.parameters())), list(module.buffers())

    for expected in ({"traced": 1, "planned": 2}, {}):
        found, counts = start(model, x, then=gradients)
        torch.testing.assert_close(found, gradients(eager, eager(x)))
        assert counts == expected


def test_views_updates_constants_sorts_and_fallbacks_are_kept(start, machine):
    def function(x, total):
        total += x[1:, 1] * torch.tensor([1.0, 2.0], device=machine)
        return total[:1], x.mode(1).values, x.sort(1).values

    for is_warm in (False, True):
        x, total = torch.randn(3, 4, device=machine), torch.ones(2, device=machine)
        expected = function(x, total.clone())
        with pytest.warns(flydsl.torch.FallbackWarning, match="aten.mode"), flydsl.torch.record() as report:
            found, counts = start(function, x, total)
        torch.testing.assert_close(found, expected)
        assert found[0].data_ptr() == total.data_ptr() and (not counts) == is_warm
    stored = report.programs[0]
    for ours, planned in zip(stored.buffers.steps, stored.lowered.steps, strict=True):
        assert repr(ours) == repr(planned)  # also in each field that a step may gain
    assert "kernel 0" in report.programs[0].explain() and "def run" in report.programs[-1].source()


def test_dynamic_sizes_keep_their_ranges_and_guards(start, machine):
    def function(x):
        return x.view(-1, 2).sum(1) if x.shape[0] < 100 else x + 1

    def others(compiled, first):
        return [(n, compiled(torch.arange(float(n), device=machine))) for n in (8, 12)]

    for length, expected in ((10, {"traced": 1, "planned": 1}), (14, {})):
        found, counts = start(function, torch.ones(length, device=machine), then=others, dynamic=True)
        assert counts == expected
        for n, result in found:
            torch.testing.assert_close(result, function(torch.arange(float(n), device=machine)))


def test_what_only_tracing_assumed_is_guarded_after_a_hit(start, machine):
    def function(x):
        return F.adaptive_avg_pool2d(x, (1, 2))  # it has a shortcut for even widths

    images = [torch.randn(1, 1, 1, n, device=machine) for n in (6, 7)]
    for x in images:
        torch._dynamo.maybe_mark_dynamic(x, 3)
    start(function, images[0])
    assert start(function, images[0])[1] == {}
    found, _ = start(function, images[0], then=lambda compiled, first: compiled(images[1]))
    torch.testing.assert_close(found, function(images[1]))
    assert start(function, images[1])[1] == start(function, images[0])[1] == {}


def _scaled(factor):
    return lambda x: torch.full((3,), 0.1, device=x.device) + x * factor


@pytest.mark.parametrize("change", ["number", "strides", "dtype", "setting", "version", "tag", "target", "lowering"])
def test_a_change_is_noticed(change, start, monkeypatch, request, machine):
    function, x, options = _scaled(2), torch.randn(3, device=machine), {}
    start(function, x)
    expected = {"traced": 1, "planned": 1}
    if change == "number":
        function = _scaled(3)
    elif change in ("strides", "dtype"):
        x = torch.randn(6, device=machine)[::2] if change == "strides" else x.double()
    elif change == "setting":
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.float64)
    elif change == "version":
        monkeypatch.setattr(cache, "compiler_fingerprint", lambda: "a later release")
    elif change == "tag":
        torch.compiler.config.cache_key_tag += " changed"
    elif change == "target":
        x, options, expected = x.cpu(), {"target": "gfx1100"}, {"planned": 1} if machine == "cpu" else expected
    else:
        monkeypatch.setitem(LOWERINGS, "aten.mul.Tensor", lambda out, x, factor: fg.add(x, x))
    found, counts = start(function, x, **options)
    torch.testing.assert_close(found, function(x), rtol=1e-7 if found.dtype == torch.float32 else 1e-14, atol=1e-7)
    assert counts == expected


def test_the_users_own_code_is_traced_in_each_process(start, machine):
    factor = [2.0]

    @torch.compiler.allow_in_graph
    def hidden(x):
        return x * factor[0]

    x = torch.randn(3, device=machine)
    assert start(lambda x: hidden(x), x)[1] == {"traced": 1, "planned": 1}
    factor[0] = 3.0
    torch.testing.assert_close(start(lambda x: hidden(x), x)[0], x * 3)


def test_a_function_under_vmap_is_part_of_the_key(start, machine):
    x = torch.randn(2, 3, device=machine)
    for factor, is_warm in ((2, False), (2, True), (3, False)):
        found, counts = start(torch.vmap(_scaled(factor)), x)
        torch.testing.assert_close(found, _scaled(factor)(x))
        assert (not counts) == is_warm


def test_a_float_that_tracing_fixes_is_not_kept(start, machine):
    x = torch.ones(3, device=machine)
    for later in (2.5, 3.5):
        found, _ = start(lambda x, a: x.add(x, alpha=a) * a, x, 1.5, then=lambda compiled, _, a=later: compiled(x, a))
        torch.testing.assert_close(found, x * (1 + later) * later)


@pytest.mark.filterwarnings("ignore:flydsl leaves")
def test_inputs_that_now_overlap_are_traced_again(start, machine):
    def function(a, b):
        a.add_(1)
        return b * 2

    start(function, torch.zeros(4, device=machine)[:3], torch.zeros(4, device=machine)[1:])
    for _ in range(2):
        whole = torch.zeros(4, device=machine)
        assert start(function, whole[:3], whole[1:])[0].tolist() == [2, 2, 0]


def test_a_tuned_program_is_kept_with_its_schedule(start, monkeypatch):
    def tune(program, values, seconds, like):
        best = program.rescheduled(lambda s: s.outputs[0].plan(ElementwiseVector(threads=192))).schedule
        return tuner._with(program, best, tuner.Report("a card", seconds, 2.0, 1.0, 3, (), True))

    monkeypatch.setattr(tuner, "tune", tune)
    with flydsl.torch.record() as report:
        results = [start(lambda x: -x, torch.ones(600), tune=seconds) for seconds in (1, 1, False)]
    first, again, default = report.programs
    assert results[1][1] == {} and results[1][0].sum() == -600 and default.tuning is None
    assert again.kernels[0].plan.threads == again.lowered.steps[0].plan.threads == 192 and again.tuning == first.tuning


def test_an_optimiser_step_works_on_the_parameters_of_this_process(start, machine):
    for is_warm in (False, True):
        weight = torch.nn.Parameter(torch.randn(3, device=machine))
        weight.grad = torch.randn_like(weight)
        expected, step = weight - weight.grad / 2, torch.optim.SGD([weight], lr=0.5).step
        assert (start(step)[1] == {}) == is_warm
        torch.testing.assert_close(weight, expected)


def at_line(line, text):
    return eval(compile("\n" * (line - 1) + text, "model.py", "eval"))


def test_a_model_that_has_moved_is_found_with_its_new_lines(start, machine):
    for line in (1, 4):
        with pytest.warns(UserWarning, match=f"at model.py:{line}"), flydsl.torch.record() as report:
            _, counts = start(at_line(line, "lambda x: x.mode(0).values + 1"), torch.ones(3, device=machine))
        assert report.programs[0].kernels[0].lines == (("model.py", line),) and bool(counts) == (line == 1)


def test_an_assertion_names_the_line_that_it_has_now(start):
    for line in (1, 1, 4):
        with flydsl.torch.record() as report:
            start(at_line(line, "lambda x, i: x[i]"), torch.ones(3), torch.tensor([2]))
        assert f"model.py:{line}: " in report.programs[0].kernels[0].ir


def test_damaged_entries_are_rebuilt(start, caplog, machine):
    function, x = _scaled(2), torch.randn(3, device=machine)
    start(function, x)
    for path in cache.entries():
        path.write_bytes(path.read_bytes()[:-20] + b"0" * 20)
    found, counts = start(function, x)
    torch.testing.assert_close(found, function(x))
    assert counts == {"traced": 1, "planned": 1} and "damaged" in caplog.text
    assert start(function, x)[1] == {}


_ELSEWHERE = """
import sys, torch
torch.compiler.load_cache_artifacts(open(sys.argv[1], "rb").read())
import flydsl.lower, flydsl.torch
flydsl.lower.lower = flydsl.torch.compiler._trace = sys.exit
torch.compiler.config.cache_key_tag = sys.argv[3]
(no_tf32 := torch.backends.cudnn.flags(enabled=True, allow_tf32=False)).__enter__()
"""
_MODEL = "lambda x: x.exp().sum()"


def test_artifacts_carry_everything_to_an_empty_machine(start, tmp_path, machine):
    start(at_line(5, _MODEL), torch.zeros(5, device=machine))
    (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    code = f"{_ELSEWHERE}f = {_MODEL}\n"
    code += "print(torch.compile(f, backend='flydsl')(torch.zeros(5, device=sys.argv[2])).item())"
    empty = {name: str(tmp_path / name) for name in ("FLYDSL_RUNTIME_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    command = [sys.executable, "-c", code, tmp_path / "artifacts", machine, torch.compiler.config.cache_key_tag]
    environment = {**os.environ, **empty, "FLYDSL_RUNTIME_RUN_ONLY": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["5.0"], done.stderr
