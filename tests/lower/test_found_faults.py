"""Rare meetings of features, each of which has gone wrong."""

import numpy as np
import pytest

import flydsl.graph as fg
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
