"""The table of targets. Nothing else knows a wave size or a memory limit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from flydsl.errors import TargetError

KIB = 1024


@dataclass(frozen=True, repr=False)
class Target:
    name: str
    vendor: Literal["amd", "nvidia"]
    wave: int
    shared_bytes: int  # the most that one block may use
    banks: int  # of 4 bytes each
    register_file: int  # 32-bit vector registers in one compute unit
    max_registers: int  # for one thread
    units: int  # compute units of the usual card; heuristics size their grids by it
    threads_per_unit: int
    matrix: Literal["mfma", "wmma", "mma.sync", "wgmma"]
    fp8: Literal["fnuz", "ocp"] | None  # the flavour that the hardware converts
    max_cluster: int = 1
    max_threads: int = 1024  # in one block
    access_bytes: int = 16  # the widest load or store of one thread

    def __repr__(self) -> str:
        return self.name


TARGETS = {
    target.name: target
    for target in (
        Target("gfx942", "amd", 64, 64 * KIB, 32, 128 * KIB, 512, 304, 2048, "mfma", "fnuz"),
        Target("gfx950", "amd", 64, 160 * KIB, 64, 128 * KIB, 512, 256, 2048, "mfma", "ocp"),
        Target("gfx1100", "amd", 32, 64 * KIB, 32, 192 * KIB, 256, 48, 2048, "wmma", None),
        Target("gfx1201", "amd", 32, 64 * KIB, 32, 192 * KIB, 256, 32, 2048, "wmma", "ocp"),
        Target("gfx1250", "amd", 32, 320 * KIB, 64, 128 * KIB, 512, 256, 2048, "wmma", "ocp"),
        Target("sm_80", "nvidia", 32, 163 * KIB, 32, 64 * KIB, 255, 108, 2048, "mma.sync", None),
        Target("sm_90", "nvidia", 32, 227 * KIB, 32, 64 * KIB, 255, 132, 2048, "wgmma", "ocp", max_cluster=8),
    )
}


def get_target(target: str | Target, argument: str = "target") -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in TARGETS:
        raise TargetError(f"{argument}: {target!r} is not a known target; use one of {', '.join(TARGETS)}")
    return TARGETS[target]
