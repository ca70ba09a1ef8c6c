"""Facts about the default target, for kernels that choose their constants before they are traced."""

from __future__ import annotations

from flydsl.runtime.placement import default_target
from flydsl.targets import TARGETS

__all__ = ["get_rocm_arch", "get_warp_size", "is_rdna_arch"]


def get_rocm_arch() -> str:
    """The name of the target that host arrays are compiled for. On an NVIDIA machine it starts with "sm_"."""
    return default_target().name


def is_rdna_arch(arch: str | None = None) -> bool:
    """gfx1250 has 32 lanes too, but is of the data-centre line."""
    return (arch or get_rocm_arch()).lower().startswith(("gfx10", "gfx11", "gfx120"))


def get_warp_size(arch: str | None = None) -> int:
    name = (arch or get_rocm_arch()).lower()
    if name not in TARGETS:  # a chip that flydsl does not compile for has the lanes of its family
        name = "sm_80" if name.startswith("sm_") else "gfx1100" if name[:5] in ("gfx10", "gfx11", "gfx12") else "gfx942"
    return TARGETS[name].wave
