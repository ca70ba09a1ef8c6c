"""Times each workload beside PyTorch's best on a GPU, and reports compile times and AMD kernel facts anywhere."""

from __future__ import annotations

import argparse
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import flydsl
import flydsl.graph as fg
import flydsl.torch
from benchmarks import amd_gemm, host_time, offline, peers, timing, tuning
from benchmarks.isolation import JobFailed, Worker, describe_error
from benchmarks.results import COMPILE_HEADER, TIMING_HEADER, Results, compile_line, problem_line, summary, timing_line
from benchmarks.sharing import CORES, JOBS, positive, side_by_side
from benchmarks.workloads import Workload
from flydsl.runtime.arrays.description import target_for

WORKLOADS = list(peers.BY_NAME.values())


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="workloads, families or suites")
    parser.add_argument("--peers", choices=("all", "quick", "none"), default="all", help="none: only the floor")
    parser.add_argument("--quick", action="store_true", help="leave out Inductor's max-autotune")
    parser.add_argument("--timing-only", action="store_true", help="leave out every report but the kernels' times")
    parser.add_argument("--tune", type=float, default=tuning.SECONDS, metavar="SECONDS", help="0: no tuning report")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for one workload")
    parser.add_argument("--jobs", type=positive, default=JOBS, help="the workloads that compile side by side")
    arguments = parser.parse_args(argv)
    wanted = {name for item in arguments.only for name in item.split(",")}
    known = list(dict.fromkeys([*peers.SUITES, *(workload.family for workload in WORKLOADS), *peers.BY_NAME]))
    if unknown := wanted.difference(known):
        parser.error(f"--only: unknown {', '.join(sorted(unknown))}; use {', '.join(known)}")
    labels = {each.name: {each.name, each.family, peers.SUITE_OF.get(each.name)} for each in WORKLOADS}
    arguments.workloads = [each for each in WORKLOADS if not wanted or wanted & labels[each.name]]
    if arguments.quick and arguments.peers == "all":
        arguments.peers = "quick"
    return arguments


def trace(workload: Workload, target: str, results: Results) -> list[bytes] | None:
    """A workload's graphs, from tensors without data. None if it does not compile."""
    row = results.workloads[workload.name]
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype, *_ in workload.shapes]
    torch._dynamo.reset()
    try:
        with torch.no_grad(), flydsl.torch.record() as report:
            if workload.graph:
                specs = [fg.spec(x.shape, x.dtype) for x in inputs]
                report.programs.append(workload.graph.compile(*specs, target=target))
            else:
                peers.compiled(workload, target=target)(*inputs)
    except flydsl.torch.FallbackError as error:
        operators = dict.fromkeys(fallback.operator for fallback in error.fallbacks)
        row.update(status="needs fallback", reason=", ".join(operators))
    except Exception as error:
        row.update(status="failed", reason=describe_error(error))
    else:
        return [pickle.dumps(program.function) for program in report.programs]
    results.say(problem_line(workload.name, row))
    return None


def time_on_gpu(workloads: Sequence[Workload], arguments: argparse.Namespace, results: Results) -> None:
    results.machine["gpu"] = torch.cuda.get_device_name()
    results.say(f"\n{results.machine['gpu']}\n{TIMING_HEADER}")
    # Those with products take longest to compile, so they start first.
    cases = {each.name: (each.name, arguments.peers) for each in sorted(workloads, key=lambda each: not each.flops)}
    for name, found in side_by_side(timing.measure, cases, arguments.jobs, arguments.timeout):
        row = results.workloads[name]
        row.update({"status": "failed", "reason": str(found)} if isinstance(found, JobFailed) else found)
        results.say(timing_line(name, row))
    results.say(summary(results.workloads))


def report_calls_and_tuning(names: Sequence[str], arguments: argparse.Namespace, results: Results) -> None:
    ((_, times),) = side_by_side(host_time.measure, {"": ()}, 1, arguments.timeout)
    if isinstance(times, JobFailed):
        results.host_time = {"reason": str(times)}
        results.say(f"\nMeasuring the host time failed: {times}")
    else:
        results.host_time = times
        results.say(f"\n{host_time.report(times)}")
    if arguments.tune and (tuned := [name for name in tuning.NAMES if name in names]):
        results.say(f"\n{arguments.tune:g} s of tuning\n{tuning.HEADER}")
        for name, row in tuning.measure_all(tuned, arguments.tune):
            results.tuning[name] = row
            results.say(tuning.line(name, row))


def in_new_process(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` gets an empty cache folder as its last argument."""
    worker = Worker()
    with tempfile.TemporaryDirectory() as cache:
        try:
            return worker.call(function, *arguments, cache, seconds=seconds)
        except JobFailed as failure:
            return {"reason": str(failure)}
        finally:
            worker.close()


def report_offline(graphs: dict[str, list[bytes]], targets: Sequence[str], seconds: float, results: Results) -> None:
    jobs = [(name, target) for name in graphs for target in targets]
    results.say(f"\nFrom graph to binary, in a new process with an empty cache\n{COMPILE_HEADER}")
    # Half the cores, so that the compilations do not slow each other down.
    with ThreadPoolExecutor(max(CORES // 2, 1)) as pool:
        rows = pool.map(lambda job: in_new_process(seconds, offline.cold_compile, graphs[job[0]], job[1]), jobs)
        for (name, target), row in zip(jobs, rows, strict=True):
            results.workloads[name].setdefault("compile", {})[target] = row
            results.say(compile_line(name, target, row))
    results.say("\nOn the simulator")
    with_dots = any(peers.BY_NAME[name].flops for name in graphs)
    for name in (offline.SOFTMAX, offline.PRODUCT) if with_dots else (offline.SOFTMAX,):
        row = results.simulator[name] = in_new_process(seconds, offline.simulated, name)
        outcome = (
            row.get("reason") or f"{row['first_seconds']:.2f} s, and {row['again_seconds']:.2f} s on a second call"
        )
        results.say(f"{name}: {outcome}")
    if "gemm_4k" in graphs:
        results.say("\n" + "\n".join(amd_gemm.table(amd_gemm.TARGETS, ["bfloat16"], amd_gemm.ORDERS)))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    has_gpu = torch.cuda.is_available()
    target = target_for([torch.empty(1, device="cuda")]).name if has_gpu else amd_gemm.TARGETS[0]
    results = Results(arguments.output, {"flydsl": flydsl.__version__, "torch": torch.__version__, "cores": CORES})
    for each in arguments.workloads:
        results.workloads[each.name] = {"suite": peers.SUITE_OF.get(each.name), "family": each.family, "status": "ok"}
    if has_gpu:
        time_on_gpu(arguments.workloads, arguments, results)
    else:
        results.say("There is no GPU here, so no kernel is timed.")
    if not arguments.timing_only:
        traced = {workload.name: trace(workload, target, results) for workload in arguments.workloads}
        graphs = {name: functions for name, functions in traced.items() if functions is not None}
        if has_gpu:
            report_calls_and_tuning(list(graphs), arguments, results)
        report_offline(graphs, list(dict.fromkeys([*amd_gemm.TARGETS, target])), arguments.timeout, results)
    print(f"\nSaved results.json, table.txt and chart.svg in {arguments.output}")
    return 0 if results.all_well else 1


if __name__ == "__main__":
    sys.exit(main())
