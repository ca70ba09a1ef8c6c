import numpy as np
import pytest

import flydsl.graph as fg
from examples.add_rmsnorm import add_rmsnorm, two_rows_a_block, unfused
from flydsl import ArgumentError, ScheduleError
from flydsl.schedule import (
    ElementwiseRank2,
    ElementwiseVector,
    Generic,
    ReductionAtomic,
    ReductionTree,
    ReductionWarpRows,
    RowPipeline,
)
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.planning import plan_kernels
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


def changed(fn, schedule, *arrays, target="gfx942"):
    """The program under the schedule, which has other kernels than the default and the same exact results."""
    program, out = run(fn, *arrays, target=target, schedule=schedule)
    np.testing.assert_equal(out, fg.jit(fn).reference(*arrays))
    assert [k.source for k in program.kernels] != [k.source for k in run(fn, *arrays, target=target)[0].kernels]
    again = program.rescheduled(program.schedule)
    assert [k.source for k in again.kernels] == [k.source for k in program.kernels]
    return program


def whole(*shape, seed=0):
    return normal(*shape, seed=seed).round()


def test_compute_with_joins_kernels_that_share_nothing():
    def two(x, y):
        return fg.sum(x, axis=1), fg.mean(y, axis=1).named("other")

    program = changed(two, lambda s: s["out"].compute_with("other"), whole(12, 256), whole(12, 256, seed=1))
    assert len(program.kernels) == 1
    with pytest.raises(ScheduleError, match=r"test_directives.py:\d+: no plan computes out"):
        changed(two, lambda s: s["out"].compute_with("other"), whole(12, 256), whole(7, 100))


def test_store_in_places_a_row(target):
    program = changed(chain, lambda s: s["doubled"].store_in("shared"), whole(12, 256), target=target)
    assert [kernel.plan.residence for kernel in program.kernels] == ["shared"]
    assert program.kernels[0].kernel.ir.static_shared_bytes >= 1024


def test_store_in_registers_keeps_a_transpose_out_of_shared_memory():
    program = changed(lambda x: x.T * 2, lambda s: s["out"].store_in("registers"), whole(64, 64))
    assert program.kernels[0].resources.shared_bytes == 0


def test_fuse_lets_a_split_cross_axes():
    def rows(s):
        out = s["out"]
        out.bind(out.split(out.fuse(*out.axes[:2]), 4)[1], "thread")

    def flat(s):
        out = s["out"]
        _, thread, vector = out.split(out.fuse(*out.axes), 32, 2)
        out.bind(thread, "thread").vectorize(vector)

    def tiles(s):
        out = s["out"]
        out.tile({out.fuse(*out.axes[:2]): 4, out.axes[2]: 8})

    assert changed(lambda x: fg.sum(x, axis=2), rows, whole(3, 5, 40)).kernels[0].plan.rows == 4
    assert changed(lambda x: x * 2, flat, whole(3, 5, 7)).kernels[0].plan == ElementwiseVector(32, 2, 1)
    assert changed(lambda x, w: x @ w, tiles, whole(3, 5, 16), whole(16, 16)).kernels[0].plan.tile[:2] == (4, 8)
    assert plans(changed(lambda x: x.T * 2, lambda s: s["out"].fuse(*s["out"].axes), whole(16, 16))) == [
        "ElementwiseVector"
    ]


def test_reorder_moves_the_fastest_axis():
    def backwards(s):
        s["out"].reorder(*s["out"].axes[::-1])

    def parts(s):
        out = s["out"]
        tile = out.tile({out.axes[0]: 8, out.axes[1]: 16})
        out.reorder(*tile.outer[::-1], *tile.inner[::-1])

    assert plans(changed(lambda x: x.T * 2, backwards, whole(16, 24))) == ["ElementwiseVector"]
    assert changed(lambda x: x * 2, parts, whole(16, 48)).kernels[0].plan.axes == (1, 0)
    changed(lambda x: fg.sum(x, axis=2), backwards, whole(3, 5, 40))
    program = changed(
        lambda x: fg.sum(x, 1), lambda s: s["out"].reorder(*s["out"].reduce_axes, *s["out"].axes), whole(8, 64)
    )
    assert program.kernels[0].plan.vector_axis == "rows"


def test_binding_a_whole_axis_to_blocks_is_taken_at_its_word():
    def blocks(number):
        return lambda s: s["out"].bind(s["out"].axes[number], "block")

    assert changed(lambda x: x * 2, blocks(0), whole(6, 20)).kernels[0].launch.blocks == 6
    assert changed(lambda x: x * 2, blocks(1), whole(6, 20)).kernels[0].launch.blocks == 120
    assert changed(lambda x: fg.sum(x, axis=2), blocks(0), whole(3, 5, 8)).kernels[0].launch.blocks % 3 == 0


def test_kernel_gives_the_boundaries_outright():
    def schedule(s):
        s.kernel("total", plan=ReductionWarpRows(rows=2))
        s.kernel("out")

    program = changed(chain, schedule, whole(12, 256))
    assert plans(program) == ["ReductionWarpRows", "ElementwiseVector"] and len(program.lowered.steps[0].writes) == 1


def by_kind(s):
    assert "missing" not in s and [stage.shape for stage in s.all("reduce")] == [(12,), (12,)]
    s.find("reduce", -1).compute_root()
    s.outputs[0].plan(Generic())


def test_unnamed_stages_are_found_by_kind_and_position():
    program = fg.jit(lambda x: fg.softmax(x, axis=1)).compile(normal(12, 256), schedule=by_kind)
    assert len(program.kernels) == 2 and plans(program)[-1] == "Generic"


def test_and_so_are_those_of_a_pytorch_graph():
    import torch

    import flydsl.torch

    x = torch.randn(12, 256)
    softmax = torch.compile(lambda x: torch.softmax(x, 1), backend=flydsl.torch.backend, options={"schedule": by_kind})
    with flydsl.torch.record() as report:
        torch.testing.assert_close(softmax(x), torch.softmax(x, 1))
    assert len(report.programs[0].kernels) == 2 and plans(report.programs[0])[-1] == "Generic"


def test_a_schedule_that_would_not_run_says_so():
    def generator(s):
        yield s["out"].compute_root()

    with pytest.raises(ArgumentError, match="never run"):
        compiled(chain, generator)
    inner = fg.jit(chain, schedule=lambda s: s["total"].compute_root())
    with pytest.warns(RuntimeWarning, match="its own schedule is not used"):
        fg.jit(lambda x: inner(x) + 1).trace(normal(4, 8))


def test_a_planner_that_dropped_a_pin_would_be_caught(monkeypatch):
    monkeypatch.setattr(
        "flydsl.schedule.fusion.grouping.plan_kernels", lambda region, target, _: plan_kernels(region, target, Pins())
    )
    with pytest.raises(
        ScheduleError, match=r"test_directives.py:\d+: no RowPipeline .* width=1; the nearest has width=4"
    ):
        compiled(chain, lambda s: s["out"].plan(RowPipeline(width=1)))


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
    (lambda s: s["out"].compute_with("out"), "illegal", "other than out"),
    (lambda s: s["total"].compute_root().compute_with("out"), "no plan", "keeps total apart"),
    (lambda s: s["out"].store_in("global"), "illegal", "compute_root"),
    (lambda s: s["out"].store_in("shared").store_in("shared"), "illegal", "already given"),
    (lambda s: s["doubled"].compute_root().store_in("shared"), "no plan", "no transposed input"),
    (lambda s: s["total"].compute_root().store_in("shared"), "no plan", "one pass"),
    (lambda s: s["out"].fuse(s["out"].axes[0]), "illegal", "two or more"),
    (lambda s: s["out"].fuse(*columns(s, 2)), "no plan", "fuses a part"),
    (lambda s: s["out"].compute_with("total").fuse(*s["out"].axes), "no plan", "not neighbours"),
    (lambda s: (s["out"].fuse(*s["out"].axes), columns(s, 2)), "illegal", "was fused"),
    (lambda s: s["total"].fuse(s["total"].axes[0], *s["total"].reduce_axes), "illegal", "some are not"),
    (lambda s: s["out"].reorder(s["out"].axes[0], s["out"].axes[0]), "illegal", "different axes"),
    (lambda s: s["out"].reorder(*columns(s, 2)[::-1]), "no plan", "outside"),
    (lambda s: (columns(s, 2), s["out"].reorder(*s["out"].axes)), "illegal", "split or fused"),
    (lambda s: s["out"].plan(RowPipeline(vector_axis="rows")).reorder(*s["out"].axes), "illegal", "contradicts"),
    (lambda s: s["out"].unroll(columns(s, 8, 512)[2]).unroll(s["out"].axes[0]), "no plan", "its parts can be"),
    (lambda s: s["total"].rfactor(s["total"].split(s["total"].reduce_axes[0], 4)[1], 2), "no plan", "inner part"),
    (lambda s: s["out"].tensorize(), "no plan", "is for dots"),
    (lambda s: s.find("dot"), "illegal", "there are add"),
    (lambda s: s.find("reduce", 1), "illegal", "position below 1"),
    (lambda s: (s.kernel("out"), s.kernel("total", "out")), "illegal", "already in the kernel"),
    (lambda s: (s.kernel("out"), s["out"].compute_root()), "illegal", "no other directive"),
    (lambda s: s.kernel("out", transposed=True), "no plan", "for a dot"),
    (lambda s: s.kernel("out", order=(5, 6)), "no plan", "in the order"),
]


@pytest.mark.parametrize(("schedule", "kind", "words"), REFUSALS, ids=[words for *_, words in REFUSALS])
def test_a_refusal_names_its_kind_and_a_line_of_the_schedule(schedule, kind, words):
    with pytest.raises(ScheduleError, match=words) as caught:
        compiled(chain, schedule, shape=(12, 512))
    assert caught.value.kind == kind
    lines = (schedule.__code__.co_firstlineno, columns.__code__.co_firstlineno + 1)
    assert str(caught.value).startswith(tuple(f"test_directives.py:{line}: " for line in lines))
