"""Less usual ways to write attention, none of which may store the scores."""

import operator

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


@torch.library.custom_op("flydsl_tests::clear", mutates_args=["x"])
def clear(x: torch.Tensor) -> None:
    x.zero_()


WRITES = {
    "inplace=True": lambda x: torch.nn.functional.relu(x, inplace=True),
    "a module": torch.nn.ReLU(inplace=True),
    "**=": lambda x: operator.ipow(x, 2),
    "a view": lambda x: x.mT[1].zero_(),
    ".data": lambda x: x.data.relu_(),
    "an overload": lambda x: torch.ops.aten.mul_.Scalar(x, 3),
    "a custom operator": clear,
}


def trained(function, *inputs):
    """The result and the gradients for q, k and v, and the other inputs afterwards."""
    inputs = [x.clone().requires_grad_(k < 3) for k, x in enumerate(inputs)]
    result = function(*inputs)
    return result, torch.autograd.grad(result.square().sum(), inputs[:3]), inputs[3:]


def agrees_in_training(function, *inputs):
    """Returns how many attention nodes the programs have."""
    with flydsl.torch.record() as report:
        ours = trained(torch.compile(function, backend="flydsl", fullgraph=True), *inputs)
    torch.testing.assert_close(ours, trained(function, *inputs), atol=1e-4, rtol=1e-4)
    return sum(count(program, "attention") for program in report.programs)


@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
@pytest.mark.parametrize("write", WRITES)
def test_a_bias_that_is_written_after_it_was_added(without_kernels, write):
    def function(q, k, v, bias):
        scores = q @ k.mT + bias
        WRITES[write](bias)
        return scores.softmax(-1) @ v

    assert agrees_in_training(function, *torch.randn(3, 2, 5, 16), torch.randn(5, 5)) >= 1


def test_a_bias_and_a_result_that_are_written_later(without_kernels):
    def function(q, k, v, bias, hidden):
        scores = (q @ k.mT + bias.expand(2, 5, 5)).masked_fill(hidden, -torch.inf)
        result, plain = scores.softmax(-1) @ v, (q @ k.mT).softmax(-1) @ v
        bias.zero_()
        return result.relu_() + plain.relu_()

    hidden = torch.ones(5, 5, dtype=torch.bool).triu(1)
    assert agrees_in_training(function, *torch.randn(3, 2, 5, 16), torch.randn(5, 5), hidden) >= 2


def test_written_out_attention_on_meta_tensors():
    q = torch.empty(2, 5, 16, device="meta", requires_grad=True)
    result = torch.compile(lambda q: (q @ q.mT).softmax(-1) @ q, backend="flydsl")(q)
    assert result.shape == torch.autograd.grad(result.sum(), q)[0].shape == q.shape


def in_a_branch(q, k, v):
    return torch.cond(q.sum() > -1e9, lambda q, k, v: attend(q, k, v) * 2, lambda q, k, v: attend(k, q, v), (q, k, v))


@torch.compiler.nested_compile_region
def region(q, k, v):
    return attend(q, k, v, is_causal=True) + q


def in_a_region(q, k, v):
    return region(region(q, k, v), k, v)


def in_a_loop(q, k, v):
    return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, x + attend(x, k, v)), (torch.tensor(0), q))[1]


@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
@pytest.mark.parametrize("function", [in_a_branch, in_a_region])
def test_attention_inside_control_flow(without_kernels, function):
    assert agrees_in_training(function, *torch.randn(3, 2, 3, 5, 16)) >= 1


@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
@pytest.mark.parametrize("function", [in_a_region, in_a_loop])
def test_and_at_inference_with_kernels(function, machine):
    inputs = [torch.randn(1, 2, 5, 16, device=machine) for _ in range(3)]
    ours = torch.compile(function, backend="flydsl", fullgraph=True, dynamic=function is in_a_region)(*inputs)
    torch.testing.assert_close(ours, function(*inputs), atol=1e-4, rtol=1e-4)
