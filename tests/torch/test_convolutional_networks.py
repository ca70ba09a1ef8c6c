"""Convolutional networks: their values and gradients, and the order in which their images lie between kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flydsl.torch
from benchmarks.vision import Residual
from flydsl.graph.passes.convolutions import expand_convolutions
from flydsl.graph.passes.simplify import simplify
from flydsl.schedule.pipeline import schedule_function
from flydsl.torch.run import execution
from tests.torch.reference_program import ReferenceProgram


def normed(inputs, outputs, taps=3, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs))


def network(width):
    down = Residual(normed(width, 2 * width, stride=2), normed(width, 2 * width, 1, stride=2))
    grouped = nn.GroupNorm(4, 2 * width), nn.SiLU(), nn.ConvTranspose2d(2 * width, width, 4, 2, 1)
    return nn.Sequential(normed(3, width), nn.ReLU(), down, nn.ReLU(), *grouped)


def compiled(model, **options):
    return torch.compile(model, backend="flydsl", fullgraph=True, options={"fallback": False, **options})


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_a_training_step_matches_float64(without_kernels, order):
    head = nn.Upsample(scale_factor=2), nn.Tanh(), Residual(nn.AdaptiveAvgPool2d(1))
    model = nn.Sequential(network(8), *head).to(memory_format=order)
    x = (torch.randn(3, 3, 6, 8) + 1).contiguous(memory_format=order)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 8
    exact = copy.deepcopy(model).double()
    ours, theirs = compiled(model)(x), exact(x.double())
    assert ours.stride() == theirs.stride()
    for y in (ours, theirs):
        y.sin().sum().backward()
    torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=1e-4)
    for mine, expected in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.double(), expected.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_batch_norm_in_inference(without_kernels, matches_eager, dtype):
    x, mean, variance, weight, bias = (torch.randn(shape).to(dtype) for shape in ((2, 6, 5, 4), 6, 6, 6, 6))
    for affine in ((weight, bias), ()):
        matches_eager(torch.nn.functional.batch_norm, x + 50, mean + 50, variance.abs() + 0.5, *affine)


def test_images_change_their_order_only_at_the_ends_of_a_step(monkeypatch):
    def only_scheduled(function, target, schedule, **options):
        kernels.extend(schedule_function(simplify(expand_convolutions(function, target)), target).kernels)
        return ReferenceProgram(function, target, schedule, **options)

    kernels = []
    monkeypatch.setattr(execution, "compile_function", only_scheduled)
    with torch.device("meta"):
        model, x = network(64).bfloat16(), torch.empty(8, 3, 32, 32, dtype=torch.bfloat16)
    y = compiled(model, target="sm_90")(x)
    y.backward(torch.empty_like(y))
    images = [
        b for kernel in kernels for b in kernel.writes if len(b.shape) == 4 and b.shape[0] == 8 and b.size > 65536
    ]
    channels_first = [image for image in images if image.shape[1] in (64, 128) and image.strides[1] != 1]
    assert len(images) > 10 and [image.shape for image in channels_first] == [y.shape]


@pytest.mark.parametrize(("picture", "result"), [((20, 5), (7, 10)), ((4, 6, 5), (3, 2, 8))])
def test_the_gradient_of_adaptive_averages_gathers(machine, picture, result):
    x, pool = torch.randn(2, 3, *picture, device=machine), getattr(F, f"adaptive_avg_pool{len(picture)}d")
    cotangent = torch.randn(2, 3, *result, device=machine)
    with flydsl.torch.record() as report:
        ours = torch.autograd.grad(
            torch.compile(lambda x: pool(x, result), backend="flydsl", dynamic=False)(x.requires_grad_()), x, cotangent
        )
    torch.testing.assert_close(ours, torch.autograd.grad(pool(x, result), x, cotangent))
    assert all(node.op != "scatter" for program in report.programs for node in program.function.nodes)
