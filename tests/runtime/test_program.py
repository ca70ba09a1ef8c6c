"""Calling compiled graphs."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl import ArgumentError, TargetError
from flydsl.backend.codegen import llvm
from flydsl.lower import lower
from flydsl.runtime import placement
from flydsl.runtime.program import steps
from flydsl.runtime.program.program import compile_function
from tests.support.device_arrays import from_device, to_device
from tests.support.launchers import count_traces

RANDOM = np.random.default_rng(0)
OFFSETS = np.arange(24, dtype=np.float32)


def integers(*shape):
    """Small whole floats, so that every order of addition gives the same bits."""
    return RANDOM.integers(-9, 9, shape).astype(np.float32)


@fg.jit
def chain(x, y):
    first = (x + y).named("first")
    second = (first * 2 + OFFSETS).named("second")
    third = (second - y).named("third")
    return third * 3, fg.sum(third, axis=1)


def chain_reference(x, y):
    third = (x + y) * 2 + OFFSETS - y
    return third * 3, third.sum(axis=1)


def unfused(s):
    for name in ("first", "second", "third"):
        s[name].compute_root()


def check(results, x, y):
    for result, expected in zip(results, chain_reference(x, y), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.emulated
def test_temporaries_literals_and_several_outputs(target):
    x, y = integers(5, 24), integers(5, 24)
    program = chain.compile(x, y, schedule=unfused)
    check(program(x, y), x, y)
    check(program(y=x, x=y), y, x)
    assert program.target.name == target and len(program.kernels) >= 4
    assert len(program.buffers.temporaries) == 3 and program.buffers.workspace_bytes == 512 + 480


@pytest.mark.emulated
def test_other_strides_and_alignments_are_still_right(target):
    spec = fg.spec((5, 24), fg.float32)
    program, y = chain.compile(spec, spec), integers(5, 24)
    for x in (integers(24, 5).T, integers(121)[1:].reshape(5, 24), integers(5, 48)[::-1, ::-2], integers(24)):
        x = np.broadcast_to(x, (5, 24))
        check(program(x, y), x, y)
        check(chain(x, y), x, y)


@pytest.mark.emulated
def test_device_arrays_give_device_arrays(device):
    x, y = integers(5, 24), integers(5, 24)
    results = chain.compile(x, y, schedule=unfused)(to_device(device, x), to_device(device, y))
    check(map(from_device, results), x, y)
    with pytest.raises(TargetError, match=r"x: is on GPU 0 .*, but the program was compiled for gfx"):
        other = "gfx950" if device.target.name == "gfx942" else "gfx942"
        chain.compile(x, y, target=other)(to_device(device, x), to_device(device, y))


def test_results_are_of_the_kind_that_was_given():
    import torch

    class Foreign:
        def __init__(self, array):
            self.array = array
            self.__dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    class WithNamespace(Foreign):
        def __array_namespace__(self):
            return self

        def from_dlpack(self, value):
            return WithNamespace(np.from_dlpack(value))

    x, y = integers(5, 24), integers(5, 24)
    assert [type(result) for result in chain(x, y)] == [np.ndarray] * 2
    results = chain(torch.from_numpy(x), y)
    assert [type(result) for result in results] == [torch.Tensor] * 2
    check([result.numpy() for result in results], x, y)
    check([result.array for result in chain(WithNamespace(x), y)], x, y)
    check(map(np.from_dlpack, chain(Foreign(x), y)), x, y)
    narrow = torch.from_numpy(x).bfloat16()
    assert torch.equal(torch.from_dlpack(fg.jit(lambda v: v + v)(Foreign(narrow))), narrow + narrow)


def test_empty_and_rank_0_arrays(target):
    empty, total = chain(np.zeros((0, 24), np.float32), np.zeros((0, 24), np.float32))
    assert empty.shape == (0, 24) and total.shape == (0,)
    assert fg.jit(lambda v: v * 2)(np.array(1.5)).tolist() == 3


def test_a_function_without_inputs_follows_like():
    import torch

    with fg.Graph() as graph:
        graph.output(fg.arange(5) * 2)
    program = graph.compile()
    assert program().tolist() == [0, 2, 4, 6, 8]
    assert torch.equal(program.run([], like=torch.device("cpu"))[0], torch.arange(5) * 2)


@pytest.mark.emulated
def test_a_step_that_writes_into_an_input(target, monkeypatch):
    def in_place(function, target, schedule):
        function.outputs[0] = dataclasses.replace(function.outputs[0], strides=function.inputs[0].node.attrs["strides"])
        lowered = lower(function, target, schedule)
        step = dataclasses.replace(lowered.steps[0], writes=lowered.inputs[:1])
        return dataclasses.replace(lowered, outputs=lowered.inputs[:1], steps=(step,))

    monkeypatch.setattr("flydsl.lower.lower", in_place)
    pairs = integers(6, 2)
    program = compile_function(fg.jit(lambda x, y: x + y).trace(pairs[:, 0], pairs[:, 1]))
    x, expected = pairs[:, 0], np.stack([pairs.sum(axis=1), pairs[:, 1]], axis=1)
    assert program(x, pairs[:, 1]) is x
    np.testing.assert_array_equal(pairs, expected)
    with pytest.raises(ArgumentError, match="y: overlaps x, which the program writes"):
        program(x, x[::-1])
    with pytest.raises(ArgumentError, match="x: is read-only"):
        program(np.frombuffer(bytes(24), np.float32), integers(6))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((integers(5, 24), integers(4, 24)), r"y: has the shape \(4, 24\), but the program takes \(5, 24\)"),
        ((np.zeros((5, 24)), integers(5, 24)), "x: has the dtype float64, but the program takes float32"),
        ((integers(5, 24), [1]), "y: expected a NumPy, torch or DLPack array, not list"),
        ((integers(5, 24),), r"chain takes 2 arrays \(x, y\), not 1"),
    ],
)
def test_bad_arguments_are_named_at_the_users_line(arguments, message):
    program = compile_function(chain.trace(integers(5, 24), integers(5, 24)), lazy=True)
    with pytest.raises(ArgumentError, match=rf"test_program.py:\d+: {message}"):
        program(*arguments)


@pytest.mark.emulated
def test_what_no_kernel_writes_is_poison(target):
    with fg.Graph() as graph:
        graph.output(graph.input("x", (3,), fg.int32) + 1, strides=(2,))
    result = graph.compile()(np.arange(3, dtype=np.int32))
    assert result.tolist() == [1, 2, 3] and result.strides == (8,)
    if placement.matching_gpu(graph.compile().target) is None:  # a GPU's gaps are not copied back
        assert np.lib.stride_tricks.as_strided(result, (5,), (4,)).tolist() == [1, -1, 2, -1, 3]


def test_kernels_describe_themselves(target):
    program = chain.compile(integers(5, 24), integers(5, 24))
    kernel = program.kernels[0]
    assert "def launch" in kernel.source and "llvm.func" in kernel.ir and target in kernel.assembly
    assert kernel.binary.startswith(b"\x7fELF" if target.startswith("gfx") else b"//")
    assert kernel.launch.threads >= 1 and kernel.plan is program.lowered.steps[0].plan
    assert kernel.name and str(kernel.resources) in program.explain()
    same, other = (chain.compile(integers(rows, 24), integers(rows, 24)).kernels[0] for rows in (5, 700))
    assert kernel.fingerprint == same.fingerprint != other.fingerprint


def test_equal_steps_are_traced_once_and_only_compile_makes_binaries(monkeypatch, tmp_path):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    traced, generated, generate = count_traces(monkeypatch), [], llvm.generate
    monkeypatch.setattr(llvm, "generate", lambda *args, **kwargs: generated.append(1) or generate(*args, **kwargs))
    x = integers(13)
    for _ in range(2):
        np.testing.assert_array_equal(fg.jit(lambda v: v * 41)(x), x * 41)
        steps._cached.cache_clear()
    assert (len(traced), len(generated)) == (1, 0)
    fg.jit(lambda v: v * 41).compile(x)
    assert (len(traced), len(generated)) == (1, 1)


def test_another_process_compiles_from_the_disk_cache_without_mlir(monkeypatch, tmp_path):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    script = """if True:
        import sys, flydsl.graph as fg
        program = fg.jit(lambda x: x + 1).compile(fg.spec((100,), fg.float32), target="gfx942")
        print(len(program.kernels[0].binary), "mlir.ir" in sys.modules)"""
    root = Path(__file__).parents[2]
    cold, warm = (subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).split() for _ in "12")
    assert cold[0] == warm[0] and (cold[1], warm[1]) == ("True", "False")


def test_a_graph_function_sees_a_changed_constant():
    gain, traces = 2, []

    @fg.jit
    def scaled(x):
        traces.append(gain)
        return x * gain

    x = np.ones(3, np.float32)
    assert [scaled(x)[0], scaled(x.copy())[0]] == [2, 2]
    gain = 3
    assert scaled(x)[0] == 3 and traces == [2, 3]
