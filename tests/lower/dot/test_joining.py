"""Dots with few rows that share a launch with their neighbours, or their sums with a cluster."""

import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from flydsl.errors import ScheduleError
from flydsl.lower import lower
from flydsl.schedule import MmaTile
from flydsl.targets import TARGETS
from tests.support.graphs import BF16

HEAD = 16


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(BF16)


def centred(xp, x):
    """Stands for a norm, in whole numbers."""
    return x - xp.max(x, axis=1, keepdims=True)


def rotated(xp, x, turn):
    heads = x.reshape(x.shape[0], -1, HEAD)
    return heads + xp.concat([-heads[..., HEAD // 2 :], heads[..., : HEAD // 2]], axis=-1) * turn


def dot(xp, x, weight):
    return fg.matmul(x, weight.T, out_dtype=fg.float32) if xp is fg else x @ weight.T


def projections(xp, x, q, k, v, turn):
    y = centred(xp, x)
    return rotated(xp, dot(xp, y, q), turn), rotated(xp, dot(xp, y, k), turn), dot(xp, y, v)


def with_residual(xp, x, q, k, v, turn):
    return x + x, dot(xp, centred(xp, x + x), q)


def interleaved(xp, x, q, k, v, turn):
    pairs = dot(xp, x, q).reshape(x.shape[0], -1, 2)
    return (xp.stack([pairs[..., 0] - pairs[..., 1], pairs[..., 1] * 2 + pairs[..., 0]], axis=-1),)


def arrays(rows, terms=264):
    weights = [whole(n, terms, seed=seed) for seed, n in enumerate((160, 128, 136))]
    return whole(rows, terms), *weights, whole(HEAD).astype(np.float32)


def check(function, given, target, schedule=None):
    program = fg.jit(lambda *tensors: function(fg, *tensors)).compile(*given, target=target, schedule=schedule)
    for actual, expected in zip(program(*given), function(np, *(x.astype(np.float64) for x in given)), strict=True):
        np.testing.assert_array_equal(actual.astype(np.float64), expected)
    return program


@pytest.mark.parametrize(
    ("function", "rows"),
    [(projections, 11), pytest.param(with_residual, 3, marks=pytest.mark.emulated), (interleaved, 1)],
)
def test_neighbours_share_one_launch(target, function, rows):
    assert len(check(function, arrays(rows), target).kernels) == 1


def kernels(function, *specs, schedule=None):
    return lower(fg.jit(function).trace(*specs), TARGETS["sm_90"], schedule).steps


def test_compute_root_keeps_a_norm_apart():
    def function(x, weight):
        return dot(fg, centred(fg, x).named("y"), weight)

    specs = arrays(4)[:2]
    assert len(kernels(function, *specs)) == 1
    assert len(kernels(function, *specs, schedule=lambda s: s["y"].compute_root())) == 2


def test_a_recorded_schedule_joins_again():
    function, specs = fg.jit(lambda *tensors: projections(fg, *tensors)), arrays(4)
    first = lower(function.trace(*specs), TARGETS["sm_90"])
    recorded = flydsl.schedule.language.recorded.record(first.scheduled)
    assert lower(function.trace(*specs), TARGETS["sm_90"], recorded).steps[0].source == first.steps[0].source


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_columns_of_one_product_go_into_caches(target):
    def step(x, weight, keys, values, position):
        q, k, v = (dot(fg, x, weight)[:, first : first + 64] for first in (0, 64, 128))
        k = rotated(fg, k, 1.0).reshape(k.shape)
        keys, values = (cache.at[:, position].set(new[:, None]) for cache, new in ((keys, k), (values, v)))
        return fg.cumulative_sum(q, axis=1), keys, values

    x, weight, position = whole(3, 256), whole(192, 256), np.array([2])
    keys, values = (whole(3, 5, 64, seed=seed).astype(np.float32) for seed in (1, 2))
    product, expected = x.astype(np.float32) @ weight.astype(np.float32).T, [keys.copy(), values.copy()]
    expected[0][:, 2], expected[1][:, 2] = rotated(np, product[:, 64:128], 1.0).reshape(3, 64), product[:, 128:]
    program = fg.jit(step, donate=("keys", "values")).compile(x, weight, keys, values, position, target=target)
    np.testing.assert_array_equal(program(x, weight, keys, values, position)[0], product[:, :64].cumsum(1))
    np.testing.assert_array_equal([keys, values], expected)
    assert len(program.kernels) == 2


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_only_weights_that_the_program_leaves_alone_are_read_early(target, tmp_path):
    def function(x, weight, other):
        return dot(fg, dot(fg, x, weight).to(x.dtype), other), other + 1

    given = whole(2, 256), whole(256, 256), whole(128, 256)
    program = fg.jit(function, donate=("other",)).compile(*given, target=target)
    program.save(tmp_path / "program")
    assert program.early_inputs == flydsl.load(tmp_path / "program").early_inputs == {1}


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_a_cluster_adds_up_the_splits(target):
    def function(xp, x, weight, bias):
        product = dot(xp, x, weight)
        return (xp.sum((product.named("acc") if xp is fg else product) + bias, axis=-1), product)

    given = whole(2, 5, 600), whole(40, 600), whole(40).astype(np.float32)
    plan = MmaTile(bn=16, bk=128, warps_k=4, splits=3, cluster=3)
    (kernel, _) = check(function, given, target, lambda s: s.find("dot").plan(plan)).kernels
    assert kernel.launch.cluster == (3, 1, 1)
    with pytest.raises(ScheduleError, match="a cluster is the splits of one tile"):
        check(function, given, target, lambda s: s.find("dot").plan(MmaTile(warps_k=4, splits=4, cluster=2)))
