"""`torch.nn.attention.flex_attention`, against the same scores written out."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import flydsl.torch
from tests.support.graphs import plans
from tests.torch.test_layers import gradients


@pytest.fixture(autouse=True)
def _gradients_on_the_host(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *operands: None)


def written_out(q, k, v, score_mod, kept):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    at = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
    scores = score_mod(scores, *at).masked_fill(~kept(*at), -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def compiled(function):
    return torch.compile(function, backend="flydsl", fullgraph=True, options={"fallback": False})


def test_callbacks_and_their_gradients(without_kernels):
    documents = torch.arange(40) // torch.tensor([[9], [25]])

    def kept(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (i >= j)

    def changed(slopes):
        return lambda s, b, h, i, j: torch.tanh(s) + slopes[h] * (j - i)

    def function(q, k, v, slopes):
        asked = flex.AuxRequest(lse=True)
        out, aux = flex.flex_attention(q, k, v, changed(slopes), mask, enable_gqa=True, return_aux=asked)
        return out, aux.lse

    mask = flex.create_block_mask(kept, 2, None, 40, 40, "cpu", BLOCK_SIZE=8)
    inputs = [torch.randn(2, 40, 4, 8).transpose(1, 2), *torch.randn(2, 2, 2, 40, 8), torch.rand(4)]
    expected = gradients(lambda q, k, v, slopes: written_out(q, k, v, changed(slopes), kept), inputs)
    torch.testing.assert_close(gradients(compiled(function), inputs), expected, atol=1e-4, rtol=1e-4)


def test_without_a_block_mask(without_kernels):
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    torch.testing.assert_close(compiled(flex.flex_attention)(q, k, v, scale=0.5), (q @ k.mT * 0.5).softmax(-1) @ v)


def test_only_listed_blocks_count_and_full_ones_ignore_the_mask(device):
    def lists(*rows):
        counts = torch.tensor([[list(map(len, rows))]], dtype=torch.int32, device=device)
        return counts, torch.tensor([[[[*row, 0, 0, 0][:3] for row in rows]]], dtype=torch.int32, device=device)

    def kept(b, h, i, j):
        return torch.where(i < 128, (j < 128) & (j % 2 == 0) | (j >= 256), (j >= 128) & (j < 256) & (j % 2 == 0))

    mask = flex.BlockMask.from_kv_blocks(
        *lists([0], [1]), *lists([2], []), mask_mod=lambda b, h, i, j: j % 2 == 0, seq_lengths=(140, 300)
    )
    q, k, v = (torch.randn(1, 1, length, 32, device=device).half() for length in (140, 300, 300))
    with flydsl.torch.record() as report:
        ours = compiled(flex.flex_attention)(q, k, v, block_mask=mask)
    expected = written_out(q.double(), k.double(), v.double(), lambda s, *at: s, kept)[0]
    torch.testing.assert_close(ours.double(), expected, atol=2e-3, rtol=2e-3)
    assert "MaskSurvey" in plans(report.programs[0])
