import numpy as np
import pytest

import flydsl.graph as fg
from examples.add_rmsnorm import add_rmsnorm, two_rows_a_block, unfused
from flydsl import ScheduleError
from flydsl.schedule import (
    ElementwiseRank2,
    ElementwiseVector,
    Generic,
    ReductionAtomic,
    ReductionTree,
    ReductionWarpRows,
    RowPipeline,
)
from tests.support.graphs import BF16, assert_close, normal, plans, run


@pytest.mark.parametrize(("schedule", "count"), [(None, 1), (two_rows_a_block, 1), (unfused, 2)])
def test_the_schedules_of_add_rmsnorm(target, schedule, count):
    x, residual, weight = normal(5, 4096, dtype=BF16), normal(5, 4096, dtype=BF16, seed=1), normal(4096, dtype=BF16)
    program = add_rmsnorm.compile(x, residual, weight, target=target, schedule=schedule)
    y, h = program(x, residual, weight)
    assert len(program.kernels) == count
    np.testing.assert_array_equal(h, x + residual)
    wide = h.astype(float)
    assert_close(y, wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * weight.astype(float))
    if schedule is two_rows_a_block:
        plan = program.kernels[0].plan
        assert (plan.threads, plan.rows, plan.width, plan.cluster) == (256, 2, 8, 1)
        assert "rows=2 (pinned at add_rmsnorm.py:19)" in program.explain()


def chain(x):
    doubled = (x + x).named("doubled")
    total = fg.sum(doubled, axis=1, keepdims=True).named("total")
    return doubled * total


def compiled(fn, schedule, target="gfx942", shape=(12, 256)):
    x = normal(*shape).round()
    program, out = run(fn, x, target=target, schedule=schedule)
    np.testing.assert_array_equal(out, fg.jit(fn).reference(x))
    return program


def test_compute_root_makes_a_boundary_and_compute_inline_removes_one():
    assert len(compiled(chain, None).kernels) == 1
    assert len(compiled(chain, lambda s: s["doubled"].compute_root()).kernels) == 2

    def costly(x):
        total = fg.sum(x, axis=1, keepdims=True).named("total")
        return x * total

    big = fg.spec((1, 1 << 24), fg.float32)
    assert len(fg.jit(costly).compile(big).kernels) == 3
    assert len(fg.jit(costly).compile(big, schedule=lambda s: s["total"].compute_inline()).kernels) == 1


def test_compute_at_fuses_what_the_cost_model_would_not():
    def schedule(s):
        s["total"].compute_at("out", s["out"].axes[0])

    program = fg.jit(lambda x: chain(x).named("out")).compile(fg.spec((1, 1 << 24), fg.float32), schedule=schedule)
    assert plans(program) == ["RowPipeline"]


def test_a_flat_layout():
    def schedule(s):
        block, step, thread, vector = s["out"].split(s["out"].axes[1], 2, 32, 2)
        s["out"].bind(block, "block").unroll(step).bind(thread, "thread").vectorize(vector)

    assert compiled(lambda x: x + x, schedule).kernels[0].plan == ElementwiseVector(threads=32, width=2, unroll=2)


def test_a_tile_leaves_its_threads_open():
    def schedule(s):
        m, n = s["out"].axes
        s["out"].tile({m: 5, n: 48})

    plan = compiled(lambda x: x + x, schedule).kernels[0].plan
    assert (type(plan), plan.rows, plan.cols) == (ElementwiseRank2, 5, 48)


def test_a_tile_with_its_threads_bound():
    def schedule(s):
        out = s["out"]
        rows, cols = out.tile({out.axes[0]: 8, out.axes[1]: 64}).inner
        _, y = out.split(rows, 4)
        _, x, vector = out.split(cols, 16, 2)
        out.bind(y, x, "thread").vectorize(vector)

    expected = ElementwiseRank2(rows=8, cols=64, threads_x=16, threads_y=4, width=2, axes=(0, 1))
    assert compiled(lambda x: x + x, schedule).kernels[0].plan == expected


def test_a_warp_for_each_row(target):
    def schedule(s):
        block, warp = s["out"].split(s["out"].axes[0], 3)
        s["out"].bind(block, "block").bind(warp, "warp")

    plan = compiled(lambda x: fg.sum(x, axis=1), schedule, target).kernels[0].plan
    assert plan == ReductionWarpRows(3 * (64 if target in ("gfx942", "gfx950") else 32), 3, plan.width, plan.unroll)


def test_vectors_across_rows_and_an_unrolled_reduction():
    def schedule(s):
        out = s["out"]
        _, thread, vector = out.split(out.axes[0], 16, 2)
        _, step, lane = out.split(out.reduce_axes[0], 3, 2)
        out.bind(thread, lane, "thread").vectorize(vector).unroll(step)

    expected = ReductionTree(threads=32, blocks=1, rows=32, width=2, unroll=3, vector_axis="rows")
    assert compiled(lambda x: fg.sum(x, axis=0), schedule).kernels[0].plan == expected


def test_a_row_across_a_cluster():
    def schedule(s):
        _, cluster, lane, vector = s["out"].split(s["out"].axes[1], 2, 32, 2)
        s["out"].bind(cluster, "cluster").bind(lane, "thread").vectorize(vector)

    assert compiled(chain, schedule, "sm_90").kernels[0].plan.cluster == 2
    with pytest.raises(ScheduleError, match="no clusters") as caught:
        compiled(chain, schedule, "gfx942")
    assert caught.value.kind == "too big"


def test_rfactor_with_atomics():
    program = compiled(fg.sum, lambda s: s["out"].rfactor(s["out"].reduce_axes[0], 5, combine="atomic"))
    assert (type(program.kernels[0].plan), program.kernels[0].plan.blocks) == (ReductionAtomic, 5)


def columns(s, *extents):
    return s["out"].split(s["out"].axes[1], *extents)


REFUSALS = [
    (lambda s: s["totl"], "illegal", "total"),
    (lambda s: s["out"].split(s["total"].axes[0], 2), "illegal", "not an axis of out"),
    (lambda s: columns(s, 0), "illegal", "positive integers"),
    (lambda s: (columns(s, 2), columns(s, 2)), "illegal", "was split"),
    (lambda s: s["out"].split(columns(s, 8)[1], 3), "illegal", "must divide"),
    (lambda s: s["out"].bind(s["out"].axes[0], "grid"), "illegal", "'block'"),
    (lambda s: s["out"].tile([2, 2]), "illegal", "dict"),
    (lambda s: s["out"].compute_inline(), "illegal", "is an output"),
    (lambda s: s["total"].compute_root().compute_inline(), "illegal", "already placed"),
    (lambda s: s["out"].compute_at("total", s["total"].axes[0]), "illegal", "does not use"),
    (lambda s: s["total"].rfactor(s["total"].axes[0], 2), "illegal", "not reduced"),
    (lambda s: s["out"].plan(RowPipeline), "illegal", "takes a record"),
    (lambda s: s["out"].plan(RowPipeline(threads=-1)), "illegal", "positive integer"),
    (lambda s: s["out"].plan(RowPipeline(width=4)).plan(RowPipeline(width=2)), "illegal", "contradicts"),
    (lambda s: s["out"].plan(RowPipeline(threads=100, rows=3)), "illegal", "do not divide"),
    (lambda s: s["out"].plan(Generic(threads=2048)), "too big", "2,048 threads; gfx942 has 1,024"),
    (lambda s: s["out"].plan(RowPipeline(residence="shared", rows=64, threads=64)), "too big", "65,536 B"),
    (lambda s: s["out"].plan(RowPipeline(residence="registers", rows=1, threads=1)), "too big", "registers"),
    (lambda s: s["out"].vectorize(columns(s, 3)[1]), "no plan", "use 2 or 4"),
    (lambda s: s["out"].vectorize(columns(s, 4, 8)[1]), "no plan", "in that order"),
    (lambda s: s["total"].bind(s["total"].reduce_axes[0], "block"), "no plan", "rfactor"),
    (lambda s: s["total"].compute_at("out", s["out"].axes[1]), "no plan", "loop over rows"),
    (lambda s: s["total"].plan(ElementwiseVector()), "no plan", "cannot hold a reduction"),
    (lambda s: s["doubled"].compute_root().plan(RowPipeline()), "no plan", "needs a reduction"),
]


@pytest.mark.parametrize(("schedule", "kind", "words"), REFUSALS, ids=[words for *_, words in REFUSALS])
def test_a_refusal_names_its_kind_and_a_line_of_the_schedule(schedule, kind, words):
    with pytest.raises(ScheduleError, match=words) as caught:
        compiled(chain, schedule, shape=(12, 512))
    assert caught.value.kind == kind
    lines = (schedule.__code__.co_firstlineno, columns.__code__.co_firstlineno + 1)
    assert str(caught.value).startswith(tuple(f"test_directives.py:{line}: " for line in lines))
