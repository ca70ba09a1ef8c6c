"""Complex arithmetic, which runs on real and imaginary parts."""

import pytest
import torch

import flydsl.torch


def rope(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)


def test_rope_is_one_kernel(matches_eager, machine):
    x = torch.randn(2, 5, 3, 8, device=machine).bfloat16()
    turns = torch.polar(torch.ones(5, 4, device=machine), torch.randn(5, 4, device=machine))
    report = matches_eager(rope, x, turns)
    assert [len(program.kernels) for program in report.programs] == [1]


def test_rope_is_trained_at_dynamic_sizes(machine):
    def loss(x, angles):
        return (rope(x, torch.polar(torch.ones_like(angles), angles)) * x.flip(1)).sum()

    compiled = torch.compile(loss, backend="flydsl", dynamic=True, options={"fallback": False})
    inputs = [torch.randn(shape, device=machine, requires_grad=True) for shape in ((2, 5, 3, 8), (5, 4))]
    torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs[0]) for f in (compiled, loss)))


def test_complex_inputs_and_results(without_kernels):
    def function(z, w, x):
        mixed = (z * w.conj() + x - 2j) / 3
        sums = (mixed * x).sum(0), torch.cat([mixed, x * (1 + 2j)]).T, torch.complex(x[0], x[:, :1]).exp()
        return mixed, *sums, mixed.abs(), mixed.T.angle(), mixed.imag + z.real, w[1:]

    z, w = (torch.randn(3, 4, dtype=torch.complex64) for _ in range(2))
    inputs = z.T.contiguous().T, w.conj(), torch.randn(3, 4)
    found, expected = torch.compile(function, backend="flydsl", options={"fallback": False})(*inputs), function(*inputs)
    torch.testing.assert_close(found, expected, check_stride=True)
    assert found[-1].data_ptr() == expected[-1].data_ptr()


def test_the_parts_of_pytorchs_own_results_fuse(without_kernels):
    def function(x, gain):
        return torch.fft.irfft(torch.fft.rfft(x) * gain.conj())

    inputs = torch.randn(3, 8), torch.randn(5, dtype=torch.complex64)
    with flydsl.torch.record() as report, pytest.warns(flydsl.torch.FallbackWarning):
        torch.testing.assert_close(torch.compile(function, backend="flydsl")(*inputs), function(*inputs))
    assert all("fft" in fallback.operator for fallback in report.fallbacks)


def test_a_complex_input_can_be_updated(without_kernels):
    def function(z, w):
        torch.view_as_real(w).mul_(2)
        return z.mul_(w) + 1

    found, expected = ([torch.full((3,), number) for number in (1 + 2j, 3 - 1j)] for _ in range(2))
    torch.testing.assert_close(
        (torch.compile(function, backend="flydsl")(*found), found), (function(*expected), expected)
    )
