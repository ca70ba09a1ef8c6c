"""Random operations whose results match the reference only within a tolerance, so they come last."""

import math

import ml_dtypes
import numpy as np

import flydsl.graph as fg
from tests.support.random_programs.operands import as_number, fit, like, with_axis

_UNARY = (
    *(
        fg.exp,
        fg.exp2,
        fg.expm1,
        fg.log,
        fg.log2,
        fg.log10,
        fg.log1p,
        fg.sqrt,
        fg.rsqrt,
        fg.reciprocal,
        fg.erf,
        fg.erfc,
    ),
    *(fg.sin, fg.cos, fg.tan, fg.asin, fg.acos, fg.atan, fg.sinh, fg.cosh, fg.tanh, fg.asinh, fg.acosh, fg.atanh),
    *(fg.gelu, fg.sigmoid, fg.silu, fg.softplus, lambda v: v / 3),
)
_BINARY = (fg.divide, fg.divide, fg.divide, fg.atan2, fg.hypot, fg.logaddexp, lambda a, b: abs(a) ** (b * 0.25))


def _moderate(x, dtype):
    x = as_number(x).to(fg.float32)
    return fg.where(fg.isfinite(x), fg.clip(x, -60, 60) * 0.125, x).to(dtype)


def _some_float(rng):
    return rng.choice([fg.float32] * 4 + [fg.bfloat16, fg.float16, fg.float64])


def transcendental(rng, x, y):
    x = _moderate(x, _some_float(rng))
    if rng.random() < 0.7:
        return rng.choice(_UNARY)(x)
    other = like(rng, _moderate(y, x.dtype), x)
    if x.ndim and x.size and rng.random() < 0.5:  # one for a whole vector, under some schedules
        other = fg.take(other, fg.arange(1), axis=rng.randrange(x.ndim))
    return rng.choice(_BINARY)(x, other)


def statistics(rng, x, y):
    x, axis = with_axis(rng, _moderate(x, _some_float(rng)))

    def softmax_then_scan(x, axis):
        return fg.cumulative_sum(fg.softmax(x.to(fg.float32), axis), axis)

    functions = [fg.softmax, fg.softmax, fg.log_softmax, fg.logsumexp, fg.logcumsumexp, softmax_then_scan]
    functions += [fg.mean, fg.var, lambda x, axis: fg.rms_norm(x, axis=axis)]
    return rng.choice(functions)(x, axis) if x.size else x


def _variant(rng, batch, queries, keys):
    """Keywords of `fg.flash_attention`."""
    reach, hidden = rng.choice([1, 20, 70]), rng.choice([16, 64])

    def lengths(extent):
        return rng.input((batch,), fg.int32) % (extent + 1)

    def documents():
        table = rng.input((max(queries, keys),), fg.int32) % 3
        return lambda b, h, q, k: table[q] == table[k]

    makers = [
        ("causal", lambda: True),
        ("scale", lambda: rng.choice([0.05, -0.1, 0.0])),
        ("score_mod", lambda: lambda s, b, h, q, k: s + (k - q) * fg.exp2(-4.0 - h)),
        ("score_mod", lambda: lambda s, b, h, q, k: 2 * fg.tanh(s / 2)),
        ("mask_mod", lambda: lambda b, h, q, k: abs(q - k) < reach),
        ("mask_mod", lambda: lambda b, h, q, k: k >= hidden),
        ("mask_mod", documents),
        ("mask", lambda: rng.input(rng.choice([(queries, keys), (batch, 1, 1, keys)]), fg.bool)),
        ("mask", lambda: rng.input((queries, keys), fg.float32, values="unit")),
        ("query_lengths", lambda: lengths(queries)),
        ("key_lengths", lambda: lengths(keys)),
    ]
    return {name: make() for name, make in rng.sample(makers, rng.choice([0, 1, 1, 2]))}


def attention(rng, x, y):
    """The fused operation, its log-sum-exp, a gradient, or the plain code that is recognised as it."""
    dtype, use = rng.choice([fg.float16, fg.bfloat16] * 2 + [fg.float32]), rng.choice("ooolgp")
    batch, key_heads, group = (rng.choice([1, 1, 1, 2]) for _ in range(3))
    queries, keys = (rng.choice([1, 64, rng.randint(2, 40), rng.randint(2, 140)]) for _ in range(2))
    depth = rng.choice([16, 16, 32, 32, 64, rng.randint(1, 40)])
    features, group = rng.choice([depth, depth, 8]), 1 if use == "p" else group

    def operand(*shape):
        if rng.random() < 0.8:
            return rng.input((batch, *shape), dtype, values="unit")
        return (fit(rng, x, (batch, *shape)).to(fg.int8).to(fg.float32) * 2**-6).to(dtype)

    q, k = operand(key_heads * group, queries, depth), operand(key_heads, keys, depth)
    v = operand(key_heads, keys, features)
    if use == "p":
        scores = q @ k.mT * depth**-0.5
        if rng.random() < 0.5:
            scores = fg.where(fg.arange(queries)[:, None] >= fg.arange(keys) + rng.randrange(2), scores, -math.inf)
        return fg.softmax(scores, -1) @ v
    options = _variant(rng, batch, queries, keys)
    if use == "g":
        result, back = fg.vjp(lambda *xs: fg.flash_attention(*xs, **options), q, k, v)
        return rng.choice(back(operand(*result.shape[1:])))
    result, lse = fg.flash_attention(q, k, v, **options, return_lse=True)
    if use == "l":
        return lse.to(dtype)
    return rng.choice([result, result + operand(*result.shape[1:]), fg.permute_dims(result, (0, 2, 1, 3))])


def tolerances(operation, expected):
    """Relative and absolute. Attention rounds its weights, so its error goes with the largest result."""
    step = float(ml_dtypes.finfo(expected.dtype).eps)
    if operation != "attention":
        return max(2 * step, 1e-4), 1e-5
    wide = expected.astype(float)
    return 2 * step, max(2 * step, 2e-5) * np.abs(wide[np.isfinite(wide)]).max(initial=1)


LAST = (transcendental, transcendental, statistics, statistics, attention)
