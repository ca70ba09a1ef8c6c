"""`torch.cond`, `while_loop`, `scan`, `map` and `nested_compile_region` compile, with nothing left to PyTorch."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import flydsl.torch


def branches(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.cos() * w[0], (x,))


def repeated(x, w):
    return torch.while_loop(lambda y: y.abs().sum() > 1, lambda y: ((y @ w).tanh() / 4,), (x.detach(),))[0]


def recurrent(x, w):
    def step(state, row):
        state = (state @ w + row).tanh()
        return state, state.clone()

    last, states = scan(step, torch.zeros_like(x[0]), x)
    return states + last


def mapped(x, w):
    return map_rows(lambda row, w: (row @ w).sin(), x, w)


@torch.compiler.nested_compile_region
def layer(x, w):
    return (x @ w).tanh()


def nested(x, w):
    return layer(layer(x, w), w)


@pytest.mark.parametrize("case", [branches, repeated, recurrent, mapped, nested])
def test_values_and_gradients(case, machine, without_kernels):
    x, w = (torch.randn(shape, device=machine, requires_grad=case is not repeated) for shape in ((5, 4), (4, 4)))
    compiled = torch.compile(case, backend="flydsl", fullgraph=True, options={"fallback": False})
    for given in (x, -x):
        given = given.detach().requires_grad_(x.requires_grad)
        results = [run(given, w) for run in (compiled, case)]
        torch.testing.assert_close(*results)
        if x.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (given, w)) for y in results))


def test_a_scan_of_dynamic_sizes_is_part_of_one_program(machine):
    def function(x, w):
        return scan(lambda h, rows: ((h @ w + rows).tanh(), h / h.shape[0]), torch.zeros_like(x[0]), x)

    compiled, w = torch.compile(function, backend="flydsl", fullgraph=True), torch.randn(4, 4, device=machine)
    with flydsl.torch.record() as report:
        for shape in ((5, 6, 4), (7, 3, 4)):
            torch._dynamo.maybe_mark_dynamic(x := torch.randn(shape, device=machine), (0, 1))
            torch.testing.assert_close(compiled(x, w), torch.compile(function, backend="eager")(x, w))
    assert [[node.op for node in program.function.nodes].count("loop") for program in report.programs] == [1]


def test_regions_join_the_graph_around_them(matches_eager, machine, without_kernels):
    assert len(matches_eager(nested, *(torch.randn(4, 4, device=machine) for _ in range(2))).programs) == 1


def test_pytorch_runs_a_scan_whose_body_needs_it(machine, without_kernels):
    def function(x):
        return scan(lambda total, row: (total + row.mode().values, total * 2), x.new_zeros(()), x)

    x = torch.randn(3, 4, device=machine)
    with pytest.warns(flydsl.torch.FallbackWarning), flydsl.torch.record() as report:
        torch.testing.assert_close(torch.compile(function, backend="flydsl", fullgraph=True)(x), function(x))
    assert {fallback.operator for fallback in report.fallbacks} == {"scan", "aten.mode.default"}
