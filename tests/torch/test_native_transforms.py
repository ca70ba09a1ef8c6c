"""The derivatives of a `@fg.jit` call come from the graph that it ran, and no transform of PyTorch's loses the call."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import flydsl
import flydsl.graph as fg
import flydsl.torch
from tests.support.launchers import axpy

GAINS = (1.0, 10.0, 100.0)


def gradient_over_gains(make, wrap=lambda function: function, x=None):
    """Of the sum of three calls. `make` gets a function that reads the gain, which changes between the calls."""
    x, total = torch.ones(4, requires_grad=True) if x is None else x, 0
    function = wrap(fg.jit(make(lambda: gain)))
    for gain in GAINS:  # noqa: B007
        total = total + function(x).sum()
    return torch.autograd.grad(total, x)[0]


def scaling(gain):
    return lambda x: x * gain()


def scaling_by_its_own_rule(gain):
    def function(x):
        ones = fg.ones_like(x)
        return fg.custom_vjp(lambda x: x * gain(), lambda _, __, cotangent: (cotangent * ones * gain(),))(x)

    return function


@pytest.mark.parametrize("make", [scaling, scaling_by_its_own_rule])
def test_each_call_is_differentiated_as_it_ran(make):
    assert gradient_over_gains(make).tolist() == [111] * 4


@pytest.mark.parametrize("backend", ["flydsl", "aot_eager", "eager"])
def test_so_is_each_call_of_a_compiled_model(backend, machine):
    def compiled(function):
        return torch.compile(lambda x: function(x + 1), backend=backend, fullgraph=True)

    x = torch.ones(4, device=machine, requires_grad=True)
    assert gradient_over_gains(scaling, compiled, x).tolist() == [111] * 4


def test_saved_tensors_that_move_give_the_right_gradient_or_an_error():
    def compiled(function):
        return torch.compile(lambda x: function(x + 1), backend="aot_eager", fullgraph=True)

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        assert gradient_over_gains(lambda _: lambda x: x * 2, compiled).tolist() == [6] * 4
        with pytest.raises(flydsl.TraceError, match="has been moved"):
            gradient_over_gains(scaling, compiled)


def test_a_repeated_call_still_joins_autograd(machine):
    function, x = fg.jit(lambda x: x * 2), torch.ones(4, device=machine)
    assert [function(x).requires_grad for _ in range(2)] == [False, False] and function(
        x.requires_grad_()
    ).requires_grad
    with torch.no_grad():
        assert [function(x).requires_grad for _ in range(2)] == [False, False]
    assert function(x).requires_grad


def test_second_derivatives_after_a_change():
    gain, x = 2.0, torch.tensor([3.0], requires_grad=True)
    cube = fg.jit(lambda x: gain * x * x * x)
    y, gain = cube(x), 50.0
    (slope,), gain = torch.autograd.grad(y, x, create_graph=True), 70.0
    assert (slope.item(), torch.autograd.grad(slope, x)[0].item()) == (54, 36)


def test_a_function_that_differs_at_each_trace():
    dropped = fg.jit(lambda x: x * np.random.random(4).astype(np.float32))
    x = torch.ones(4, requires_grad=True)
    first, second = dropped(x), dropped(x)
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad((first + second).sum(), x)[0], first + second)


def test_dynamic_sizes_in_a_rule_and_in_the_graph():
    gain = 1.0

    @fg.jit(dynamic={"x": 0})
    def function(x):
        rows = x.shape[0]
        counted = fg.custom_vjp(lambda y: y * rows, lambda _, __, cotangent: (cotangent * rows,))
        return counted(fg.concat([x[1:], x[::2]])) * gain

    xs = [torch.ones(rows, 3, requires_grad=True) for rows in (5, 8, 11)]
    ours, eager = (
        sum(f(x).square().sum() for x in xs) for f in (function, lambda x: torch.cat([x[1:], x[::2]]) * len(x))
    )
    gain = 9.0
    torch.testing.assert_close(torch.autograd.grad(ours, xs), torch.autograd.grad(eager, xs))


def test_hand_written_code_that_has_changed_is_not_compiled_into_a_gradient():
    def squared(gain):
        return lambda x: fg.apply(lambda v: v * gain(), x, vjp=lambda _, __, c: (c * gain(),)) ** 2

    with pytest.raises(flydsl.TraceError, match="has changed since the forward call"):
        gradient_over_gains(squared)


def test_a_missing_rule_is_an_error_only_in_the_backward_pass():
    def refuse(*_):
        raise NotImplementedError("no rule")

    y = fg.jit(fg.custom_vjp(fg.exp, refuse))(torch.zeros(1, requires_grad=True))
    with pytest.raises(NotImplementedError, match="no rule"):
        y.backward()


def test_keywords_out_of_order_and_a_default_array():
    ramp = np.arange(3, dtype=np.float32)
    function = fg.jit(lambda a, b, weights=ramp: a * b * b * weights)
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
    ours, eager = (torch.autograd.grad(y.sum(), (a, b)) for y in (function(b=b, a=a), a * b * b * torch.arange(3)))
    torch.testing.assert_close(ours, eager)


jitted = fg.jit(lambda x: (fg.sin(x) * 3, fg.argmax(x)))


def ours(x):
    return jitted(x)[0] + x


def eager(x):
    return torch.sin(x) * 3 + x


def with_dual_tensors(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1)))[:]


def differentiated_graph(function, x):
    graph, x = make_fx(function)(x * 2), x.clone().requires_grad_()
    return torch.autograd.grad(graph(x).sum(), x)


def exported(function, x):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    return torch.export.export(module, (x * 2,), strict=False).module()(x)


TRANSFORMS = {
    "dual tensors": with_dual_tensors,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x + 1,)),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: torch.vmap(f, in_dims=1)(torch.stack([x, -x], 1)),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
    "make_fx": lambda f, x: make_fx(f)(x * 2)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x * 2)(x),
    "make_fx of symbols": lambda f, x: make_fx(f, tracing_mode="symbolic")(x * 2)(x),
    "make_fx of a gradient": lambda f, x: make_fx(torch.func.grad(lambda x: f(x).sum()))(x * 2)(x),
    "gradient of make_fx": differentiated_graph,
    "jit.trace": lambda f, x: torch.jit.trace(lambda x: f(x), x * 2)(x),
    "export": exported,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_sees_the_call(name, machine):
    x = torch.randn(3, device=machine)
    ours(x)  # so that the quickest path knows these arguments
    torch.testing.assert_close(TRANSFORMS[name](ours, x), TRANSFORMS[name](eager, x))


@pytest.mark.parametrize("name", ["dual tensors", "make_fx", "jit.trace"])
def test_what_cannot_be_transformed_is_refused(name):
    x = torch.randn(3)
    for function in (fg.jit(fg.exp).compile(x), fg.jit(lambda x: x + 1, donate="x")):
        with pytest.raises(flydsl.ArgumentError, match=r"compiled program|writes into its arguments"):
            TRANSFORMS[name](function, x)


def test_a_bare_launcher_is_refused_by_make_fx_and_breaks_dynamos_graph():
    program = fg.jit(fg.negative).compile(torch.ones(4))

    def function(x):
        axpy(x, y := x * 2, 1.0, 4)
        return program(y) + 1

    assert torch.compile(function, backend="aot_eager")(torch.ones(4)).tolist() == [-2] * 4
    with pytest.raises(flydsl.ArgumentError, match="make_fx would leave this launch out"):
        make_fx(function)(torch.ones(4))


def test_a_compiled_model_notices_other_python_results():
    gain = 2
    function = fg.jit(lambda x: (x + 1, gain))
    compiled = torch.compile(lambda x: torch.mul(*function(x)), backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == 4
    gain = 3
    with pytest.raises(flydsl.TraceError, match="other Python values"):
        compiled(torch.ones(1))


class Layer(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    @fg.jit
    def scaled(self, x):
        return x * self.gain

    def forward(self, x):
        return self.scaled(x + 1) + 1


def test_methods_in_a_compiled_model():
    model, x = torch.nn.Sequential(Layer(2), Layer(3)), torch.ones(2, requires_grad=True)
    y = torch.compile(model, backend="flydsl", fullgraph=torch.__version__ >= "2.13")(x)
    assert y.tolist() == [19, 19] and torch.autograd.grad(y.sum(), x)[0].tolist() == [6, 6]
    assert [torch.compile(Layer(gain), backend="aot_eager")(x)[0].item() for gain in (4, 5)] == [9, 11]
    plain = type("Plain", (), {"gain": 6, "scaled": Layer.scaled})()
    assert torch.compile(lambda x: plain.scaled(x) + 1, backend="aot_eager")(x).tolist() == [7, 7]
    whole = type("Whole", (Layer,), {"forward": Layer.scaled})(7)
    for module in (whole, torch.nn.Sequential(whole)):
        assert torch.compile(module, backend="aot_eager")(x).tolist() == [7, 7]
