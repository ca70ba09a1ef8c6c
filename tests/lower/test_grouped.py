"""Grouped products, against a loop over the groups in float64."""

import itertools

import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from flydsl.schedule import BlockTile, MmaTile
from tests.support.graphs import BF16, assert_close, normal, pinned, plans, run

ENDS = np.array([3, 3, 140, 141, 170], np.int32)  # a short group, an empty one, one of several tiles, and one row
LENGTH = 181


def runs(ends):
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends])))


def by_rows(x, w, ends):
    y = np.zeros((len(x), w.shape[2]))
    for group, rows in enumerate(runs(ends)):
        y[rows] = x[rows].astype(np.float64) @ w[group].astype(np.float64)
    return y


def by_terms(x, y, ends):
    return np.stack([x[terms].T.astype(np.float64) @ y[terms].astype(np.float64) for terms in runs(ends)])


def poisoned_rest(x, ends=ENDS):
    """No group has the last rows, so nothing may read them."""
    x[ends[-1] :] = np.nan
    return x


@pytest.mark.emulated
def test_each_run_of_rows_has_its_own_matrix(target):
    x, w = poisoned_rest(normal(LENGTH, 72, dtype=BF16)), normal(5, 40, 72, dtype=BF16)
    program, y = run(lambda x, w, ends: fg.grouped_matmul(x, w.mT, ends), x, w, ENDS, target=target)
    assert plans(program) == ["MmaTile"]
    assert ("GroupedProduct" in program.kernels[0].source) == (str(target) == "sm_90")
    assert_close(y, by_rows(x, w.swapaxes(1, 2), ENDS), 72)


@pytest.mark.emulated
def test_each_run_of_terms_has_its_own_result(target):
    x, y = (poisoned_rest(normal(LENGTH, n, dtype=BF16)) for n in (24, 40))
    x[141], y[141] = np.inf, np.inf  # in the last group alone, though other groups' steps reach them
    _, found = run(lambda x, y, ends: fg.grouped_matmul(x.T, y, ends), x, y, ENDS, target=target)
    assert_close(found[:4], by_terms(x, y, ENDS[:4]), LENGTH)
    assert not np.isfinite(found[4].astype(np.float32)).any()


@pytest.mark.parametrize(
    "plan", [MmaTile(bm=64, turns=2, blocks=2), MmaTile(bm=128, warps_m=8, cluster=2, blocks=2), BlockTile()], ids=str
)
def test_resident_blocks_take_tiles_of_any_length(plan):
    x, y, w = normal(LENGTH, 24, dtype=BF16), normal(LENGTH, 40, dtype=BF16), normal(5, 24, 40, dtype=BF16)
    assert_close(run(fg.grouped_matmul, x, w, ENDS, target="sm_90", schedule=pinned(plan))[1], by_rows(x, w, ENDS), 24)
    _, found = run(lambda x, y, e: fg.grouped_matmul(x.T, y, e), x, y, ENDS, target="sm_90", schedule=pinned(plan))
    assert_close(found, by_terms(x, y, ENDS), LENGTH)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_columns_are_cut_in_any_dtype_and_at_odd_sizes(dtype, target):
    w, x = (normal(5, 7, 13) * 4).astype(dtype), (normal(13, LENGTH) * 4).astype(dtype)
    function = lambda w, x, ends: fg.grouped_matmul(w, x, ends, out_dtype=fg.float32)  # noqa: E731
    _, found = run(function, w, x, ENDS.astype(np.int64), target=target)
    assert_close(found, by_rows(x.T, w.swapaxes(1, 2), ENDS).T, 13 * 16**2)


def test_a_gate_and_the_product_that_it_came_from_leave_one_kernel(target):
    def layer(x, w, ends, scale):
        both = fg.grouped_matmul(x, w.mT, ends)
        return fg.relu(both[:, :32]) * both[:, 32:] * scale[:, None], both

    x, w, scale = normal(LENGTH, 32, dtype=BF16), normal(5, 64, 32, dtype=BF16), normal(LENGTH, dtype=BF16)
    program, (y, both) = run(layer, x, w, ENDS, scale, target=target)
    assert plans(program) == ["MmaTile"]
    assert_close(both, by_rows(x, w.swapaxes(1, 2), ENDS), 32)
    exact = np.maximum(both[:, :32].astype(np.float64), 0) * both[:, 32:] * scale[:, None].astype(np.float64)
    np.testing.assert_allclose(y.astype(np.float64), exact, rtol=2**-6)


def test_gradients_are_grouped_products():
    x, w, g, h = normal(LENGTH, 5), normal(5, 5, 6), normal(LENGTH, 6, seed=1), normal(5, 5, 6, seed=1)

    def loss(x, w, g):
        return fg.sum(fg.grouped_matmul(x, w, ENDS) * g) + fg.sum(fg.grouped_matmul(x.T, g, ENDS) * h)

    found = fg.jit(fg.grad(loss, (0, 1, 2))).reference(x, w, g)
    expected = by_rows(g, (w + h).swapaxes(1, 2), ENDS), by_terms(x, g, ENDS), by_rows(x, w + h, ENDS)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, LENGTH)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_one_program_takes_any_number_of_rows(target):
    def both(x, w, ends):
        return fg.grouped_matmul(x, w, ends), fg.grouped_matmul(x.T, x, ends)

    w = normal(2, 16, 16, dtype=BF16)
    function = fg.jit(both, dynamic={"x": {0: fg.Dim(min=2, max=200)}})
    program = function.compile(fg.spec((7, 16), fg.bfloat16), w, ENDS[:2], target=target)
    for rows in (2, 150):
        x, ends = normal(rows, 16, dtype=BF16), np.array([1, rows], np.int32)
        for pair in zip(program(x, w, ends), (by_rows(x, w, ends), by_terms(x, x, ends)), strict=True):
            assert_close(*pair, 150)


@pytest.mark.parametrize("ends", [[9, 4], [4, 21], [-1, 4]])
def test_bad_ends_are_an_error_at_the_line(ends, target, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")  # a failed assertion would end the use of a real GPU
    function = fg.jit(lambda x, w, ends: fg.grouped_matmul(x, w, ends))
    arrays = normal(20, 16, dtype=BF16), normal(2, 16, 16, dtype=BF16), np.array(ends, np.int32)
    with pytest.raises(flydsl.errors.FlyError, match=r"test_grouped.py:\d+: the ends"):
        function.compile(*arrays, target=target)(*arrays)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(flydsl.errors.ArgumentError, match="an integer for each group"):
        fg.jit(fg.grouped_matmul).trace(normal(4, 3), normal(2, 3, 5), ENDS)


def test_a_long_epilogue_keeps_to_its_group():
    def layer(x, w, ends, other):
        y = fg.grouped_matmul(x, w, ends, out_dtype=fg.float32)
        return fg.tanh(fg.log1p(fg.exp(y))) * fg.sin(other)

    x, w, other = normal(LENGTH, 16, dtype=BF16), normal(5, 16, 128, dtype=BF16), normal(LENGTH, 128)
    program, found = run(layer, x, w, ENDS, other, target="sm_90", schedule=pinned(MmaTile(bm=64, bn=128)))
    assert "LoopedEpilogue" in program.kernels[0].source
    assert_close(found, np.tanh(np.logaddexp(0, by_rows(x, w, ENDS))) * np.sin(other), 16)
