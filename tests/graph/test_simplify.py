import itertools
from collections import Counter

import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from flydsl import dtypes
from flydsl.graph.ir.nodes import operation
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.ir.rounding import cast_array
from flydsl.graph.ir.verify import verify
from flydsl.graph.passes.simplify import simplify
from flydsl.graph.printer import format_function

F32 = fg.spec((4, 8), fg.float32)
VALUES = np.array([0.0, -0.0, 1, -1, 0.3, 127, 128, -129, 255, 257, 1e-40, 7e4, -3e9, 2e19, np.inf, np.nan])


def simplified(function, *specs):
    return simplify(fg.jit(function).trace(*specs))


def operations(function):
    return Counter(operation(node) for node in function.nodes if node.op not in ("input", "constant"))


def assert_same_values(function, *arrays):
    for before, after in zip(evaluate(function, *arrays), evaluate(simplify(function), *arrays), strict=True):
        assert before.dtype == after.dtype and repr(before.tolist()) == repr(after.tolist())


def test_a_softmax_by_hand_is_the_composite():
    def by_hand(x):
        powers = fg.exp(x - fg.max(x, axis=-1, keepdims=True))
        return powers / fg.sum(powers, axis=1, keepdims=True)

    texts = [format_function(simplified(f, F32)) for f in (lambda x: by_hand(x), lambda x: fg.softmax(x))]
    assert texts[0] == texts[1]


def test_folding_sharing_and_dead_code():
    def function(x, y):
        fg.exp(x)
        return (x + y) / (y + x) * (fg.sqrt(fg.full((8,), 16.0)) - 3), fg.sum(x, 0) / fg.sum(x, 0)

    assert operations(simplified(function, F32, F32)) == {"add": 1, "div": 2, "reduce": 1}


def test_view_chains_collapse_and_work_stays_small():
    assert not operations(simplified(lambda x: x.T.T.reshape(32).reshape(4, 8)[::-1][::-1], F32))
    function = simplified(lambda x: fg.exp(fg.broadcast_to(x[:1], (64, 8)) * 3), F32)
    assert [node.results[0].shape for node in function.nodes if operation(node) == "exp"] == [(1, 8)]


def test_no_pair_of_casts_changes_its_value():
    everything = list(dtypes.BY_NAME.values())
    for source in everything:
        with fg.Graph() as graph:
            x = graph.input("x", VALUES.shape, source)
            for middle, dest in itertools.product(everything, repeat=2):
                graph.output(x.to(middle).to(dest))
        assert_same_values(graph.function, cast_array(VALUES, dtypes.float64, source))
    assert not operations(simplified(lambda x: x.to(fg.float64).to(fg.float32), F32))


@pytest.mark.parametrize("dtype", [fg.float16, fg.float32, fg.int8, fg.uint32], ids=str)
def test_constant_operands_give_what_variables_would(dtype):
    functions = [fg.add, fg.subtract, fg.multiply, fg.divide, fg.maximum, fg.minimum, fg.floor_divide, fg.remainder]
    functions += [] if dtype.is_float else [fg.bitwise_and, fg.bitwise_or, fg.bitwise_right_shift, fg.pow]
    numbers = [0.0, -0.0, 1.0, -1.0, 0.25, 2.0**-20, 2.0**127, np.nan] if dtype.is_float else [0, 1, 2, 5, 100]
    with fg.Graph() as graph:
        x = graph.input("x", VALUES.shape, dtype)
        for function, number in itertools.product(functions, numbers):
            constant = fg.full_like(x, number)
            for operands in ((x, constant), (constant, x), (fg.ones_like(x), constant)):
                graph.output(function(*operands))
    assert_same_values(graph.function, cast_array(VALUES, dtypes.float64, dtype))


def test_small_powers_become_products():
    function = simplified(lambda x: (x**2, x**3, x**-2, x**7), F32)
    assert operations(function) == {"mul": 2, "reciprocal": 1, "pow": 1}
    x = np.linspace(-3, 3, 32, dtype=np.float32).reshape(4, 8)
    np.testing.assert_allclose(evaluate(function, x), [x**2, x**3, x**-2, x**7], rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "fmas"),
    [
        (lambda x, y: x * y + x, 1),
        (lambda x, y: x - x * y, 1),
        (lambda x, y: x * y - 2, 1),
        (lambda x, y: (x * y + x, x * y), 0),
        (lambda x, y: (x * y).named("product") + x, 0),
        (lambda x, y: x * 0.3 - fg.max(x, 1, keepdims=True) * 0.3, 0),
        (lambda x, y: x.to(fg.bfloat16) * y.to(fg.bfloat16) + y.to(fg.bfloat16), 0),
    ],
)
def test_only_a_product_with_one_use_is_contracted(function, fmas):
    x, y = np.random.default_rng(0).standard_normal((2, 4, 8), np.float32)
    result = simplified(function, x, y)
    assert (operations(result)["fma"], result.rewrites) == (fmas, ["fma"] * fmas)
    np.testing.assert_allclose(evaluate(result, x, y)[0], evaluate(fg.jit(function).trace(x, y), x, y)[0], atol=1e-6)


def test_names_survive_and_simplifying_again_changes_nothing():
    def function(x):
        first, second = fg.exp(x).named("exp0"), fg.exp(x).named("twin")
        wide = (first * 1).named("same").to(fg.float64).named("wide")
        return wide.to(fg.float32) + fg.exp(second) * x.named("twin")

    traced = fg.jit(function).trace(F32)
    before, once = format_function(traced), simplify(traced)
    names = {value.name for node in once.nodes for value in node.results if value.named}
    assert names == {"exp0", "twin", "same", "wide", "twin_2"}
    assert format_function(simplify(once)) == format_function(once)
    assert format_function(traced) == before


def test_a_deep_graph_needs_no_recursion():
    def function(x):
        for step in range(1500):
            x = fg.sin(x.T) + step
        return x

    assert operations(simplified(function, F32))["sin"] == 1500


@pytest.mark.parametrize(
    "damage",
    [
        lambda f: f.nodes.reverse(),
        lambda f: setattr(f.outputs[0].value, "shape", (8, 8)),
        lambda f: setattr(f.outputs[0].value, "name", "x"),
        lambda f: f.nodes[-1].attrs.update(function="not"),
        lambda f: f.nodes[1].attrs.update(axes=(0, 0)),
        lambda f: f.nodes.pop(),
    ],
)
def test_the_verifier_finds_damage(damage):
    function = simplified(lambda x: fg.exp(x.T), F32)
    damage(function)
    with pytest.raises(flydsl.CompileError, match="invalid graph"):
        verify(function)
