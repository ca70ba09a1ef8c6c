"""Fixtures that compile a function and compare it with eager PyTorch."""

import pytest
import torch

import flydsl.torch
from benchmarks.accuracy import as_tuple, error_over_bar, in_float64
from flydsl.torch.run import execution
from tests.torch.reference_program import ReferenceProgram


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr(execution, "compile_function", ReferenceProgram)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def device(target):
    """The GPU where it is the target's, so that these tests cover GPU tensors too."""
    on_gpu = torch.cuda.is_available() and target == "sm_{}{}".format(*torch.cuda.get_device_capability())
    return "cuda" if on_gpu else "cpu"


@pytest.fixture
def machine():
    """For tests that are too slow to repeat for each target: the GPU if there is one, else the default target."""
    return "cuda" if torch.cuda.is_available() else "cpu"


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
