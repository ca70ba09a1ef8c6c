"""Attention in graphs: its reference, its errors, and finding it in plain tensor code."""

import math

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import ArgumentError, TraceError
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.ops.attention_scores import is_masked
from flydsl.graph.passes.simplify import simplify
from flydsl.lower import lower
from flydsl.targets import get_target
from tests.support import random_attention
from tests.support.attention import assert_accurate, documents, exact, operands, variant
from tests.support.graphs import BF16, normal, plans, run


@pytest.mark.parametrize("name", ["plain", "window", "soft_cap", "alibi", "documents"])
def test_the_reference(name):
    *arrays, g = operands(2, 4, 2, queries=41, keys=50, depth=8, features=5, dtype=np.float32)
    table = documents(2, 50)

    @fg.jit
    def both(q, k, v, g, table):
        out, pull_back = fg.vjp(lambda *xs: fg.flash_attention(*xs, **variant(name, fg, table)), q, k, v)
        return out, *pull_back(g)

    expected = exact(*arrays, **variant(name, np, table))[0], *exact(*arrays, g, **variant(name, np, table))[:3]
    for result, value in zip(both.reference(*arrays, g, table), expected, strict=True):
        assert_accurate(result, value)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda xp, t, s, b, h, q, k: s + (t[h][q][::-1][k] if xp is fg else t[h, q, ::-1][..., 0, :]),
        lambda xp, t, s, b, h, q, k: s * -3,
        lambda xp, t, s, b, h, q, k: s * 0 + 1.5 if xp is np else np.float32(1.5),
        lambda xp, t, s, b, h, q, k: xp.where(q > k + 3, -math.inf, s) * 2 + t[0, 0, k],
        lambda xp, t, s, b, h, q, k: xp.where(s > 0, s, -math.inf),
    ],
)
def test_callbacks_see_scalars(score_mod):
    q, k, v, _ = operands(queries=9, keys=11, depth=16, dtype=np.float16)
    table = normal(2, 9, 11)

    def attention(q, k, v, table):
        return fg.flash_attention(q, k, v, score_mod=lambda *xs: score_mod(fg, table, *xs))

    expected = exact(q, k, v, score_mod=lambda *xs: score_mod(np, table, *xs))[0]
    assert_accurate(run(attention, q, k, v, table, target="gfx942")[1], expected)


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ({"q": (4, 8, 16)}, {}, ArgumentError, r"q: expected \(batch, heads"),
        ({"k": (2, 3, 8, 16), "v": (2, 3, 8, 16)}, {}, ArgumentError, "3 heads do not divide q's 4"),
        ({"v": (2, 2, 8, 16)}, {}, ArgumentError, "v: it has 2 heads, but k has 4"),
        ({"v": (2, 4, 9, 16)}, {}, ArgumentError, "9 positions, but k's has 8"),
        ({"k": (2, 4, 8, 32)}, {}, ArgumentError, "head size 32 is not q's, 16"),
        ({"k": (1, 4, 8, 16)}, {}, ArgumentError, "k: its batch of 1"),
        ({"v": (2, 4, 8, 600)}, {}, ArgumentError, "from 1 to 576, not 600"),
        ({}, {"mask": np.ones((3, 8), bool)}, ArgumentError, r"mask: shape \(3, 8\)"),
        ({}, {"key_lengths": np.ones(3, int)}, ArgumentError, r"key_lengths: expected integers of shape \(2,\)"),
        ({}, {"scale": math.nan}, ArgumentError, "scale: expected a finite number"),
        ({}, {"scale": np.ones(4)}, ArgumentError, "scale: expected a finite number"),
        ({}, {"scale": 1e60}, ArgumentError, "scale: expected a finite number"),
        ({}, {"mask_mod": lambda b, h, q, k: q > k and k > 0}, TraceError, "mask_mod cannot be traced.*fg.where"),
        ({}, {"mask_mod": lambda b, h, q, k: q - k}, TraceError, "mask_mod must return a bool, not int32"),
        ({}, {"score_mod": lambda s: s}, TraceError, "score_mod cannot be traced: TypeError"),
        ({}, {"score_mod": lambda s, *at: math.tanh(s)}, TraceError, "score_mod cannot be traced.*no data"),
        ({}, {"score_mod": lambda s, *at: None}, TraceError, "score_mod must return one scalar, not None"),
        ({}, {"score_mod": lambda s, *at: (s * np.ones(3)).sum()}, TraceError, "but not reduce"),
    ],
)
def test_errors_name_the_cause_and_the_line(shapes, options, error, message):
    arguments = [fg.spec(shapes.get(name, (2, 4, 8, 16)), fg.float16) for name in "qkv"]
    with pytest.raises(error, match=message) as raised:
        fg.jit(lambda *xs: fg.flash_attention(*xs, **options)).trace(*arguments)
    assert raised.value.location.file == __file__


def distances(q, k):
    return fg.arange(q.shape[-2])[:, None] - fg.arange(k.shape[-2])


def capped_window(q, k, v):
    scores = 2 * fg.tanh((q @ k.mT).to(fg.float32) * (q.shape[-1] ** -0.5 / 2))
    return fg.softmax(fg.where((distances(q, k) < 0) | (distances(q, k) >= 37), -math.inf, scores)).to(v.dtype) @ v


def test_plain_code_becomes_one_kernel_that_skips_tiles(target):
    q, k, v, _ = operands(heads=1, queries=200, keys=200)
    program, result = run(capped_window, q, k, v, target=target)
    options = variant("soft_cap", np, None) | variant("window", np, None)
    assert_accurate(result, exact(q, k, v, **options)[0])
    assert plans(program) == ["FlashAttention"] and "Lists(" in program.kernels[0].source
    assert "rewrites that move a rounding: attention" in program.explain()


def grouped(q, k, v):
    scores = fg.einsum("bhgqf,bhkf->bhgqk", q.reshape(2, 2, 1, 12, 8), k) / 3
    return fg.einsum("bhgqk,bhkf->bhgqf", fg.softmax(scores), v)


def by_hand(q, k, v):
    scores = q[0, 0] @ k[1, 1].T + fg.where(distances(q, k) >= 0, 0.0, -math.inf)
    powers = fg.exp(scores - scores.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True)) @ v[0, 1]


def weights_are_returned(q, k, v):
    weights = fg.softmax(q @ k.mT)
    return weights @ v, weights


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (grouped, 1),
        (by_hand, 1),
        (lambda q, k, v: fg.softmax((q @ k.mT)[..., None, :].mT[..., 0] / 3) @ v, 1),
        (lambda q, k, v: capped_window(capped_window(q, k, v), k, v), 2),
        (lambda q, k, v: fg.softmax(fg.where(distances(q, k) > 0, q @ k.mT, -math.inf)) @ v, 1),  # row 0 is NaN
        (lambda q, k, v: fg.softmax(q @ k.mT * fg.exp(v[..., :1]) + k[..., 0][:, :, None]) @ v, 1),
        (weights_are_returned, 0),
        (lambda q, k, v: fg.softmax(q @ k.mT, axis=-2) @ v, 0),
        (lambda q, k, v: fg.softmax(q @ k.mT).mT @ v, 0),
        (lambda q, k, v: fg.softmax((q @ k.mT).named("scores")) @ v, 0),
        (lambda q, k, v: fg.softmax(q @ k.mT + k @ v.mT) @ v, 1),
        (lambda q, k, v: fg.softmax((s := q @ k.mT) / s.std(-1, keepdims=True)) @ v, 0),
    ],
)
def test_recognition_keeps_the_meaning(function, count):
    arrays = operands(2, 2, queries=12, keys=12, depth=8, dtype=np.float32)[:3]
    traced = fg.jit(function).trace(*arrays)
    simplified = simplify(traced)
    assert sum(node.op == "attention" for node in simplified.nodes) == count
    for result, expected in zip(evaluate(simplified, *arrays), evaluate(traced, *arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


def test_an_additive_mask_in_bfloat16_stays_inside_the_kernel():
    q, k, v, _ = operands(batch=2, queries=20, keys=40)
    padding = np.arange(40) < np.array([[40], [11]])

    def attention(q, k, v, padding):
        mask = fg.where(padding[:, None, None, :] & (distances(q, k) >= 0), 0, -1e30).to(q.dtype)
        return fg.softmax(q @ k.mT * 32**-0.5 + mask) @ v

    program, result = run(attention, q, k, v, padding, target="gfx942")
    assert_accurate(result, exact(q, k, v, mask_mod=lambda b, h, i, j: padding[b, j] & (i >= j))[0], BF16)
    assert plans(program) == ["FlashAttention"]


def with_a_sink(q, k, v):
    return fg.softmax(fg.pad(q @ k.mT, ((0, 0), (0, 0), (0, 0), (0, 1))))[..., :-1] @ v


def normalised_relu(q, k, v):
    weights = fg.relu(q @ k.mT) + 0.1
    return (weights @ v) / weights.sum(-1, keepdims=True)


def keys_first(q, k, v):
    return (v.mT @ fg.softmax(k @ q.mT * 0.3, axis=-2)).mT


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (capped_window, 1),
        (by_hand, 1),
        (with_a_sink, 1),
        (keys_first, 1),
        (normalised_relu, 2),
        (weights_are_returned, 0),
    ],
)
def test_plain_code_is_rewritten_before_its_gradient(function, count):
    def first(q, k, v):
        results = function(q, k, v)
        return results if isinstance(results, tuple) else (results,)

    def loss(*xs):
        return sum(fg.sin(y).sum() for y in first(*xs))

    def derivatives(q, k, v):
        return *fg.grad(loss, (0, 1, 2))(q, k, v), fg.grad(lambda q: fg.square(fg.grad(loss)(q, k, v)).sum())(q)

    arrays = operands(2, 2, queries=11, keys=12, depth=8, dtype=np.float32)[:3]
    once = simplify(fg.jit(lambda *xs: fg.grad(loss, (0, 1, 2))(*xs)).trace(*arrays))
    assert sum(node.attrs.get("of") == "q" for node in once.nodes) == count
    results = fg.jit(derivatives).reference(*arrays)
    for result, expected in zip(
        results, fg.jit(derivatives).reference(*(x.astype(np.float64) for x in arrays)), strict=True
    ):
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("offset", "skips"), [(0, True), (1, False)])
def test_a_large_fill_is_a_mask_unless_it_fills_a_row(offset, skips):
    arrays = operands(queries=12, keys=12, depth=8, dtype=np.float32)[:3]
    traced = fg.jit(lambda q, k, v: fg.softmax(fg.where(distances(q, k) >= offset, q @ k.mT, -1e9)) @ v).trace(*arrays)
    (node,) = (node for node in simplify(traced).nodes if node.op == "attention")
    assert is_masked(node.attrs["modify"]) == skips
    np.testing.assert_allclose(*evaluate(simplify(traced), *arrays), *evaluate(traced, *arrays), rtol=1e-4, atol=1e-5)


def test_a_mask_that_is_read_in_two_ways_keeps_both():
    def function(q, k, v, mask):
        return fg.softmax(fg.where(mask, fg.where(mask.T, q @ k.mT, 0.5), -math.inf)) @ v

    arrays = (
        *operands(queries=12, keys=12, depth=8, dtype=np.float32)[:3],
        (normal(12, 12) > 0) | np.eye(12, dtype=bool),
    )
    traced = fg.jit(function).trace(*arrays)
    np.testing.assert_allclose(*evaluate(simplify(traced), *arrays), *evaluate(traced, *arrays), rtol=1e-4, atol=1e-5)


def test_a_schedule_for_the_separate_dots_still_fits():
    def schedule(s):
        s.kernel("dot0")

    specs = [fg.spec((2, 96, 32), fg.float16)] * 3
    function = fg.jit(lambda q, k, v: fg.relu(q @ k.mT) @ v).trace(*specs)
    for given, fuses in ((None, True), (schedule, False)):
        assert ("attention" in lower(function, get_target("gfx942"), given).scheduled.function.rewrites) == fuses


def test_random_spellings_keep_their_values_and_gradients():
    found = np.sum([random_attention.check(seed) for seed in range(96, 108)], axis=0)
    assert found.min() >= 6


def test_a_schedule_for_the_dots_of_a_gradient_still_fits(monkeypatch):
    def compiled(function, target, schedule, **options):
        return lower(function, get_target(target), schedule).scheduled.function

    monkeypatch.setattr("flydsl.runtime.program.program.compile_function", compiled)
    gradient = fg.grad(lambda q, k, v: (fg.softmax(q @ k.mT) @ v).to(fg.float32).sum(), (0, 1, 2))
    for schedule, fuses in ((None, True), (lambda s: s.kernel("dot4"), False)):
        function = gradient.compile(*[fg.spec((2, 96, 32), fg.float16)] * 3, target="gfx942", schedule=schedule)
        assert ("attention" in function.rewrites) == fuses
