"""Asks NVIDIA's assembler, where one is installed, what a kernel's PTX will use."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from flydsl.backend.codegen.resources import Usage
from flydsl.errors import CompileError

_IN_WHEELS = ("nvidia/cu13/bin", "nvidia/cuda_nvcc/bin", "triton/backends/nvidia/bin")


def find_ptxas() -> str | None:
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    wheels = [os.path.join(root, folder) for root in sys.path if root for folder in _IN_WHEELS]
    return shutil.which("ptxas") or shutil.which("ptxas", path=os.pathsep.join([f"{toolkit}/bin", *wheels]))


def assemble(ptx: str, name: str) -> Usage | None:
    """None without a `ptxas` that is new enough; raises if it finds fault with the PTX."""
    ptxas, chip = find_ptxas(), re.search(r"^\.target (\w+)", ptx, re.MULTILINE)
    if ptxas is None or chip is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [os.path.abspath(ptxas), f"-arch={chip[1]}", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    report = result.stdout + result.stderr
    if "Unsupported .version" in report or "is not defined for option" in report:
        return None
    if result.returncode:
        raise CompileError(f"ptxas refuses {name}: {report.strip()[:1000]}")

    def count(what: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {what}", report)), default=0)

    return Usage(
        registers=count("registers"),
        spills=count("bytes spill stores") // 4,
        scratch_bytes=count("bytes stack frame"),
        static_shared_bytes=count("bytes smem"),
    )
