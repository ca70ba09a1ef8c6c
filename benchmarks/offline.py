"""What can be measured without a GPU. Each function expects a new process, with nothing imported or cached."""

from __future__ import annotations

import importlib
import os
import pickle
import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

_IMPORTS = ("mlir.ir", "mlir.passmanager", "flydsl.expr", "flydsl.compiler", "flydsl.lower", "flydsl.runtime.program")
_ACCESS = re.compile(r"^\s*(?:global|buffer|flat)_(load|store)_(\w+)", re.MULTILINE)
_BITS = {"byte": 8, "short": 16, "dword": 32, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}


def _import_seconds(target: str) -> float:
    start = time.perf_counter()
    for module in (*_IMPORTS, *(["llvmlite.binding"] if target.startswith("gfx") else [])):
        importlib.import_module(module)
    return time.perf_counter() - start


def access_widths(assembly: str) -> dict[str, dict[str, int]]:
    """How many global loads and stores of each width, in bits, CDNA assembly has."""
    found: dict[str, Counter[int]] = {"load": Counter(), "store": Counter()}
    for direction, suffix in _ACCESS.findall(assembly):
        found[direction][max((bits for word, bits in _BITS.items() if word in suffix), default=0)] += 1
    return {
        direction: {str(bits): count for bits, count in sorted(counts.items(), reverse=True)}
        for direction, counts in found.items()
    }


def cold_compile(pickled_functions: Sequence[bytes], target: str, cache: str) -> dict[str, Any]:
    """From a workload's graphs to binaries. The graphs come pickled, because loading them imports flydsl."""
    os.environ["FLYDSL_RUNTIME_CACHE_DIR"] = cache
    imports = _import_seconds(target)
    from flydsl.runtime.program import compile_function

    functions = [pickle.loads(data) for data in pickled_functions]
    start, cpu_start = time.perf_counter(), time.process_time()
    programs = [compile_function(function, target) for function in functions]
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    kernels = [kernel for program in programs for kernel in program.kernels]
    return {**times, "import_seconds": imports, "kernels": [_facts(kernel, target) for kernel in kernels]}


def _facts(kernel: Any, target: str) -> dict[str, Any]:
    facts = {"name": kernel.name, "plan": str(kernel.plan)}
    if target.startswith("gfx"):
        resources = kernel.resources
        facts.update(registers=resources.registers, spills=resources.spills, scratch_bytes=resources.scratch_bytes)
        facts.update(access_widths(kernel.assembly))
    return facts


def simulated_softmax(cache: str, target: str = "gfx942") -> dict[str, Any]:
    os.environ.update(FLYDSL_RUNTIME_CACHE_DIR=cache, FLYDSL_DEVICE="simulator")
    _import_seconds(target)
    import numpy as np

    import flydsl.graph as fg

    x = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
    program = fg.jit(lambda x: fg.softmax(x)).compile(x, target=target)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = program(x)
        seconds.append(time.perf_counter() - start)
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(result, powers / powers.sum(-1, keepdims=True), rtol=1e-5)
    return {"target": target, "first_seconds": seconds[0], "again_seconds": seconds[1]}
