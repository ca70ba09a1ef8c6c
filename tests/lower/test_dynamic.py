"""The elementwise, reduction, row and scan plans over a range of sizes, each with one program."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import schedule as plans
from tests.support import random_dynamic
from tests.support.dynamic import check_sizes
from tests.support.graphs import BF16


def normal(*shapes, dtype=np.float32):
    def arrays(rng, n):
        return [rng.standard_normal([n if each == "n" else each for each in shape]).astype(dtype) for shape in shapes]

    return arrays


def pinned(plan):
    return lambda s: s.outputs[0].plan(plan)


def softmax(x):
    powers = np.exp(x.astype(np.float64))
    return powers / powers.sum(-1, keepdims=True)


def check(function, dynamic, arguments, sizes, expected, kind, **options):
    (program,) = check_sizes(function, dynamic, arguments, sizes, expected, **{"tolerance": 1e-4, **options})
    assert kind in [type(kernel.plan) for kernel in program.kernels] and not program.signature.guards


@pytest.mark.emulated
def test_elementwise(target):
    dynamic, arguments = {"x": [1], "b": [0]}, normal((3, "n"), ("n",))
    check(lambda x, b: x * 2 + b, dynamic, arguments, [65, 128, 511], lambda x, b: x * 2 + b, plans.ElementwiseVector)


@pytest.mark.emulated
def test_transposed(target):
    dynamic, arguments = {"x": [0], "y": [1]}, normal(("n", 70), (70, "n"))
    check(lambda x, y: x.T + y, dynamic, arguments, [65, 128, 191], lambda x, y: x.T + y, plans.ElementwiseRank2)


def test_a_pack(target):
    def function(x, y):
        return x + 1, y * 2

    check(function, {"x": [0], "y": [0]}, normal(("n", 9), ("n", 7)), [257, 1024], function, plans.ElementwisePack)


@pytest.mark.emulated
@pytest.mark.parametrize("sizes", [[513, 777, 2047], [1024, 1040, 2048]], ids=["any", "aligned"])
def test_a_row_in_registers(sizes, target):
    arguments = normal((3, "n"), dtype=BF16)
    check(lambda x: fg.softmax(x), {"x": [1]}, arguments, sizes, softmax, plans.RowPipeline, tolerance=2**-7)


@pytest.mark.parametrize(
    "plan",
    [
        plans.Generic(),
        plans.RowPipeline(residence="shared", threads=64, rows=1),
        plans.RowPipeline(residence="streaming", threads=64, rows=1, unroll=2),
    ],
    ids=str,
)
def test_other_places_for_a_row(plan, target):
    sizes = [65, 127, 300] if isinstance(plan, plans.Generic) else [513, 767, 1025, 1283, 2047]  # Generic is quadratic
    check(lambda x: fg.softmax(x), {"x": [1]}, normal((2, "n")), sizes, softmax, type(plan), schedule=pinned(plan))


def test_a_row_in_a_cluster():
    options = {"schedule": pinned(plans.RowPipeline(cluster=2)), "target": "sm_90"}
    check(lambda x: fg.softmax(x), {"x": [1]}, normal((2, "n")), [2049, 4095], softmax, plans.RowPipeline, **options)


@pytest.mark.parametrize(
    "plan",
    [
        plans.ReductionSingleBlock(threads=64),
        plans.ReductionWarpRows(),
        plans.ReductionTree(blocks=3, threads=64, unroll=1),
        plans.ReductionAtomic(blocks=3),
    ],
    ids=lambda plan: type(plan).__name__,
)
def test_reductions(plan, target):
    sizes, expected = [2049, 3000, 4095], lambda x: np.abs(x).sum(1, np.float64)
    check(lambda x: fg.sum(abs(x), 1), {"x": [1]}, normal((3, "n")), sizes, expected, type(plan), schedule=pinned(plan))


@pytest.mark.emulated
def test_a_mean_down_columns(target):
    expected = lambda x: (x + 3).mean(0, np.float64)  # noqa: E731
    check(lambda x: fg.mean(x + 3, 0), {"x": [0]}, normal(("n", 40)), [1025, 2048], expected, plans.ReductionTree)


def test_rows_and_columns_in_one_pass(target):
    def function(x):
        y = fg.softmax(x)
        return y, fg.sum(y, 0)

    expected = lambda x: (softmax(x), softmax(x).sum(0))  # noqa: E731
    options = {"schedule": pinned(plans.RowPipeline())}
    check(function, {"x": [0]}, normal(("n", 64)), [257, 700], expected, plans.RowPipeline, **options)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("shape", "plan"),
    [(("n",), plans.Scan(threads=64, items=1)), (("n", 8), plans.Scan()), (("n",), plans.Scan(blocks=1, turns=4))],
    ids=["look-back", "strided", "in turns"],
)
def test_scans(shape, plan, target):
    def arguments(rng, n):
        return [rng.integers(-9, 9, (n, *shape[1:]), np.int32)]

    function, expected = lambda x: fg.cumulative_sum(x, 0, dtype=x.dtype), lambda x: x.cumsum(0)
    check(function, {"x": [0]}, arguments, [257, 700, 1024], expected, plans.Scan, schedule=pinned(plan), tolerance=0)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    random_dynamic.check(seed, ["gfx942", "sm_90", "gfx1100"][seed % 3])


def test_an_axis_that_other_sizes_of_the_range_would_leave_empty():
    def function(x):
        return x[:, 2:].T[::-1].T * 2

    check_sizes(function, {"x": [0, 1]}, normal(("n", "n")), [9, 3, 16], function)
