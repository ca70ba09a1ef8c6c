"""The table of targets. Nothing else knows a wave size or a memory limit."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from flydsl.errors import TargetError

KIB = 1024


@dataclass(frozen=True, repr=False)
class Target:
    """A chip. The target of a GPU in this machine has that GPU's own `units` and `shared_bytes`."""

    name: str
    vendor: Literal["amd", "nvidia"]
    wave: int
    shared_bytes: int  # the most that one block may use
    banks: int  # of 4 bytes each
    register_file: int  # 32-bit vector registers in one compute unit
    max_registers: int  # for one thread
    units: int  # compute units, by default of the usual card; heuristics size their grids by it
    threads_per_unit: int
    matrix: Literal["mfma", "wmma", "mma.sync", "wgmma"]
    fp8: Literal["fnuz", "ocp"] | None  # the flavour that the hardware converts
    max_cluster: int = 1  # blocks that can read each other's shared memory
    max_threads: int = 1024  # in one block
    access_bytes: int = 16  # the widest load or store of one thread
    isa: str = ""  # the target whose instructions this one has; by default, its own name
    max_multicast: int = 1  # blocks in an AMD cluster, which share loads and a barrier but no memory

    def __post_init__(self) -> None:
        object.__setattr__(self, "isa", self.isa or self.name)

    def __repr__(self) -> str:
        return self.name

    @property
    def lineage(self) -> tuple[str, ...]:
        """Its name, then those of the targets whose kernel source also suits it, the nearest first."""
        return tuple(dict.fromkeys((self.name, self.isa, "sm_80" if self.isa == "sm_89" else self.isa)))

    def runs(self, other: Target) -> bool:
        """Whether this chip takes binaries for `other`. PTX runs on later chips too, unless it is sm_90's."""
        if self.vendor == other.vendor == "nvidia" and other.name != "sm_90":
            return _capability(other.name) <= _capability(self.name)
        return self.name == other.name


def _capability(name: str) -> int:
    return int(name.removeprefix("sm_"))


_GFX1100 = Target("gfx1100", "amd", 32, 64 * KIB, 32, 192 * KIB, 256, 48, 2048, "wmma", None)
_GFX1201 = Target("gfx1201", "amd", 32, 64 * KIB, 32, 192 * KIB, 256, 32, 2048, "wmma", "ocp")
_SM_80 = Target("sm_80", "nvidia", 32, 163 * KIB, 32, 64 * KIB, 255, 108, 2048, "mma.sync", None)
_SM_89 = Target("sm_89", "nvidia", 32, 99 * KIB, 32, 64 * KIB, 255, 128, 1536, "mma.sync", "ocp")

TARGETS = {
    target.name: target
    for target in (
        Target("gfx942", "amd", 64, 64 * KIB, 32, 128 * KIB, 512, 304, 2048, "mfma", "fnuz"),
        Target("gfx950", "amd", 64, 160 * KIB, 64, 128 * KIB, 512, 256, 2048, "mfma", "ocp"),
        Target("gfx90a", "amd", 64, 64 * KIB, 32, 128 * KIB, 512, 104, 2048, "mfma", None),
        _GFX1100,
        replace(_GFX1100, name="gfx1101", units=30),
        replace(_GFX1100, name="gfx1151", units=20),
        replace(_GFX1201, name="gfx1200", units=16),
        _GFX1201,
        Target("gfx1250", "amd", 32, 320 * KIB, 64, 128 * KIB, 512, 256, 2048, "wmma", "ocp", max_multicast=16),
        _SM_80,
        replace(_SM_80, name="sm_86", shared_bytes=99 * KIB, units=82, threads_per_unit=1536),
        _SM_89,
        Target("sm_90", "nvidia", 32, 227 * KIB, 32, 64 * KIB, 255, 132, 2048, "wgmma", "ocp", max_cluster=8),
        replace(_SM_89, name="sm_100", shared_bytes=227 * KIB, units=148, threads_per_unit=2048),
        replace(_SM_89, name="sm_120", units=170),
    )
}
# The rest of RDNA 3 and 3.5, whose register file is smaller. A code object has to name its exact chip.
_SMALL_RDNA3 = ("gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153")


def target_of_chip(chip: str) -> Target | None:
    """The target that is safe for a chip, listed or not. None if flydsl knows nothing of the chip's family."""
    if chip in TARGETS:
        return TARGETS[chip]
    if chip in _SMALL_RDNA3:
        return replace(_GFX1100, name=chip, register_file=128 * KIB, units=8)
    if re.fullmatch(r"sm_[0-9]{2,4}", chip):
        portable = [each for each in TARGETS.values() if each.matrix == "mma.sync"]
        return next((each for each in reversed(portable) if _capability(each.name) <= _capability(chip)), None)
    return None


def get_target(target: str | Target, argument: str = "target") -> Target:
    if isinstance(target, Target):
        return target
    found = target_of_chip(target) if isinstance(target, str) else None
    if found is None:
        raise TargetError(f"{argument}: {target!r} is not a known target; use one of {', '.join(TARGETS)}")
    return found
