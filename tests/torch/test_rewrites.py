"""What the backend rewrites for speed: each gives eager mode's values, and happens only where it should."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import flydsl.torch
from flydsl.torch.run import execution
from tests.torch.test_layers import check


def operations(report):
    return [node.op for program in report.programs for node in program.function.nodes]


def scaled_then_filled(q, k, v, bias, hidden):
    scores = (q @ k.transpose(-2, -1) / 3).masked_fill(hidden, -math.inf)
    return F.dropout(F.softmax(scores, dim=-1), 0.3, False) @ v


def biased(q, k, v, bias, hidden):
    scores = (torch.matmul(q, k.mT) * 0.2 + bias.detach()).masked_fill(hidden, -math.inf)
    return torch.matmul(scores.softmax(3).to(v.dtype), v).view(-1), bias * 2


def scaled_after_the_bias(q, k, v, bias, hidden):
    return ((q @ k.mT + bias.detach()) * 0.2).softmax(-1) @ v, bias * 2


def with_its_weights(q, k, v, bias, hidden):
    weights = (q @ k.mT + bias).softmax(-1)
    return weights @ v, weights


def along_the_queries(q, k, v, bias, hidden):
    return (q @ k.mT).softmax(-2) @ v, bias * 2


@pytest.mark.parametrize(
    ("function", "is_flash"),
    [(lambda *xs: (scaled_then_filled(*xs), xs[3] * 2), True), (biased, True), (scaled_after_the_bias, True)]
    + [(function, False) for function in (with_its_weights, along_the_queries)],
)
def test_plain_attention_is_differentiated_by_flash_kernels(without_kernels, function, is_flash):
    q, (k, v) = torch.randn(2, 5, 3, 8).transpose(1, 2), torch.randn(2, 2, 3, 7, 8)
    with flydsl.torch.record() as report:
        check(function, q, k, v, torch.randn(3, 1, 7), torch.ones(5, 7, dtype=torch.bool).triu(2))
    assert ("attention_backward" in operations(report)) == is_flash


def test_a_wholly_masked_row_of_plain_attention_stays_nan(without_kernels):
    q, hidden = torch.randn(1, 2, 4, 8, requires_grad=True), torch.ones(4, 4, dtype=torch.bool).triu()
    with torch.autocast("cpu"):
        ours = torch.compile(scaled_then_filled, backend="flydsl")(q, q, q, None, hidden)
        eager = scaled_then_filled(q, q, q, None, hidden)
    assert eager[:, :, 0].isnan().all()
    torch.testing.assert_close(ours, eager, equal_nan=True, atol=0.03, rtol=0.03)


def test_saved_logits_are_padded_and_returned_ones_are_not(without_kernels):
    def function(x, weight, bias, transposed):
        return F.log_softmax(F.linear(x, weight, bias), -1)[..., 3].sum(), (x @ transposed).tanh()

    with flydsl.torch.record() as report:
        check(function, torch.randn(2, 6, 4), torch.randn(515, 4), torch.randn(515), torch.randn(4, 517))
    assert {value.shape for value in report.programs[1].function.inputs} >= {(12, 544)}
    assert operations(report).count("pad") == 2


def test_a_slice_of_a_cache_is_written_alone(device):
    def function(cache, other, x, at):
        cache[:2, at : at + 3] = x
        other[-1, 1::2][1:, 2] = x[0, :, 0]
        return cache[:, : at + 3].sum(1)

    ours = torch.randn(3, 40, 8, device=device), torch.randn(3, 8, 4, device=device)
    eager, compiled = copy.deepcopy(ours), torch.compile(function, backend="flydsl", options={"fallback": False})
    with flydsl.torch.record() as report:
        for at in (4, 7):
            x = torch.randn(2, 3, 8, device=device)
            torch.testing.assert_close((compiled(*ours, x, at), ours), (function(*eager, x, at), eager))
    kernels = report.programs[0].lowered.scheduled.kernels
    assert max(kernel.region.rows * kernel.region.cols for kernel in kernels) < ours[0].numel() // 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
def test_large_and_empty_slices_are_assigned(without_kernels, dtype):
    def function(x, y, z):
        x[1:, ::2] = x[:-1, 1::2] * 2
        y[-1][1:] += 1
        z[3:1] = 5

    ours = [torch.randn(shape, dtype=dtype) for shape in ((5, 6), (2, 9), (4, 2))]
    eager = copy.deepcopy(ours)
    torch.compile(function, backend="flydsl")(*ours)
    function(*eager)
    torch.testing.assert_close(ours, eager)


def test_the_counters_of_all_layers_share_a_program(without_kernels):
    def function(x, weight, counts):
        for count in counts:
            x = F.layer_norm(x @ weight + count, (4,)) * count
            count.add_(2)
        return x

    x, weight, ours = torch.randn(3, 4), torch.randn(4, 4), [torch.tensor(k + 1) for k in range(12)]
    eager = copy.deepcopy(ours)
    with flydsl.torch.record() as report:
        result = torch.compile(function, backend="flydsl")(x, weight, ours)
    torch.testing.assert_close((result, ours), (function(x, weight, eager), eager), atol=1e-4, rtol=1e-3)
    written = [sum(output.into is not None for output in program.function.outputs) for program in report.programs]
    assert len(written) > 1 and written[-1] == sum(written) == 12


def test_all_programs_are_made_before_the_first_runs_and_only_once(without_kernels, monkeypatch):
    events = []

    class Watched(execution.compile_function):
        def __init__(self, *args, **kwargs):
            events.append("made")
            super().__init__(*args, **kwargs)

        def run(self, *args, **kwargs):
            events.append("ran")
            return super().run(*args, **kwargs)

    def function(x):
        return torch.special.bessel_j0(x * 2)[1:].cos()

    monkeypatch.setattr(execution, "compile_function", Watched)
    x = torch.randn(4, 5)
    with pytest.warns(flydsl.torch.FallbackWarning):
        torch.testing.assert_close(torch.compile(function, backend="flydsl")(x), function(x))
    assert events == ["made", "made", "ran", "ran"]


@pytest.mark.parametrize(("norm_first", "masks"), [(False, ["src_key_padding_mask"]), (True, ["src_mask"]), (True, [])])
def test_pytorchs_encoder_layer_at_inference(without_kernels, norm_first, masks):
    activation = "gelu" if norm_first else "relu"
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, 0.1, activation, batch_first=True, norm_first=norm_first).eval()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    hidden = torch.ones(5, 5, dtype=torch.bool).triu(1)
    given = {name: hidden if name == "src_mask" else hidden[2:] for name in masks}
    x = torch.randn(3, 5, 8)
    with torch.no_grad():
        ours = torch.compile(layer, backend="flydsl", options={"fallback": False})(x, **given)
        torch.testing.assert_close(ours, layer(x, **given))


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(without_kernels, dim):
    v = torch.randn(3, 4, 5)
    check(lambda v, g: torch._weight_norm(v, g, dim), v, torch.randn_like(torch.norm_except_dim(v, 2, dim)))
