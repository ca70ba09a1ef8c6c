"""`@fg.jit` functions in autograd and inside compiled models."""

import numpy as np
import pytest
import torch

import flydsl
import flydsl.graph as fg
import flydsl.torch


@fg.jit
def gated(x, weights, power=2):
    y = fg.tanh(x * weights["gain"]) ** power
    return {"y": y, "top": fg.argmax(y, axis=-1), "total": fg.sum(y * x, axis=-1)}


def gated_in_torch(x, weights, power=2):
    y = torch.tanh(x * weights["gain"]) ** power
    return {"y": y, "top": y.argmax(-1), "total": (y * x).sum(-1)}


def inputs(device, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in ((3, 5), (5,))]


def model(layer, x, gain):
    result = layer(x.sin(), {"gain": gain}, power=3)
    return (result["y"] * result["total"][:, None]).sum() + result["top"].sum()


def value_and_gradients(function, *tensors):
    value = function(*tensors)
    return value, torch.autograd.grad(value, tensors)


def test_gradients(device):
    tensors = inputs(device)
    ours, eager = (value_and_gradients(lambda *xs, f=f: model(f, *xs), *tensors) for f in (gated, gated_in_torch))
    torch.testing.assert_close(ours, eager)


def test_second_derivatives_and_an_unused_result():
    x, gain = inputs("cpu", torch.float64)

    def curvature(layer):
        (slope,) = torch.autograd.grad(layer(x, {"gain": gain.detach()})["total"].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    torch.testing.assert_close(curvature(gated), curvature(gated_in_torch))


def test_a_numpy_argument_beside_a_tensor_and_no_grad():
    x, gain = inputs("cpu")
    ours = gated(x, {"gain": np.array(gain.tolist(), np.float32)})["y"]
    eager = gated_in_torch(x, {"gain": gain})["y"]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, eager)))
    with torch.no_grad():
        assert not gated(x, {"gain": gain})["y"].requires_grad


@pytest.mark.parametrize("backend", ["flydsl", "aot_eager"])
def test_inside_a_compiled_model(backend, machine):
    function = torch.compile(lambda x, gain: model(gated, x, gain), backend=backend, fullgraph=True)
    tensors = inputs(machine)
    with flydsl.torch.record() as report:
        ours = value_and_gradients(function, *tensors)
    torch.testing.assert_close(ours, value_and_gradients(lambda *xs: model(gated_in_torch, *xs), *tensors))
    assert not report.fallbacks


def test_two_functions_keep_their_own_nesting():
    pair, named = fg.jit(lambda x: (x + 1, [x * 2, "text"])), fg.jit(lambda x: {"b": x - 1, "a": x * 3})

    def function(x):
        first, second = pair(x), named(x)
        return first, second, pair(second["a"])[1][0]

    x = torch.arange(3.0)
    expected = (x + 1, [x * 2, "text"]), {"b": x - 1, "a": x * 3}, x * 6
    assert repr(torch.compile(function, backend="flydsl", fullgraph=True)(x)) == repr(expected)


def test_a_compiled_model_sees_changes_of_size_number_and_closure():
    offset = 1

    @fg.jit
    def shifted(x, scale):
        return x * scale + offset

    function = torch.compile(lambda x, scale: shifted(x, scale) * 2, backend="flydsl", fullgraph=True)
    for rows, scale, offset in ((2, 3, 1), (2, 3, 5), (4, 7, 5), (6, 8, 5)):
        x = torch.randn(rows, 3)
        torch.testing.assert_close(function(x, scale), (x * scale + offset) * 2)


def test_what_one_operator_cannot_express_breaks_the_graph():
    @fg.jit(donate="total")
    def accumulate(total, x):
        return total + x

    @fg.jit
    def mapped(function, x):
        return function(x)

    def function(total, x):
        accumulate(total, x * 2)
        return mapped(fg.exp, total) + 1

    total, x = torch.ones(4), torch.randn(4)
    torch.testing.assert_close(torch.compile(function, backend="flydsl")(total, x), (1 + 2 * x).exp() + 1)
    torch.testing.assert_close(total, 1 + 2 * x)
    with pytest.raises(flydsl.ArgumentError, match="accumulate writes into its arguments"):
        accumulate(total, x.requires_grad_())
