import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.schedule import Generic, RowPipeline, Scan
from tests.support.graphs import BF16, assert_close, normal, pinned, plans, run, softmax
from tests.support.targets import ISAS

equal = np.testing.assert_array_equal


def integers(*shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(-1000, 1000, shape).astype(dtype)


def running_sum(x, axis=-1, **options):
    return fg.scan(x, lambda a, b: a + b, axis, init=0, **options)


@pytest.mark.parametrize(
    ("shape", "axis", "blocks"),
    [
        ((70, 3), 1, 1),
        ((9, 63), 1, 1),
        ((3, 257), 1, 1),
        ((8192,), 0, 1),
        ((8196,), 0, 2),
        ((2, 20001), 1, 3),
        ((512, 64), 0, 1),
        ((513, 64), 0, 2),
        ((2, 1100, 34), 1, 3),
        ((900, 3), 0, 1),
    ],
)
def test_default_plans_on_both_sides_of_their_thresholds(target, shape, axis, blocks):
    x = integers(*shape)
    program, out = run(lambda x: running_sum(x * 3, axis) - 1, x, target=target)
    assert [(type(kernel.plan), kernel.plan.blocks) for kernel in program.kernels] == [(Scan, blocks)]
    equal(out, np.cumsum(x * 3, axis) - 1)


RECORDS = [
    Generic(),
    RowPipeline(),
    Scan(threads=192, rows=2),
    Scan(threads=64, rows=1, items=2, width=2, prefetch=3),
    Scan(threads=128, rows=1, items=1, width=1, blocks=1, parked=0, prefetch=0),
    Scan(threads=32, rows=2, turns=5, vector_axis="rows"),
    Scan(threads=32, rows=1, items=5, parked=3, width=2),
    Scan(threads=8, rows=2, items=3, width=2),
    Scan(threads=16, rows=4, items=5, width=2, vector_axis="rows"),
]


@pytest.mark.emulated
@pytest.mark.parametrize("record", RECORDS, ids=str)
def test_a_recurrence_keeps_its_order(target, record):
    a, b = integers(2, 5, 411, dtype=np.uint64)
    a |= 1

    def affine(a, b):
        return fg.scan((a, b), lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), 1, init=(1, 0))[::-1]

    program, (states, _) = run(affine, a, b, target=target, schedule=pinned(record))
    assert plans(program) == [type(record).__name__]
    state = np.zeros(5, np.uint64)
    for k in range(a.shape[1]):
        state = state * a[:, k] + b[:, k]
        equal(states[:, k], state)


@pytest.mark.parametrize(("field", "text"), [("prefetch", "blocks.prefetch("), ("parked", "parked=")])
def test_zero_turns_off_what_a_long_scan_has_by_default(field, text):
    long, x = fg.jit(lambda x: running_sum(x).named("out")), np.empty(1 << 26, np.int32)
    assert text in long.compile(x, target="sm_90").source()
    program = long.compile(x, target="sm_90", schedule=pinned(Scan(**{field: 0})))
    assert text not in program.source()
    assert text not in long.compile(x, target="sm_90", schedule=program.schedule).source()


@pytest.mark.emulated
@pytest.mark.parametrize("parked", [0, 3])
@pytest.mark.parametrize("threads", [16, 128])
def test_only_a_plain_scan_publishes_its_total_first(target, threads, parked):
    x = integers(3, 9001)

    def latest_odd(x):
        return fg.scan(x * (x & 1), lambda a, b: fg.where(b != 0, b, a), 1, init=0)

    schedule = pinned(Scan(threads=threads, rows=1, items=5, parked=parked, width=4))
    program, out = run(lambda x: running_sum(x * 3, exclusive=True), x, target=target, schedule=schedule)
    assert "total_first" in program.source()
    equal(out, np.cumsum(x * 3, 1) - x * 3)
    program, out = run(latest_odd, x, target=target, schedule=schedule)
    assert "total_first" not in program.source()
    latest = np.maximum.accumulate(np.arange(9001) * (x & 1), 1)
    equal(out, np.take_along_axis(x * (x & 1), latest, 1))


@pytest.mark.parametrize("period", [4, 32])
@pytest.mark.parametrize("record", [Scan(), Scan(threads=4, rows=1, items=11, width=4)], ids=["default", "few lanes"])
def test_a_product_overflows_only_where_a_stretch_of_its_factors_does(target, record, period):
    exponents = np.where(np.arange(20000) // period % 2, -1, 1) * (64 // period)
    x = np.exp2(exponents).astype(np.float32)
    program, out = run(lambda x: fg.cumulative_prod(x, 0), x, target=target, schedule=pinned(record))
    assert "total_first" in program.source()
    equal(out, np.exp2(exponents.cumsum()))


@pytest.mark.parametrize("target", ISAS, indirect=True)
def test_a_long_scan_compiles_for_every_target(target):
    program = fg.jit(running_sum).compile(fg.spec((1 << 26,), fg.float32), target=target)
    assert ("prefetch.global.L2" in program.kernels[0].assembly) == target.startswith("sm_")


def test_pinned_threads_all_work_on_a_single_row(target):
    x = integers(40000)
    program, out = run(running_sum, x, target=target, schedule=pinned(Scan(threads=512)))
    assert [(kernel.plan.threads, kernel.plan.rows) for kernel in program.kernels] == [(512, 1)]
    equal(out, np.cumsum(x))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_inputs_are_copied_to_where_their_sums_are_parked(target, dtype):
    x, weights = integers(3, 1501, dtype=dtype), integers(3, 1501, dtype=np.int16)

    def function(x, weights):
        return fg.scan(x.to(fg.int32) * weights, lambda a, b: a + b, 1, init=0)

    record = Scan(threads=32, rows=1, items=5, parked=3, width=4)
    program, out = run(function, x, weights, target=target, schedule=pinned(record))
    assert ("cp.async" in program.kernels[0].assembly) == target.startswith("sm_")
    equal(out, np.cumsum(x.astype(np.int32) * weights, 1, dtype=np.int32))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("reverse", "exclusive"), [(True, False), (False, True), (True, True)])
def test_reversed_and_exclusive_scans_are_one_kernel(target, axis, reverse, exclusive):
    x = integers(300, 132)
    program, out = run(lambda x: running_sum(x, axis, reverse=reverse, exclusive=exclusive) + x, x, target=target)
    assert plans(program) == ["Scan"]
    sums = np.flip(np.cumsum(np.flip(x, axis), axis), axis) if reverse else np.cumsum(x, axis)
    equal(out, sums + (0 if exclusive else x))


def test_a_combiner_without_an_identity(target):
    x = normal(3, 700, dtype=np.float64)
    record = Scan(threads=32, rows=1, items=2)
    _, out = run(lambda x: fg.scan(x, lambda a, b: fg.where(b > 1, b, a), 1), x, target=target, schedule=pinned(record))
    latest = np.maximum.accumulate(np.where(x > 1, np.arange(700), 0), 1)
    equal(out, np.take_along_axis(x, latest, 1))


def test_float_scans_repeat_in_any_block_order(target):
    x = normal(2, 3000)
    program, first = run(lambda x: fg.cumulative_sum(x, 1), x, target=target, schedule=pinned(Scan(threads=8, items=2)))
    assert program.kernels[0].plan.blocks > 8
    assert_close(first, x.astype(float).cumsum(1), terms=3000)
    for seed, resident in ((1, 1), (2, 5), (3, 64)):
        with simulator.session(seed=seed, resident_blocks=resident):
            equal(program(x), first)


@pytest.mark.parametrize("columns", [33, 4096, 20000])
def test_softmax_then_cumulative_sum_reads_a_row_once(target, columns):
    x = normal(2, columns)

    def schedule(s):  # two rows alone would be spread over more blocks
        s["reduce0"].compute_at("out", s["out"].axes[0])

    program, out = run(lambda x: fg.cumulative_sum(fg.softmax(x), 1), x, target=target, schedule=schedule)
    assert plans(program) == ["RowPipeline"]
    assert_close(out, softmax(x).cumsum(1))


def test_reductions_and_scans_of_a_scan(target):
    x = integers(4, 500)

    def fn(x):
        once = running_sum(x)
        return running_sum(once - fg.max(once, axis=1, keepdims=True)), fg.cummax(x, 1)

    program, (twice, peaks) = run(fn, x, target=target)
    assert plans(program) == ["RowPipeline"]
    equal(twice, (x.cumsum(1) - x.cumsum(1).max(1, keepdims=True)).cumsum(1))
    equal(peaks, np.maximum.accumulate(x, 1))


def test_a_gated_recurrence_of_narrow_floats(target):
    gate, x = normal(2, 150, 16, dtype=BF16), normal(2, 150, 16, dtype=BF16, seed=1)

    def fn(gate, x):
        return fg.linear_recurrence(fg.sigmoid(gate.to(fg.float32)), x, axis=1).to(x.dtype)

    program, out = run(fn, gate, x, target=target)
    assert plans(program) == ["Scan"]
    state, expected = 0, np.empty(x.shape)
    for t in range(150):
        expected[:, t] = state = state / (1 + np.exp(-gate[:, t].astype(float))) + x[:, t].astype(float)
    assert_close(out, expected)


def test_a_scan_of_a_broadcast_sum(target):
    x, ones = np.zeros((1, 129, 64), np.float32), np.ones(64, np.float32)
    result = fg.jit(lambda x, ones: fg.cumulative_sum(x + ones, 1))(x, ones)
    np.testing.assert_array_equal(result, np.broadcast_to(np.arange(1, 130)[:, None], x.shape))
