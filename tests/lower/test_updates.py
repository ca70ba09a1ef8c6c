"""Scatters, loops for each element, and outputs written into inputs."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.schedule import Generic
from tests.support.graphs import normal, pinned, plans, run

equal = np.testing.assert_array_equal


@pytest.mark.emulated
@pytest.mark.parametrize(("combine", "dtype"), [("add", np.float32), ("add", np.int64), ("maximum", np.int32)])
def test_a_scatter_combines_repeated_rows(target, combine, dtype):
    base, updates = (normal(6, 20) * 9).round().astype(dtype), (normal(9, 20) * 9).round().astype(dtype)
    rows = np.array([0, 5, -1, 2, 2, 2, 0, -6, 3])

    def fn(base, rows, updates):
        return fg.scatter(base * 2, rows, updates + 1, combine=combine)

    program, out = run(fn, base, rows, updates, target=target)
    assert len(program.kernels) == 2
    expected = base * 2
    getattr(np, combine).at(expected, rows, updates + 1)
    equal(out, expected)


@pytest.mark.parametrize("key", [np.s_[1:5, 8:], np.s_[::-2, 3], np.s_[2]], ids=str)
def test_slice_updates_feed_later_kernels(target, key):
    x = normal(6, 24)
    expected = x.copy()
    expected[key] = -x[key]
    equal(run(lambda x: fg.scatter(x, key, -x[key]) + x, x, target=target)[1], expected + x)


@pytest.mark.emulated
@pytest.mark.parametrize("record", [None, Generic()], ids=str)
def test_iterate_stops_each_element_by_itself(target, record):
    start, limit = np.arange(1, 38, dtype=np.int32), np.array(300, np.int32)

    def fn(x, limit):
        state = (x + 1, fg.zeros_like(x))
        return fg.iterate(lambda s: (s[0] * 3, s[1] + 1), state, max_steps=4, until=lambda s: s[0] > limit)

    program, (values, steps) = run(fn, start, limit, target=target, schedule=record and pinned(record))
    assert len(program.kernels) == 1
    expected = np.minimum(sum((start + 1) * 3**k <= 300 for k in range(9)), 4)
    equal(steps, expected)
    equal(values, (start + 1) * 3**expected)


def in_place(fn, donate, *arrays, target):
    program = fg.jit(fn, donate=donate).compile(*arrays, target=target)
    return program, program(*arrays)


def test_an_optimiser_step_overwrites_its_state_in_one_kernel(target):
    weight, momentum, grad = normal(3, 1003).round()
    expected = weight - (momentum * 2 + grad), momentum * 2 + grad

    def step(weight, momentum, grad):
        momentum = momentum * 2 + grad
        return weight - momentum, momentum

    program, results = in_place(step, ("weight", "momentum"), weight, momentum, grad, target=target)
    assert len(program.kernels) == 1
    assert results[0] is weight
    equal((weight, momentum), expected)


def test_a_cache_update_touches_only_its_rows(target):
    cache, new, places = normal(2, 50, 16), normal(2, 3, 16, seed=1), np.array([7, 8, 40])
    expected = cache.copy()
    expected[:, places] = new * 2

    def append(cache, places, new):
        return fg.scatter(cache, (slice(None), places), new * 2)

    program, _ = in_place(append, ("cache",), cache, places, new, target=target)
    assert plans(program) == ["ElementwiseVector"]
    equal(cache, expected)


@pytest.mark.parametrize(
    ("fn", "kernels"),
    [
        (lambda xp, x: x.T + x, 2),
        (lambda xp, x: x[::-1] * 2, 2),
        (lambda xp, x: x - xp.max(x, axis=1, keepdims=True), 1),
        (lambda xp, x: xp.cumulative_sum(x, axis=0), 1),
    ],
    ids=["transposed", "flipped", "row", "scan"],
)
def test_an_input_that_is_still_being_read_is_overwritten_last(target, fn, kernels):
    x = normal(200, 200).round()
    expected = fn(np, x)
    program, _ = in_place(lambda x: fn(fg, x), ("x",), x, target=target)
    assert len(program.kernels) == kernels
    equal(x, expected)


@pytest.mark.emulated
def test_the_steps_of_many_parameters_share_launches(target):
    shapes = [(3, 700), (5,), (64, 9), (1,), (2051,)]
    weights, grads = ([normal(*shape, seed=seed).round() for shape in shapes] for seed in (0, 1))
    counts = [np.array(k, np.float32) for k in range(len(shapes))]
    expected = [weight - grad * (k + 1) for k, (weight, grad) in enumerate(zip(weights, grads, strict=True))]

    def step(weights, counts, grads):
        counts = [count + 1 for count in counts]
        return [w - g * count for w, g, count in zip(weights, grads, counts, strict=True)], counts

    step = fg.jit(step, donate=("weights", "counts"), target=target)
    assert plans(step.compile(weights, counts, grads)) == ["ElementwisePack"] * 2
    step(weights, counts, grads)
    equal(counts, np.arange(1, 6))
    for weight, wanted in zip(weights, expected, strict=True):
        equal(weight, wanted)


def test_a_recorded_schedule_packs_the_same_kernels(target):
    def function(x, y, z, places):
        first = y * 2
        for k in range(12):  # more launches than a kernel looks back over for a pack
            x = x.at[places].add(x[:2] + k)
        return first, x, z * 3

    arrays = normal(9), normal(5), normal(7), np.array([1, 0], np.int32)
    program = fg.jit(function).compile(*arrays, target=target)
    assert "ElementwisePack" in plans(program)
    assert plans(fg.jit(function).compile(*arrays, target=target, schedule=program.schedule)) == plans(program)
