"""A `@fg.jit` function without a schedule fuses with its neighbours inside `torch.compile`."""

import torch

import flydsl.expr as fx
import flydsl.graph as fg
import flydsl.torch


def with_gradient(function, x):
    with flydsl.torch.record() as report:
        y = function(x)
        gradient = torch.autograd.grad(y.sum(), x)
    return (y, gradient), [len(program.kernels) for program in report.programs]


def test_both_passes_are_one_kernel_and_keep_a_custom_gradient(machine):
    straight_through = fg.custom_vjp(lambda x: fg.apply(fx.floor, x), lambda inputs, result, cotangent: cotangent)
    quantise = fg.jit(lambda x, step: straight_through(x / step) * step)
    compiled = torch.compile(lambda x: quantise(x * 3, 0.5) + 1, backend="flydsl", fullgraph=True)
    x = torch.randn(9, device=machine, requires_grad=True)
    found, kernels = with_gradient(compiled, x)
    torch.testing.assert_close(found, ((x * 6).floor() / 2 + 1, (torch.full_like(x, 3),)))
    assert kernels == [1, 1]


def test_dynamic_axes_stay_dynamic(machine):
    centre = fg.jit(lambda x: x - x.mean(), dynamic={"x": [0]})
    compiled = torch.compile(lambda x: centre(x.exp()) ** 2, backend="flydsl", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 7):
            x = torch.randn(length, device=machine, requires_grad=True)
            found, kernels = with_gradient(compiled, x)
            torch.testing.assert_close(found, with_gradient(lambda x: (x.exp() - x.exp().mean()) ** 2, x)[0])
            assert kernels == [1, 1]


def test_a_change_takes_effect_at_the_next_call_but_not_in_an_earlier_gradient(machine):
    factor = [2.0]
    scale = fg.jit(lambda x: x * factor[0])
    compiled = torch.compile(lambda x: scale(x + 1), backend="flydsl", fullgraph=True)
    x = torch.zeros(3, device=machine, requires_grad=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for value in (2.0, 3.0, 4.0, 2.0):
            factor[0] = value
            y = compiled(x)
            factor[0] = -1.0
            assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [value] * 3


def test_what_tracing_itself_changes_is_no_change(machine, without_kernels):
    shapes = []
    double = fg.jit(lambda x: shapes.append(x.shape) or x * 2)
    compiled = torch.compile(lambda x: double(double(x)[:1]), backend="flydsl", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [compiled(torch.ones(2, device=machine)).item() for _ in range(2)] == [4, 4]


def test_a_function_with_a_schedule_keeps_its_own_program(machine):
    double = fg.jit(lambda x: x * 2, schedule=lambda s: None)
    compiled = torch.compile(lambda x: double(x + 1) - 1, backend="flydsl")
    with flydsl.torch.record() as report:
        assert compiled(torch.zeros(1, device=machine)).item() == 1
    assert len(report.programs) == 2
