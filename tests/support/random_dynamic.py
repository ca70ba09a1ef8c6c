"""Random integer programs over two dynamic sizes, each run at several sizes against the NumPy reference.

    python -m tests.support.random_dynamic START:END [TARGET...]

What a step does follows from its seed and its operand's rank alone, so the function is the same at every size.
"""

import random
import sys
import traceback
from unittest import mock

import numpy as np

import flydsl.graph as fg
from flydsl.errors import ScheduleError
from flydsl.sizes.domain import Domain
from tests.support.random_programs.schedules import random_schedule

RANGES = [(1, 16), (17, 64), (65, 256), (513, 1024), (1024, 2048), (4097, 8192), (32769, 65536)]
MOST_ELEMENTS = 200_000


def _along(x, axis, item):
    return x[(*[slice(None)] * axis, item)]


def _slice(rng, x, axis):
    n = x.shape[axis]
    start, stop = rng.choice([None, None, 1, -3, n // 2]), rng.choice([None, None, -1, 5, n - n // 3])
    return _along(x, axis, slice(start, stop, rng.choice([1, 1, 2, -1, -3])))


def _reshape(rng, x, axis):
    shapes = [(-1,), x.shape[::-1], (*x.shape[:axis], -1), (-1, *x.shape[axis + 1 :])]
    shape = rng.choice(shapes)
    return x.reshape(shape if x.size else x.shape)


def _blocks(rng, x, axis):
    width = rng.choice([2, 3, 8])
    flat = fg.pad(x.reshape(x.size), (0, -x.size % width))
    return flat.reshape(flat.size // width, width)


def _take(rng, x, axis):
    n = x.shape[axis]
    indices = rng.choice([n - 1 - fg.arange(n), fg.arange(n) // 2, -1 - fg.arange(n), None])
    if indices is not None or not n:
        return x if indices is None else fg.take(x, indices, axis)
    return fg.take_along_axis(x, x % n, axis)


def _scatter(rng, x, axis):
    return fg.put_along_axis(x, x % x.shape[axis], x, axis, combine="add") if x.size else x


def _product(rng, x, axis):
    rows = fg.moveaxis(x, axis, -1)
    other = fg.arange(x.shape[axis] * 5, dtype=x.dtype).reshape(x.shape[axis], 5) + fg.sum(x, dtype=x.dtype)
    return rng.choice([lambda: rows @ other, lambda: fg.tensordot(other, x, ([0], [axis]))])()


def _ordered(rng, x, axis):
    """Composes the maps t -> a * t + b, which does not commute."""
    combine = lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1])  # noqa: E731
    if rng.random() < 0.5:
        return fg.reduce((x | 1, x), combine, (1, 0), axis)[1]
    return fg.scan((x | 1, x), combine, axis, rng.random() < 0.5, init=(1, 0), exclusive=rng.random() < 0.5)[1]


STEPS = [
    _slice,
    _slice,
    _reshape,
    _blocks,
    _take,
    _scatter,
    _product,
    _ordered,
    lambda rng, x, axis: x * x + x.shape[axis],
    lambda rng, x, axis: x ^ fg.flip(x, axis),
    lambda rng, x, axis: x - fg.iota(x.shape, axis, dtype=x.dtype) * 3,
    lambda rng, x, axis: fg.moveaxis(x, axis, -1),
    lambda rng, x, axis: fg.roll(x, rng.choice([1, -2, x.shape[axis] // 2]), axis),
    lambda rng, x, axis: fg.concat([x, _slice(rng, x, axis) + 1], axis),
    lambda rng, x, axis: fg.pad(x, [(rng.randrange(3), rng.randrange(3)) for _ in x.shape], 7),
    lambda rng, x, axis: fg.repeat(x, 2, axis),
    lambda rng, x, axis: fg.stack([x, -x], axis) if x.ndim < 3 else x,
    lambda rng, x, axis: fg.sum(x, axis, dtype=x.dtype),
    lambda rng, x, axis: x + fg.sum(x, axis, dtype=x.dtype, keepdims=True),
    lambda rng, x, axis: x - fg.sum(x * fg.sum(x, axis, dtype=x.dtype, keepdims=True), dtype=x.dtype),
    lambda rng, x, axis: fg.argmax(x, axis).to(x.dtype) if x.size else x,
    lambda rng, x, axis: fg.cumulative_sum(x, axis, dtype=x.dtype),
    lambda rng, x, axis: fg.tril(x, 1) if x.ndim > 1 else x,
    lambda rng, x, axis: x.to(rng.choice([fg.int8, fg.int16, fg.int64])).to(fg.int32),
    lambda rng, x, axis: x + fg.random.bits(1, x.shape).to(x.dtype),
]


def _function(seed):
    def function(x, y):
        rng, values = random.Random(seed), [x, x + y]
        for _ in range(rng.randint(1, 5)):
            operand = rng.choice([values[-1], values[-1], rng.choice(values)])
            operand = operand if operand.ndim else operand[None]
            values.append(rng.choice(STEPS)(random.Random(rng.random()), operand, rng.randrange(operand.ndim)))
        return values[-1], *(rng.choice(values) for _ in range(rng.choice([0, 0, 1])))

    return function


def _array(seed, shape):
    """The same kind of layout at every size: dense, permuted, reversed, or cut from a larger array."""
    rng = random.Random(seed)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    margins = [rng.choice([0, 0, 0, 0, 1, 8]) for _ in shape]
    whole = np.random.default_rng(seed).integers(-100, 100, [shape[k] + margins[k] for k in order], np.int32)
    array = whole.transpose(np.argsort(order))[tuple(slice(margin, None) for margin in margins)]
    return np.flip(array, 0) if rng.random() < 0.1 else array


def _refuse_to_fix(domain, size):
    raise AssertionError(f"the size {size} was taken for a number")


def check(seed, target):
    """Raises on a wrong value, and where the compiler gives up a dynamic size."""
    rng = random.Random(seed)
    axes = [rng.choice(["n", "n", "m", 1, 3, 8, 40]) for _ in range(rng.randint(0, 2))]
    axes.insert(rng.randint(0, len(axes)), "n")
    others = [rng.choice([axis, axis, 1]) for axis in axes[rng.randrange(len(axes)) :]]
    while True:
        ranges = {"n": rng.choice(RANGES), "m": rng.choice(RANGES[:3])}
        if np.prod([ranges[axis][1] if axis in ranges else axis for axis in axes], dtype=float) <= MOST_ELEMENTS:
            break
    dynamic = {name: [k for k, a in enumerate(each) if a in ranges] for name, each in (("x", axes), ("y", others))}
    schedule = random_schedule(seed, []) if rng.random() < 0.4 else None
    function = fg.jit(_function(seed), dynamic=dynamic, target=target, schedule=schedule)
    launches = mock.patch("flydsl.schedule.fusion.cost.LAUNCH_BYTES", rng.choice([0, 4 << 20]))
    with launches, mock.patch.object(Domain, "fix", Domain.fix if schedule else _refuse_to_fix):
        for pick in rng.sample([min, max, lambda ends: rng.randint(*ends), lambda ends: rng.randint(*ends)], 4):
            sizes = {name: pick(ends) for name, ends in ranges.items()}
            arrays = [_array(seed + k, [sizes.get(a, a) for a in each]) for k, each in enumerate((axes, others))]
            try:
                results = function(*arrays)
            except ScheduleError:
                function = fg.jit(_function(seed), dynamic=dynamic, target=target)
                results = function(*arrays)
            for result, expected in zip(results, function.reference(*arrays), strict=True):
                np.testing.assert_array_equal(result, expected, f"{axes}, {others} at {sizes}", strict=True)


if __name__ == "__main__":
    (start, end), targets = map(int, sys.argv[1].split(":")), sys.argv[2:] or ["gfx942", "sm_90", "gfx1100"]
    failed = 0
    for seed in range(start, end):
        try:
            check(seed, targets[seed % len(targets)])
        except Exception:
            failed += 1
            print(f"seed {seed} FAILED\n{traceback.format_exc(-3)[-1500:]}", flush=True)
    print(f"{end - start} programs, {failed} failed")
    sys.exit(bool(failed))
