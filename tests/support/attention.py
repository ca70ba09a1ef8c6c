"""Attention and its gradients in float64, and variants of it written for both `fg` and NumPy."""

import ml_dtypes
import numpy as np

import flydsl.graph as fg
from tests.support.graphs import BF16, normal

STEP = 2.0**-17  # of a central difference, which then errs by about 1e-10


def operands(batch=1, heads=2, key_heads=None, queries=70, keys=150, depth=32, features=None, dtype=BF16):
    """q, k, v and a cotangent of the result."""
    key_heads, features = key_heads or heads, features or depth
    shapes = [
        (heads, queries, depth),
        (key_heads, keys, depth),
        (key_heads, keys, features),
        (heads, queries, features),
    ]
    return [normal(batch, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def exact(q, k, v, g=None, *, score_mod=None, mask_mod=None, g_lse=0):
    """(result, log-sum-exp), or with `g` the gradients of q, k, v and of the changed scores."""
    group, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5
    q, k, v = q.astype(np.float64), *(np.repeat(x.astype(np.float64), group, 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * scale
    at = np.indices(scores.shape, sparse=True)
    changed = score_mod(scores, *at) if score_mod else scores
    changed = np.where(mask_mod(*at), changed, -np.inf) if mask_mod else changed
    peak = changed.max(-1, keepdims=True)
    powers = np.exp(changed - np.where(peak == -np.inf, 0, peak))
    total = powers.sum(-1, keepdims=True)
    weights = powers / np.where(total == 0, 1, total)
    if g is None:
        with np.errstate(divide="ignore"):
            return weights @ v, (peak + np.log(total))[..., 0]

    g = g.astype(np.float64)
    of_weights = g @ v.swapaxes(2, 3)
    of_changed = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True) + np.expand_dims(g_lse, -1))
    slope = (score_mod(scores + STEP, *at) - score_mod(scores - STEP, *at)) / (2 * STEP) if score_mod else 1
    of_products = of_changed * slope * scale
    by_key = of_products.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ g
    return of_products @ k, *(x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in by_key), of_changed


def assert_accurate(actual, expected, dtype=None):
    """Allows for weights and results that are rounded to `dtype`."""
    precision = max(float(ml_dtypes.finfo(dtype or actual.dtype).eps), 4e-6)
    assert actual.shape == expected.shape
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=precision, atol=precision * size)


def variant(name, xp, table):
    """Keywords for `exact`, with NumPy as `xp`, or for `fg.flash_attention`. `table` numbers the documents."""

    def causal(b, h, q, k):
        return q >= k

    return {
        "plain": {},
        "causal": {"mask_mod": causal},
        "window": {"mask_mod": lambda b, h, q, k: (q >= k) & (q - k < 37)},
        "soft_cap": {"score_mod": lambda s, b, h, q, k: 2 * xp.tanh(s / 2), "mask_mod": causal},
        "alibi": {"score_mod": lambda s, b, h, q, k: s + (k - q) * xp.exp2(-2.0 - h), "mask_mod": causal},
        "documents": {"mask_mod": lambda b, h, q, k: table[b, q] == table[b, k]},
    }[name]


def documents(batch, length):
    return np.sort(np.random.default_rng(length).integers(0, 4, (batch, length)), axis=1).astype(np.int32)


def compiled(name, arrays, target, plan=None, gradients=False):
    """The program of a variant, its results, and what they should be."""
    table = documents(len(arrays[0]), max(arrays[0].shape[2], arrays[1].shape[2]))

    def forward(q, k, v, g, table):
        out, lse = fg.flash_attention(q, k, v, **variant(name, fg, table), return_lse=True)
        return out.named("out"), lse

    def backward(q, k, v, g, table):
        out = fg.vjp(lambda *xs: fg.flash_attention(*xs, **variant(name, fg, table)), q, k, v)[1](g)
        return tuple(x.named(name) for x, name in zip(out, ("out", "of_k", "of_v"), strict=True))

    def schedule(s):
        for stage in ("out", "of_k")[: 1 + gradients] if plan else ():
            s[stage].plan(plan)

    program = fg.jit(backward if gradients else forward).compile(*arrays, table, target=target, schedule=schedule)
    return program, program(*arrays, table), exact(*arrays[: 3 + gradients], **variant(name, np, table))


def check(name, arrays, target, plan=None, gradients=False):
    program, results, expected = compiled(name, arrays, target, plan, gradients)
    for result, value in zip(results, expected, strict=False):
        assert_accurate(result, value)
    return program
