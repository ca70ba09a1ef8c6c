"""Stages whose elements turn out to be unread, once the indices of their readers are known."""

import numpy as np
import pytest

import flydsl.graph as fg
from tests.support.graphs import run


def test_a_value_that_a_computed_index_never_picks_has_no_kernel(target):
    def fn(x):
        zero = fg.arange(1)[None] // 6  # which is computed once, and then spread
        index = (zero + fg.arange(3)) * 2 % 2 + 1
        return fg.take_along_axis(fg.concat([fg.cumulative_sum(x, 1, dtype=x.dtype), x]), index, 0)

    x = np.array([[3, 1, 4]], np.int32)
    program, out = run(fn, x, target=target)
    np.testing.assert_array_equal(out, x)
    assert len(program.kernels) == len(program.rescheduled(program.schedule).kernels) == 1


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
