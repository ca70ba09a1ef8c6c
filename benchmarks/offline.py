"""What can be measured without a GPU. Each function expects a new process, with nothing imported or cached."""

from __future__ import annotations

import importlib
import os
import pickle
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.amd_code import access_widths, main_loop

_IMPORTS = ("mlir.ir", "mlir.passmanager", "flydsl.expr", "flydsl.compiler", "flydsl.runtime.program.program")
SOFTMAX, PRODUCT = "512x1024 float32 softmax", "512x512x512 bfloat16 product"


def _import_seconds(target: str) -> float:
    start = time.perf_counter()
    for module in ("ml_dtypes", *_IMPORTS, *(["llvmlite.binding"] if target.startswith("gfx") else [])):
        importlib.import_module(module)
    return time.perf_counter() - start


def cold_compile(pickled_functions: Sequence[bytes], target: str, cache: str) -> dict[str, Any]:
    """From a workload's graphs to binaries. The graphs come pickled, because loading them imports flydsl."""
    os.environ["FLYDSL_RUNTIME_CACHE_DIR"] = cache
    imports = _import_seconds(target)
    from flydsl.runtime.program.program import compile_function

    functions = [pickle.loads(data) for data in pickled_functions]
    start, cpu_start = time.perf_counter(), time.process_time()
    programs = [compile_function(function, target) for function in functions]
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    kernels = [kernel for program in programs for kernel in program.kernels]
    return {**times, "import_seconds": imports, "kernels": [_facts(kernel, target) for kernel in kernels]}


def _facts(kernel: Any, target: str) -> dict[str, Any]:
    facts = {"name": kernel.name, "plan": str(kernel.plan)}
    if target.startswith("gfx"):
        resources, loop = kernel.resources, main_loop(kernel.assembly)
        facts.update(registers=resources.registers, spills=resources.spills, scratch_bytes=resources.scratch_bytes)
        facts.update(access_widths(kernel.assembly), main_loop=loop and loop._asdict())
    return facts


def simulated(name: str, cache: str, target: str = "gfx942") -> dict[str, Any]:
    os.environ.update(FLYDSL_RUNTIME_CACHE_DIR=cache, FLYDSL_DEVICE="simulator")
    _import_seconds(target)
    import numpy as np

    import flydsl.graph as fg

    x = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
    if name == SOFTMAX:
        function, tolerance = fg.jit(lambda x: fg.softmax(x)), 1e-5
    else:
        function, tolerance = fg.jit(lambda x: x[:, :512] @ x[:, 512:]), 2.0**-7
        x = x.astype(fg.bfloat16.numpy)
    program = function.compile(x, target=target)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = program(x)
        seconds.append(time.perf_counter() - start)
    expected = function.reference(x).astype(np.float64)
    np.testing.assert_allclose(result.astype(np.float64), expected, tolerance, tolerance * np.abs(expected).mean())
    return {"target": target, "first_seconds": seconds[0], "again_seconds": seconds[1]}
