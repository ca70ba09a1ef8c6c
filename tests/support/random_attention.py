"""Random spellings of a dot, a function of its scores and a second dot. In float64 nothing rewrites them.

python -m tests.support.random_attention 0:500
"""

import math
import random
import sys

import numpy as np

import flydsl.graph as fg
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.passes.simplify import simplify

SHAPES = {"q": (2, 3, 6, 4), "k": (2, 3, 6, 4), "v": (2, 3, 6, 5), "bias": (3, 6, 6), "gate": (2, 3, 6)}


def spelling(seed):
    """A function of the arrays in `SHAPES` and a mask. Its scores' axes are (batch, head, query, key) in some order."""

    def function(q, k, v, bias, gate, mask):
        pick = random.Random(seed)
        order = "".join(pick.sample("bhqk", 4)) if pick.random() < 0.4 else "bhqk"
        keys = order.index("k")

        def placed(x, axes):
            x = fg.permute_dims(x, [axes.index(axis) for axis in order if axis in axes])
            return fg.expand_dims(x, [k for k, axis in enumerate(order) if axis not in axes])

        def over_keys(reduction, x):
            return (
                reduction(x, keys, keepdims=True) if pick.random() < 0.5 else fg.expand_dims(reduction(x, keys), keys)
            )

        def condition():
            causal = placed(fg.arange(6)[:, None] >= fg.arange(6), "qk")
            return pick.choice(
                [causal, placed(mask, "qk"), placed(mask, "kq"), placed(mask[0] | (fg.arange(6) < 1), "k")]
            )

        def operand():
            return pick.choice(
                [placed(bias, "hqk"), placed(gate, "bhq"), placed(gate, "bhk"), placed(gate[0, :, 0], "h")]
            )

        def changed(x, fills):
            steps = [
                lambda: x * pick.choice([0.5, -0.7, 2.0]),
                lambda: x / 3 - 1,
                lambda: pick.choice([fg.tanh, fg.sigmoid, fg.relu, fg.silu, fg.square])(fg.clip(x, -4, 4)),
                lambda: operand() + x,
                lambda: x * operand(),
                lambda: x * condition(),
                lambda: fg.where(condition(), x, pick.choice(fills)),
                lambda: fg.where(~condition(), pick.choice(fills), x),
                lambda: x + fg.where(condition(), 0.0, pick.choice(fills)),
            ]
            return pick.choice(steps)()

        if pick.random() < 0.2:
            k, v = (fg.reshape(fg.broadcast_to(x[:, :1, None], (2, 1, *x.shape[1:])), x.shape) for x in (k, v))
        scores = fg.einsum(f"bhqd,bhkd->{order}", q, k)
        for _ in range(pick.randrange(3)):
            scores = changed(scores, [0.0, 0.5])
        form, divisor, extra = (
            pick.choice(["none", "plain", "softmax", "by hand", "late", "lse", "sink", "left"]),
            None,
            [],
        )
        if form not in ("none", "plain") and pick.random() < 0.6:
            fill = pick.choice([-math.inf, -1e9])
            scores = pick.choice(
                [fg.where(condition(), scores, fill), scores + fg.where(condition(), 0.0, fill)]
            ) * pick.choice([1, 0.5])
        if form == "none":
            weights = scores
        elif form == "plain":
            weights = scores / (over_keys(fg.sum, abs(scores)) + 1)
        elif form == "softmax":
            weights = fg.softmax(scores, keys)
        elif form == "lse":
            extra = [fg.logsumexp(scores, keys, keepdims=True)]
            weights = fg.exp(scores - extra[0])
        elif form == "sink":
            column = fg.broadcast_to(
                placed(gate, "bhq"), [1 if axis == keys else n for axis, n in enumerate(scores.shape)]
            )
            start = pick.randrange(2)
            longer = fg.softmax(fg.concat([scores, column][:: 1 - 2 * start], keys) * pick.choice([1, 0.5]), keys)
            weights = longer[(slice(None),) * keys + (slice(start, start + 6),)]
        else:
            peak = over_keys(fg.max, scores)
            peak = pick.choice([peak, fg.stop_gradient(peak), fg.maximum(peak, placed(gate, "bhq"))])
            weights = pick.choice([fg.exp, fg.exp2])((scores - peak) * pick.choice([1, 0.5]))
            weights = weights * condition() if pick.random() < 0.2 else weights
            divisor = over_keys(fg.sum, weights) + pick.choice([0, 0, 0.1]) if form != "left" else None
            weights, divisor = (weights / divisor, None) if form == "by hand" else (weights, divisor)
        if pick.random() < 0.4:
            weights = pick.choice(
                [weights * operand(), fg.where(condition(), weights, 0) * 1.25, weights * condition()]
            )
        result = order.replace("k", "d")
        out = (
            fg.einsum(f"{order},bhkd->{result}", weights, v)
            if pick.random() < 0.7
            else fg.einsum(f"bhkd,{order}->{result}", v, weights)
        )
        return (out if divisor is None else out / divisor), *extra

    return function


def check(seed):
    """Asserts the values and the gradients, and returns whether attention was found for each."""
    rng, function = np.random.default_rng(seed), spelling(seed)
    arrays = [rng.standard_normal(shape).astype(np.float32) for shape in SHAPES.values()]
    mask, wanted = (rng.random((6, 6)) < 0.7) | np.eye(6, dtype=bool), 3 + 2 * (seed % 2)

    def gradients(*xs):
        results, pull_back = fg.vjp(lambda *primals: function(*primals, *xs[wanted:]), *xs[:wanted])
        return *results, *pull_back([fg.cos(x) for x in results])

    found = []
    for each in (function, gradients):
        simplified = simplify(fg.jit(each).trace(*arrays, mask))
        exact = fg.jit(each).reference(*(x.astype(np.float64) for x in arrays), mask)
        for result, expected in zip(evaluate(simplified, *arrays, mask), exact, strict=True):
            if np.isfinite(exact[0]).all() or each is function:  # a NaN reaches fewer gradients past a mask
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                np.testing.assert_allclose(result, expected, rtol=2e-3, atol=2e-4 * scale, err_msg=f"seed {seed}")
        found.append("attention" in simplified.rewrites)
    return found


if __name__ == "__main__":
    counts = np.zeros(2, int)
    for seed in range(*map(int, sys.argv[1].split(":"))):
        try:
            counts += check(seed)
        except Exception as error:
            print(seed, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
    print(f"attention in {counts[0]} functions and {counts[1]} gradients")
