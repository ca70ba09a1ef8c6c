"""Chains of two products under autograd, which store no scores however they are spelt."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flydsl.torch
from tests.torch.test_layers import check, gradients

QUERIES, KEYS = 11, 13


def operands():
    """q, k, v, a logit for each head, and which keys are padding."""
    q, (k, v) = torch.randn(2, QUERIES, 3, 8).transpose(1, 2), torch.randn(2, 2, 3, KEYS, 8)
    return q, k, v, torch.randn(3), torch.arange(KEYS) >= torch.tensor([[KEYS], [7]])


def distances(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)


def soft_cap(q, k, v, logits, padding):
    scores = 3 * torch.tanh(q @ k.mT / 3)
    scores.masked_fill_(distances(q, k) < 0, -1e9)
    return scores.softmax(-1) @ v, logits * 2


def by_token(q, k, v, logits, padding):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.where(padding[:, None, None], -math.inf, 0) + torch.einsum("bqhd,bkhd->bhqk", q, k)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), logits * 2


def late_division(q, k, v, logits, padding):
    scores = q @ k.mT
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return (powers @ v) / powers.sum(-1, keepdim=True) * logits[:, None, None]


def with_sinks(q, k, v, logits, padding):
    scores = torch.cat([q @ k.mT * 0.3, logits[:, None, None].expand(*q.shape[:3], 1)], -1)
    return F.softmax(scores - scores.max(-1, keepdim=True).values, -1)[..., :-1] @ v


def gated_by_log_sum_exp(q, k, v, logits, padding):
    scores = q @ k.mT
    total = scores.logsumexp(-1, keepdim=True)
    return (scores - total).exp() @ v * torch.sigmoid(total - logits[:, None, None])


def squared_relu(q, k, v, logits, padding):
    return (F.relu(q @ k.mT).square() * ~padding[:, None, None]).tril() @ v, logits * 2


def sigmoid(q, k, v, logits, padding):
    return torch.sigmoid(q @ k.mT + distances(q, k).abs() * -0.5) @ v, logits * 2


def with_learnt_biases(q, k, v, logits, padding):
    slopes = logits[:, None, None] * distances(q, k)
    return ((q @ k.mT) * (1 + slopes.square() / 50) + slopes).softmax(-1) @ v


def largest(report):
    values = (value for program in report.programs for node in program.function.nodes for value in node.results)
    return max(math.prod(value.shape) for value in values if value.dtype.is_float)


@pytest.mark.parametrize(
    "function",
    [soft_cap, by_token, late_division, with_sinks, gated_by_log_sum_exp, squared_relu, sigmoid, with_learnt_biases],
)
def test_neither_pass_has_the_scores(without_kernels, function):
    with flydsl.torch.record() as report:
        check(function, *operands())
    assert len(report.programs) == 2 and largest(report) < 2 * 3 * QUERIES * KEYS
    assert all(node.op != "attention" for node in report.programs[1].function.nodes)


def unnormalised_by_its_maximum(q, k, v, logits, padding):
    scores = q @ k.mT
    return (scores - scores.amax(-1, keepdim=True)).exp() @ v, logits * 2


def with_a_learnt_slope(q, k, v, logits, padding):
    return (q @ k.mT + torch.sigmoid(logits)[:, None, None] * distances(q, k)).softmax(-1) @ v


def straight_through(q, k, v, logits, padding):
    scores = q @ k.mT
    return (scores + (scores.round() - scores).detach()).softmax(-1) @ v, logits * 2


@pytest.mark.parametrize("function", [unnormalised_by_its_maximum, with_a_learnt_slope, straight_through])
def test_gradients_that_flash_kernels_do_not_give(without_kernels, function):
    check(function, *operands())


def test_heads_that_are_repeated_and_widened_are_read_as_they_are(without_kernels):
    def function(q, k, v):
        k, v = k[:, :, None].expand(2, 2, 3, 7, 8).reshape(2, 6, 7, 8), v.repeat_interleave(3, 1)
        return (q.float() @ k.float().mT).softmax(-1).to(v.dtype) @ v

    inputs = [torch.randn(2, heads, 7, 8).half() for heads in (6, 2, 2)]
    with flydsl.torch.record() as report:
        ours = gradients(torch.compile(function, backend="flydsl"), inputs)
    torch.testing.assert_close(ours, gradients(function, inputs), atol=0.03, rtol=0.01)
    keys = {node.operands[1] for node in report.programs[1].function.nodes if node.op == "attention_backward"}
    assert [(x.shape, str(x.dtype)) for x in keys] == [((2, 2, 7, 8), "float16")]


def test_one_graph_for_all_lengths(machine):
    compiled = torch.compile(soft_cap, backend="flydsl", dynamic=True, fullgraph=True, options={"fallback": False})
    inputs = [x.to(machine) for x in operands()]
    with flydsl.torch.record() as report:
        ours = gradients(compiled, inputs)
    torch.testing.assert_close(ours, gradients(soft_cap, inputs), atol=1e-4, rtol=1e-4)
    assert any(node.op == "attention_backward" for node in report.programs[1].function.nodes)


def test_a_checkpointed_chain_drops_the_same_weights_again(without_kernels):
    def attend(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    function = torch.compile(lambda *xs: checkpoint(attend, *xs, use_reentrant=False), backend="flydsl", fullgraph=True)
    (q, k), v = torch.randn(2, 2, 12, 8), torch.eye(12).repeat(2, 1, 1)
    with flydsl.torch.record() as report:
        ours = gradients(function, (q, k, v))
    expected = gradients(lambda q, k, v: ((q @ k.mT).softmax(-1) * (ours[0] != 0) / 0.75) @ v, (q, k, v))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert not report.fallbacks and any(node.op == "attention_backward" for node in report.programs[-1].function.nodes)


def test_dropout_draws_the_same_bits_in_both_passes_and_without_gradients(without_kernels):
    function = torch.compile(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.25) @ v, backend="flydsl")
    q, k = (torch.randn(4, length, 8, requires_grad=True) for length in (200, 16))
    v = torch.eye(16).repeat(4, 1, 1).requires_grad_()
    torch.manual_seed(1)
    with flydsl.torch.record() as report:
        weights = function(q, k, v)
        ours = torch.autograd.grad(weights.square().sum(), (q, k, v))
    expected = ((q @ k.mT).softmax(-1) * (weights != 0) / 0.75) @ v
    torch.testing.assert_close(
        (weights, ours), (expected, torch.autograd.grad(expected.square().sum(), (q, k, v))), atol=1e-4, rtol=1e-4
    )
    assert abs((weights == 0).float().mean() - 0.25) < 0.02
    assert all(node.op != "dot" for program in report.programs for node in program.function.nodes)
    torch.manual_seed(1)
    with torch.no_grad():
        torch.testing.assert_close(function(q, k, v), weights)
