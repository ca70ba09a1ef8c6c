"""PyTorch's sorts, selections and histograms."""

import pytest
import torch

import flydsl.torch


def test_each_operator_matches_eager_mode(matches_eager, without_kernels):
    def function(x, ties, rows):
        chosen = *x.topk(3), *x.topk(2, 0, largest=False), *rows.kthvalue(2, 1, keepdim=True), *rows.T.median(0)
        return *chosen, *x.sort(1), *ties.sort(dim=0, descending=True, stable=True), *x[0, 0, 0].sort(), x[:0].argsort()

    matches_eager(function, torch.randn(4, 5, 6).transpose(0, 2), torch.randint(3, (40, 2)), torch.randn(4096, 4))


def test_a_router_is_trained_with_no_fallback(machine):
    def route(logits):
        weights, experts = logits.softmax(-1).topk(3)
        return (weights.log() * experts).sum()

    compiled = torch.compile(route, backend="flydsl", options={"fallback": False})
    for tokens in (5, 9):
        logits = torch.randn(tokens, 12, device=machine, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(logits), logits) for f in (compiled, route)))


def test_elements_on_the_edges_of_bins(matches_eager, machine):
    x = torch.cat([torch.arange(-2.0, 64), torch.tensor([float("nan"), float("inf")])]).to(machine)
    matches_eager(lambda x: (x.histc(61, 0, 61), x.histc(60, 0, 59), (x / 8).histc(7, -0.25, 6.75)), x)


def test_a_histogram_finds_its_own_range(matches_eager, without_kernels):
    matches_eager(lambda x: (x.histc(7), x[:1].histc(4), x.median()), torch.randn(50))


def test_a_dynamic_axis_is_sorted():
    def function(x):
        return *x.sort(), *x.topk(x.shape[1] // 2), *x.median(1)

    compiled = torch.compile(function, backend="flydsl", dynamic=True, options={"fallback": False})
    for length in (9, 30):
        torch.testing.assert_close(compiled(x := torch.randn(3, length)), function(x))


def test_what_is_left_to_pytorch_is_reported():
    x = torch.randn(3 << 20)
    with pytest.warns(flydsl.torch.FallbackWarning, match="faster at this size"):
        torch.testing.assert_close(torch.compile(lambda x: x.topk(3000)[0], backend="flydsl")(x), x.topk(3000)[0])
