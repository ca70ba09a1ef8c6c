"""Products, attention, convolution, pooling, scans and scatters: values and gradients against float64."""

import pytest
import torch
import torch.nn.functional as F

import flydsl.torch
from benchmarks.accuracy import as_tuple


def gradients(function, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = as_tuple(function(*inputs))
    # The same uneven cotangents for every dtype.
    loss = sum((y * torch.arange(y.numel(), device=y.device).view(y.shape).remainder(5).sub(2)).sum() for y in results)
    return [*results, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])]


def check(function, *inputs, tolerance=1e-5):
    compiled = torch.compile(function, backend="flydsl", fullgraph=True, options={"fallback": False})
    exact = gradients(function, [x.double() if x.is_floating_point() else x for x in inputs])
    for position, (ours, expected) in enumerate(zip(gradients(compiled, inputs), exact, strict=True)):
        error = (ours.double() - expected).abs().max()
        assert ours.shape == expected.shape and error <= tolerance * expected.abs().max(), f"result {position}"


def test_products(without_kernels):
    def function(a, b, bias):
        batched = torch.baddbmm(bias, a, b, beta=0.5, alpha=-2), torch.addbmm(bias, a, b), a @ b
        return *batched, F.linear(a, b[0].T, bias), a[0] @ b[0, :, 0], torch.addmm(bias * torch.nan, a[0], b[0], beta=0)

    check(lambda *xs: function(*xs)[:-1], torch.randn(3, 4, 5), torch.randn(3, 5, 6), torch.randn(6))
    inputs = torch.randn(3, 4, 5), torch.randn(3, 5, 6), torch.randn(6)
    torch.testing.assert_close(torch.compile(function, backend="flydsl")(*inputs), function(*inputs))


@pytest.mark.parametrize("features", [16, 264], ids=["flash", "too wide for flash"])
def test_attention(without_kernels, features):
    def function(q, k, v, bias, allowed):
        attend = F.scaled_dot_product_attention
        causal, masked = attend(q, k, v, is_causal=True, enable_gqa=True), attend(q[:, :2], k, v, allowed, scale=0.1)
        return causal, masked, attend(q[:, 2:], k, v, bias), attend(q[0, :2], k[0], v[0]), attend(q[0, 0], k[0], v[0])

    allowed = torch.rand(2, 1, 5, 7) < 0.7
    allowed[1, 0, 2] = False  # a row with no key gives zeros
    q, k = torch.randn(2, 5, 4, features).transpose(1, 2), torch.randn(2, 2, 7, features)
    check(function, q, k, torch.randn(2, 2, 7, 8), torch.randn(2, 1, 7), allowed)


@pytest.mark.parametrize(("offset", "is_causal"), [(0, True), (1, False)])
def test_a_mask_that_is_the_causal_rule_is_not_computed(without_kernels, offset, is_causal):
    def function(q, k):
        queries, keys = torch.ones(5).cumsum(0), torch.ones(7).cumsum(0)
        return F.scaled_dot_product_attention(q, k, k, queries[:, None] + offset >= keys)

    with flydsl.torch.record() as report:
        check(function, torch.randn(1, 2, 5, 16), torch.randn(1, 2, 7, 16))
    assert any(node.op == "scan" for program in report.programs for node in program.function.nodes) != is_causal


@pytest.mark.parametrize("repeat", ["each head", "all heads", "each head, used again"])
def test_repeated_key_heads(without_kernels, repeat):
    def repeated(x):
        wide = x[:, None].expand(2, 3, 2, 7, 16) if repeat == "all heads" else x[:, :, None].expand(2, 2, 3, 7, 16)
        return wide.reshape(2, 6, 7, 16)

    def function(q, k, v):
        k, v = repeated(k * 2), repeated(v)
        result = F.scaled_dot_product_attention(q, k, v)
        return result + k[:, :, :5] if "again" in repeat else result

    with flydsl.torch.record() as report:
        check(function, torch.randn(2, 6, 5, 16), torch.randn(2, 2, 7, 16), torch.randn(2, 2, 7, 16))
    heads = {node.operands[1].shape[1] for node in report.programs[1].function.nodes if node.op == "attention_backward"}
    assert heads == {2 if repeat == "each head" else 6}


def test_attention_as_kernels(device):
    inputs = [torch.randn(1, heads, 21, 32, device=device, dtype=torch.bfloat16) for heads in (4, 2, 2)]
    check(lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True, enable_gqa=True), *inputs, tolerance=0.02)


@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION"])
def test_attention_has_the_strides_of_eager_modes_kernel(matches_eager, without_kernels, backend):
    def function(x):
        q = x.permute(1, 2, 0, 3)
        y = F.scaled_dot_product_attention(q, q, q)
        return y, y.view(6, -1) if y.is_contiguous() else y.permute(2, 0, 1, 3).view(5, -1)

    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        matches_eager(function, torch.randn(5, 2, 3, 16))


def test_attention_drops_the_same_weights_in_both_passes(without_kernels):
    function = torch.compile(lambda *xs: F.scaled_dot_product_attention(*xs, dropout_p=0.25), backend="flydsl")
    q, k = torch.randn(2, 2, 2, 24, 8, dtype=torch.float64)
    v = torch.eye(24, dtype=torch.float64).repeat(2, 2, 1, 1)  # so that the result shows the weights
    ours = gradients(function, (q, k, v))
    kept = ours[0] != 0
    assert float(kept.double().mean()) == pytest.approx(0.75, abs=0.04)
    expected = gradients(lambda q, k, v: ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ v, (q, k, v))
    torch.testing.assert_close(ours, expected)


def test_convolutions(without_kernels):
    def function(x, w, bias):
        uneven = {"stride": (2, 3), "padding": (1, 4), "dilation": (2, 1), "groups": 2}
        transposed = F.conv_transpose2d(x, w, bias, output_padding=(1, 2), **uneven)
        others = F.conv1d(x[:, :2, 0], w[:, :, 0], padding=1), F.conv3d(x[:, None], w[:, None], stride=2)
        return F.conv2d(x, w, bias, **uneven), transposed, *others

    check(function, torch.randn(2, 4, 8, 7), torch.randn(4, 2, 3, 2), torch.randn(4))


def test_padding(without_kernels):
    def function(x):
        return F.pad(x, (2, 1, 0, 3), mode="replicate"), F.pad(x, (1, 2), mode="reflect"), F.pad(x, (1, -1))

    check(function, torch.randn(2, 3, 4))


def test_pooling(without_kernels):
    def function(x):
        greatest = F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True), F.adaptive_max_pool2d(x, (3, 5))
        means = [F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=counted) for counted in (True, False)]
        return *greatest, *means, F.adaptive_avg_pool2d(x, (3, 5)), F.avg_pool3d(x, 2), F.max_pool3d(x, 2, 1)

    check(function, torch.randn(2, 3, 8, 7).relu())  # with ties, where the first element gets the gradient


def test_max_pooling_of_nan_and_minus_infinity(without_kernels):
    x = torch.full((1, 4, 4), -torch.inf)
    x[0, 2, 2] = x[0, 3, 3] = torch.nan

    def function(x):
        return F.max_pool2d(x, 3, 2, 1, return_indices=True)

    torch.testing.assert_close(torch.compile(function, backend="flydsl")(x), function(x), equal_nan=True)


def test_scans_and_scatters(without_kernels):
    def function(x, rows, index):
        scans = x.cumsum(0), x.logcumsumexp(1), x.cummax(1).values
        put = x.index_put((index[0],), rows, accumulate=True), x.index_add(0, index[0], rows, alpha=2)
        one_hot = x.scatter(1, index[:, :1].repeat(2, 1), -1.0)
        return *scans, *put, one_hot, x.scatter_add(0, index, rows[:2, :3]), F.embedding(index, x, padding_idx=1)

    check(function, torch.randn(4, 5), torch.randn(3, 5), torch.tensor([[0, 3, 0], [2, 2, 1]]))


def test_assignment_under_a_mask(matches_eager, without_kernels):
    def function(x, mask, rows):
        put = x.index_put((mask,), rows), x.index_put((mask,), rows[0], accumulate=True)
        return *put, x.masked_scatter(mask[..., None], rows)

    matches_eager(function, torch.randn(2, 3, 4), torch.tensor([[1, 0, 0], [1, 0, 1]]).bool(), torch.randn(3, 4))


def test_a_graph_in_pieces(without_kernels):
    def function(x, weight):
        for _ in range(12):  # enough products for the graph to be cut into pieces
            x = F.layer_norm(x + x @ weight, (6,))
        return x

    check(function, torch.randn(4, 6), torch.randn(6, 6) / 4, tolerance=1e-4)
