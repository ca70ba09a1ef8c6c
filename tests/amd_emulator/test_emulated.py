"""Runs every test that is marked `emulated` once more, as AMD machine code, on each AMD target."""

import importlib.util
import os
import re

import pytest

from flydsl.backend.devices.device import gpus
from tests.amd_emulator.runner import ARCHITECTURES, ROOT, run_emulated

# Collecting only these files saves each run the import of all the others.
MARKED = [
    path.relative_to(ROOT).as_posix()
    for path in sorted((ROOT / "tests").rglob("test_*.py"))
    if re.search(r"mark\.emulated\b", path.read_text())
]


@pytest.mark.skipif("HIP_EMULATOR_ARCH" in os.environ, reason="already under the emulator")
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_marked_tests_pass_as_machine_code(arch, pytestconfig):
    if not all(map(importlib.util.find_spec, ["hip", "tinygrad", "msgpack"])):
        assert gpus("amd") or gpus("nvidia"), "the emulator needs the project's `test` extra"
        pytest.skip("this GPU machine lacks the emulator's packages")
    rotate = ["--rotate"] * pytestconfig.getoption("--rotate")
    run = run_emulated(arch, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "emulated", *rotate, *MARKED)
    assert run.status == 0, run.output[-8000:]
    assert run.launches and all(re.search(r" instructions=[1-9]", line) for line in run.launches)
