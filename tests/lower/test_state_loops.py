"""Loops with tensor state: as one kernel, as kernels that the host launches, and made from a scan between dots."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import KernelFault, ScheduleError
from flydsl.lower import lower
from flydsl.schedule import RecordedSchedule, StateLoop
from flydsl.targets import TARGETS
from tests.support.graphs import BF16, normal, pinned, plans, run


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose products and sums are exact."""
    return np.rint(normal(*shape, seed=seed)).astype(dtype)


def lowered_plans(fn, *specs, target, schedule=None):
    return [step.plan for step in lower(fg.jit(fn).trace(*specs), TARGETS[target], schedule).steps]


def _mixing_step(xp, cumsum, weight, state, a, b):
    """Dots from registers and from shared memory, either way round, a reduction along each axis, and a scan."""

    def times(x, y):
        x, y = ((z % 5 - 2).astype(weight.dtype) for z in (x, y))
        return xp.matmul(x, y, out_dtype=fg.float32) if xp is fg else x.astype(np.float32) @ y.astype(np.float32)

    state = times(times(state, weight), b.mT)
    state = times(state - xp.max(state, axis=-1, keepdims=True), b) + times(a.mT, b)
    return state + xp.sum(state, axis=-2, keepdims=True), cumsum(state, axis=-1).mT


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("dtype", "sides", "plan"),
    [
        (BF16, (32, 32, 16), StateLoop(threads=64)),
        (np.float16, (21, 10, 19), StateLoop(threads=128, prefetch=False)),
        (np.float32, (16, 24, 12), StateLoop(tile=(2, 16, 24))),
    ],
    ids=["bfloat16", "ragged", "float32"],
)
def test_a_block_carries_its_tiles_through_dots_reductions_and_scans(target, dtype, sides, plan):
    m, n, k = sides
    state, weight = whole(2, m, n), whole(n, n, dtype=dtype)
    a, b = whole(3, 2, k, m, dtype=dtype), whole(3, 2, k, n, dtype=dtype, seed=1)

    def fn(state, a, b, weight):
        return fg.loop(lambda h, x: _mixing_step(fg, fg.cumulative_sum, weight, h, *x), state, (a, b))

    program, (last, ys) = run(fn, state, a, b, weight, target=target, schedule=pinned(plan))
    assert plans(program)[-1] == "StateLoop"
    is_on_matrix_units = target != "gfx1100" and (dtype != np.float32 or target != "sm_90")
    assert target not in ("sm_90", "gfx942", "gfx950") or ("multiply_add" in program.source()) == is_on_matrix_units
    for t in range(3):
        state, y = _mixing_step(np, np.cumsum, weight, state, a[t], b[t])
        np.testing.assert_array_equal(ys[t], y)
    np.testing.assert_array_equal(last, state)


def _lookup(h, tokens, table):
    return fg.loop(lambda h, token: (table[token] + fg.take_along_axis(h, token[:, None], 1), None), h, tokens)[0]


def test_a_body_gathers_from_memory_and_from_its_state(target):
    h, table, tokens = whole(6, 37), whole(9, 37), np.random.default_rng(0).integers(-9, 9, (4, 6))
    program, last = run(_lookup, h, tokens, table, target=target)
    assert plans(program) == ["StateLoop"]
    for token in tokens:
        h = table[token] + np.take_along_axis(h, token[:, None], 1)
    np.testing.assert_array_equal(last, h)


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(KernelFault, match="out of range"):
        run(_lookup, whole(6, 37), np.full((4, 6), 9), whole(9, 37), target="gfx942")


@pytest.mark.parametrize("function", [fg.tanh, fg.sort], ids=["on the chip", "from the host"])
def test_the_batch_and_the_length_may_be_dynamic(function):
    @fg.jit(dynamic={"h": (0,), "xs": (0, 1)})
    def fn(h, xs):
        return fg.loop(lambda h, x: (function(h + x), fg.sum(h, axis=1)), h, xs, axis=1, reverse=True)

    program = fn.compile(normal(3, 5), normal(3, 4, 5), target="gfx942")
    assert ("StateLoop" in plans(program)) == (function is fg.tanh)
    for batch, length in ((2, 3), (5, 2)):
        arrays = normal(batch, 5), normal(batch, length, 5)
        for actual, expected in zip(program(*arrays), fn.reference(*arrays), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_body_that_does_not_fit_is_launched_for_each_step():
    h, xs, weight = whole(4, 256), whole(3, 4, 256), whole(256, 256)

    def fn(h, xs, weight):
        return fg.loop(lambda h, x: ((h @ weight + x) % 3, h[:, :3]), h, xs)

    program, (last, ys) = run(fn, h, xs, weight, target="gfx942")
    assert "KernelCall" in plans(program) and "StateLoop" not in plans(program)
    for x, y in zip(xs, ys, strict=True):
        np.testing.assert_array_equal(y, h[:, :3])
        h = (h @ weight + x) % 3
    np.testing.assert_array_equal(last, h)


def test_a_loop_that_turns_out_too_large_is_launched_for_each_step(monkeypatch):
    monkeypatch.setattr("flydsl.lower.loops.clocks_on_chip", lambda node, target: 1.0)
    specs = fg.spec((4, 256), fg.float32), fg.spec((256, 256), fg.float32)
    found = lowered_plans(lambda h, w: fg.loop(lambda h, _: (h @ w, None), h, length=3)[0], *specs, target="gfx942")
    assert "KernelCall" in [type(plan).__name__ for plan in found]


def test_work_that_no_step_changes_or_that_nothing_reads_leaves_the_loop():
    def fn(h, xs, weight):
        return fg.loop(lambda h, x: ((h[0] @ fg.sort(weight) + x, fg.sort(h[1])), fg.sort(x)), (h, h), xs)[0][0]

    specs = fg.spec((4, 8), fg.float32), fg.spec((3, 4, 8), fg.float32), fg.spec((8, 8), fg.float32)
    assert list(map(type, lowered_plans(fn, *specs, target="gfx942")))[1:] == [StateLoop]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (StateLoop(tile=(4, 16)), r"tiles of 16 along axis 1 of \[4096, 64\] are not independent.*: 64"),
        (StateLoop(tile=(4,)), "needs an extent for each axis"),
        (StateLoop(threads=96), "a power of two"),
        (StateLoop(threads=64, tile=(4096, 64)), "cannot hold a tile"),
    ],
)
def test_a_plan_that_cannot_run_is_refused(plan, message):
    def fn(h, weight):
        return fg.loop(lambda h, _: (h @ weight, None), h, length=3)[0].named("out")

    specs = fg.spec((4096, 64), fg.float16), fg.spec((64, 64), fg.float16)
    with pytest.raises(ScheduleError, match=message):
        lowered_plans(fn, *specs, target="sm_90", schedule=pinned(plan))


def _chunked_attention(xp, cumsum, q, k, v):
    q, k, v = (x.reshape(*x.shape[:2], -1, 16, x.shape[-1]) for x in (q, k, v))
    updates = (k.mT @ v).astype(np.float32)
    before = (cumsum(updates, axis=2) - updates).astype(q.dtype)
    return q @ before + xp.tril(q @ k.mT) @ v


def chunked_attention(q, k, v):
    return _chunked_attention(fg, fg.cumulative_sum, q, k, v)


def test_a_scan_between_dots_becomes_a_loop_that_a_saved_schedule_pins(target):
    q, k, v = (whole(1, 2, 48, 16, dtype=np.float16, seed=seed) for seed in range(3))
    program = fg.jit(chunked_attention).compile(q, k, v, target=target)
    assert plans(program) == ["StateLoop"]
    np.testing.assert_array_equal(program(q, k, v), _chunked_attention(np, np.cumsum, q, k, v))
    saved = RecordedSchedule.from_json(program.schedule.to_json())
    assert lowered_plans(chunked_attention, q, k, v, target=target, schedule=saved) == [program.kernels[0].plan]


def test_the_scan_stays_parallel_for_few_heads_or_under_a_schedule_of_its_own():
    def has_loop(heads, tokens, schedule=None):
        specs = [fg.spec((1, heads, tokens, 64), fg.bfloat16)] * 3
        return StateLoop in map(type, lowered_plans(chunked_attention, *specs, target="gfx950", schedule=schedule))

    assert has_loop(512, 1024) and not has_loop(1, 65536)
    assert not has_loop(512, 1024, lambda s: s.find("scan").compute_root())
