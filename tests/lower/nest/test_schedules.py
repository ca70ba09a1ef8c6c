"""Where `compute_at`, `store_at` and `store_in` put a stage, what is refused, and the tile program that results."""

import ast
import re

import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from flydsl.errors import CompileError
from flydsl.schedule import LoopNest
from flydsl.schedule.ir.tile_checks import verify
from flydsl.schedule.ir.tiles import Barrier
from flydsl.schedule.plans.candidates import Candidate, Space
from flydsl.schedule.plans.nest.program import tile_program
from flydsl.targets import TARGETS
from tests.support.graphs import plans

equal = np.testing.assert_array_equal
X = np.random.default_rng(0).integers(-9, 10, (45, 70)).astype(np.float32)
ACROSS = X[:, :-2] + X[:, 1:-1] + X[:, 2:]
BLURRED = ACROSS[:-2] + ACROSS[1:-1] + ACROSS[2:]


@fg.jit
def blur(x):
    across = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]).named("across")
    return (across[:-2] + across[1:-1] + across[2:]).named("out")


def planned(schedule, target):
    program = blur.compile(X, target=target, schedule=schedule)
    equal(program(X), BLURRED)
    (kernel,) = program.kernels
    return kernel


def tiled(s, height=8, width=32):
    y, x = s["out"].axes
    s["across"].compute_at("out", s["out"].tile({y: height, x: width}))


@pytest.mark.emulated
def test_a_stage_at_a_tile_is_in_shared_memory_with_its_halo(target):
    kernel = planned(tiled, target)
    assert (kernel.plan.tile, kernel.plan.shared) == ((8, 32), ("across",))
    assert 10 * 32 * 4 <= kernel.resources.shared_bytes <= 12 * 36 * 4


def test_a_stage_at_a_thread_is_in_registers(target):
    def schedule(s):
        out = s["out"]
        (by, ty, rows), (bx, tx, vector) = out.split(out.axes[0], 4, 2), out.split(out.axes[1], 8, 4)
        out.bind(by, bx, "block").bind(ty, tx, "thread").unroll(rows).vectorize(vector)
        s["across"].compute_at(out, tx)

    kernel = planned(schedule, target)
    assert (kernel.plan.threads, kernel.plan.box, kernel.plan.tile) == (32, (2, 4), (8, 32))
    assert kernel.resources.shared_bytes == 0


@pytest.mark.emulated
@pytest.mark.parametrize("memory", ["registers", "shared"])
@pytest.mark.parametrize("slides", [True, False])
def test_store_at_computes_each_line_once(target, memory, slides):
    def schedule(s):
        out = s["out"]
        (strip, y, rows), (bx, tx) = out.split(out.axes[0], 8, 1), out.split(out.axes[1], 32)
        if memory == "shared":
            out.bind(strip, bx, "block").bind(rows, tx, "thread")
        else:
            out.unroll(rows)
        across = s["across"].compute_at(out, y).store_in(memory)
        if slides:
            across.store_at(out, strip)

    kernel = planned(schedule, target)
    assert kernel.plan.sliding == ("across",) * slides
    assert (kernel.plan.turns if memory == "shared" else kernel.plan.steps) == 8
    assert bool(kernel.resources.shared_bytes) == (memory == "shared")
    sums = len(re.findall(r"^ +add\w* = ", kernel.source, re.MULTILINE))
    if memory == "registers":  # two additions for the result, and two for each line of `across`
        assert sums == (4 if slides else 8)


def test_a_stage_at_the_root_is_stored_and_an_inlined_one_leaves_nothing_stored(target):
    assert len(blur.compile(X, target=target, schedule=lambda s: s["across"].compute_root()).kernels) == 2

    def padded_twice(xp, x):
        for k in range(3):
            p = xp.pad(x, 1)
            x = xp.abs(p[:-2, 1:-1] + p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]) * 2
            x = x.named(f"step{k}") if xp is fg else x
        return x

    def inlined(s):
        s["step0"].compute_inline()
        s["step1"].compute_inline()

    program = fg.jit(lambda x: padded_twice(fg, x)).compile(X, target=target, schedule=inlined)
    assert len(program.kernels) == 1
    equal(program(X), padded_twice(np, X))


def test_tiles_of_any_rank(target):
    x = np.random.default_rng(1).integers(-9, 10, (5, 9, 12)).astype(np.float32)
    schedule = lambda s: s.outputs[0].tile(dict(zip(s.outputs[0].axes, (2, 4, 8), strict=True)))  # noqa: E731
    program = fg.jit(lambda x: x * 2 + 1).compile(x, target=target, schedule=schedule)
    assert program.kernels[0].plan.tile == (2, 4, 8)
    equal(program(x), x * 2 + 1)


def test_a_kernel_brings_the_sums_that_its_stages_finish(target):
    def centred(x):
        a = fg.sum(x, axis=1, keepdims=True).named("a")
        b = (x * 2).named("b")
        return (b - a).named("o")

    program = fg.jit(centred).compile(X, target=target, schedule=lambda s: s.kernel("a", "b", "o"))
    assert plans(program) == ["RowPipeline"]
    equal(program(X), X * 2 - X.sum(1, keepdims=True))


def test_what_does_not_fit_is_refused_with_sizes_that_do():
    large = fg.spec((4096, 4096), fg.float32)
    with pytest.raises(flydsl.ScheduleError, match=r"B of shared memory; gfx942 has room for 65,536") as refusal:
        blur.compile(large, target="gfx942", schedule=lambda s: tiled(s, 256, 512))
    assert refusal.value.kind == "too big" and str(refusal.value).startswith("test_schedules.py:")
    tile = ast.literal_eval(re.search(r"a tile of (\(.*?\))", refusal.value.message)[1])
    assert blur.compile(large, target="gfx942", schedule=lambda s: tiled(s, *tile)).kernels[0].plan.tile == tile


def _in_the_wrong_memory(s):
    tiled(s)
    s["across"].store_in("registers")


def _stored_inside(s):
    strip, y = s["out"].split(s["out"].axes[0], 8)
    s["across"].compute_at("out", strip).store_at("out", y)


def test_a_stage_that_cannot_slide_is_refused():
    def flipped(x):
        doubled = (x * 2).named("doubled")[::-1]
        return (doubled[:-2] + doubled[1:-1] + doubled[2:]).named("out")

    def schedule(s):
        strip, y = s["out"].split(s["out"].axes[0], 8)
        s["doubled"].compute_at("out", y).store_at("out", strip)

    with pytest.raises(flydsl.ScheduleError, match="doubled cannot slide"):
        fg.jit(flipped).compile(X, target="gfx942", schedule=schedule)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (_in_the_wrong_memory, "so it is in shared memory"),
        (_stored_inside, "is not outside"),
        (lambda s: s["across"].store_at("out", s["out"].axes[0]), "first compute"),
        (lambda s: s["out"].plan(LoopNest(box=(1, 2, 3))), "an extent for each axis"),
        (lambda s: s["out"].plan(LoopNest(box=(3, 1), tile=(8, 8))), "do not divide"),
        (lambda s: s["out"].plan(LoopNest(shared=("nothing",))), "has no stage nothing"),
        (lambda s: s["out"].plan(LoopNest(order=(0, 1), axis=1, steps=2, shuffle=True)), "no neighbour"),
        (lambda s: s["out"].plan(LoopNest(order=(0, 0))), "each axis"),
        (lambda s: s["out"].plan(LoopNest(shuffle=1)), "True or False"),
    ],
)
def test_refusals(schedule, message):
    with pytest.raises(flydsl.ScheduleError, match=message):
        blur.compile(X, target="gfx942", schedule=schedule)


def test_the_tile_program_prints_and_its_verifier_misses_no_barrier():
    compiled = blur.compile(X, target="gfx942", schedule=tiled)
    (kernel,) = compiled.lowered.scheduled.kernels
    assert re.search(
        r"shared across: float32\[10, 32\].*write across.*barrier.*load across", compiled.explain(), re.DOTALL
    )
    program = tile_program(kernel.region, kernel.plan, TARGETS["gfx942"])
    program.body = [statement for statement in program.body if not isinstance(statement, Barrier)]
    with pytest.raises(CompileError, match="a barrier is missing"):
        verify(program, 64)


def test_a_shared_stage_of_one_element_has_memory_and_a_barrier(target):
    def centred(x):
        edges = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]).named("edges")
        return (edges - fg.sum(edges, axis=1, keepdims=True).named("total")).named("out")

    plan = LoopNest(tile=(1, 68), shared=("edges", "total"))
    program = fg.jit(centred).compile(X, target=target, schedule=lambda s: s.kernel("edges", "total", "out", plan=plan))
    equal(program(X), ACROSS - ACROSS.sum(1, keepdims=True))


def test_the_tuner_tries_other_boxes():
    (group,) = blur.compile(X, target="sm_90").lowered.scheduled.fused
    space = Space(group.region, TARGETS["sm_90"], group.pins, group.main.plan)
    assert len({candidate.plan.box for candidate in space.neighbours(Candidate(group.kernels))}) > 2
