"""`fg.flash_attention` against float64."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.schedule import FlashAttention
from tests.support.attention import assert_accurate, check, exact, operands
from tests.support.graphs import BF16, normal, pinned, plans, run


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["window", "soft_cap", "alibi", "documents"])
def test_variants_at_awkward_lengths(target, name):
    check(name, operands(heads=2, key_heads=1, queries=67, keys=67 if name != "documents" else 261), target)


@pytest.mark.parametrize("target", ["gfx950", "gfx1201", "gfx1250", "sm_80"])
def test_other_matrix_instructions(target):
    check("causal", operands(queries=150, keys=131, depth=64, dtype=np.float16), target)
    check("plain", operands(heads=1, queries=9, keys=40, depth=16, dtype=np.float32), target)


@pytest.mark.parametrize(("depth", "features"), [(16, 16), (80, 96), (40, 72), (256, 256), (20, 7)])
def test_head_sizes(target, depth, features):
    check("plain", operands(heads=1, queries=66, keys=139, depth=depth, features=features), target)


@pytest.mark.emulated
def test_float32_is_exact(target):
    check("causal", operands(heads=1, queries=37, keys=45, depth=24, dtype=np.float32), target)


@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_packs_heads_and_splits_keys(target, queries):
    program = check("plain", operands(2, 8, 2, queries, keys=1100, dtype=np.float16), target)
    assert program.kernels[0].plan.splits > 1
    assert program.kernels[0].launch.grid[0] == 2 * 2 * program.kernels[0].plan.splits


def test_splits_with_nothing_to_do(target):
    check("window", operands(heads=1, queries=200, keys=200), target, FlashAttention(bc=32, splits=5))


@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("plain", FlashAttention(br=192, bc=48, blocks=2)),
        ("causal", FlashAttention(br=128, bc=64, blocks=2, stages=2)),
        ("documents", FlashAttention(br=64, bc=64, blocks=3, stages=1)),
        ("causal", FlashAttention(tma=False)),
    ],
)
def test_hopper_blocks_take_many_tiles(target, name, plan):
    check(name, operands(batch=2, heads=1, queries=270, keys=270), target, plan)


def test_strided_operands_and_a_fused_epilogue(target):
    packed, gate = normal(2, 70, 3, 2, 32, dtype=BF16), normal(2, 70, 64)

    def block(packed, gate):
        q, k, v = (packed[:, :, n].permute(0, 2, 1, 3) for n in range(3))
        return fg.flash_attention(q, k, v, causal=True).permute(0, 2, 1, 3).reshape(2, 70, 64) * gate

    program, result = run(block, packed, gate, target=target)
    expected = exact(*packed.transpose(2, 0, 3, 1, 4), mask_mod=lambda b, h, q, k: q >= k)[0]
    assert_accurate(result, expected.transpose(0, 2, 1, 3).reshape(2, 70, 64) * gate, BF16)
    assert plans(program) == ["FlashAttention"]
    assert program.kernels[0].plan.tma == (target == "sm_90")


def test_keys_stored_transposed_and_a_sink_from_the_log_sum_exp(target):
    q, k, v, _ = operands(keys=72)

    def with_sink(q, k, v):
        out, lse = fg.flash_attention(q, k.mT, v.mT, return_lse=True)
        return out * fg.sigmoid(lse - 4)[..., None]

    program, result = run(with_sink, q, k.swapaxes(2, 3).copy(), v.swapaxes(2, 3).copy(), target=target)
    out, lse = exact(q, k, v)
    assert_accurate(result, out / (1 + np.exp(4 - lse))[..., None], BF16)
    assert plans(program) == ["FlashAttention"]


@pytest.mark.parametrize("additive", [False, True])
def test_mask_tensors_with_empty_rows_and_tiles(target, additive):
    q, k, v, _ = operands(batch=2, heads=1, queries=40, keys=300)
    keep, bias = normal(2, 1, 40, 300) > 0, normal(2, 1, 40, 300, seed=1) * additive
    keep[0, :, 5], keep[1, :, :, :128], keep[0, :, :, 128:256] = False, False, False
    mask = np.where(keep, bias, -np.inf).astype(np.float32) if additive else keep
    _, (out, lse) = run(
        lambda *xs: fg.flash_attention(*xs[:3], mask=xs[3], return_lse=True), q, k, v, mask, target=target
    )
    expected = exact(q, k, v, score_mod=lambda s, *at: s + bias, mask_mod=lambda *at: keep)
    assert_accurate(out, expected[0])
    assert_accurate(lse, expected[1])
    assert not out[0, 0, 5].any()


def test_ragged_lengths_hide_nan_in_the_padding(target):
    q, k, v, _ = operands(batch=3, heads=1, queries=20, keys=140)
    queries, keys = np.array([20, 7, 9]), np.array([131, 5, 0], np.int32)
    expected = exact(q, k, v, mask_mod=lambda b, h, i, j: (i < queries[b]) & (j < keys[b]))[0]
    for b in range(3):
        q[b, :, queries[b] :], k[b, :, keys[b] :], v[b, :, keys[b] :] = np.nan, np.nan, np.nan

    def ragged(q, k, v, queries, keys):
        return fg.flash_attention(q, k, v, query_lengths=queries, key_lengths=keys)

    assert_accurate(run(ragged, q, k, v, queries, keys, target=target)[1], expected)


def test_nan_reaches_only_the_rows_that_see_it(target):
    q, k, v, _ = operands(heads=2, queries=20, keys=20)
    expected = exact(q, k, v, score_mod=lambda s, *at: s * s, mask_mod=lambda b, h, i, j: i >= j)[0]
    k[0, 0, 12, 3], v[0, 1, 9, 4], v[0, 1, 15, 20] = np.nan, np.nan, np.inf
    expected[0, 0, 12:], expected[0, 1, 9:, 4], expected[0, 1, 15:, 20] = np.nan, np.nan, np.inf
    _, result = run(lambda *xs: fg.flash_attention(*xs, True, score_mod=lambda s, *at: s * s), q, k, v, target=target)
    assert_accurate(result, expected)


def test_huge_scores(target):
    q, k, v = (np.array(x, BF16).reshape(1, 1, -1, 1).repeat(16, 3) for x in ([3e5], [1e5, 0], [2, 4]))
    assert (run(lambda *xs: fg.flash_attention(*xs, scale=0.3), q, k, v, target=target)[1] == 2).all()


def test_no_keys_and_no_queries(target):
    q, k, v, _ = operands(keys=0)
    _, (out, lse) = run(lambda *xs: fg.flash_attention(*xs, return_lse=True), q, k, v, target=target)
    assert not out.any() and (lse == -np.inf).all()
    assert run(fg.flash_attention, *operands(queries=0)[:3], target=target)[1].shape == (1, 2, 0, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90"])
def test_65536_tokens(target, device):
    q, k, v, _ = operands(heads=2, key_heads=1, queries=65536, keys=65536, depth=128)
    _, result = run(lambda *xs: fg.flash_attention(*xs, causal=True), q, k, v, target=target)
    for row in (0, 127, 128, 40001, 65535):
        assert_accurate(
            result[:, :, row : row + 1], exact(q[:, :, row : row + 1], k[:, :, : row + 1], v[:, :, : row + 1])[0]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("name", "depth"),
    [("plain", 64), ("causal", 128), ("window", 80), ("soft_cap", 128), ("alibi", 96), ("documents", 256)],
)
def test_long_walks_on_the_gpu(target, device, name, depth, gradients):
    check(name, operands(2, 4, 2, queries=777, keys=777, depth=depth), target, FlashAttention(blocks=5), gradients)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_fully_masked_attention_row_is_zero(target, dtype):
    q, v, mask = np.ones((1, 1, 2, 1), dtype), np.array([[[[2], [4]]]], dtype), np.array([[True, False], [False] * 2])
    attend = fg.jit(lambda q, v, mask: fg.flash_attention(q, q, v, mask=mask))
    for result in (attend.reference(q, v, mask), attend(q, v, mask)):
        assert result.tolist() == [[[[2], [0]]]]


@pytest.mark.parametrize("splits", [1, 2])
def test_attention_with_its_first_key_tile_masked(target, splits):
    q, k, v = np.zeros((1, 1, 2, 16), np.float16), *np.zeros((2, 1, 1, 128, 16), np.float16)
    v[..., 0], mask = np.arange(128), np.arange(128) >= np.array([[64], [0]])  # one row needs the tile, so it is run
    schedule = pinned(FlashAttention(bc=64, splits=splits))
    attend = fg.jit(lambda q, k, v, mask: fg.flash_attention(q, k, v, mask=mask).named("out"), schedule=schedule)
    assert attend(q, k, v, mask)[0, 0, :, 0].tolist() == [95.5, 63.5]
