"""One HIP runtime in a process, with stand-ins for the copy in PyTorch's wheel and for the one in /opt/rocm."""

import os
import subprocess
import sys

import pytest

from tests.amd_emulator.runner import ROOT
from tests.amd_emulator.stub_library import shared_library

pytest.importorskip("hip")
SOURCE = """
int hipRuntimeGetVersion(int *version) {{ *version = {version}; return 0; }}
int hipInit(unsigned flags) {{ return 0; }}
int hipGetDeviceCount(int *count) {{ *count = 0; return 0; }}
"""
WHEEL, SYSTEM = 70200000, 60400000
PRELUDE = """
from flydsl import DeviceError
from flydsl.backend.amd import hip_library
from flydsl.backend.devices.device import discovery_failure, gpus, mapped_libraries
from hip import hip
"""


def runtime(version):
    return shared_library("libamdhip64.so", SOURCE.format(version=version))


@pytest.fixture
def run(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/lib").symlink_to(runtime(WHEEL).parent)
    (tmp_path / "torch/__init__.py").write_text("import ctypes; ctypes.CDLL(__path__[0] + '/lib/libamdhip64.so')")

    def run(script, system=SYSTEM, wheel=True, **variables):
        paths = [str(tmp_path)] * wheel + [str(ROOT)]
        variables = {"FLYDSL_HIP_LIBRARY": "", "ROCM_PATH": str(runtime(system).parents[1])} | variables
        script = PRELUDE + ("" if wheel else "hip_library._of_pytorch = lambda: None\n") + script
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()

    return run


REPORT = "; hip_library.require_one_runtime(); print(hip.hipRuntimeGetVersion()[1], len(mapped_libraries('libamdhip')))"


@pytest.mark.parametrize("order", ["import torch; gpus('amd')", "gpus('amd'); import torch"])
def test_pytorchs_runtime_is_the_only_one_in_either_order(run, order):
    assert run(order + REPORT) == f"{WHEEL} 1"


def test_without_a_copy_in_pytorch_it_is_the_systems(run):
    assert run("gpus('amd')" + REPORT, wheel=False) == f"{SYSTEM} 1"


def test_two_runtimes_are_refused_unless_one_is_named(run):
    script = "hip.hipInit(0); import torch; gpus('amd')\ntry: hip_library.require_one_runtime()\n"
    script += "except DeviceError as error: print(error)"
    assert "this process has 2 HIP runtimes" in run(script)
    assert run(script, FLYDSL_HIP_LIBRARY=str(runtime(SYSTEM))) == ""


def test_the_reason_why_there_is_no_gpu_is_kept(run):
    script = "print(discovery_failure('amd'))"
    assert run(script, system=60200000, wheel=False) == "its HIP runtime is 6.2, and flydsl needs 6.3 or later"
    assert "missing.so: cannot open" in run(script, FLYDSL_HIP_LIBRARY="missing.so")
