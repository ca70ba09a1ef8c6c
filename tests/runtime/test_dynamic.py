"""`fg.jit(dynamic=...)`: which sizes share a program, and what can be done with such a program."""

import math
import runpy

import numpy as np
import pytest

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import ArgumentError, ScheduleError, TraceError
from flydsl.runtime.program import executable
from flydsl.runtime.tuning import trials
from flydsl.schedule import ElementwiseVector
from tests.support.dynamic import check_sizes, programs_of

LENGTHS = [*range(1, 19), *(edge + k for edge in (64, 256, 512, 1024, 2048) for k in (-1, 0, 1)), 3008, 4095, 4096]


def rows(rng, n):
    return [rng.standard_normal((n, 6), np.float32)]


def columns(rng, n):
    return [rng.standard_normal((2, n), np.float32)]


def centred(x):
    return x - fg.mean(x, -1, keepdims=True)


def numpy_centred(x):
    return x - x.mean(-1, np.float64, keepdims=True)


@pytest.mark.parametrize(("axis", "arguments"), [(0, rows), (1, columns)])
def test_seven_programs_take_every_length_to_4096(axis, arguments):
    made = check_sizes(centred, {"x": [axis]}, arguments, LENGTHS, numpy_centred, programs=7, tolerance=1e-4)
    for n in range(2, 4097):
        spec = fg.spec((2, n) if axis else (n, 6), fg.float32)
        assert sum(program.is_meant_for([spec]) for program in made) == 1


def test_an_empty_axis():
    check_sizes(lambda x: fg.sum(x, 0), {"x": [0]}, rows, [5, 0, 6], lambda x: x.sum(0), programs=2)


def test_a_declared_range_is_one_program():
    check_sizes(centred, {"x": {1: fg.Dim(max=3000)}}, columns, [1, 2, 2048, 3000], numpy_centred, tolerance=1e-4)


def test_axes_that_meet_become_one_and_others_stay_apart():
    def arguments(rng, size):
        return [rng.standard_normal(shape, np.float32) for shape in (size, (size[0] + 1,), (size[1],))]

    def function(x, a, b):
        return x * a[1:, None] + b

    dynamic = {"x": [0, 1], "a": [0], "b": [0]}
    (program,) = check_sizes(function, dynamic, arguments, [(5, 5), (4, 9), (16, 2)], function)
    assert len(program.signature.symbols) == 2


def test_an_axis_that_meets_a_static_one_is_static():
    weights = np.arange(6, dtype=np.float32)
    (program,) = check_sizes(lambda x: x * weights, {"x": [0, 1]}, rows, [3, 9], lambda x: x * weights)
    assert program.inputs["x"].shape[1] == 6


def test_python_may_branch_on_a_size():
    def function(x):
        return x + 1 if x.shape[0] > 9 else (x * 2 if x.shape[0] % 2 else x * 3)

    check_sizes(function, {"x": [0]}, rows, range(2, 17), function, programs=3)


def test_sizes_are_numbers():
    def function(x):
        n = x.shape[0]
        return x * n**-0.5 + 1 / (n + 0.5) - n // 2

    check_sizes(function, {"x": [0]}, rows, [2, 7, 16], function)


@pytest.mark.parametrize("number", [len, lambda x: math.sqrt(x.shape[0]), lambda x: np.log(x.shape[0])])
def test_a_size_taken_as_a_python_number_compiles_anew_and_says_so(number):
    with pytest.warns(RuntimeWarning, match="each value compiles anew") as caught:
        check_sizes(lambda x: x * number(x), {"x": [0]}, rows, [3, 4, 3], lambda x: x * number(x), programs=2)
    assert caught[0].filename == __file__


def test_a_window_of_a_cache():
    cache = np.random.default_rng(0).standard_normal((3, 300, 8), np.float32)
    check_sizes(lambda x: fg.sum(x, 1), {"x": [1]}, lambda _, n: [cache[:, :n]], [65, 99, 256], lambda x: x.sum(1))


def test_in_place():
    step = fg.jit(lambda x: x * 2, donate="x", dynamic={"x": 0})
    for n in (3, 16):
        x = np.arange(n + 1, dtype=np.float32)
        step(x[:n])
        np.testing.assert_array_equal(x, [*range(0, 2 * n, 2), n])
    assert len(programs_of(step)) == 1


def test_gradients():
    gradient = fg.grad(lambda x: fg.sum(fg.mean(x[1:], 0) ** 2))

    def expected(x):
        return np.concatenate([0 * x[:1], np.broadcast_to(2 * x[1:].mean(0) / (len(x) - 1), x[1:].shape)])

    check_sizes(gradient, {"x": [0]}, rows, [2, 3, 16], expected)


@flyc.kernel
def _scale_kernel(x: fx.Tensor, y: fx.Tensor, n: fx.Int32):
    y[fx.block_idx.x, fx.thread_idx.x] = x[fx.block_idx.x, fx.thread_idx.x] * fx.Float32(n)


@flyc.jit
def _scale(x: fx.Tensor, n: fx.Int32, y: fx.Tensor):
    _scale_kernel(x, y, n).launch(grid=n, block=6)


def test_a_hand_written_kernel():
    def function(x):
        return fg.kernel_call(_scale, x + 1, x.shape[0], out=fg.spec(x.shape, x.dtype))

    check_sizes(function, {"x": [0]}, rows, [2, 16, 5], lambda x: (x + 1) * len(x))


@flyc.jit
def _scale_by_constant(x: fx.Tensor, n: fx.Constexpr, y: fx.Tensor):
    _scale_kernel(x, y, len(range(n))).launch(grid=n, block=6)


def test_a_launcher_that_needs_numbers():
    def function(x):
        return fg.kernel_call(_scale_by_constant, x, x.shape[0], out=fg.spec(x.shape, x.dtype), static=True)

    with pytest.warns(RuntimeWarning, match="each value compiles anew"):
        check_sizes(function, {"x": [0]}, rows, [2, 16, 2], lambda x: x * len(x), programs=2)


@pytest.fixture(scope="module")
def program():
    """It has two symbols, a guard, a temporary and a fill."""

    def function(x, y):
        return fg.cumulative_sum(x[:, :600].reshape(-1) if x.shape[1] > 600 else x[0]) + fg.sum(y)

    dynamic = {"x": [1], "y": {0: fg.Dim(max=64, multiple_of=4)}}
    return fg.jit(function, dynamic=dynamic).compile(fg.spec((40, 700), fg.int32), fg.spec((8,), fg.int32))


def ejected(program, folder):
    (folder / "ejected.py").write_text(program.source())
    return runpy.run_path(str(folder / "ejected.py"))["run"]


def reloaded(program, folder):
    program.save(folder / "program")
    return flydsl.load(folder / "program")


@pytest.mark.parametrize("form", [lambda program, _: program, ejected, reloaded])
def test_every_form_takes_the_range_and_refuses_the_rest(form, program, tmp_path):
    run, rng = form(program, tmp_path), np.random.default_rng(0)

    def call(n, m):
        x, y = rng.integers(-9, 9, (40, n), np.int32), rng.integers(-9, 9, m, np.int32)
        np.testing.assert_array_equal(run(x, y), x[:, :600].cumsum() + y.sum())

    call(601, 4)
    call(2048, 64)
    for n, m, message in [(2049, 4, "513 to 2,048"), (600, 4, "s1 >= 601"), (700, 6, "y: has the shape")]:
        with pytest.raises(ArgumentError, match=message) as error:
            call(n, m)
        assert error.value.location.file.endswith(("test_dynamic.py", "ejected.py"))


def test_a_program_takes_other_layouts(program):
    for n in (601, 800):
        x, y = np.random.default_rng(n).integers(-9, 9, (n, 40), np.int32).T, np.ones(8, np.int32)[::2]
        np.testing.assert_array_equal(program(x, y), x[:, :600].cumsum() + 4)
    assert len(program._variants) == 1


def test_explain_gives_ranges_and_guards(program):
    assert "x.shape[1] is s1, from 513 to 2,048" in program.explain()
    assert "assumes s1 >= 601 (from test_dynamic.py:" in program.explain()


def test_a_schedule_sees_the_size_and_is_recorded():
    def schedule(s):
        s.outputs[0].plan(ElementwiseVector(threads=64 if s.outputs[0].shape[0] > 9 else 128))

    made = check_sizes(lambda x: x + 1, {"x": [0]}, rows, [3, 10, 9, 16], programs=2, schedule=schedule)
    assert [program.kernels[0].plan.threads for program in made] == [128, 64]
    assert made[1].rescheduled(made[1].schedule).kernels[0].plan == made[1].kernels[0].plan


def test_tuning_holds_for_the_range(tmp_path, monkeypatch):
    def timer(found, rounds):
        return [[20 + 5 * abs(trial.steps[0].plan.unroll - 4)] * rounds for trial in found]

    def schedule(s):
        s.outputs[0].plan(ElementwiseVector(threads=64, width=2))

    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    monkeypatch.setattr(trials, "timer_for", lambda gpu, target: timer)
    double, x = fg.jit(lambda x: x * 2, schedule=schedule, dynamic={"x": [0]}), np.arange(1000, dtype=np.float32)
    tuned = double.tune(x[:300], seconds=600)
    np.testing.assert_array_equal(double(x), x * 2)
    assert tuned.kernels[0].plan.unroll == 4 and programs_of(double) == [tuned]


def test_prepared_calls_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(executable, "MAX_PREPARED", 4)
    program = fg.jit(lambda x: x + 1, dynamic={"x": [0]}).compile(np.zeros(2, np.int32))
    assert all((program(np.zeros(n, np.int32)) == 1).all() for n in range(2, 17)) and len(program._executions) <= 4


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ([0], "expected a dict"),
        ({"z": [0]}, "not one of the parameters"),
        ({"x": ["0"]}, "expected a dict"),
        ({"x": {0: 5}}, "expected a dict"),
        ({"x": [2]}, "out of range"),
        ({"x[0]": [0]}, "not one of the arrays"),
        ({"x": {0: fg.Dim(max=2)}}, "has 3 elements"),
        ({"x": [0], "y": [0]}, r"\(3, 6\) and \(4, 6\) do not broadcast"),
    ],
)
def test_mistakes_are_told_at_the_users_line(dynamic, message):
    with pytest.raises(flydsl.FlyError, match=message) as error:
        fg.jit(lambda x, y: x + y, dynamic=dynamic)(np.ones((3, 6)), np.ones((4, 6)))
    assert error.value.location.file == __file__


def test_a_dynamic_axis_cannot_be_a_blocks_threads():
    function = fg.jit(
        lambda x: x + 1, dynamic={"x": [0]}, schedule=lambda s: s.outputs[0].bind(*s.outputs[0].axes, "thread")
    )
    with pytest.raises(ScheduleError, match="dynamic; split the axis"):
        function(np.ones(5))


def test_a_size_cannot_outlive_its_trace():
    kept = []
    function = fg.jit(lambda x: x * (kept.append(x.shape[0]) or kept[0] + x.shape[0]), dynamic={"x": [0]})
    function(np.ones(5))
    with pytest.raises(TraceError, match="earlier trace"):
        function(np.ones(50))


@pytest.mark.parametrize("form", [lambda program, _: program, ejected, reloaded])
def test_a_reversed_window(form, tmp_path):
    cache = np.random.default_rng(0).integers(0, 9, (3, 200), np.int32)
    program = fg.jit(lambda x: x + 1, dynamic={"x": [1]}).compile(cache[::-1, :70])
    run = form(program, tmp_path)
    for x in (cache[::-1, :99], cache[:, :150].copy()[::-1, :65]):
        np.testing.assert_array_equal(run(x), x + 1)


def test_variance_of_a_long_row():
    def function(x):
        return fg.var(x, 1)

    (program,) = check_sizes(function, {"x": [1]}, columns, [8193, 16001], lambda x: x.var(1, np.float64))
    assert "one-pass variance" in program.explain()
