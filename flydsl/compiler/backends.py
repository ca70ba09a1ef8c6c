"""The code generators, with the default target filled in."""

from __future__ import annotations

from flydsl.backend.codegen import registry
from flydsl.backend.codegen.binaries import BaseBackend, GPUTarget
from flydsl.backend.codegen.registry import register_backend
from flydsl.runtime.placement import default_target
from flydsl.targets import TARGETS

__all__ = ["BaseBackend", "GPUTarget", "compile_backend_name", "get_backend", "register_backend"]


def compile_backend_name() -> str:
    """FLYDSL_COMPILE_BACKEND, else "rocm" or "cuda" as the default target needs."""
    return registry.backend_name(default_target().name)


def get_backend(name: str | None = None, *, arch: str = "") -> BaseBackend:
    """Without `arch`: the default target if it is of that back end's vendor, and else the vendor's first."""
    if not arch:
        candidates = [default_target(), *TARGETS.values()]
        vendor = registry.backend_class(name or compile_backend_name()).vendor
        arch = next((target for target in candidates if target.vendor == vendor), candidates[0]).name
    return registry.get_backend(name, arch=arch)
