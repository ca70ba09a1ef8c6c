"""Results that go into their inputs, where the old values are still wanted."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import ArgumentError

equal = np.testing.assert_array_equal


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, shape, dtype=np.int32)


@pytest.mark.parametrize(
    "fn",
    [lambda x: x + 1, lambda x: x, lambda x: x[::-1], lambda x: x.T + x, lambda x: x.at[3].add(x[5])],
    ids=["own element", "unchanged", "flipped", "transposed", "scatter"],
)
def test_a_destination_with_negative_strides(target, fn):
    memory = numbers(42, 90)
    view, expected = (slice(-2, 0, -1), slice(80, 0, -2)), memory.copy()
    jitted = fg.jit(fn, donate="x", target=target)
    expected[view] = jitted.reference(memory[view])
    jitted(memory[view])
    equal(memory, expected)


def test_a_load_that_data_switches_on_sees_the_old_value(target):
    x, other, which = numbers(300), numbers(300, seed=1), numbers(300, seed=2) % 2
    expected = x + 1, np.where(which, other, x)

    def fn(x, other, which):
        return x + 1, fg.take_along_axis(fg.stack([x, other]), which[None], 0)[0]

    equal(fg.jit(fn, donate="x", target=target)(x, other, which), expected)


def test_a_swap(target):
    x, y = numbers(5000), numbers(5000, seed=1)
    expected = y.copy(), x.copy()
    fg.jit(lambda x, y: (y, x), donate=("x", "y"), target=target)(x, y)
    equal((x, y), expected)


def test_one_array_as_a_written_and_a_read_argument_is_refused_on_any_call(target):
    jitted, x = fg.jit(lambda p, q: p + q[::-1], donate="p", target=target), numbers(64)
    for _ in range(2):
        with pytest.raises(ArgumentError, match=r"test_in_place.py:\d+: q: overlaps p"):
            jitted(x, x)
        equal(x, numbers(64))
        jitted(x.copy(), x)


def test_atomic_sums_into_a_destination_with_gaps(target):
    x, memory = numbers(6, 3000), numbers(6, 3, seed=1)
    expected = memory.copy()
    expected[:, 1] = x.sum(1)

    def schedule(s):
        s["total"].rfactor(s["total"].reduce_axes[0], 3, "atomic")

    fg.jit(lambda x: fg.sum(x, 1, dtype=fg.int32).named("total"), schedule=schedule, target=target)(x, out=memory[:, 1])
    equal(memory, expected)
