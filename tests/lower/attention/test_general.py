"""Weights without a softmax, dropout, wide heads, and gradients that are added up with atomics."""

import math

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph.ops.attention_dropout import draws, survives
from flydsl.lower import lower
from flydsl.schedule.language.recorded import record
from flydsl.targets import get_target
from tests.support.attention import assert_accurate, documents, exact, operands, variant
from tests.support.graphs import BF16, normal, plans, run


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def distances(q, k):
    return fg.arange(q.shape[-2])[:, None] - fg.arange(k.shape[-2])


@pytest.mark.emulated
def test_masked_sigmoid_weights_skip_tiles(target):
    q, k, v, _ = operands(queries=70, keys=150, depth=24, features=40)
    program, result = run(
        lambda q, k, v: fg.where(distances(q, k) >= 0, fg.sigmoid(q @ k.mT / 4 - 6), 0) @ v, q, k, v, target=target
    )
    q, k, v = wide(q, k, v)
    assert_accurate(result, np.tril(1 / (1 + np.exp(6 - q @ k.swapaxes(2, 3) / 4))) @ v)
    assert plans(program) == ["FlashAttention"] and "Lists(" in program.kernels[0].source


@pytest.mark.parametrize("target", ["gfx942"])
def test_a_maximum_that_is_read_is_exact(target):
    """CDNA's softmax would else keep any peak that is near enough."""

    def function(q, k, v):
        scores = (q @ k.mT).to(fg.float32) / 8
        return fg.exp(scores - scores.max(-1, keepdims=True)).to(v.dtype) @ v

    q, k, v, _ = operands(heads=1, queries=20, keys=200)
    program, result = run(function, q, k, v, target=target)
    scores = np.matmul(*wide(q, k.swapaxes(2, 3))) / 8
    assert_accurate(result, np.exp(scores - scores.max(-1, keepdims=True)) @ v.astype(np.float64))
    assert plans(program) == ["FlashAttention"]


def masked_twice(scores, mask, v):
    return fg.where(mask, fg.softmax(fg.where(mask, scores, -math.inf)), 0).to(v.dtype) @ v


def masked_twice_by_hand(scores, mask, v):
    scores = fg.where(mask, scores, -math.inf)
    powers = fg.where(mask, fg.exp(scores - scores.max(-1, keepdims=True)), 0)
    return powers.to(v.dtype) @ v / (powers.sum(-1, keepdims=True) + 1e-6)


@pytest.mark.parametrize("attend", [masked_twice, masked_twice_by_hand])
def test_a_mask_on_the_weights_clears_a_row_that_is_wholly_masked(attend):
    q, k, v, _ = operands(heads=1, queries=9, keys=40, depth=16)
    mask = (normal(9, 40) > 0) & (np.arange(9) != 3)[:, None]
    program, result = run(
        lambda q, k, v, m: attend((q @ k.mT).to(fg.float32) / 4, m, v), q, k, v, mask, target="gfx942"
    )
    assert_accurate(result, exact(q, k, v, mask_mod=lambda b, h, i, j: mask)[0], BF16)
    assert "FlashAttention" in plans(program) and not result[..., 3, :].any()


@pytest.mark.parametrize(("power", "dtype", "gap"), [(fg.softmax, np.float16, 25), (fg.exp, BF16, 200)])
def test_weights_are_normalised_after_a_mask_has_hidden_the_largest(power, dtype, gap):
    def function(q, k, v, bias):
        weights = fg.where(bias == 0, power((q @ k.mT).to(fg.float32) / 4 + bias), 0)
        return (weights / weights.sum(-1, keepdims=True)).to(v.dtype) @ v

    q, k, v, _ = operands(heads=1, queries=9, keys=40, depth=16, dtype=dtype)
    _, result = run(function, q, k, v, np.float32(gap) * (np.arange(40) == 0), target="gfx942")
    assert_accurate(result, exact(q, k[:, :, 1:], v[:, :, 1:])[0])


@pytest.mark.parametrize(("target", "depth", "features"), [("gfx950", 288, 264), ("sm_90", 576, 512)])
def test_a_latent_cache_is_both_keys_and_values(target, depth, features):
    q, cache, _, _ = operands(heads=1, queries=9, keys=70 if target == "sm_90" else 20, depth=depth)
    program, result = run(lambda q, c: fg.softmax(q @ c.mT / depth**0.5) @ c[..., :features], q, cache, target=target)
    assert_accurate(result, exact(q, cache, cache[..., :features])[0])
    assert set(plans(program)) <= {"FlashAttention", "ElementwiseVector"}
    assert target != "sm_90" or "summed=(0,)" in program.kernels[0].source


def dropped(q, k, v, g, kept, p):
    """The result of causal attention with dropout, and the gradients."""
    (q, k, v, g), scale = wide(q, k, v, g), q.shape[3] ** -0.5
    powers = np.tril(np.exp(q @ k.swapaxes(2, 3) * scale))
    weights, factors = powers / powers.sum(-1, keepdims=True), kept / (1 - p)
    of_weights = g @ v.swapaxes(2, 3) * factors
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True)) * scale
    return weights * factors @ v, of_scores @ k, of_scores.swapaxes(2, 3) @ q, (weights * factors).swapaxes(2, 3) @ g


def with_dropout(q, k, v, g, seed):
    options = {"dropout": 0.3, "seed": seed, "deterministic": False}
    out, pull_back = fg.vjp(lambda *xs: fg.flash_attention(*xs, causal=True, **options), q, k, v)
    return out, *pull_back(g)


@pytest.mark.parametrize(("target", "wanted"), [("sm_90", slice(None)), ("gfx942", slice(1))])
def test_dropout_and_one_kernel_for_all_three_gradients(target, wanted):
    arrays, seed = operands(heads=1, queries=75, keys=70, depth=80 if target == "sm_90" else 32), np.array(5)
    kept = fg.jit(lambda seed: survives(*draws(seed, (1, 1, 75, 70)), 0.3)).reference(seed)
    program, results = run(lambda *xs: with_dropout(*xs)[wanted], *arrays, seed, target=target)
    for result, expected in zip(results, dropped(*arrays, kept, 0.3)[wanted], strict=True):
        assert_accurate(result, expected)
    assert any("HopperBackward" in kernel.source for kernel in program.kernels) == (target == "sm_90")


def test_dropouts_rows_and_columns_are_uncorrelated():
    kept = fg.jit(lambda seed: survives(*draws(seed, (1024, 1024)), 0.25)).reference(np.array(1))
    assert kept.mean() == pytest.approx(0.75, abs=0.002)
    for lines in (kept, kept.T):
        correlations = np.corrcoef(lines)[np.triu_indices(1024, 1)] * math.sqrt(1024)
        assert correlations.std() == pytest.approx(1, abs=0.02) and np.abs(correlations).max() < 6


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dropout": 1.0, "seed": 0}, "dropout: expected"), ({"dropout": 0.1}, "seed: dropout needs")],
)
def test_dropouts_errors(options, message):
    with pytest.raises(ArgumentError, match=message):
        fg.jit(lambda q: fg.flash_attention(q, q, q, **options)).trace(fg.spec((1, 1, 8, 16), fg.float16))


@pytest.mark.parametrize("target", ["gfx942"])
def test_the_gradient_of_a_bias_that_the_batch_shares(target):
    q, k, v, g = operands(batch=3, heads=2, key_heads=1, queries=37, keys=75)
    bias = normal(2, 37, 75)

    def of_bias(q, k, v, g, bias):
        return fg.vjp(lambda x: fg.flash_attention(q, k, v, causal=True, mask=x), bias)[1](g)[0]

    program, result = run(of_bias, q, k, v, g, bias, target=target)
    expected = exact(q, k, v, g, score_mod=lambda s, *at: s + bias, mask_mod=lambda b, h, i, j: i >= j)[3].sum(0)
    assert_accurate(result, expected, BF16)
    assert "sum_scores" in program.kernels[-1].source


def gradients(name="causal", **options):
    def function(q, k, v, g, table):
        return fg.vjp(lambda *xs: fg.flash_attention(*xs, **variant(name, fg, table), **options), q, k, v)[1](g)

    return function


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize("depth", [40, 128])
def test_many_blocks_add_to_the_gradient_of_q(target, depth):
    arrays, table = operands(3, 24, 12, queries=530, keys=540, depth=depth), documents(3, 540)
    program, results = run(gradients("documents", deterministic=False), *arrays, table, target=target)
    for result, expected in zip(results, exact(*arrays, **variant("documents", np, table)), strict=False):
        assert_accurate(result, expected)
    assert plans(program).count("FlashAttention") == 2 and any("HopperBackward" in k.source for k in program.kernels)


def test_gradients_repeat_by_default_and_a_saved_schedule_keeps_the_atomics():
    def adds(options, schedule=None):
        specs = [*[fg.spec((2, 8, 1024, 64), fg.bfloat16)] * 4, fg.spec((1,), fg.int32)]
        lowered = lower(fg.jit(gradients(**options)).trace(*specs), get_target("sm_90"), schedule)
        return any("HopperBackward" in step.source for step in lowered.steps), record(lowered.scheduled)

    assert not adds({})[0]
    assert adds({"deterministic": False}, adds({"deterministic": False})[1])[0]
