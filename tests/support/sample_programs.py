"""Graphs that between them use every feature of a program's steps, for the tests of saving and of `source()`."""

import numpy as np

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import schedule as plans

TABLE = np.linspace(-1, 1, 40, dtype=np.float32)
MASK = np.where(np.arange(40) % 7 == 3, -np.inf, 0).astype(np.float32)


@fg.jit
def layered(x, weight):
    """Constants, a temporary, two reductions with the same combiner, and a nested result."""
    p = fg.softmax(x * TABLE + MASK, axis=-1).named("p")
    return {"rows": fg.sum(p * weight, axis=1), "more": [fg.sum(p, axis=0), 2.5]}, None


def stored(s):
    s["p"].compute_root()


@flyc.kernel
def reverse_kernel(x, out):
    out[fx.thread_idx.x] = x[39 - fx.thread_idx.x]


@flyc.jit
def reverse(x, out):
    reverse_kernel(x, out).launch(block=40)


def exp(value):
    """Named like a variable of the generated text."""
    return value * value


@fg.jit
def with_own_code(x, weight):
    return fg.exp(fg.apply(exp, fg.kernel_call(reverse, weight + 1, out=fg.spec((40,), fg.float32)))) * x


def under(plan, function):
    return fg.jit(lambda x, weight: function(x, weight).named("y")), lambda s: s["y"].plan(plan)


def whole_sum(x, weight):
    return fg.sum(fg.round(x * 8), axis=0)  # whole numbers, so the order of atomics does not show


def attention(x, weight):
    q = x[None, None, :, :32].to(fg.float16)
    return fg.flash_attention(q, q, q, causal=True)


SAMPLES = {
    "layered": (layered, stored),
    "own code": (with_own_code, None),
    "generic": under(plans.Generic(), lambda x, weight: x * weight),
    "vector": under(plans.ElementwiseVector(), lambda x, weight: fg.tanh(x).to(fg.bfloat16)),
    "rank2": under(plans.ElementwiseRank2(), lambda x, weight: (x + weight).T * 2),
    "single block": under(plans.ReductionSingleBlock(), lambda x, weight: fg.argmax(x, axis=1)),
    "warp rows": under(plans.ReductionWarpRows(), lambda x, weight: fg.max(x * weight, axis=1)),
    "tree": under(plans.ReductionTree(blocks=2), lambda x, weight: fg.sum(x)),
    "atomic": under(plans.ReductionAtomic(blocks=2), whole_sum),
    "row pipeline": under(plans.RowPipeline(), lambda x, weight: fg.softmax(x, axis=-1)),
    "scan": under(plans.Scan(blocks=2, threads=64), lambda x, weight: fg.cumulative_sum(x.reshape(-1))),
    "nest": under(plans.LoopNest(), lambda x, weight: fg.max_pool((x * weight)[None], 3, stride=1, padding=1)),
    "pack": (fg.jit(lambda x, weight: (x * 2, weight + 1)), None),
    "scatter": (fg.jit(lambda x, weight: x.at[fg.argmax(x[:3], axis=1) % 8 + 8 * fg.arange(3)].add(weight)), None),
    "in place": (fg.jit(lambda x, weight: (x * weight, weight[::-1]), donate=("x", "weight")), None),
    "block tile": under(plans.BlockTile(bk=8, splits=2), lambda x, weight: (x * weight) @ x.T),
    "mma tile": under(plans.MmaTile(), lambda x, weight: x.to(fg.float16) @ (x * weight).to(fg.float16).T),
    "attention": (fg.jit(attention), None),
    "loop": under(plans.StateLoop(), lambda x, weight: fg.loop(lambda h, row: (fg.softmax(h + row), h), weight, x)[1]),
    "host loop": (fg.jit(lambda x, weight: fg.loop(lambda h, row: (fg.sort(h + row), h), weight, x[:3])), None),
    "empty": (fg.jit(lambda x, weight: (x[:0], fg.sum(x[:0], axis=0), x)), None),
}


def inputs(seed=0):
    """Aligned to 16 bytes, as NumPy's allocations are."""
    random = np.random.default_rng(seed)
    return random.standard_normal((24, 40), np.float32), random.standard_normal(40, np.float32)


def sample(name, **options):
    function, schedule = SAMPLES[name]
    return function.compile(*inputs(), schedule=schedule, **options)


def bits(result):
    """A result in a form that compares bit for bit."""
    if isinstance(result, dict):
        return {key: bits(item) for key, item in result.items()}
    if isinstance(result, tuple | list):
        return type(result)(map(bits, result))
    if not hasattr(result, "shape"):
        return result
    return result.dtype, result.shape, result.tobytes()
