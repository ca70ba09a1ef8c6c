import math

import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
from flydsl import ArgumentError, KernelFault, TargetError
from flydsl.kernels import attention
from tests.support.library import close, randint, randn

CHANCES = 3e-3  # the softmax is rounded to 16 bits before it meets the values


def attend(q, k, v, causal=True, window=None, scale=None):
    """For one sequence."""
    if not len(k) or not len(q):
        return torch.zeros(q.shape, dtype=torch.float64)
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    mask = (behind >= 0) & (behind < (window or math.inf)) if causal else None
    operands = (x.double().transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True).transpose(0, 1)


@pytest.mark.emulated
def test_prefill_with_earlier_keys_and_a_window(target):
    q, k, v = randn(1, 19, 4, 32), randn(1, 45, 2, 32), randn(1, 45, 2, 32, seed=1)
    close(attention.prefill(q, k, v, window=20)[0], attend(q[0], k[0], v[0], window=20), slack=CHANCES)


@pytest.mark.parametrize(
    ("target", "causal", "window"), [("gfx942", True, None), ("gfx1100", False, None), ("sm_90", True, 11)]
)
@pytest.mark.emulated
def test_variable_lengths(target, causal, window):
    queries, keys = torch.tensor([0, 5, 5, 22, 23, 30]), torch.tensor([0, 9, 12, 29, 29, 70])
    q, k, v = randn(32, 2, 32), randn(75, 1, 32), randn(75, 1, 32, seed=1)
    k[70:] = v[70:] = q[30:] = math.nan
    result = attention.varlen_prefill(q, k, v, queries, keys, causal, 0.3, window)
    for s in range(5):
        mine, seen = slice(*queries[s : s + 2]), slice(*keys[s : s + 2])
        close(result[mine], attend(q[mine], k[seen], v[seen], causal, window, 0.3), slack=CHANCES)
    assert not result[30:].any()


def paged(lengths, page_size, heads, key_heads, features, dtype=torch.bfloat16):
    """The arguments, with NaN and bad pages wherever no key is, and the expected result."""
    width = -(-max(lengths) // page_size)
    order = torch.randperm(len(lengths) * width, generator=torch.Generator().manual_seed(0)).view(-1, width)
    caches = torch.full((order.numel(), 2, key_heads, page_size, features), math.nan, dtype=dtype).transpose(2, 3)
    q, table, expected = randn(len(lengths), heads, features, dtype=dtype), torch.full(order.shape, -7), []
    for s, length in enumerate(lengths):
        tokens, pair = torch.arange(length), randn(length, 2, key_heads, features, dtype=dtype, seed=s)
        table[s, tokens // page_size] = order[s, tokens // page_size]
        caches[table[s, tokens // page_size], :, tokens % page_size] = pair
        expected.append(attend(q[s, None], pair[:, 0], pair[:, 1]))
    return (q, caches[:, 0], caches[:, 1], table.int(), torch.tensor(lengths, dtype=torch.int32)), torch.cat(expected)


@pytest.mark.emulated
def test_decoding_from_ragged_pages(target):
    arguments, expected = paged([270, 0, 1, 32], 32, 6, 2, 64)
    close(attention.paged_decode(*arguments, splits=2), expected, slack=CHANCES)


@pytest.mark.parametrize(
    ("target", "page_size", "heads", "features"),
    [("sm_90", 5, 12, 80), ("sm_90", 16, 1, 128), ("gfx942", 1, 20, 48), ("gfx950", 7, 16, 256)],
)
def test_decoding_odd_pages_groups_and_head_sizes(target, page_size, heads, features):
    arguments, expected = paged([259, 18], page_size, heads, 1, features, torch.float16)
    close(attention.paged_decode(*arguments), expected, torch.float16, slack=CHANCES / 8)


@pytest.mark.parametrize("target", ["sm_90"])
def test_prefill_from_pages(target):
    lengths = [300, 5]
    (_, *caches, table, counts), _ = paged(lengths, 16, 1, 1, 64)
    q, caches = randn(2, 66, 1, 64), [cache.nan_to_num() for cache in caches]
    program = attention.paged_prefill.compile(q, *caches, table, counts, window=200, target=target)
    result = program(q, *caches, table, counts)
    assert any("Pages(" in kernel.source for kernel in program.kernels)
    for s, length in enumerate(lengths):
        k, v = (cache[table[s, : -(-length // 16)]].flatten(0, 1)[:length] for cache in caches)
        close(result[s], attend(q[s], k, v, window=200), slack=CHANCES)


@pytest.mark.parametrize("target", ["gfx942"])
def test_the_simulator_reports_a_bad_page_or_length(target, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    (*rest, table, lengths), _ = paged([3], 4, 1, 1, 16)
    with pytest.raises(KernelFault, match="a page that the cache lacks"):
        attention.paged_decode(*rest, table + 1, lengths)
    with pytest.raises(KernelFault, match="more keys than page_table has room for"):
        attention.paged_decode(*rest, table, lengths + 2)


def test_gfx1250_refuses_a_head_size_that_its_instruction_cannot_divide():
    with pytest.raises(TargetError, match="multiple of 32, not 48"):
        attention.paged_decode.compile(*paged([3], 4, 1, 1, 48)[0], target="gfx1250")


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_decoding_does_not_spill(target):
    q, cache = fg.spec((64, 32, 128), fg.bfloat16), fg.spec((1 << 16, 16, 8, 128), fg.bfloat16)
    table, lengths = fg.spec((64, 256), fg.int32), fg.spec((64,), fg.int32)
    program = attention.paged_decode.compile(q, cache, cache, table, lengths, target=target)
    assert not program.kernels[0].resources.spills


@pytest.mark.emulated
def test_appending_changes_only_its_slots(target):
    keys, values, k, v = randn(3, 4, 2, 8), randn(3, 4, 2, 8, seed=1), randn(3, 2, 8), randn(3, 2, 8, seed=1)
    slots = torch.tensor([11, 0, 5])
    expected = [cache.flatten(0, 1).index_copy(0, slots, new) for cache, new in ((keys, k), (values, v))]
    attention.append_to_cache(keys, values, k, v, slots)
    assert torch.equal(torch.stack([keys, values]).flatten(1, 2), torch.stack(expected))


@pytest.mark.parametrize(("pairs", "interleaved", "positions"), [(16, False, None), (6, True, randint(0, 9, 2, 5))])
@pytest.mark.emulated
def test_rope(target, pairs, interleaved, positions):
    x, angles = randn(2, 5, 3, 32), randn(9, pairs, dtype=torch.float32)
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second, expected = first + (1 if interleaved else pairs), x.double()
    turn = torch.exp(1j * (angles[:5] if positions is None else angles[positions]).double())[..., None, :]
    turned = torch.complex(expected[..., first], expected[..., second]) * turn
    expected[..., first], expected[..., second] = turned.real, turned.imag
    close(attention.rope(x, angles.cos(), angles.sin(), positions, interleaved), expected)


Q = randn(1, 4, 2, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention.prefill(Q, Q, Q, causal=False, window=2), "window: .* needs causal=True"),
        (lambda: attention.paged_decode(*paged([3], 4, 1, 1, 24)[0]), "head size must be a positive multiple of 16"),
        (lambda: attention.paged_decode(*paged([3], 4, 1, 1, 16, torch.float32)[0]), "use one of float16, bfloat16"),
        (lambda: attention.prefill(Q, Q, Q, 4), "causal: 4 is not supported"),
        (lambda: attention.paged_decode(*paged([3], 4, 1, 1, 16)[0], Q), "scale: expected a Python number"),
        (lambda: attention.rope(Q, randn(3, 8), randn(3, 8)), "cos: it has 3 positions, but x has 4 tokens"),
        (lambda: attention.rope(Q, randn(4, 16), randn(4, 16)), "pairs of cos: expected an integer from 1 to 8"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
