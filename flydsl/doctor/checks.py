"""The doctor's checks. Each returns a line for the report, or raises."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

import flydsl.graph as fg
from flydsl.backend.devices.device import Gpu
from flydsl.doctor.probes import Probe
from flydsl.errors import FlyError
from flydsl.runtime import placement
from flydsl.targets import Target

TOLERANCES = {fg.float32: 1e-4, fg.bfloat16: 2e-2}  # of the largest value
SAMPLES, CALLS_IN_SAMPLE = 7, 10


def _function(probe: Probe) -> Any:
    return fg.jit(probe.ours, schedule=None if probe.is_chosen else lambda s: s.outputs[0].plan(probe.plan()))


def _error(probe: Probe, actual: Any, expected: Any, to_numpy: Callable[[Any], Any] = np.asarray) -> float:
    """Raises if it is beyond the tolerance."""
    sides = [
        [to_numpy(x).astype(np.float64) for x in (side if isinstance(side, tuple) else (side,))]
        for side in (actual, expected)
    ]
    error = float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(*sides, strict=True)]))
    if not error <= TOLERANCES[probe.dtype]:
        raise FlyError(f"WRONG RESULT: it is off by {error:.1e} of the largest value")
    return error


def runs_on_target(target: Target) -> str:
    x = np.arange(5, dtype=np.int32)
    result = fg.jit(lambda x: x * 3 + 1).compile(x, target=target)(x).tolist()
    if result != [1, 4, 7, 10, 13]:
        raise FlyError(f"WRONG RESULT: {result}")
    return f"compiles, and runs on {placement.matching_gpu(target) or 'the simulator'}"


def agrees_with_numpy(probe: Probe, target: Target) -> str:
    random, function = np.random.default_rng(0), _function(probe)
    inputs = [random.standard_normal(shape).astype(probe.dtype.numpy) for shape in probe.small]
    program = function.compile(*inputs, target=target)
    kernel = next((kernel for kernel in program.kernels if type(kernel.plan) is probe.plan), None)
    if kernel is None:
        raise FlyError(f"the plan was not chosen: {program}")
    return f"right to {_error(probe, program(*inputs), function.reference(*inputs)):.0e}; {kernel.resources}"


def works_in_pytorchs_streams(torch: Any, gpu: Gpu) -> str:
    """This fails where flydsl and PyTorch use different runtimes. A scan both fills memory and launches."""
    function = fg.jit(lambda x: fg.cumulative_sum(x, axis=0))
    with torch.cuda.device(gpu.ordinal):
        x, graph = torch.zeros(1 << 20, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
        function(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            if not torch.equal(function(x.fill_(1)), x.cumsum(0)):
                raise FlyError("WRONG RESULT on a side stream")
        with torch.cuda.graph(graph):
            result = function(x)
        x.fill_(2)
        graph.replay()
        if not torch.equal(result, x.cumsum(0)):
            raise FlyError("WRONG RESULT from a captured graph")
    return "right on a side stream and in a captured graph"


def time_beside_pytorch(probe: Probe, torch: Any, gpu: Gpu) -> str:
    function, dtype = _function(probe), getattr(torch, probe.dtype.name)

    def microseconds(call: Callable[[], object]) -> float:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(CALLS_IN_SAMPLE):
                call()
        stream = torch.cuda.current_stream().cuda_stream
        return 1e3 * statistics.median(gpu.time(graph.replay, stream) for _ in range(SAMPLES)) / CALLS_IN_SAMPLE

    with torch.cuda.device(gpu.ordinal):
        inputs = [torch.randn(shape, device="cuda").to(dtype) for shape in probe.large]
        calls = (lambda: function(*inputs), lambda: probe.in_torch(torch, *inputs))
        _error(probe, calls[0](), calls[1](), lambda tensor: tensor.float().cpu().numpy())
        ours, theirs = map(microseconds, calls)
    return f"{ours:8.1f} us, PyTorch {theirs:8.1f} us, for {probe.dtype} {', '.join(map(str, probe.large))}"
