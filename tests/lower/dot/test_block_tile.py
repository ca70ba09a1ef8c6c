"""Dots on the vector units."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.schedule import BlockTile
from tests.support.dots import ORDERS, check_product, matrix, operands
from tests.support.graphs import BF16, plans, run


@pytest.mark.parametrize("order", ORDERS)
def test_every_transposition_of_primes(target, order):
    program = check_product(*operands(67, 37, 29, order=order), target, BlockTile(bm=32, bn=32, bk=8, tm=4, tn=4))
    assert plans(program) == ["BlockTile"]


@pytest.mark.emulated
def test_the_largest_tile(target):
    check_product(*operands(260, 132, 20), target, BlockTile(bm=256, bn=128, bk=8, tm=16, tn=8))


@pytest.mark.parametrize("dtype", [np.float64, BF16, np.int8, np.uint16, np.int32, np.int64])
def test_dtypes(target, dtype):
    check_product(*operands(20, 24, 40, dtype, "nn"), target, BlockTile(bm=16, bn=16, tm=2, tn=4))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 700), (1, 13, 5), (13, 1, 5), (13, 7, 1)])
def test_extents_of_one(target, shape):
    check_product(*operands(*shape), target, BlockTile())


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_extents_of_zero(target, shape):
    _, result = run(lambda a, b: a @ b, *operands(*shape), target=target)
    np.testing.assert_array_equal(result, np.zeros(shape[:2], np.float32), strict=True)


@pytest.mark.parametrize(("stages", "splits"), [(1, 1), (3, 2), (2, 5)])
def test_stages_and_splits(target, stages, splits):
    record = BlockTile(bm=12, bn=24, bk=6, tm=3, tn=6, stages=stages, splits=splits)
    program = check_product(*operands(17, 30, 41, batch=(2,)), target, record)
    assert len(program.kernels) == min(splits, 2)


def test_any_strides_without_a_copy(target):
    a = matrix(3, 2, 11, 36)[:, :, ::-1, ::2].swapaxes(0, 1)
    b = np.broadcast_to(matrix(3, 19, 10)[:, 1:, 1:], (2, 3, 18, 9))
    assert plans(check_product(a, b, target, BlockTile(splits=1))) == ["BlockTile"]


def test_booleans(target):
    a, b = (x > 1 for x in operands(9, 11, 30))
    _, result = run(lambda x, y: fg.matmul(x, y, out_dtype=fg.int32), a, b, target=target)
    np.testing.assert_array_equal(result, a.astype(np.int32) @ b)


@pytest.mark.parametrize("order", ["nt", "tn"])
def test_no_bank_conflicts(order):
    with simulator.session() as counts:
        check_product(*operands(256, 128, 32, order=order), "sm_80", BlockTile(bm=256, bn=128, bk=16, tm=16, tn=8))
    if not counts.total.shared_requests:
        pytest.skip("a real GPU ran it")
    assert counts.total.bank_conflicts == 0
