"""What a trace assumes about dynamic sizes."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.graph.ir.reference import evaluate

OPTIONS = {
    "causal": lambda x: {"causal": True},
    "mask": lambda x: {"mask": (x[:, :1, None, :, 0] > 0)},
    "lengths": lambda x: {"key_lengths": fg.astype(x[:, 0, 0, 0] * 9, fg.int32)},
    "score_mod": lambda x: {"score_mod": lambda score, batch, head, query, key: score + x[batch, head, key, 0]},
}
DECLARED = {"x": {0: fg.Dim(max=4), 2: fg.Dim(max=40)}}


def attention_gradient(name):
    return lambda x: fg.grad(lambda x: fg.sum(fg.sin(fg.flash_attention(x, x, x, **OPTIONS[name](x)))))(x)


@pytest.mark.parametrize(
    ("name", "batch", "length"), [("causal", 3, 5), ("mask", 1, 1), ("lengths", 2, 2), ("score_mod", 1, 2)]
)
def test_attention_assumes_nothing_within_a_declared_range(name, batch, length):
    function = fg.jit(attention_gradient(name), dynamic=DECLARED).trace(fg.spec((batch, 2, length, 16), fg.float32))
    assert not function.inputs[0].shape[0].domain.guards


def test_a_declared_range_of_attention_takes_sizes_of_one():
    function = attention_gradient("causal")
    program = fg.jit(function, dynamic=DECLARED).compile(fg.spec((3, 2, 5, 16), fg.float32))
    for shape in ((1, 2, 7, 16), (2, 2, 1, 16)):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_allclose(program(x), evaluate(fg.jit(function).trace(x), x)[0], atol=1e-4)


@pytest.mark.parametrize("number", [lambda n: n**8 % 1009, lambda n: n**8 // (n + 1) % 7, lambda n: n**8 / 1e18])
def test_arithmetic_on_sizes_does_not_wrap_at_64_bits(number):
    function = fg.jit(lambda x: x + number(x.shape[0]), dynamic={"x": {0: fg.Dim(max=7000)}})
    for n in (200, 100):
        np.testing.assert_allclose(function(np.zeros(n)), number(n))
    with pytest.warns(RuntimeWarning, match="Python number"):
        np.testing.assert_allclose(function(np.zeros(6999)), number(6999))
