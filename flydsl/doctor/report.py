"""Runs the checks, and writes the report as it grows, so that a crash or a hang leaves its place on record."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from flydsl.backend.devices.device import Gpu, discovery_failure, gpus
from flydsl.backend.nvidia.ptxas import find_ptxas
from flydsl.doctor import checks
from flydsl.doctor.probes import PROBES, Probe
from flydsl.errors import FlyError
from flydsl.files import write_atomically
from flydsl.runtime import cache, placement
from flydsl.targets import TARGETS, Target
from flydsl.version import __version__

_PACKAGES = ("numpy", "ml_dtypes", "xtc-mlir-python-bindings", "llvmlite", "hip-python", "cuda-bindings", "torch")
_VARIABLES = {"ARCH", "COMPILE_ONLY", "HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK", "ROCM_PATH", "ROCM_HOME"}
_VARIABLES |= {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}


class Report:
    def __init__(self, path: Path) -> None:
        self._path, self._text = path, ""
        self.failures = 0

    def say(self, line: str) -> None:
        self._text += line + "\n"
        self._save()
        print(line, flush=True)

    def item(self, label: str, text: object) -> None:
        self.say(f"  {label:42}{text}")

    def fail(self, label: str, reason: str) -> None:
        self.failures += 1
        self.item(label, f"FAILS: {reason}")

    def check(self, label: str, check: Callable[..., str], *arguments: Any) -> None:
        self._save(f"  {label:42}DID NOT FINISH\n")
        try:
            outcome = check(*arguments)
        except Exception as error:  # whatever went wrong is what the report is for
            self.fail(label, error.message if isinstance(error, FlyError) else f"{type(error).__name__}: {error}")
        else:
            self.item(label, outcome)

    def _save(self, ending: str = "") -> None:
        write_atomically(self._path, (self._text + ending).encode())


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_software(report: Report) -> None:
    report.say(f"flydsl {__version__}, Python {platform.python_version()}, {platform.platform()}")
    for package in _PACKAGES:
        report.item(package, _version(package))
    report.item("ptxas", find_ptxas() or "not found (it only reports registers)")
    report.item("cache", cache.folder())
    for name, value in sorted(os.environ.items()):
        if name in _VARIABLES or name.startswith("FLYDSL_"):
            report.item(name, value)


def _describe_gpus(report: Report) -> list[Gpu]:
    """Returns the first GPU of each supported chip."""
    firsts: dict[str, Gpu] = {}
    report.say("\nDevices")
    for vendor in placement.VENDORS:
        if reason := discovery_failure(vendor):
            report.fail(f"{vendor.upper()} GPUs", reason)
        for gpu in gpus(vendor):
            report.item(str(gpu) + " ", f"{gpu.memory_bytes / 2**30:.0f} GiB, {_capacity(gpu.target)}")
            if gpu.target is not None:
                firsts.setdefault(gpu.target.name, gpu)
        for label, text in gpus(vendor)[0].software().items() if gpus(vendor) else ():
            report.item(label, text)
    if not any(map(gpus, placement.VENDORS)):
        report.say("  No GPU was found. Reaching one needs its driver, and hip-python or cuda-bindings.")
    report.item("default target", placement.default_target())
    return list(firsts.values())


def _capacity(target: Target | None) -> str:
    if target is None:
        return "not supported"
    return f"target {target}, {target.units} units, {target.shared_bytes // 1024} KiB shared, {target.wave} lanes"


def _label(probe: Probe) -> str:
    return f"{probe.plan.__name__}: {probe.subject}"


@contextlib.contextmanager
def _poisoned_outputs() -> Iterator[None]:
    before = os.environ.get("FLYDSL_SANITIZE")
    os.environ["FLYDSL_SANITIZE"] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ["FLYDSL_SANITIZE"]
        else:
            os.environ["FLYDSL_SANITIZE"] = before


def _pytorch_for(gpu: Gpu) -> Any:
    """None unless PyTorch is installed, and can use this GPU."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return torch if torch.cuda.is_available() and bool(torch.version.hip) == (gpu.vendor == "amd") else None


def examine(path: Path, with_times: bool) -> int:
    """Returns the number of failures."""
    report = Report(path)
    _describe_software(report)
    found = _describe_gpus(report)
    report.say("\nTargets")
    for name, target in TARGETS.items():
        report.check(name, checks.runs_on_target, target)
    for target in [gpu.target for gpu in found if gpu.target] or [placement.default_target()]:
        report.say(f"\nPlans for {target} on {placement.matching_gpu(target) or 'the simulator'}, against NumPy")
        with _poisoned_outputs():
            for probe in PROBES:
                report.check(_label(probe), checks.agrees_with_numpy, probe, target)
    with_pytorch = [(gpu, torch) for gpu in found if (torch := _pytorch_for(gpu))]
    for gpu, torch in with_pytorch:
        report.say(f"\nWith PyTorch on {gpu}")
        report.check("streams", checks.works_in_pytorchs_streams, torch, gpu)
        for probe in PROBES if with_times else ():
            report.check(_label(probe), checks.time_beside_pytorch, probe, torch, gpu)
    if with_times and not with_pytorch:
        report.say("\nNothing was timed: that needs a GPU, and a PyTorch that can use it.")
    report.say(f"\n{report.failures or 'No'} {'check' if report.failures == 1 else 'checks'} failed.")
    return report.failures
