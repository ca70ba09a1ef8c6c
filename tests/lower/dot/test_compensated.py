"""Float32 products on Hopper's tensor cores, from three bfloat16 parts of each operand."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import ScheduleError
from flydsl.schedule import MmaTile
from tests.support.dots import check_product, matrix, operands, wide
from tests.support.graphs import assert_close, pinned, run

pytestmark = pytest.mark.parametrize("target", ["sm_90"], indirect=True)

SMALL = MmaTile(bm=64, bn=16, splits=1)


@pytest.mark.parametrize(
    ("shape", "order", "record"),
    [
        ((130, 36, 100), "nt", MmaTile(bm=128, bn=32, stages=2, blocks=2, splits=1)),
        ((70, 19, 163), "tn", MmaTile(bm=64, bn=16, blocks=3, splits=4)),
    ],
)
def test_few_blocks_take_ragged_tiles_in_turn(target, shape, order, record):
    program = check_product(*operands(*shape, order=order), target, record)
    assert "compensated_product" in program.kernels[0].source


def test_two_dots_with_a_prologue_and_reductions(target):
    def fn(x, gate, up):
        y = fg.maximum((x * 2) @ gate, 0) * ((x * 2) @ up).named("acc")
        return y.sum(axis=-1), y.sum(axis=-2)

    def schedule(s):
        s["acc"].plan(SMALL)

    x, gate, up = matrix(70, 40), matrix(40, 20, seed=1), matrix(40, 20, seed=2)
    _, (rows, columns) = run(fn, x, gate, up, target=target, schedule=schedule)
    x, gate, up = wide(2 * x, gate, up)
    expected = np.maximum(x @ gate, 0) * (x @ up)
    assert_close(rows, expected.sum(-1))
    assert_close(columns, expected.sum(-2))


def test_every_float32_is_multiplied_in_full(target):
    a, b = operands(16, 16, 64, order="nn")
    program, _ = run(fg.matmul, a, b, target=target, schedule=pinned(SMALL))
    picks = np.eye(64, 16, dtype=np.float32)
    np.testing.assert_array_equal(program(a, picks), a[:, :16])

    for left, right in [(1, 1), (1e-41, 1e25), (1e-36, 1e-2), (1e30, 1e-30), (1e18, 1e18), (8e37, 1e-10)]:
        x, y = a * np.float32(left), b * np.float32(right)
        exact, size = np.matmul(*wide(x, y)), np.matmul(*wide(abs(x), abs(y)))
        assert (abs(program(x, y) - exact) <= 3e-7 * size + 2e-45).all(), (left, right)

    a[1, 3], a[2, 40], a[3, 7], b[9, 5], b[3, 0] = np.inf, -np.inf, np.nan, np.inf, 0
    with np.errstate(invalid="ignore"):
        expected = np.einsum("mk,kn->mn", *wide(a, b))
    np.testing.assert_allclose(program(a, b), expected, atol=2e-5)


def test_a_tile_that_is_too_wide_is_refused(target):
    with pytest.raises(ScheduleError, match="128 columns at most, not 256"):
        run(fg.matmul, *operands(8, 300, 8), target=target, schedule=pinned(MmaTile(bn=256)))
