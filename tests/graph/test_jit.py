"""`fg.jit` and `fg.Graph`, run as kernels."""

import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch

import flydsl
import flydsl.expr as fx
import flydsl.graph as fg

X = np.random.default_rng(0).standard_normal((3, 8), np.float32)
Pair = namedtuple("Pair", "low high")


def test_nested_arguments_and_results():
    @fg.jit
    def function(x, parts, *rest, scale=2, **more):
        return {"pair": Pair(x * scale, parts["w"][1] - rest[0]), "list": [more["z"], None, x.shape[0]]}

    for call in (function, function.reference):
        result = call(X, {"w": (None, X[0])}, X[1], scale=3, z=X.T)
        np.testing.assert_array_equal(result["pair"].low, X * 3)
        np.testing.assert_array_equal(result["pair"].high, X[0] - X[1])
        np.testing.assert_array_equal(result["list"][0], X.T)
        assert result["list"][1:] == [None, 3] and not np.shares_memory(result["list"][0], X)


def test_a_trace_for_each_distinct_scalar():
    scaled, x = fg.jit(lambda x, factor: x * factor), np.array([1, 2], np.int32)
    results = [scaled(x, factor) for factor in (1, 1.0, 0.0, -0.0, 1)]
    assert [repr(result.tolist()) for result in results] == [
        "[1, 2]",
        "[1.0, 2.0]",
        "[0.0, 0.0]",
        "[-0.0, -0.0]",
        "[1, 2]",
    ]


def test_jit_functions_call_each_other_and_capture_arrays(target):
    table = np.arange(8, dtype=np.float32)
    inner = fg.jit(lambda x: x + table)
    program = fg.jit(target=target)(lambda x: inner(inner(x) * 2)).compile(fg.spec((3, 8), fg.float32))
    assert len(program.kernels) == 1 and program.target.name == target
    result = program(torch.from_numpy(X))
    torch.testing.assert_close(result, torch.from_numpy((X + table) * 2 + table))


def test_a_program_keeps_its_scalars():
    program = fg.jit(lambda x, shift=1.0: x + shift).compile(X, shift=2.0)
    for result in (program(X), program(X, 2.0), program(shift=2.0, x=X)):
        np.testing.assert_array_equal(result, X + 2)
    with pytest.raises(flydsl.ArgumentError, match=r"shift: the program was compiled for 2\.0, but got 3\.0"):
        program(X, 3.0)
    with pytest.raises(flydsl.ArgumentError, match=r"test_jit.py:\d+: x: has the shape \(8, 3\)"):
        program(X.T)


def test_the_explicit_builder(target):
    graph = fg.Graph("scaled")
    x = graph.input("x", (3, 8), fg.float32)
    graph.output((x * 2).named("y"), strides=(1, 3))
    assert "y: float32[3, 8] = mul(x, " in str(graph)
    result = graph.compile(target=target)(X)
    assert result.strides == (4, 12)
    np.testing.assert_array_equal(result, X * 2)
    np.testing.assert_array_equal(graph.reference(X), X * 2)
    with pytest.raises(flydsl.ArgumentError, match="its own place"):
        graph.output(x, strides=(1, 2))


def test_importing_loads_no_compiler():
    script = "import sys, flydsl.graph; print({'mlir', 'llvmlite', 'sympy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "bool"])
def test_a_traced_dtype_equals_every_spelling_of_itself(name):
    def spellings(name):
        native = getattr(fg, name).numpy
        return [name, native, native.type, getattr(torch, name), getattr(fg, name)]

    def function(x):
        assert all(x.dtype == each and each == x.dtype and not x.dtype != each for each in spellings(name))  # noqa: SIM202
        assert x.dtype not in [*spellings("float16"), None, np.floating, object, 4]
        return x

    fg.jit(function).trace(fg.spec((2,), name))


def test_so_does_a_dtype_in_a_table_and_in_a_kernel():
    assert {np.dtype("float32"): 1}.get(fg.float32) == 1 and fg.float64 == float  # noqa: E721
    assert fx.Float32 == np.float32 == fx.Float32 == torch.float32 == fx.Float32 == fg.float32 == fx.Float32
    assert fx.Float16 not in (np.float32, fx.BFloat16, float, None) and fx.Boolean == torch.bool


def test_a_gradient_keeps_the_dynamic_axes():
    gradient = fg.grad(fg.jit(lambda x: fg.sum(x * x), dynamic={"x": 0}))
    for rows in (2, 3):
        np.testing.assert_array_equal(gradient(X[:rows]), 2 * X[:rows])
    assert len(gradient._dispatcher.programs) == 1
