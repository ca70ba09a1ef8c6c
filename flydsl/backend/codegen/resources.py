"""What a kernel takes of a compute unit, and how many of its blocks therefore fit in one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from flydsl.targets import Target

SIMDS_PER_UNIT = 4


@dataclass(frozen=True)
class Usage:
    """Facts about machine code. None means unknown: PTX has no registers until it is assembled."""

    registers: int | None = None  # vector registers of one thread, accumulators included
    scalar_registers: int | None = None
    spills: int | None = None  # 32-bit registers that were moved to memory
    scratch_bytes: int | None = None  # private memory of one thread: spills, and arrays with run-time indices
    static_shared_bytes: int = 0


class _Rules(NamedTuple):
    """How a unit hands out what it has."""

    register_step: int
    scalar_file: int | None = None  # of one SIMD, where it can run out
    full_blocks: int = 1  # blocks that can each have all the shared memory that a block may ask for
    reserved_shared: int = 0  # what the driver adds to each block
    max_blocks: int = 32


_RULES = {
    "gfx90a": _Rules(8, scalar_file=800),
    "gfx942": _Rules(8, scalar_file=800),
    "gfx950": _Rules(8, scalar_file=800),
    "gfx1100": _Rules(24, full_blocks=2),
    "gfx1201": _Rules(24, full_blocks=2),
    "gfx1250": _Rules(16),
    "sm_80": _Rules(8, reserved_shared=1024),
    "sm_86": _Rules(8, reserved_shared=1024, max_blocks=16),
    "sm_89": _Rules(8, reserved_shared=1024, max_blocks=24),
    "sm_90": _Rules(8, reserved_shared=1024),
    "sm_100": _Rules(8, reserved_shared=1024),
}
_NAMES = {"amd": ("VGPR", "SGPR", "LDS"), "nvidia": ("registers", "", "shared memory")}


@dataclass(frozen=True)
class Resources:
    """`occupancy` is the share of a unit's threads that can be resident; `limiter` is what keeps it from rising."""

    registers: int | None
    scalar_registers: int | None
    spills: int | None
    scratch_bytes: int | None
    shared_bytes: int
    blocks_per_unit: int | None
    occupancy: float | None
    limiter: str | None

    def __str__(self) -> str:
        shared = f"{self.shared_bytes:,} B shared"
        if self.registers is None:
            return f"registers unknown (no NVIDIA driver or ptxas), {shared}"
        parts = [f"{self.registers} registers"]
        if self.scalar_registers is not None:
            parts.append(f"{self.scalar_registers} scalar")
        parts += [shared, f"{self.spills} spills" if self.spills else "no spills"]
        if self.scratch_bytes:
            parts.append(f"{self.scratch_bytes:,} B scratch")
        if self.occupancy is not None:
            parts.append(f"occupancy {self.occupancy:.0%} (limited by {self.limiter})")
        return ", ".join(parts)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _block_limits(target: Target, usage: Usage, registers: int, waves: int, shared_bytes: int) -> dict[str, int]:
    rules = _RULES.get(target.name) or _RULES[target.isa]
    if target.isa == "gfx1100":  # the step is a 64th of a SIMD's file, which is smaller on some chips
        rules = rules._replace(register_step=target.register_file // (64 * SIMDS_PER_UNIT * target.wave))
    vector, scalar, shared = _NAMES[target.vendor]
    limits = {"threads": target.threads_per_unit // (waves * target.wave), "blocks": rules.max_blocks}
    per_lane = target.register_file // (SIMDS_PER_UNIT * target.wave)
    limits[vector] = SIMDS_PER_UNIT * (per_lane // _round_up(max(registers, 1), rules.register_step)) // waves
    if rules.scalar_file and usage.scalar_registers:
        limits[scalar] = SIMDS_PER_UNIT * (rules.scalar_file // usage.scalar_registers) // waves
    if shared_bytes:
        capacity = rules.full_blocks * (target.shared_bytes + rules.reserved_shared)
        limits[shared] = capacity // (shared_bytes + rules.reserved_shared)
    return limits


def resources(target: Target, usage: Usage, threads: int | None, dynamic_shared_bytes: int = 0) -> Resources:
    """`threads` is the size of a block, or None when only a launch will tell."""
    shared_bytes = usage.static_shared_bytes + dynamic_shared_bytes
    known = (usage.registers, usage.scalar_registers, usage.spills, usage.scratch_bytes, shared_bytes)
    if usage.registers is None or not threads:
        return Resources(*known, None, None, None)
    waves = _round_up(threads, target.wave) // target.wave
    limits = _block_limits(target, usage, usage.registers, waves, shared_bytes)
    limiter = min(limits, key=limits.__getitem__)
    blocks = limits[limiter]
    return Resources(*known, blocks, blocks * waves * target.wave / target.threads_per_unit, limiter)
