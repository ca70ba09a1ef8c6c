"""Rare meetings of features, each of which has gone wrong."""

import re

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import ArgumentError, ScheduleError
from flydsl import schedule as plans
from tests.support.graphs import normal, pinned, run


@pytest.mark.parametrize("residence", ["registers", "streaming"])
def test_a_maximum_that_starts_from_zero_is_not_a_softmax_peak(target, residence):
    x = -abs(normal(3, 700)) - 1

    def fn(x):
        peak = fg.reduce(x, fg.maximum, 0.0, 1, keepdims=True)
        powers = fg.exp(x - peak)
        return powers / (fg.sum(powers, 1, keepdims=True) + 1)

    _, result = run(fn, x, target=target, schedule=pinned(plans.RowPipeline(residence=residence)))
    np.testing.assert_allclose(result, np.exp(x) / (np.exp(x).sum(1, keepdims=True) + 1), rtol=1e-5)


def test_an_index_is_not_checked_in_the_padding(target):
    x = normal(10, 14)
    result = fg.jit(lambda x: fg.pad(x[fg.arange(4) * 3], ((0, 2), (1, 1))), target=target)(x)
    np.testing.assert_array_equal(result, np.pad(x[::3], ((0, 2), (1, 1))))


def test_a_pool_of_floats_without_an_infinity_ignores_its_padding(target):
    x = np.array([[[-3, -1, -2, -8]]]).astype(fg.float8_e4m3fn.numpy)
    result = fg.jit(lambda x: fg.max_pool(x, 2, padding=1), target=target)(x)
    assert result.astype(np.float32).tolist() == [[[-3, -1, -8]]]


def test_a_maximum_from_zero_over_no_axes(target):
    x = normal(5, 7)
    np.testing.assert_array_equal(fg.jit(lambda x: fg.reduce(x, fg.maximum, 0.0, ()), target=target)(x), x.clip(0))


def test_a_constant_combiner_is_refused():
    with pytest.raises(ArgumentError, match="combine: one of its results is a constant"):
        fg.jit(lambda x: fg.reduce((x, x), lambda a, b: (a[0] + b[0], 0.0), (0, 0))).trace(normal(9))


def test_a_launcher_takes_arrays_of_rank_zero(target):
    @flyc.kernel
    def double(x, out):
        fx.get_iter(out)[0] = fx.get_iter(x)[0] * 2

    launch = flyc.jit(lambda x, out: double(x, out).launch())
    x, out = np.array(1.5, np.float32), np.array(0, np.float32)
    launch(flyc.from_dlpack(x).mark_layout_dynamic(), out)
    graph = fg.jit(lambda x: fg.kernel_call(launch, x, out=fg.spec((), x.dtype)))
    assert out == graph(x) == graph.reference(x) == 3


def test_a_matrix_instruction_is_not_sunk_into_the_branch_of_a_masked_store():
    """With a single step of keys, no loop stands between the last product and the store."""
    q, k = fg.spec((1, 1, 43, 32), fg.float16), fg.spec((1, 1, 18, 32), fg.float16)
    (kernel,) = fg.jit(lambda q, k: fg.flash_attention(q, k, k)).compile(q, k, target="gfx1100").kernels
    events = re.findall(r"v_wmma|v_cmpx|s_and_saveexec|s_or_b32 exec_lo", kernel.assembly)
    before_products = {events[at - 1] for at, event in enumerate(events) if event == "v_wmma"}
    assert before_products == {"v_wmma", "s_or_b32 exec_lo"}


def test_a_value_that_a_computed_index_never_picks_has_no_kernel(target):
    def fn(x):
        zero = fg.arange(1)[None] // 6  # which is computed once, and then spread
        index = (zero + fg.arange(3)) * 2 % 2 + 1
        return fg.take_along_axis(fg.concat([fg.cumulative_sum(x, 1, dtype=x.dtype), x]), index, 0)

    x = np.array([[3, 1, 4]], np.int32)
    program, out = run(fn, x, target=target)
    np.testing.assert_array_equal(out, x)
    assert len(program.kernels) == len(program.rescheduled(program.schedule).kernels) == 1


def test_an_order_that_attention_cannot_take_is_refused_at_its_line():
    def gradient(q, k, v):
        return fg.vjp(fg.flash_attention, q, k, v)[1](q)[1]

    def schedule(s):
        stage = s["attention_backward1"]
        stage.reorder(*(stage.axes[k] for k in (1, 2, 0, 3)))

    with pytest.raises(ScheduleError, match="in this order") as error:
        fg.jit(gradient).compile(*[fg.spec((2, 2, 64, 16), fg.bfloat16)] * 3, schedule=schedule)
    assert error.value.location.file == __file__


@pytest.mark.emulated
def test_a_shuffle_is_not_folded_into_a_wide_multiplication(target):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (1, 64), np.int32) | 1
    program, out = run(lambda x: fg.prod(x.to(fg.int64), 1).to(fg.int32), x, target=target)
    np.testing.assert_array_equal(out, x.prod(1, np.int64).astype(np.int32))
    assert not re.search(r"v_mad\w*_[iu]64_[iu]32\w*_dpp", program.kernels[0].assembly)


@pytest.mark.parametrize("forced", [False, True])
def test_a_stage_that_only_padding_reads_stays_dropped_or_comes_back(forced):
    def fn(x):
        padded = fg.pad(fg.cumulative_sum(x, 2, dtype=x.dtype), ((4, 8), (4, 0), (1, 3), (1, 8)), 1)
        ones = fg.reshape(padded, (-1,))[:14400].named("ones")
        thrice = fg.concat([x, x, x])
        return fg.concat([thrice, fg.reshape(ones, thrice.shape), thrice[:, 1:]], 1).named("out")

    def schedule(s):
        if forced:
            s["ones"].compute_at("out", s["out"].axes[-1])
        else:
            s.kernel("ones")

    x = np.random.default_rng(0).integers(-9, 9, (5, 2, 12, 40), np.int32)
    thrice = np.concatenate([x, x, x])
    expected = np.concatenate([thrice, np.ones_like(thrice), thrice[:, 1:]], 1)
    np.testing.assert_array_equal(run(fn, x, target="gfx942", schedule=schedule)[1], expected)
