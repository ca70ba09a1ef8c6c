"""The `launch_NAME` functions of `program.source()`: what they refuse, and how they go back into a graph."""

import runpy

import numpy as np
import pytest

import flydsl
import flydsl.compiler as flyc
import flydsl.graph as fg
from flydsl import ArgumentError, TargetError
from flydsl.schedule import ReductionAtomic, Scan
from tests.support.graphs import assert_close, normal, pinned, softmax


@pytest.fixture
def eject(tmp_path):
    """The last launcher of a program."""

    def launcher(program):
        path = tmp_path / f"ejected{len(list(tmp_path.iterdir()))}.py"
        path.write_text(program.source())
        return runpy.run_path(str(path))[f"launch_{program.kernels[-1].name}"]

    return launcher


def in_graph(launch, *arrays, out=None, **options):
    def call(*given):
        return fg.kernel_call(launch, *given, out=out or fg.spec(given[0].shape, given[0].dtype))

    return fg.jit(call, **options)(*arrays)


def test_a_graph_cannot_give_it_other_arrays(eject):
    x = normal(8, 64)
    launch = eject(fg.jit(fg.softmax).compile(x))
    assert_close(in_graph(launch, x), softmax(x))
    with pytest.raises(ArgumentError, match=r"test_ejected.*has the shape \(4, 128\), but launch_\w+ takes \(8, 64\)"):
        in_graph(launch, normal(4, 128))
    with pytest.raises(ArgumentError, match="has the dtype float16"):
        in_graph(launch, x.astype(np.float16))
    with pytest.raises(ArgumentError, match=r"has the shape \(512,\)"):
        in_graph(launch, x, out=fg.spec((512,), fg.float32))
    with pytest.raises(TargetError, match=r"test_ejected.*was made for \w+, and cannot run on gfx1201"):
        in_graph(launch, x, target="gfx1201")


def test_nor_can_python_or_another_launcher(eject):
    x, out = normal(8, 64), np.full((8, 64), np.nan, np.float32)
    launch = eject(fg.jit(fg.softmax).compile(x))

    @flyc.jit
    def around(x, out):
        launch(x, out)

    wrong = {"shape": normal(4, 128), "strides": normal(8, 128)[:, :64], "aligned": normal(513)[1:].reshape(8, 64)}
    for call in (launch, around):
        for what, array in wrong.items():
            with pytest.raises(ArgumentError, match=f"test_ejected.*{what}"):
                call(array, out)
    assert np.isnan(out).all()
    around(x, out)
    assert_close(out, softmax(x))


def test_dynamic_sizes_come_from_the_arrays_and_keep_to_their_ranges(eject):
    launch = eject(fg.jit(fg.softmax, dynamic={"x": 0}).compile(normal(8, 64)))
    for options in ({}, {"dynamic": {"given": 0}}):
        assert_close(in_graph(launch, normal(13, 64), **options), softmax(normal(13, 64)))
        with pytest.raises(ArgumentError, match="from 2 to 16"):
            in_graph(launch, normal(17, 64), **options)
    with pytest.raises(ArgumentError, match="from 2 to 16"):
        launch(normal(17, 64), normal(17, 64))


def test_what_the_trace_assumed_of_the_sizes_is_checked(eject):
    launch = eject(fg.jit(lambda x, y: x + y[: x.shape[0]], dynamic={"x": 0, "y": 0}).compile(normal(4), normal(9)))
    np.testing.assert_array_equal(in_graph(launch, normal(5), normal(7)), normal(5) + normal(7)[:5])
    with pytest.raises(ArgumentError, match="assumes that s1 >= s0"):
        in_graph(launch, normal(7), normal(5))


def test_attention_takes_q_k_and_v(eject, target):
    q, k, v = (normal(1, 1, 40, 32, dtype=np.float16, seed=seed) for seed in range(3))
    attend = fg.jit(lambda q, k, v: fg.flash_attention(q, k, v, causal=True))
    np.testing.assert_allclose(in_graph(eject(attend.compile(q, k, v)), q, k, v), attend.reference(q, k, v), atol=3e-3)


@pytest.mark.parametrize("saved", [False, True])
def test_kernels_that_work_in_place_take_the_functions_arguments(eject, saved, tmp_path):
    def launcher(function, *arrays):
        program = fg.jit(function, donate="x").compile(*arrays)
        program.save(tmp_path / "program.fly")
        return eject(flydsl.load(tmp_path / "program.fly") if saved else program)

    x, step, rows, new = normal(8, 64), normal(8, 64, seed=1), np.array([5, 2]), normal(2, 64)
    assert_close(in_graph(launcher(lambda x, step: x - step * 2, x, step), x, step), x - step * 2)
    expected = x.copy()
    expected[rows] = new
    scatter = launcher(lambda x, rows, new: x.at[rows].set(new), x, rows, new)
    np.testing.assert_array_equal(in_graph(scatter, x, rows, new), expected)
    np.testing.assert_array_equal(x, normal(8, 64))


def test_it_sets_what_its_kernel_adds_into(eject):
    x = np.round(normal(24, 40) * 8)
    total = fg.jit(lambda x: fg.sum(x, axis=0).named("out")).compile(x, schedule=pinned(ReductionAtomic(blocks=2)))
    np.testing.assert_array_equal(in_graph(eject(total), x, out=fg.spec((40,), fg.float32)), x.sum(0))
    x = x.ravel()
    running = fg.jit(lambda x: fg.cumulative_sum(x).named("out")).compile(
        x, schedule=pinned(Scan(blocks=2, threads=64))
    )
    np.testing.assert_array_equal(in_graph(eject(running), x), x.cumsum())


def test_a_graph_stores_an_operand_in_the_order_that_the_kernel_reads(eject):
    x, function = normal(16, 16), fg.jit(lambda x: x + fg.arange(16))
    np.testing.assert_allclose(in_graph(eject(function.compile(x.T)), x), x + np.arange(16), rtol=1e-6)
    with pytest.raises(ArgumentError, match="strides"):
        in_graph(eject(function.compile(normal(16, 32)[:, :16])), x)
