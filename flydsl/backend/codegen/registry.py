"""Code generators by name."""

from __future__ import annotations

import os

from flydsl.backend.amd.codegen import RocmBackend
from flydsl.backend.codegen.binaries import BaseBackend, GPUTarget
from flydsl.backend.nvidia.codegen import CudaBackend
from flydsl.errors import ArgumentError, TargetError
from flydsl.targets import get_target

BUILT_IN: dict[str, type[BaseBackend]] = {"rocm": RocmBackend, "cuda": CudaBackend}
_backends = dict(BUILT_IN)


def register_backend(name: str, backend_cls: type[BaseBackend], *, force: bool = False) -> None:
    """Kernels are compiled by it when FLYDSL_COMPILE_BACKEND names it, or when it replaces "rocm" or "cuda"."""
    if not (isinstance(backend_cls, type) and issubclass(backend_cls, BaseBackend)):
        raise ArgumentError(f"backend_cls: {backend_cls!r} is not a subclass of flyc.BaseBackend")
    if name.lower() in _backends and not force:
        raise ArgumentError(f"name: there is already a back end called {name!r}; pass force=True to replace it")
    _backends[name.lower()] = backend_cls


def backend_class(name: str) -> type[BaseBackend]:
    if name.lower() not in _backends:
        raise TargetError(f"{name!r} is not a back end; use one of {', '.join(_backends)}")
    return _backends[name.lower()]


def usual_name(arch: str) -> str:
    vendor = get_target(arch, "arch").vendor
    return next(name for name, backend in BUILT_IN.items() if backend.vendor == vendor)


def backend_name(arch: str) -> str:
    return os.environ.get("FLYDSL_COMPILE_BACKEND", "").lower() or usual_name(arch)


def get_backend(name: str | None = None, *, arch: str) -> BaseBackend:
    name = (name or backend_name(arch)).lower()
    backend, target = backend_class(name), GPUTarget(name, arch, get_target(arch, "arch").wave)
    if not backend.supports_target(target):
        raise TargetError(f"the back end {name!r} cannot compile for {arch}")
    return backend(target)
