"""Which target a call is compiled for, and on which device it runs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flydsl.backend.devices.device import Gpu, gpus
from flydsl.errors import ArgumentError, TargetError
from flydsl.runtime import environment
from flydsl.targets import TARGETS, Target

if TYPE_CHECKING:
    from flydsl.runtime.arrays.description import Array

FALLBACK_TARGET = "gfx942"
VENDORS = ("amd", "nvidia")


@dataclass(frozen=True)
class Place:
    """`home` holds the data (None: the host) and `gpu` runs the kernels (None: the simulator)."""

    home: Gpu | None
    gpu: Gpu | None
    current_stream: Callable[[], int]
    borrows: bool = False  # whether kernels use DLPack arrays where they lie


def default_target() -> Target:
    """What the environment asks for, else the machine's GPU, else gfx942."""
    if requested := environment.requested_target():
        return requested
    found = (gpu.target for vendor in VENDORS for gpu in gpus(vendor) if gpu.target is not None)
    own, override = next(found, None), environment.hsa_override()
    if override is not None and (own is None or own.name != override.name):
        return override
    return own or TARGETS[FALLBACK_TARGET]


def home_of(arrays: Sequence[Array]) -> Gpu | None:
    for array in arrays[1:]:
        if array.gpu is not arrays[0].gpu:
            here, there = (item.gpu or "the host" for item in (array, arrays[0]))
            raise ArgumentError(f"{array.name}: is on {here}, but {arrays[0].name} is on {there}; move one of them")
    return arrays[0].gpu if arrays else None


def choose_target(arrays: Sequence[Array]) -> Target:
    home = home_of(arrays)
    if home is None or environment.simulator_forced():
        return default_target()
    if environment.flag("COMPILE_ONLY") and (requested := environment.requested_target()):
        return requested
    if home.target is None:
        raise TargetError(f"{arrays[0].name}: is on {home}; flydsl generates code for {', '.join(TARGETS)}")
    return home.target


def _runs(gpu: Gpu, target: Target) -> bool:
    return gpu.target is not None and gpu.target.runs(target)


def matching_gpu(target: Target) -> Gpu | None:
    """The GPU that takes host arrays for this target: one of its own kind, or else a later one that reads its PTX."""
    if environment.simulator_forced():
        return None
    able = [gpu for gpu in gpus(target.vendor) if _runs(gpu, target)]
    return min(able, key=lambda gpu: not is_own_chip(gpu, target), default=None)


def is_own_chip(gpu: Gpu, target: Target) -> bool:
    return gpu.target is not None and gpu.target.name == target.name


def place(arrays: Sequence[Array], target: Target) -> Place:
    home = home_of(arrays)
    if home is None:
        # A host pointer does not say how much there is to copy.
        copyable = all(array.kind != "pointer" for array in arrays)
        return Place(None, matching_gpu(target) if copyable else None, int)
    if environment.simulator_forced():
        return Place(home, None, int)
    if not _runs(home, target):
        raise TargetError(f"{arrays[0].name}: is on {home}, but the program was compiled for {target}")
    return Place(home, home, _stream_getter(home, arrays), any(array.kind == "dlpack" for array in arrays))


def _stream_getter(gpu: Gpu, arrays: Sequence[Array]) -> Callable[[], int]:
    """PyTorch's current stream, unless all the data came by DLPack."""
    torch = sys.modules.get("torch")
    if torch is None or all(array.kind == "dlpack" for array in arrays) or not torch.cuda.is_initialized():
        return int
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # ten times faster than the public way
    if raw is not None:
        return functools.partial(raw, gpu.ordinal)
    return lambda: torch.cuda.current_stream(gpu.ordinal).cuda_stream
