import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.schedule import Generic, RowPipeline
from flydsl.targets import get_target
from tests.support.graphs import BF16, assert_close, normal, pinned, plans, run, softmax


@pytest.mark.parametrize(
    ("rows", "columns"), [(70, 1), (37, 5), (9, 64), (9, 127), (5, 129), (3, 1024), (3, 1032), (2, 8192), (2, 8201)]
)
def test_softmax_in_registers(target, rows, columns):
    x = normal(rows, columns, dtype=BF16) * 3
    program, out = run(fg.softmax, x, target=target)
    assert len(program.kernels) == 1
    assert_close(out, softmax(x))


@pytest.mark.parametrize("columns", [16384, 16392, 40001])
def test_softmax_of_rows_that_outgrow_a_block(target, columns):
    x = normal(2, columns, dtype=BF16) * 3
    program, out = run(fg.softmax, x, target=target, schedule=pinned(RowPipeline()))
    (kernel,) = program.kernels
    assert (kernel.plan.cluster > 1) == (columns > 16384 and get_target(target).max_cluster > 1)
    assert_close(out, softmax(x))


@pytest.mark.emulated
@pytest.mark.parametrize(
    "record",
    [
        Generic(),
        RowPipeline(residence="registers", threads=192, rows=2),
        RowPipeline(residence="shared", threads=64, unroll=2),
        RowPipeline(residence="streaming", threads=64, rows=2, unroll=2),
        RowPipeline(residence="streaming", vector_axis="rows", width=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("columns", [512, 1333])
def test_each_residence(target, record, columns):
    x, weight = normal(5, columns) + 100, normal(columns)
    program, (normed, weights) = run(
        lambda x, w: ((x - fg.mean(x, axis=1, keepdims=True)) * w / fg.std(x, axis=1, keepdims=True), fg.softmax(x)),
        x,
        weight,
        target=target,
        schedule=pinned(record),
    )
    assert plans(program) == [type(record).__name__]
    wide = x.astype(float)
    np.testing.assert_allclose(normed, (wide - wide.mean(1)[:, None]) * weight / wide.std(1)[:, None], atol=5e-4)
    assert_close(weights, softmax(x))


@pytest.mark.parametrize("residence", ["registers", "shared", "streaming"])
@pytest.mark.parametrize("cluster", [2, 8])
def test_clusters(residence, cluster):
    x = normal(3, 5003) * 3
    record = RowPipeline(cluster=cluster, residence=residence, threads=64)
    assert_close(run(fg.softmax, x, target="sm_90", schedule=pinned(record))[1], softmax(x))


@pytest.mark.parametrize(("shape", "axis"), [((50, 36), 0), ((3, 700, 10), 1)])
def test_softmax_along_a_strided_axis(target, shape, axis):
    x = normal(*shape)
    program, out = run(lambda x: fg.softmax(x, axis=axis), x, target=target, schedule=pinned(RowPipeline()))
    assert [kernel.plan.vector_axis for kernel in program.kernels] == ["rows"]
    assert_close(out, softmax(x, axis))


@pytest.mark.parametrize(("columns", "lanes"), [(5, 1), (21, 2)])
def test_few_threads_share_a_short_strided_row(target, columns, lanes):
    fn = fg.jit(lambda x: fg.softmax(x, axis=1))
    (kernel,) = fn.compile(fg.spec((32, columns, 1 << 18), fg.bfloat16), target=target).kernels
    assert kernel.plan.threads * kernel.plan.width // kernel.plan.rows == lanes
    x = normal(3, columns, 100, dtype=BF16)
    assert_close(run(fn, x, target=target, schedule=pinned(kernel.plan))[1], softmax(x, 1))


def test_padding_does_not_leak_between_chained_reductions(target):
    x = np.array([[1, 2, 3]], np.float32)
    _, out = run(lambda x: fg.var(x, axis=1), x, target=target, schedule=pinned(RowPipeline(width=4)))
    assert_close(out, [2 / 3])


@pytest.mark.parametrize(("rows", "columns", "blocks"), [(23, 520, 3), (9, 2051, None), (64, 64, 2)])
@pytest.mark.emulated
def test_rows_and_columns_share_one_pass(target, rows, columns, blocks):
    grad, x = normal(rows, columns, dtype=BF16), normal(rows, columns, dtype=BF16, seed=1)

    def fn(grad, x):
        grad, x = grad.to(fg.float32), x.to(fg.float32)
        return grad - x * fg.mean(grad * x, axis=1, keepdims=True), fg.sum(grad * x, axis=0), fg.max(x, axis=0) + 1

    schedule = blocks and pinned(RowPipeline(blocks=blocks))
    program, (dx, sums, peaks) = run(fn, grad, x, target=target, schedule=schedule)
    assert plans(program) == ["RowPipeline", "ReductionTree"]
    grad, x = grad.astype(float), x.astype(float)
    assert_close(dx, grad - x * (grad * x).mean(1, keepdims=True))
    assert_close(sums, (grad * x).sum(0), terms=rows)
    assert_close(peaks, x.max(0) + 1)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_block_with_a_compute_unit_to_itself_loads_a_turn_early(target, rows):
    x, weight = normal(7, 2051), normal(2051)

    def fn(x, weight):
        centred = x - fg.mean(x, axis=1, keepdims=True)
        scaled = centred * weight / fg.max(centred * weight, axis=1, keepdims=True)
        return scaled, fg.sum(scaled, axis=0), fg.max(x, axis=0)

    record = RowPipeline(threads=1024, rows=rows, blocks=2)
    program, (scaled, sums, peaks) = run(fn, x, weight, target=target, schedule=pinned(record))
    assert "def fetch" in program.kernels[0].source or target != "sm_90"
    expected = (x - x.astype(float).mean(1, keepdims=True)) * weight
    expected /= expected.max(1, keepdims=True)
    assert_close(scaled, expected)
    assert_close(sums, expected.sum(0), terms=7)
    assert_close(peaks, x.max(0))


def test_a_row_that_starts_inside_its_input(target):
    x = normal(4, 300)
    assert_close(run(lambda x: fg.softmax(x[:, 3:]), x, target=target)[1], softmax(x[:, 3:]))
    assert_close(run(fg.softmax, x[:, 3:], target=target)[1], softmax(x[:, 3:]))


def test_a_gather_at_an_index_that_the_same_kernel_found(target):
    x, y = normal(7, 90), normal(7, 90, seed=1)

    def fn(x, y):
        return y - fg.take_along_axis(y, fg.argmax(x, axis=1, keepdims=True), axis=1)

    program, out = run(fn, x, y, target=target)
    assert len(program.kernels) == 1
    np.testing.assert_array_equal(out, y - np.take_along_axis(y, x.argmax(1, keepdims=True), 1))


def test_a_cluster_exchanges_several_times_and_wide_values():
    x = normal(5, 700)

    def fn(x):
        centred = x - fg.max(x, axis=1, keepdims=True)
        scaled = centred / fg.sum(centred, axis=1, keepdims=True)
        return scaled - fg.sum(scaled.to(fg.float64), axis=1, keepdims=True).to(fg.float32)

    record = RowPipeline(cluster=4, threads=64, rows=2)
    centred = x.astype(float) - x.max(1, keepdims=True)
    assert_close(run(fn, x, target="sm_90", schedule=pinned(record))[1], centred / centred.sum(1, keepdims=True) - 1)


def test_rows_of_unlike_alignment_wait_in_shared_memory(target):
    x, y, z = normal(5, 531, dtype=BF16), normal(5, 534, dtype=BF16), normal(5, 531, seed=1)
    record = RowPipeline(residence="shared", threads=32, rows=2, unroll=1)
    _, out = run(lambda x, y, z: fg.softmax(x + z + y[:, 3:]), x, y, z, target=target, schedule=pinned(record))
    assert_close(out, softmax(x.astype(np.float32) + z + y[:, 3:].astype(np.float32)))


def test_online_softmax_into_narrow_floats_keeps_small_and_special_values(target):
    x = normal(4, 600, dtype=BF16) * 8
    x[1, ::2], x[2], x[3, 5] = -np.inf, -np.inf, np.inf
    _, out = run(fg.softmax, x, target=target, schedule=pinned(RowPipeline(residence="streaming")))
    np.testing.assert_allclose(out[:2].astype(float), softmax(x[:2]), rtol=2**-8 + 2**-16, atol=0)
    assert np.isnan(out[2:].astype(float)).all()


@pytest.mark.parametrize("residence", ["registers", "streaming"])
def test_a_maximum_that_starts_from_zero_is_not_a_softmax_peak(target, residence):
    x = -abs(normal(3, 700)) - 1

    def fn(x):
        peak = fg.reduce(x, fg.maximum, 0.0, 1, keepdims=True)
        powers = fg.exp(x - peak)
        return powers / (fg.sum(powers, 1, keepdims=True) + 1)

    _, result = run(fn, x, target=target, schedule=pinned(RowPipeline(residence=residence)))
    np.testing.assert_allclose(result, np.exp(x) / (np.exp(x).sum(1, keepdims=True) + 1), rtol=1e-5)
