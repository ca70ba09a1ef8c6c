"""The operators of a mixture of experts, and FP8 products."""

import pytest
import torch
import torch.nn.functional as F

import flydsl.torch


def layer(x, logits, up, down):
    weights, experts = logits.softmax(-1).topk(2)
    chosen, order = experts.flatten().sort()
    ends = chosen.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
    gate, inner = torch._grouped_mm(x[order // 2], up.mT, ends).chunk(2, -1)
    y = torch._grouped_mm(F.silu(gate) * inner, down.mT, ends)
    return (torch.empty_like(y).index_copy(0, order, y).unflatten(0, (-1, 2)) * weights[..., None]).sum(1)


def dense(x, logits, up, down):
    weights, experts = logits.softmax(-1).topk(2)
    gate, inner = torch.einsum("tknd,td->tkn", up[experts], x).chunk(2, -1)
    return torch.einsum("tkdn,tkn,tk->td", down[experts], F.silu(gate) * inner, weights)


def test_a_layer_is_trained_with_no_scatter_of_rows(without_kernels):
    shapes = (11, 16), (11, 4), (4, 32, 16), (4, 16, 16)
    inputs = [
        (torch.randn(shape) / 2).to(torch.bfloat16 if k != 1 else torch.float32) for k, shape in enumerate(shapes)
    ]
    results = []
    with flydsl.torch.record() as report:
        compiled = torch.compile(layer, backend="flydsl", fullgraph=True, options={"fallback": False})
        for function, given in ((compiled, inputs), (dense, [x.double() for x in inputs])):
            y = function(*(leaves := [x.detach().requires_grad_() for x in given]))
            results.append([y, *torch.autograd.grad(y, leaves, inputs[0].to(y.dtype))])
    for found, exact in zip(*results, strict=True):
        assert (found - exact).norm() < 0.02 * exact.norm()
    nodes = [node for program in report.programs for node in program.function.nodes]
    assert sum(node.op == "grouped_dot" for node in nodes) == 6
    assert not [node for node in nodes if node.op == "scatter" and node.results[0].shape[-1] == 16]


def test_rows_are_added_back_by_their_order(matches_eager, without_kernels):
    def combine(x, rows, keys):
        order = keys.argsort(stable=True)
        return (
            x.index_add(0, order // 3, rows),
            x.index_add(0, order[:5] // 3, rows[:5]),
            rows.index_add(0, order, rows),
        )

    matches_eager(combine, torch.randn(4, 5), torch.randn(12, 5), torch.randint(3, (12,)))


def test_the_gradient_of_a_gather_by_an_inverse_order_is_a_gather(without_kernels):
    def restored(rows, keys):
        order = keys.argsort(stable=True)
        inverse, other = torch.empty_like(order), torch.zeros_like(order)
        inverse[order], other[order] = torch.arange(12), torch.arange(12) // 2
        return rows[0][inverse] + rows[1][other]

    rows, keys, cotangent = torch.randn(2, 12, 5, requires_grad=True), torch.randint(3, (12,)), torch.randn(12, 5)
    with flydsl.torch.record() as report:
        functions = torch.compile(restored, backend="flydsl"), restored
        torch.testing.assert_close(*(torch.autograd.grad(f(rows, keys), rows, cotangent) for f in functions))
    assert sum(node.op == "scatter" for node in report.programs[-1].function.nodes) == 1


def test_bincount_compiles_where_its_length_is_known(matches_eager, without_kernels):
    def counts(x, numbers):
        experts = x.topk(2).indices.flatten()
        load = experts.bincount(minlength=8).cumsum(0), experts.bincount(x[:, :2].flatten(), minlength=9)
        return *load, numbers.bincount(minlength=6)[:6] * 2, (numbers % 5).bincount(minlength=5)

    matches_eager(counts, torch.randn(5, 8), torch.randint(12, (30,)))


def test_bincount_of_any_numbers_keeps_them_all(without_kernels):
    compiled = torch.compile(
        lambda x: x.topk(2).indices.flatten().bincount(minlength=3), backend="flydsl", fullgraph=True
    )
    with pytest.warns(flydsl.torch.FallbackWarning, match="bincount"):
        assert compiled(torch.arange(6.0)).tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("scales", [((), ()), ((32, 1), (1, 48)), ((32, 2), (2, 1))], ids=["tensor", "row", "block"])
def test_scaled_mm(scales, without_kernels):
    a, b = (torch.randn(rows, 256).to(torch.float8_e4m3fn) for rows in (32, 48))
    (of_a, of_b), bias = (torch.randint(1, 5, shape).float() for shape in scales), torch.randn(48).bfloat16()
    if scales[0] == (32, 2) and torch.__version__ < "2.13":
        pytest.skip("it cannot trace these scales")
    function = torch.compile(torch._scaled_mm, backend="flydsl", fullgraph=True, options={"fallback": False})
    spread = [x.repeat_interleave(256 // x.shape[k], k) if x.ndim else x for x, k in ((of_a, 1), (of_b, 0))]
    exact = (a.double() * spread[0]) @ (b.double().T * spread[1]) + bias
    torch.testing.assert_close(function(a, b.T, of_a, of_b, bias, out_dtype=torch.bfloat16), exact.bfloat16())
