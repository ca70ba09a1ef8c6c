"""The gradients of attention against float64."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import TraceError
from flydsl.schedule import FlashAttention
from tests.support.attention import assert_accurate, check, exact, operands
from tests.support.graphs import normal, plans, run


def assert_all_accurate(results, expected):
    for result, value in zip(results, expected, strict=False):
        assert_accurate(result, value)


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["window", "soft_cap", "alibi", "documents"])
def test_variants_at_awkward_lengths(target, name):
    program = check(name, operands(heads=2, key_heads=1, queries=67, keys=71), target, gradients=True)
    assert plans(program).count("FlashAttention") == 3


@pytest.mark.parametrize("target", ["gfx1100", "sm_86"])
def test_large_heads_on_chips_with_few_registers(target):
    program = check("causal", operands(heads=1, key_heads=1, queries=70, keys=40, depth=128), target, gradients=True)
    assert plans(program).count("FlashAttention") == 4 and not any(k.resources.spills for k in program.kernels)


def test_packed_heads_and_another_size_of_values(target):
    check("causal", operands(1, 4, 2, queries=9, keys=40, depth=16, features=48, dtype=np.float16), target, None, True)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_splits_and_surveyed_masks(target):
    plan = FlashAttention(bc=32, splits=2, blocks=2 if target == "sm_90" else None)
    check("documents", operands(heads=2, key_heads=1, queries=140, keys=140), target, plan, gradients=True)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_through_the_log_sum_exp_and_a_captured_bias_in_float32(target):
    q, k, v, g = operands(queries=19, keys=23, depth=16, dtype=np.float32)
    bias, g_lse = normal(2, 19, 23), normal(1, 2, 19)

    def attention(q, k, v, bias):
        return fg.flash_attention(q, k, v, True, score_mod=lambda s, b, h, i, j: s + bias[h, i, j], return_lse=True)

    _, results = run(lambda *xs: fg.vjp(attention, *xs[:4])[1](xs[4:]), q, k, v, bias, g, g_lse, target=target)
    *expected, of_scores = exact(
        q, k, v, g, score_mod=lambda s, *at: s + bias, mask_mod=lambda b, h, i, j: i >= j, g_lse=g_lse
    )
    assert_all_accurate(results, [*expected, of_scores[0]])


def test_padding_gets_no_gradient_and_spreads_no_nan_or_infinity(target):
    q, k, v, g = operands(batch=2, heads=1, queries=20, keys=20)
    lengths = np.array([13, 0])
    expected = exact(q, k, v, g, mask_mod=lambda b, h, i, j: (i < lengths[b]) & (j < lengths[b]))
    for x in (q, k, v, g):
        x[0, :, 13:16], x[0, :, 16:18], x[0, :, 18:], x[1] = np.nan, np.inf, -np.inf, np.nan

    def gradients(q, k, v, g, n):
        return fg.vjp(lambda *xs: fg.flash_attention(*xs, query_lengths=n, key_lengths=n), q, k, v)[1](g)

    assert_all_accurate(run(gradients, q, k, v, g, lengths, target=target)[1], expected)


def pulled_back(attention, g, *primals):
    """By the NumPy reference."""
    return fg.jit(lambda g, *xs: fg.vjp(attention, *xs)[1](g)).reference(g, *primals)


def test_infinite_keys_that_are_hidden_or_score_minus_infinity():
    q, k, v, g = operands(queries=5, keys=7, dtype=np.float32)
    q[..., 0] = -1 - abs(q[..., 0])
    expected = exact(q, k, v, g, mask_mod=lambda b, h, i, j: (i >= j) & (j != 2))
    k[:, :, 5:], k[:, :, 2, 0] = np.inf, np.inf
    assert_all_accurate(pulled_back(lambda *xs: fg.flash_attention(*xs, True), g, q, k, v), expected)


def test_a_captured_tensor_gets_no_nan_from_hidden_scores():
    q, k, v, g = operands(queries=5, keys=7, dtype=np.float32)
    slopes, at = normal(2), np.indices((5, 7))
    bias = np.log1p(np.maximum(at[0] - at[1], 0))

    def attention(slopes):
        return fg.flash_attention(q, k, v, True, score_mod=lambda s, b, h, i, j: s + slopes[h] * fg.log1p(1.0 * i - j))

    options = {"score_mod": lambda s, b, h, i, j: s + slopes[h] * bias, "mask_mod": lambda b, h, i, j: i >= j}
    assert_accurate(pulled_back(attention, g, slopes)[0], (exact(q, k, v, g, **options)[3] * bias).sum((0, 2, 3)))


def test_a_constant_bias_has_a_gradient_beside_a_custom_rule():
    q, k, v, g = operands(queries=5, keys=7, dtype=np.float32)

    @fg.jit
    def of_scores(q, k, v, g):
        def attention(bias):
            return fg.flash_attention(q, k, v, score_mod=lambda s, *at: fg.sigmoid(s), mask=bias)

        return fg.vjp(attention, fg.zeros((1, 2, 5, 7)))[1](g)[0]

    expected = exact(q, k, v, g, score_mod=lambda s, *at: 1 / (1 + np.exp(-s)))[3]
    assert_accurate(of_scores.reference(q, k, v, g), expected)


@pytest.mark.parametrize("empty", [{"queries": 0}, {"keys": 0}, {"heads": 0, "key_heads": 2}])
def test_no_scores_give_zeros(empty):
    arrays = operands(**empty)
    gradients = fg.jit(lambda *xs: fg.vjp(fg.flash_attention, *xs[:3])[1](xs[3]))(*arrays)
    for gradient, x in zip(gradients, arrays, strict=False):
        assert gradient.shape == x.shape and not gradient.any()


def test_a_row_of_the_lowest_float_is_uniform_in_both_passes():
    q, k, v, g = operands(queries=5, keys=7, dtype=np.float32)
    mask = np.full((5, 7), np.finfo(np.float32).min)
    gradients = fg.jit(lambda q, k, v, g: fg.vjp(lambda *xs: fg.flash_attention(*xs, mask=mask), q, k, v)[1](g))
    assert_accurate(gradients(q, k, v, g)[2], exact(q * 0, k, v, g)[2])


def test_custom_gradients_in_score_mod_are_honoured_or_refused():
    q, k, v, _ = operands(queries=5, keys=7, dtype=np.float32)

    def frozen(q, k, v, gain):
        return fg.flash_attention(q, k, v, score_mod=lambda s, *at: fg.stop_gradient(s * gain)).sum()

    assert not fg.grad(frozen).reference(q, k, v, np.float32(2)).any()
    with pytest.raises(TraceError, match="custom gradient"):
        fg.grad(frozen, 3).reference(q, k, v, np.float32(2))
    with pytest.raises(TraceError, match="second derivative"):
        fg.grad(lambda q, k, v: fg.grad(lambda x: fg.flash_attention(x, k, v).sum())(q).sum()).reference(q, k, v)
