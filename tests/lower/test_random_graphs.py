import os

import numpy as np
import pytest

import flydsl.graph as fg
from tests.support.random_graphs import random_graph

SEEDS = range(*map(int, os.environ.get("FLYDSL_TEST_SEEDS", "0:25").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_numpy(target, seed):
    fn, inputs, expected = random_graph(seed)
    for actual, wanted in zip(fg.jit(fn, target=target)(*inputs), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
