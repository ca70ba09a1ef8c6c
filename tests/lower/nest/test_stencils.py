"""Chains of window and pointwise stages under default schedules."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.schedule import LoopNest
from tests.support import random_stencils
from tests.support.graphs import BF16, assert_close, normal, plans

equal = np.testing.assert_array_equal


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def blur(taps):
    def separable(xp, x):
        height, width = x.shape
        across = sum(x[:, k : width - taps + 1 + k] * (k % 3 + 1) for k in range(taps))
        return sum(across[k : height - taps + 1 + k] * (k % 2 + 1) for k in range(taps))

    return separable


def diffusion(steps, mode="constant"):
    def stepped(xp, u):
        for _ in range(steps):
            padded, total = xp.pad(u, 1, mode=mode), u
            for axis in range(u.ndim):
                for part in (slice(None, -2), slice(2, None)):
                    total = total + padded[tuple(part if k == axis else slice(1, -1) for k in range(u.ndim))]
            u = total * 0.25
        return u

    return stepped


def periodic(xp, u):
    for _ in range(3):
        u = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 2 * u
    return u


def jacobi(xp, u):
    """As `u[1:-1] = ...` leaves it."""
    for _ in range(3):
        u = xp.concat([u[:1], u[:-2] + u[2:], u[-1:]], axis=0)
    return u


def sinkhorn(xp, x):
    x = xp.exp(x)
    for _ in range(20):
        x = x / xp.sum(x, axis=-1, keepdims=True)
        x = x / xp.sum(x, axis=-2, keepdims=True)
    return x


IMAGE, SMALL_IMAGE = (4096, 4096), (37, 44)
CHAINS = {
    "blur 3": (blur(3), IMAGE, SMALL_IMAGE),
    "blur 9": (blur(9), IMAGE, SMALL_IMAGE),
    "blur 15": (blur(15), IMAGE, SMALL_IMAGE),
    "line": (diffusion(4), (1 << 24,), (300,)),
    "plane": (diffusion(6), IMAGE, SMALL_IMAGE),
    "volume": (diffusion(2), (256, 256, 256), (7, 12, 20)),
    "edges": (diffusion(3, "edge"), IMAGE, SMALL_IMAGE),
    "periodic": (periodic, IMAGE, SMALL_IMAGE),
    "slice updates": (jacobi, IMAGE, SMALL_IMAGE),
}


def planned_for(chain, shape, target):
    return fg.jit(lambda x: chain(fg, x)).compile(fg.spec(shape, fg.float32), target=target)


@pytest.mark.emulated
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_kernel_without_spills_and_is_right(target, name):
    """The plan is that of a large tensor. A small one then has only ragged tiles and edges."""
    chain, large, small = CHAINS[name]
    program = planned_for(chain, large, target)
    assert plans(program) == ["LoopNest"]
    assert not program.kernels[0].resources.spills
    x = integers(*small)
    equal(fg.jit(lambda x: chain(fg, x)).compile(x, target=target, schedule=program.schedule)(x), chain(np, x))


@pytest.mark.emulated
@pytest.mark.parametrize(("side", "is_shared"), [(4, False), (16, True)])
def test_sinkhorn_steps_are_one_kernel(target, side, is_shared):
    program = planned_for(sinkhorn, (1 << 16, side, side), target)
    (kernel,) = program.kernels
    assert bool(kernel.plan.shared) == is_shared and not kernel.resources.spills
    x = normal(5, side, side)
    result = fg.jit(lambda x: sinkhorn(fg, x)).compile(x, target=target, schedule=program.schedule)(x)
    np.testing.assert_allclose(result, sinkhorn(np, x.astype(np.float64)), rtol=2e-5)


def test_a_stencil_with_two_results_and_a_narrow_one(target):
    def edges(xp, x):
        across, down = x[1:-1, 2:] - x[1:-1, :-2], x[2:, 1:-1] - x[:-2, 1:-1]
        return (across * across + down * down).astype(BF16), across > down

    x = integers(19, 34)
    program = fg.jit(lambda x: edges(fg, x)).compile(x, target=target)
    assert plans(program) == ["LoopNest"]
    for actual, expected in zip(program(x), edges(np, x), strict=True):
        equal(actual, expected, strict=True)


def test_a_stencil_does_not_overwrite_what_its_neighbours_read(target):
    x, step = integers(40, 52), diffusion(2)
    expected = step(np, x)
    equal(fg.jit(lambda x: step(fg, x), donate="x").compile(x, target=target)(x), expected)
    equal(x, expected)


def test_one_program_serves_every_size(target):
    function = fg.jit(lambda x: diffusion(2)(fg, x), dynamic={"x": [0, 1]})
    program = function.compile(integers(33, 45), target=target)
    assert plans(program) == ["LoopNest"]
    for x in (integers(33, 45), integers(21, 59)):
        equal(program(x), diffusion(2)(np, x))


def test_a_sum_over_three_coordinates_unrolls_inside_a_long_one(target):
    def potential(xp, points):
        gap = points[None] - points[:, None]
        return xp.sum(1 / xp.sqrt(xp.sum(gap * gap, axis=-1) + 1), axis=1)

    points = normal(70, 3)
    program = fg.jit(lambda points: potential(fg, points)).compile(points, target=target)
    assert len(program.kernels) == 1
    assert_close(program(points), potential(np, points.astype(np.float64)))


def test_random_chains_are_right_and_most_schedules_are_accepted(target):
    first = sum(target.encode()) * 100  # each target gets programs of its own
    programs = [random_stencils.check(seed, target) for seed in range(first, first + 10)]
    assert sum(program is not None for program in programs) >= 7
    assert sum("LoopNest" in plans(program) for program in programs if program) >= 5


NOT_WINDOWS = {
    "a norm of each head": lambda x: fg.softmax(fg.reshape(x, (4096, 8, 64)), -1),
    "a sum over a reshaped axis": lambda x: fg.sum(fg.reshape(x, (256, 16, 512)), axis=0),
    "odd and even": lambda x: fg.exp(x)[:, ::2] * fg.exp(x)[:, 1::2],
    "thirds": lambda x: x[:, :16] * x[:, 16:32] + x[:, 32:48],
}


@pytest.mark.parametrize("name", NOT_WINDOWS)
def test_what_shares_no_elements_is_no_nest(name):
    program = fg.jit(NOT_WINDOWS[name]).compile(fg.spec((4096, 512), fg.float32), target="sm_90")
    assert "LoopNest" not in plans(program)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int64, BF16])
def test_stages_of_any_dtype_slide_shuffle_and_are_shared(target, dtype):
    def dilated(xp, x):
        for k in range(2):
            p = xp.pad(x, 1)
            x = xp.where(p[:-2, 1:-1] > p[2:, 1:-1], p[1:-1, :-2], p[1:-1, 2:])
            x = x.named(f"step{k}") if xp is fg else x
        return x

    x = integers(11, 20).clip(0).astype(dtype)
    for plan in (LoopNest(box=(1, 2), axis=0, steps=4, shuffle=True), LoopNest(tile=(4, 8), shared=("step0",))):
        schedule = lambda s, plan=plan: s.kernel("step0", "step1", plan=plan)  # noqa: E731
        equal(fg.jit(lambda x: dilated(fg, x)).compile(x, target=target, schedule=schedule)(x), dilated(np, x))
