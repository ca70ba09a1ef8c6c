"""ROCm/FlyDSL's logger, and its table of shared-memory sizes."""

from __future__ import annotations

import logging

from flydsl.errors import TargetError
from flydsl.targets import TARGETS

SMEM_CAPACITY_MAP = {name: target.shared_bytes for name, target in TARGETS.items()}


def log() -> logging.Logger:
    return logging.getLogger("flydsl")


def check_smem_capacity(allocated_bytes: int, arch: str | None = None) -> None:
    """Refuses more than the chip has. An unknown chip is not checked."""
    if arch in SMEM_CAPACITY_MAP and allocated_bytes > (room := SMEM_CAPACITY_MAP[arch]):
        raise TargetError(f"this needs {allocated_bytes:,} B of shared memory; {arch} has {room:,} B")
