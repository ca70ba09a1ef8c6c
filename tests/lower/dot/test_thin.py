"""Dots that run without tiles."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.schedule import ElementwiseVector, Generic
from tests.support.dots import check_product, operands, wide
from tests.support.graphs import BF16, assert_close, normal, plans, run


@pytest.mark.parametrize(
    ("m", "n", "batch", "order"), [(300, 1, (), "nt"), (1, 301, (), "tn"), (1, 1, (300,), "nt"), (30, 1, (10,), "tn")]
)
def test_a_matrix_times_a_vector_is_a_reduction(target, m, n, batch, order):
    program = check_product(*operands(m, n, 203, np.float32, order, batch), target)
    assert plans(program)[0].startswith("Reduction")


@pytest.mark.parametrize("dtype", [BF16, np.int8])
def test_a_batch_of_tiny_matrices_is_elementwise(target, dtype):
    assert plans(check_product(*operands(3, 5, 4, dtype, "nn", (20000,)), target))[0].startswith("Elementwise")


def test_prologue_and_epilogue_come_along(target):
    arrays = (normal(300, 200), normal(200), normal(300))
    program, result = run(lambda w, x, bias: fg.tanh((w @ (x + 1)) / 16 + bias), *arrays, target=target)
    w, x, bias = wide(*arrays)
    assert len(program.kernels) == 1
    assert_close(result, np.tanh(w @ (x + 1) / 16 + bias), terms=4)


@pytest.mark.parametrize(("record", "shape"), [(Generic(), (7, 1, 40)), (ElementwiseVector(), (3, 5, 4))])
def test_their_plans_can_be_pinned(record, shape):
    assert plans(check_product(*operands(*shape), "gfx942", record)) == [type(record).__name__]
