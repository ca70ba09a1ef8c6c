"""Attention that is written in PyTorch."""

import pytest

import flydsl.torch
from tests.support.graphs import plans

torch = pytest.importorskip("torch")


def capped_window(q, k, v):
    scores = 3 * torch.tanh((q @ k.transpose(-1, -2)).float() * (q.shape[-1] ** -0.5 / 3))
    position = torch.arange(q.shape[-2])
    distance = position[:, None] - position[None, :]
    return torch.softmax(scores.masked_fill((distance < 0) | (distance >= 20), -torch.inf), -1).to(v.dtype) @ v


def test_plain_text_becomes_one_kernel(monkeypatch):
    monkeypatch.setenv("FLYDSL_GPU_ARCH", "gfx942")
    inputs = torch.randn(3, 1, 2, 70, 32, generator=torch.Generator().manual_seed(0)).half().unbind()
    with flydsl.torch.record() as report:
        result = torch.compile(capped_window, backend="flydsl", dynamic=False)(*inputs)
    torch.testing.assert_close(result.double(), capped_window(*(x.double() for x in inputs)), rtol=2e-3, atol=2e-3)
    assert [plans(program) for program in report.programs] == [["FlashAttention"]]
