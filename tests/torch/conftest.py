"""Fixtures that compile a function and compare it with eager PyTorch."""

import pytest
import torch

import flydsl.torch
from benchmarks.accuracy import as_tuple, error_over_bar, in_float64
from flydsl.graph.reference import evaluate, to_numpy
from flydsl.graph.simplify import simplify
from flydsl.torch import execution


class ReferenceProgram:
    """Stands in for the kernels, so that a test of many lowerings checks only the lowerings, and quickly."""

    kernels = ()

    def __init__(self, function, target, schedule, lazy):
        self.function = simplify(function)

    def run(self, tensors, like):
        results = []
        for output, array in zip(self.function.outputs, evaluate(self.function, *map(to_numpy, tensors)), strict=True):
            dtype = getattr(torch, output.value.dtype.name)
            data = torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(dtype)
            results.append(torch.empty_strided(array.shape, output.strides, dtype=dtype, device=like).copy_(data))
        return results


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr(execution, "compile_function", ReferenceProgram)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def device(target):
    """The GPU where it is the target's, so that these tests cover GPU tensors too."""
    on_gpu = torch.cuda.is_available() and target == "sm_{}{}".format(*torch.cuda.get_device_capability())
    return "cuda" if on_gpu else "cpu"


def _layout(tensor):
    strides = [stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True) if extent > 1]
    return tensor.shape, tensor.dtype, tensor.device, strides if tensor.numel() else None


@pytest.fixture
def matches_eager():
    def check(function, *inputs, **options):
        compiled = torch.compile(function, backend="flydsl", fullgraph=True, options={"fallback": False, **options})
        with flydsl.torch.record() as report:
            results = as_tuple(compiled(*inputs))
        outputs = zip(results, as_tuple(function(*inputs)), in_float64(function, inputs), strict=True)
        for position, (result, eager, exact) in enumerate(outputs):
            assert _layout(result) == _layout(eager), f"output {position}"
            assert error_over_bar(result, eager, [exact]) <= 1, f"output {position}: {result} against {eager}"
        return report

    return check
