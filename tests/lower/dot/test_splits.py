"""Products with few results and many terms, whose many splits are added by a reduction."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.schedule import BlockTile
from tests.support.dots import matrix, operands, wide
from tests.support.graphs import assert_close, pinned, plans, run

MANY = pinned(BlockTile(bm=8, bn=8, bk=4, splits=37), "acc")


def test_a_reduction_adds_many_splits_and_runs_the_epilogue(target):
    (a, b), bias = operands(5, 7, 150, batch=(2,)), matrix(7)
    program, out = run(
        lambda x, y, z: fg.maximum((x @ y).named("acc") + z, 0), a, b, bias, target=target, schedule=MANY
    )
    assert plans(program) == ["BlockTile", "ReductionTree"]
    assert_close(out, np.maximum(np.matmul(*wide(a, b)) + bias, 0), terms=150)


@pytest.mark.parametrize("target", ["gfx942"], indirect=True)
def test_an_epilogue_that_reduces_follows_the_sum_of_the_splits(target):
    a, b = operands(5, 7, 150)

    def schedule(s):
        MANY(s)
        s["acc"].compute_at("out", s["out"].axes[0])

    program, out = run(lambda x, y: (x @ y).named("acc").max(axis=1), a, b, target=target, schedule=schedule)
    assert len(program.kernels) == 3
    assert_close(out, np.matmul(*wide(a, b)).max(axis=1), terms=150)


@pytest.mark.parametrize("target", ["sm_90", "gfx1100"], indirect=True)
def test_no_thread_adds_a_long_chain_when_there_are_few_tiles(target):
    x = np.empty((1 << 21, 15), np.float32)
    kernels = fg.jit(lambda x: x.mT @ x).compile(x, target=target).kernels
    assert len(kernels) == 2
    assert len(x) // kernels[0].plan.splits <= 1 << 13
