"""Timing on the GPU. A sample is one graph replay between two events, after a read that clears L2."""

from __future__ import annotations

import functools
import gc
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import flydsl.torch
from benchmarks import peers
from benchmarks.accuracy import as_tuple, error_over_bar, in_float64
from benchmarks.isolation import describe_error
from benchmarks.sharing import alone
from benchmarks.workloads import Workload
from flydsl.runtime.program.program import Program

SAMPLES = 25
FLUSH_BYTES = 128 << 20
HEAD_START = 100  # flushes that the GPU has to get through, while the host queues the first samples
FLOAT32_FLOPS = 67e12  # of Hopper's vector units


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: tuple[torch.Tensor, ...]
    function: Callable[..., Any] | None = None  # it may own tensors that the graph reads

    def replay_poisoned(self) -> None:
        for output in self.outputs:
            output.view(getattr(torch, f"int{8 * output.itemsize}")).fill_(-1)  # NaN in every float
        self.graph.replay()


def capture(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Captured:
    function(*inputs)  # which compiles, and so does not keep others from the GPU
    with alone():
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function(*inputs)
    return Captured(graph, as_tuple(outputs), function)


@alone()
def median_microseconds(contenders: dict[str, Captured]) -> dict[str, float]:
    """The contenders take turns, and the host runs ahead, so that neither drift nor launch time favours one."""
    flush = torch.zeros(FLUSH_BYTES // 4, device="cuda")
    events: dict[str, list[Any]] = {name: [] for name in contenders}
    warm_up = 3
    for _ in range(HEAD_START):
        flush.sum()
    for _ in range(warm_up + SAMPLES):
        for name, captured in contenders.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.sum()
            start.record()
            captured.graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs[warm_up:])
        for name, pairs in events.items()
    }


def _seconds(function: Callable[..., Any], *inputs: torch.Tensor) -> float:
    return median_microseconds({"": capture(function, inputs)})[""] * 1e-6


@functools.cache
def copy_bandwidth() -> float:
    """Measured with a kernel: a captured `copy_` would go to the slower copy engine."""
    x = torch.randn(1 << 27, device="cuda")
    return 2 * x.nbytes / _seconds(torch.neg, x)


@functools.cache
def matrix_flops() -> float:
    a, b = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    return 2 * 8192**3 / _seconds(torch.nn.functional.linear, a, b)


def _floor_microseconds(workload: Workload, tensors: Sequence[torch.Tensor]) -> float:
    seconds = sum(tensor.nbytes for tensor in tensors) / copy_bandwidth()
    if workload.flops:
        rate = FLOAT32_FLOPS if tensors[0].dtype == torch.float32 else matrix_flops()
        seconds = max(seconds, workload.flops / rate)
    return 1e6 * seconds


def _eager(workload: Workload) -> Callable[..., Any]:
    return lambda *inputs: workload.bind(workload.fn, inputs)()


def _exact(workload: Workload, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    if not workload.is_attention:
        return in_float64(_eager(workload), inputs)
    # One key head at a time, since all the scores in float64 would not fit.
    heads = zip(*(x.chunk(inputs[1].shape[1], 1) for x in inputs), strict=True)
    exact = (in_float64(_eager(workload), head) for head in heads)
    return tuple(torch.cat(parts, 1) for parts in zip(*exact, strict=True))


@alone()
def checked(workload: Workload, inputs: Sequence[torch.Tensor], captured: Captured) -> float:
    """Checks the very replay that was timed, with its outputs poisoned first."""
    captured.replay_poisoned()
    ratio = error_over_bar(captured.outputs, _eager(workload)(*inputs), _exact(workload, inputs))
    torch.cuda.empty_cache()
    return ratio


def _plans(captured: Captured, programs: Sequence[Program]) -> list[Any]:
    return [f"{kernel.name}: {kernel.plan}" for program in programs for kernel in program.kernels]


@torch.no_grad()
def measure(workload: Workload | str, level: str, describe: Callable[..., list[Any]] = _plans) -> dict[str, Any]:
    workload = peers.BY_NAME[workload] if isinstance(workload, str) else workload
    torch._dynamo.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    inputs = workload.inputs("cuda")
    ours = workload.graph.compile(*inputs) if workload.graph else peers.compiled(workload)
    with flydsl.torch.record() as report:
        contenders = {"flydsl": capture(workload.bind(ours, inputs), ())}
    programs = [ours] if isinstance(ours, Program) else report.programs
    rivals = peers.peers(workload, level)
    failed_peers = {}
    for peer, function in rivals.items():
        try:
            contenders[peer] = capture(workload.bind(function, inputs), ())
        except Exception as error:  # such as an SDPA backend that does not take these shapes
            failed_peers[peer] = describe_error(error)
    times = median_microseconds(contenders)
    captured = contenders["flydsl"]
    contenders.clear()
    ratio = checked(workload, inputs, captured)
    return {
        "status": "ok" if ratio <= 1 else "wrong",
        "microseconds": times.pop("flydsl"),
        "peers": times,
        "failed_peers": failed_peers,
        "floor": _floor_microseconds(workload, [*inputs, *captured.outputs]),
        "copy_tb_per_s": copy_bandwidth() / 1e12,
        "error_over_bar": ratio if math.isfinite(ratio) else None,
        "kernels": describe(captured, programs),
    }
