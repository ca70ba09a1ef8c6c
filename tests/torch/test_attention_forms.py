"""Less usual ways to write attention, none of which may store the scores."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import flydsl.torch
from tests.torch.test_layers import check


def count(program, op):
    return sum(node.op == op for node in program.function.nodes)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, mask: attend(q[0, 0], k[0, 0], v[0, 0], is_causal=True),
        lambda q, k, v, mask: attend(q, k[:1, :1], v[0, 0], mask[0, 0]),
        lambda q, k, v, mask: attend(q[:, :1], k, v[:, :1], mask[:1]),
        lambda q, k, v, mask: attend(torch.stack([q, -q, q * q]), k[:, :2], v[:, :2], mask, enable_gqa=True),
    ],
    ids=["two axes", "shared keys", "shared queries", "five axes"],
)
def test_operands_that_broadcast(without_kernels, function):
    with flydsl.torch.record() as report:
        check(function, torch.randn(2, 4, 5, 16), *torch.randn(2, 2, 4, 7, 16), torch.rand(2, 1, 5, 7) < 0.7)
    assert [count(program, "dot") for program in report.programs] == [0, 0]


def test_einsum_by_token(without_kernels):
    def function(q, k, v):
        return torch.einsum("bhqk,bkhd->bqhd", (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).softmax(-1), v)

    inputs = torch.randn(2, 5, 3, 16), *torch.randn(2, 2, 7, 3, 16)
    with flydsl.torch.record() as report:
        result = torch.compile(function, backend="flydsl")(*inputs)
    torch.testing.assert_close(result, function(*(x.double() for x in inputs)).float())
    assert [count(program, "attention") for program in report.programs] == [1]
