"""Random chains of window and pointwise stages under random schedules, against the same function in NumPy.

    python -m tests.support.random_stencils 0:500 gfx942

The data are small integers, so every order of summation gives the same bits.
"""

import random
import sys

import numpy as np

import flydsl.graph as fg
from flydsl.errors import ScheduleError
from flydsl.schedule import LoopNest
from tests.support.random_programs.checking import check_recorded

MODES = ("valid", "constant", "constant", "edge", "reflect", "symmetric", "wrap")


def _along(x, axis, part):
    return x[(slice(None),) * axis + (part,)]


def _window(rng, xp, x):
    axes = rng.sample(range(x.ndim), rng.choice([1, 1, min(2, x.ndim)]))
    taps, gap, stride = (
        rng.choice([2, 3, 3, 5] if len(axes) == 1 else [2, 3]),
        rng.choice([1, 1, 2]),
        rng.choice([1] * 4 + [2]),
    )
    span, mode, is_max = (taps - 1) * gap + 1, rng.choice(MODES), rng.random() < 0.25
    if mode != "valid":
        x = xp.pad(x, [((span - 1) // 2, span // 2) if k in axes else (0, 0) for k in range(x.ndim)], mode=mode)
    terms = [x]
    for axis in (axis for axis in axes if x.shape[axis] >= span + 2):
        stop = x.shape[axis] - span + 1
        terms = [_along(term, axis, slice(k * gap, k * gap + stop, stride)) for term in terms for k in range(taps)]
    total = terms[0]
    for term in terms[1:]:
        total = xp.maximum(total, term) if is_max else total + term * rng.choice([1, -1, 2])
    return total


def _rolled(rng, xp, x):
    axis = rng.randrange(x.ndim)
    return xp.roll(x, 1, axis) + xp.roll(x, -rng.choice([1, 2]), axis) - x


def _interior_updated(rng, xp, x):
    if x.shape[axis := rng.randrange(x.ndim)] < 4:
        return -x
    inner = _along(x, axis, slice(2, None)) - _along(x, axis, slice(None, -2))
    return xp.concat([_along(x, axis, slice(1)), inner, _along(x, axis, slice(-1, None))], axis=axis)


def _pooled(rng, xp, x):
    taps, stride, padding = rng.choice([2, 3]), rng.choice([1, 2]), rng.choice([0, 1])
    if x.shape[-1] < 4:
        return x + 1
    if xp is fg:
        return fg.max_pool(
            x[None, None],
            (1,) * (x.ndim - 1) + (taps,),
            stride=(1,) * (x.ndim - 1) + (stride,),
            padding=[0] * (x.ndim - 1) + [padding],
        )[0, 0]
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(padding, padding)], constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(padded, taps, -1)[..., ::stride, :].max(-1)


def _centred(rng, xp, x):
    """A reduction along a whole axis, which the next stage reads everywhere."""
    axis = rng.randrange(x.ndim)
    return x - xp.max(x, axis=axis, keepdims=True) if axis and x.shape[axis] <= 24 else x[::-1]


def _filtered(rng, xp, x):
    taps, stride, gap = rng.choice([2, 3, 5]), rng.choice([1, 2]), rng.choice([1, 2])
    weights = np.array([rng.randint(-2, 2) for _ in range(taps)], np.float32)
    if x.ndim == 1 or x.shape[-1] < 12:
        return x * 2
    if xp is fg:
        channels = x.shape[1] if x.ndim == 3 else 1
        filters = fg.broadcast_to(fg.asarray(weights).to(x.dtype), (channels, 1, taps))
        result = fg.conv(
            x if x.ndim == 3 else x[:, None], filters, stride=stride, dilation=gap, padding=1, groups=channels
        )
        return result if x.ndim == 3 else result[:, 0]
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)])
    return np.lib.stride_tricks.sliding_window_view(padded, (taps - 1) * gap + 1, -1)[..., ::stride, ::gap] @ weights


def _pointwise(rng, xp, x):
    return rng.choice([abs(x) - 2, xp.maximum(x, 0), x * 2 + 1])


def chain(seed, xp, x):
    """Its stages are named s0, s1 and so on, and the last is the result."""
    rng, earlier = random.Random(seed), [x]
    for k in range(rng.randint(2, 4)):
        x = rng.choice([_window] * 5 + [_rolled, _interior_updated, _pooled, _centred, _filtered, _pointwise])(
            rng, xp, x
        )
        skipped = rng.choice(earlier)
        x = x - (skipped if rng.random() < 0.4 and skipped.shape == x.shape else 1)
        earlier.append(x := x.named(f"s{k}") if xp is fg else x)
    return x


def _tiled(rng, s, out, stages):
    tile = out.tile({axis: rng.choice([2, 4, 8, 12, 16]) for axis in out.axes[-rng.randint(1, 3) :]})
    for stage in stages:
        stage.compute_at(out, rng.choice([tile, tile, tile.inner[-1]]))


def _threaded(rng, s, out, stages):
    parts = [out.split(axis, rng.choice([2, 4, 8]), rng.choice([1, 2, 4])) for axis in out.axes]
    for block, thread, inner in parts:
        out.bind(block, "block").bind(thread, "thread").unroll(inner)
    for stage in stages:
        stage.compute_at(out, parts[-1][rng.choice([0, 0, 1])])


def _sliding(rng, s, out, stages):
    strip, step = out.split(out.axes[0], rng.choice([3, 8]))
    if len(out.axes) > 1:
        out.vectorize(out.split(out.axes[-1], rng.choice([1, 2, 4]))[1])
    for stage in stages:
        stage.compute_at(out, step).store_at(out, strip)


def _ringed(rng, s, out, stages):
    strip, turn = out.split(out.axes[0], rng.choice([3, 8]))
    out.bind(strip, "block")
    for axis in out.axes[1:]:
        out.bind(out.split(axis, rng.choice([4, 8]))[0], "block")
    for stage in stages:
        stage.compute_at(out, turn).store_at(out, strip).store_in("shared")


def _recorded(rng, s, out, stages):
    rank = len(out.axes)
    box = tuple(rng.choice([1, 2, 4] if k == rank - 1 else [1, 2, 3]) for k in range(rank))
    loop = {"axis": 0, "steps": rng.choice([2, 5]), "prefetch": rng.random() < 0.5} if rng.random() < 0.7 else {}
    plan = LoopNest(box=box, order=tuple(range(rank)), shuffle=rng.random() < 0.6, shared=(), **loop)
    s.kernel(*stages, out, plan=plan)


def _inlined(rng, s, out, stages):
    for stage in stages:
        rng.choice([stage.compute_inline, stage.compute_root])()


SCHEDULES = (None, _tiled, _tiled, _threaded, _sliding, _ringed, _recorded, _recorded, _inlined)


def check(seed, target):
    """Raises if a result is wrong. Returns None for a refused schedule, and else the program."""
    rng = random.Random(f"{seed} shape")
    shape = rng.choice(
        [
            (rng.randint(40, 300),),
            *[(rng.randint(9, 30), rng.choice([16, 23, 40, 70]))] * 3,
            (7, rng.randint(8, 12), 20),
        ]
    )
    x = np.random.default_rng(seed).integers(-3, 4, shape).astype(rng.choice([np.float32, np.float32, np.float64]))
    x = np.asfortranarray(x) if rng.random() < 0.1 else x
    directives = rng.choice(SCHEDULES)

    def schedule(s):
        *stages, out = (s[name] for name in s if name[0] == "s" and name[1:].isdigit())
        directives(random.Random(seed), s, out, stages)

    is_dynamic = rng.random() < 0.2
    function = fg.jit(lambda x: chain(seed, fg, x), dynamic={"x": [0]} if is_dynamic else None)
    try:
        program = function.compile(x, target=target, schedule=directives and schedule)
    except ScheduleError:
        if directives is None:
            raise
        return None
    np.testing.assert_array_equal(program(x), chain(seed, np, x), f"seed {seed}\n{program.schedule}", strict=True)
    check_recorded(program)
    return program


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1].split(":")))
    print(f"{sum(check(seed, sys.argv[2]) is not None for seed in seeds)} of {len(seeds)} schedules were accepted")
