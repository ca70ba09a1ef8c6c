import re

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.graph.ops.reductions import moments
from flydsl.schedule import (
    Generic,
    ReductionAtomic,
    ReductionSingleBlock,
    ReductionTree,
    ReductionWarpRows,
    RowPipeline,
)
from tests.support.graphs import BF16, assert_close, normal, pinned, plans, run

equal = np.testing.assert_array_equal

RECORDS = [
    Generic(),
    ReductionSingleBlock(threads=128, unroll=2),
    ReductionSingleBlock(threads=96, width=1),
    ReductionWarpRows(threads=64, rows=8),
    ReductionTree(threads=64, blocks=3),
    ReductionTree(blocks=2, vector_axis="rows", width=4, rows=8, threads=64),
    RowPipeline(),
]


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((33, 3), 1, ["ReductionWarpRows"]),
        ((5, 127), 1, None),
        ((5, 512), 1, ["ReductionWarpRows"]),
        ((3, 1028), 1, ["ReductionSingleBlock"]),
        ((2, 16376), 1, ["ReductionSingleBlock"]),
        ((2, 16387), 1, ["ReductionTree"] * 2),
        ((511, 12), 0, ["ReductionTree"]),
        ((1030, 132), 0, ["ReductionTree"] * 2),
        ((3, 40, 7), 1, ["ReductionTree"]),
        ((6, 5, 44), (0, 2), None),
        ((70, 300), None, ["ReductionTree"] * 2),
        ((9, 1), 1, None),
    ],
)
def test_default_plans_on_both_sides_of_their_thresholds(target, shape, axis, expected):
    x = normal(*shape)
    program, out = run(lambda x: fg.sum(x, axis=axis), x, target=target)
    assert expected is None or plans(program) == expected
    assert_close(out, x.astype(float).sum(axis), terms=x.size // out.size)


@pytest.mark.parametrize("record", RECORDS, ids=str)
@pytest.mark.emulated
def test_producers_and_epilogues_under_each_plan(target, record):
    x, bias = normal(11, 1003, dtype=BF16), normal(11)

    def fn(x, bias):
        doubled = x + x
        return fg.max(doubled, axis=1).to(fg.float32) + bias, doubled

    program, (peak, doubled) = run(fn, x, bias, target=target, schedule=pinned(record))
    assert plans(program)[0] == type(record).__name__
    equal(doubled, x + x)
    equal(peak, (x + x).astype(np.float32).max(1) + bias)


@pytest.mark.parametrize("record", RECORDS, ids=str)
def test_argmax_takes_the_first_maximum_and_nan(target, record):
    x = normal(6, 700).round()
    x[2, [650, 90]] = np.nan
    x[3] = -np.inf
    equal(run(lambda x: fg.argmax(x, axis=1), x, target=target, schedule=pinned(record))[1], x.argmax(1))


@pytest.mark.parametrize("record", RECORDS, ids=str)
def test_a_combiner_that_does_not_commute_keeps_its_order(target, record):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 1 << 30, (2, 5, 1301), dtype=np.uint32)
    a |= 1

    def fn(a, b):
        return fg.reduce((a, b), lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), (1, 0), axis=1)[1]

    expected = np.zeros(5, np.uint32)
    for k in range(a.shape[1]):
        expected = expected * a[:, k] + b[:, k]
    equal(run(fn, a, b, target=target, schedule=pinned(record))[1], expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.emulated
def test_atomics_start_from_the_identity_on_every_call(target, axis):
    x = normal(40, 333)
    program, first = run(lambda x: fg.sum(x, axis=axis), x, target=target, schedule=pinned(ReductionAtomic(blocks=3)))
    assert plans(program) == ["ReductionAtomic"]
    for out in (first, program(x)):
        assert_close(out, x.astype(float).sum(axis), terms=x.shape[axis])


def test_atomics_with_an_epilogue(target):
    x = (normal(3, 999) * 1000).astype(np.int32) - 9000
    program, out = run(lambda x: fg.max(x, axis=1) * 2, x, target=target, schedule=pinned(ReductionAtomic(blocks=2)))
    assert len(program.kernels) == 2
    equal(out, x.max(1) * 2)


@pytest.mark.parametrize("parts", range(1, 7))
def test_rfactor_does_not_change_a_sum(target, parts):
    def schedule(s):
        s["out"].rfactor(s["out"].reduce_axes[0], parts)

    assert run(fg.sum, np.arange(1, 6), target=target, schedule=schedule)[1] == 15


@pytest.mark.parametrize("record", [None, ReductionSingleBlock(threads=64, unroll=2), ReductionTree(blocks=3)], ids=str)
def test_cross_entropy_reads_its_logits_once_and_stores_nothing_else(target, record):
    logits, labels = normal(5, 9001, dtype=BF16) * 4, np.array([9000, 0, 17, 8, 4000])
    logits[1, 1:5000] = -np.inf
    logits[2] = -np.inf
    logits[3, 77] = np.inf

    def fn(x, labels):
        x = x.to(fg.float32)
        shifted = x - fg.max(x, axis=1, keepdims=True)
        log_softmax = shifted - fg.log(fg.sum(fg.exp(shifted), axis=1, keepdims=True).named("total"))
        return -fg.take_along_axis(log_softmax, labels[:, None], axis=1)

    program, out = run(fn, logits, labels, target=target, schedule=record and pinned(record, "total"))
    assert "online softmax" in program.explain()
    assert len(program.kernels) == (2 if isinstance(record, ReductionTree) else 1)
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(float) - logits.astype(float).max(1, keepdims=True)
        assert_close(out[:, 0], np.log(np.exp(shifted).sum(1)) - shifted[range(5), labels])


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int64, np.float16, np.float64])
def test_maxima_of_other_dtypes(target, dtype):
    x = (normal(3, 2100) * 30).astype(dtype) if dtype != np.bool_ else normal(3, 2100) > 3.5
    _, (rows, columns) = run(lambda x: (fg.max(x, axis=1), fg.min(x, axis=0)), x, target=target)
    equal(rows, x.max(1))
    equal(columns, x.min(0))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("shape", "axis", "record"),
    [
        ((5, 9001), 1, None),
        ((5, 9001), 1, ReductionTree(blocks=3)),
        ((1500, 5), 0, None),
        ((4, 5, 47, 47), (0, 2, 3), None),
    ],
)
def test_variance_takes_one_pass_and_keeps_its_precision(target, shape, axis, record):
    x = normal(*shape) + 1e5
    rows = np.moveaxis(x, shape.index(5), 0)
    rows[1] *= 1e20
    rows[1] = rows[1].flat[0]
    rows[2].flat[0] = 0
    rows[3].flat[77] = np.inf

    def fn(x):
        deviation = x - fg.mean(x, axis, keepdims=True)
        return fg.sum(deviation * deviation, axis).named("squares"), fg.mean(x, axis)

    program, (squares, mean) = run(fn, x, target=target, schedule=record and pinned(record, "squares"))
    assert "one-pass variance" in program.explain() and "RowPipeline" not in plans(program)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(squares, x.astype(float).var(axis) * rows[0].size, rtol=2e-6)
    np.testing.assert_allclose(mean, x.astype(float).mean(axis), rtol=2e-6)


def test_deviations_from_another_centre_take_two_passes(target):
    x = normal(2, 9001) + 3
    program, out = run(lambda x: fg.sum((x - fg.sum(x, 1, keepdims=True) / 9000) ** 2, 1), x, target=target)
    assert "one-pass variance" not in program.explain()
    assert_close(out, ((x - x.sum(1, float, keepdims=True) / 9000) ** 2).sum(1), terms=9001)


def test_a_thread_takes_a_whole_row_of_a_few_elements(target):
    x = normal(1000, 3)
    program, out = run(lambda x: x / fg.sum(fg.abs(x), 1, keepdims=True), x, target=target)
    assert program.kernels[0].plan.rows == program.kernels[0].plan.threads
    assert_close(out, x / np.abs(x).sum(1, float, keepdims=True))


@pytest.mark.parametrize("record", [ReductionTree(blocks=9), ReductionAtomic(blocks=9, rows=1)], ids=str)
def test_each_contiguous_run_of_a_row_is_a_part(target, record):
    x, weight = normal(9, 3, 45, 45), normal(9, 1, 45, 1)

    def fn(x, weight):
        return fg.sum(x * weight, axis=(0, 2, 3)), fg.sum(x * x, axis=(0, 2, 3))

    program, (weighted, squares) = run(fn, x, weight, target=target, schedule=pinned(record))
    assert "Sweep(2025," in program.kernels[0].source
    assert_close(weighted, (x.astype(float) * weight).sum((0, 2, 3)), terms=x.size // 3)
    assert_close(squares, np.square(x.astype(float)).sum((0, 2, 3)))


def test_a_maximum_from_zero_over_no_axes(target):
    x = normal(5, 7)
    np.testing.assert_array_equal(fg.jit(lambda x: fg.reduce(x, fg.maximum, 0.0, ()), target=target)(x), x.clip(0))


@pytest.mark.parametrize("factor", range(1, 7))
@pytest.mark.parametrize("directive", ["split", "rfactor"])
def test_a_sum_is_the_same_under_every_split(target, directive, factor):
    def schedule(s):
        getattr(s["total"], directive)(s["total"].reduce_axes[0], factor)

    assert fg.jit(lambda x: fg.sum(x).named("total"), schedule=schedule)(np.arange(1, 6)) == 15


@pytest.mark.emulated
def test_a_shuffle_is_not_folded_into_a_wide_multiplication(target):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (1, 64), np.int32) | 1
    program, out = run(lambda x: fg.prod(x.to(fg.int64), 1).to(fg.int32), x, target=target)
    np.testing.assert_array_equal(out, x.prod(1, np.int64).astype(np.int32))
    assert not re.search(r"v_mad\w*_[iu]64_[iu]32\w*_dpp", program.kernels[0].assembly)


def test_a_mean_beside_its_variance_is_as_accurate_as_one_alone(target):
    x = np.random.default_rng(0).standard_normal((4, 20000)).astype(np.float32)
    x -= x.mean(1, keepdims=True)
    x[:, 0] = 4  # from which one pass measures the others
    both = fg.jit(lambda x: (moments(x, 1).mean, fg.var(x, axis=1))).compile(x, target=target)
    np.testing.assert_allclose(both(x)[0][:, 0], x.astype(np.float64).mean(1), rtol=0, atol=1e-8)
