"""How long a model of `benchmarks.models` takes to give its first result in a new process.

    python -m benchmarks.starts [--model gpt2] [--phase prefill] [--backends eager flydsl inductor] [--repeats 3]

Each backend starts once with empty caches, and then again with what that left. The backends take turns, and the fastest
of the later starts counts. The first call includes importing the backend; the process also makes the model.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import models

_CACHES = ("FLYDSL_RUNTIME_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def first_call(model: str, phase: str, backend: str) -> float:
    import torch

    begun = []

    def wrap(function):
        begun.append(time.perf_counter())
        if backend == "flydsl":
            import flydsl.torch  # noqa: F401
        return torch.compile(function, backend=backend)

    models.make_step(models.Case(model, phase, "plain"), tiny=not torch.cuda.is_available(), wrap=wrap)()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - begun[0]


def start(model: str, phase: str, backend: str, folder: Path) -> tuple[float, float]:
    """The seconds of the first call, and of the whole process."""
    code = f"from benchmarks.starts import first_call; print(first_call({model!r}, {phase!r}, {backend!r}))"
    environment, begun = os.environ | {name: str(folder / name) for name in _CACHES}, time.perf_counter()
    printed = subprocess.run([sys.executable, "-c", code], env=environment, check=True, stdout=subprocess.PIPE).stdout
    return float(printed.split()[-1]), time.perf_counter() - begun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--phase", default="prefill", choices=models.PHASES)
    parser.add_argument("--backends", nargs="+", default=["eager", "flydsl", "inductor"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    times: dict[str, list[tuple[float, float]]] = {backend: [] for backend in options.backends}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(1 + options.repeats):
            for backend, found in times.items():
                found.append(start(options.model, options.phase, backend, Path(folder, backend)))
                print(f"{backend}: first call {found[-1][0]:.2f} s, process {found[-1][1]:.2f} s", flush=True)
    print("\n| Backend | First call, cold | First call, warm | Process, warm |\n|---|---|---|---|")
    for backend, (cold, *warm) in times.items():
        calls, processes = zip(*warm, strict=True)
        print(f"| {backend} | {cold[0]:.1f} s | {min(calls):.1f} s | {min(processes):.1f} s |")


if __name__ == "__main__":
    main()
