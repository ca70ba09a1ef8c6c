"""Starts Python processes that see an emulated AMD GPU."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.amd_emulator.stub_library import shared_library

ROOT = Path(__file__).resolve().parents[2]
ARCHITECTURES = ("gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250")


class Run(NamedTuple):
    status: int
    output: str
    launches: list[str]  # `NAME grid=4,1,1 block=256,1,1 instructions=N` for each code object that ran to its end


def runtime_library():
    """The path of the stand-in libamdhip64.so, which is built on first use."""

    def source():  # from a child process, so that this one need not import hip
        command = [sys.executable, "-B", "-m", "tests.amd_emulator.hip_runtime"]
        return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout

    return shared_library("libamdhip64.so", source, key=Path(__file__).with_name("hip_runtime.py").read_text())


def environment(arch):
    """The variables under which a process, and each of its children, has a GPU of its own."""
    hidden = ("ARCH", "FLYDSL_GPU_ARCH", "FLYDSL_DEVICE", "FLY_TEST_DEVICE", "PYTEST_", "CUDA_VISIBLE_DEVICES")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)} | {
        "ROCM_PATH": str(runtime_library().parents[1]),
        "FLYDSL_HIP_LIBRARY": str(runtime_library()),  # rather than that of a ROCm build of PyTorch
        "HIP_EMULATOR_ARCH": arch,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


def run_emulated(arch, *arguments, timeout=3600):
    """Runs `python ARGUMENTS` from the project's root."""
    with tempfile.NamedTemporaryFile("r", suffix=".log") as log:
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=environment(arch) | {"HIP_EMULATOR_LOG": log.name},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        return Run(result.returncode, result.stdout, log.read().splitlines())
