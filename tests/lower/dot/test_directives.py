"""The directives of dots: each is honoured or refused."""

import re

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import ScheduleError
from flydsl.lower import lower
from flydsl.schedule import BlockTile, MmaTile, RowPipeline
from flydsl.targets import TARGETS
from tests.support.dots import operands, wide
from tests.support.graphs import BF16
from tests.support.targets import ISAS


@fg.jit
def linear(a, b):
    return fg.gelu((a @ b).named("acc")).named("out")


def plan_of(schedule, target="gfx942", shape=(1024, 2048, 512), dtype=fg.bfloat16, fn=linear):
    m, n, k = shape
    steps = lower(fn.trace(fg.spec((m, k), dtype), fg.spec((k, n), dtype)), TARGETS[target], schedule).steps
    return next(step.plan for step in steps if isinstance(step.plan, BlockTile | MmaTile))


def big_tiles(s):
    m, n = s["out"].axes
    tile = s["out"].tile({m: 128, n: 128})
    acc = s["acc"].compute_at("out", tile)
    k_outer, _ = acc.split(acc.reduce_axes[0], 32)
    acc.tensorize(warps=(2, 2)).pipeline(k_outer, stages=2)


def same_as_a_record(s):
    s["acc"].plan(MmaTile(bm=128, bn=128, bk=32, warps_m=2, warps_n=2, stages=2))


@pytest.mark.parametrize("target", ISAS)
def test_directives_and_a_record_resolve_to_one_plan(target):
    plan = plan_of(big_tiles, target)
    assert plan == plan_of(same_as_a_record, target)
    assert (plan.tile, plan.warps_m, plan.warps_n, plan.stages) == ((128, 128, 32), 2, 2, 2)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_big_tiles_runs(target):
    a, b = operands(130, 136, 96, BF16, "nn")
    program = linear.compile(a, b, target=target, schedule=big_tiles)
    x = np.matmul(*wide(a, b))
    expected = x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2
    assert len(program.kernels) == 1
    np.testing.assert_allclose(program(a, b).astype(np.float64), expected, rtol=2**-6, atol=2e-3)


@pytest.mark.parametrize("dtype", [fg.bfloat16, fg.float32, fg.int8])
def test_a_chosen_plan_can_be_pinned(target, dtype):
    fn = fg.jit(lambda a, b: (a @ b).named("acc"))
    for shape in (4096, 4096, 4096), (100, 40, 9000):
        plan = plan_of(None, target, shape, dtype, fn)
        assert plan_of(lambda s: s["acc"].plan(plan), target, shape, dtype, fn) == plan  # noqa: B023


def test_each_setting_reaches_the_plan():
    def schedule(s):
        acc = s["acc"].tensorize(atom=(32, 32, 8)).rasterize(3).persistent(7).cache_read(1, swizzle=False)
        acc.rfactor(acc.reduce_axes[0], 2)

    plan = plan_of(schedule)
    assert (plan.atom, plan.group, plan.blocks, plan.cache_b, plan.splits) == ((32, 32, 8), 3, 7, "shared", 2)


def test_threads_bound_in_a_tile_mean_the_vector_units():
    def schedule(s):
        for axis, each in zip(s["acc"].axes, (2, 4), strict=True):
            block, thread, _ = s["acc"].split(axis, 16, each)
            s["acc"].bind(block, "block").bind(thread, "thread")

    plan = plan_of(schedule)
    assert (type(plan), plan.bm, plan.bn, plan.tm, plan.tn) == (BlockTile, 32, 64, 2, 4)


def test_a_tile_follows_a_transposed_result():
    def schedule(s):
        n, m = s["out"].axes
        s["out"].tile({n: 32, m: 64})

    plan = plan_of(schedule, shape=(512, 512, 512), fn=fg.jit(lambda a, b: fg.exp((a @ b).mT).named("out")))
    assert (plan.bm, plan.bn) == (64, 32)


@pytest.mark.parametrize(
    "fields",
    [
        {"bm": 128, "bn": 128, "bk": 64, "stages": 9},
        {"bm": 1024, "bn": 2048},
        {"bm": 4096, "bn": 4096, "bk": 4096, "stages": 8},
    ],
)
@pytest.mark.parametrize("record", [MmaTile, BlockTile])
def test_a_tile_that_is_too_big_gets_sizes_that_fit(target, record, fields):
    with pytest.raises(ScheduleError, match=r"test_directives.py:\d+: .* These fit: ") as caught:
        plan_of(lambda s: s["acc"].plan(record(**fields)), target)
    assert caught.value.kind == "too big"
    for fix in str(caught.value).partition("These fit: ")[2].split(", or "):
        fitting = fields | {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", fix)}
        assert fitting.items() <= plan_of(lambda s: s["acc"].plan(record(**fitting)), target).pinned().items()  # noqa: B023


def test_the_refusal_names_what_the_schedule_asked_too_much_of():
    message = r"this needs 131,072 B of shared memory; gfx942 has 65,536 B. These fit: stages=2, or bk=32"
    with pytest.raises(ScheduleError, match=message):
        plan_of(lambda s: s["acc"].plan(MmaTile(bm=128, bn=128, bk=64, stages=4)))


@pytest.mark.parametrize(
    ("schedule", "kind", "message"),
    [
        (lambda acc: acc.plan(MmaTile(bm=40, warps_m=2)), "illegal", "use a multiple of 32"),
        (lambda acc: acc.plan(MmaTile(bk=20)), "illegal", "bk=20 is not whole instructions"),
        (lambda acc: acc.plan(BlockTile(bm=10, tm=4)), "illegal", "do not divide"),
        (lambda acc: acc.plan(BlockTile(bm=0)), "illegal", "bm must be a positive integer"),
        (lambda acc: acc.plan(MmaTile(cache_a="texture")), "illegal", "cache_a must be 'swizzled'"),
        (lambda acc: acc.tensorize(atom="mfma"), "illegal", "atom must be a matrix operation"),
        (lambda acc: acc.tensorize(atom=(8, 8, 8)), "no plan", r"it has \(16, 16, 16\) and \(32, 32, 8\)"),
        (lambda acc: acc.plan(MmaTile(producer_warps=4)), "no plan", "no MmaTile"),
        (lambda acc: acc.plan(BlockTile()).cache_read(0, "registers"), "no plan", "both operands in shared memory"),
        (lambda acc: acc.plan(RowPipeline()), "no plan", "cannot hold a dot"),
        (lambda acc: acc.rfactor(acc.reduce_axes[0], 2, "atomic"), "no plan", "combine='tree'"),
        (lambda acc: acc.plan(MmaTile(bk=64, splits=9)), "too big", "8 is the most"),
        (lambda acc: acc.vectorize(acc.split(acc.axes[1], 4)[1]), "no plan", r"can be \(block, tile\)"),
        (lambda acc: acc.split(acc.reduce_axes[0], 4, 4), "no plan", "split it once"),
    ],
)
def test_refusals(schedule, kind, message):
    with pytest.raises(ScheduleError, match=rf"test_directives.py:\d+: .*{message}") as caught:
        plan_of(lambda s: schedule(s["acc"]))
    assert caught.value.kind == kind


def test_a_dtype_without_matrix_instructions():
    with pytest.raises(ScheduleError, match=r"multiplies float32 x float32 on gfx1100; BlockTile\(\) runs any dot"):
        plan_of(lambda s: s["acc"].tensorize(), "gfx1100", dtype=fg.float32)
