"""Makes hip-python use the process's own HIP runtime.

PyTorch's ROCm wheels carry a copy of the runtime, and hip-python by itself opens the one in /opt/rocm. Two copies share
no streams and no allocations, so work on one is unordered with work on the other.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flydsl.backend.devices.device import mapped_libraries
from flydsl.errors import DeviceError

NAME = "libamdhip64.so"
OVERRIDE = "FLYDSL_HIP_LIBRARY"


def _of_pytorch() -> str | None:
    """Found without importing PyTorch, so that a later import finds its runtime already open."""
    spec = importlib.util.find_spec("torch")
    folders = (spec and spec.submodule_search_locations) or ()
    return next((str(path) for folder in folders for path in sorted(Path(folder, "lib").glob(f"{NAME}*"))), None)


@contextlib.contextmanager
def _directed_to(path: str) -> Iterator[None]:
    """hip-python has no setting for its library: at its first call it asks one function for the path."""
    try:
        from rocm.bindings.util import paths
    except ImportError:  # older releases open the bare name, which finds a copy that is open already
        yield
        return
    search = paths.get_library_path
    paths.get_library_path = lambda name, *rest: os.fsencode(path) if name == "amdhip64" else search(name, *rest)
    try:
        yield
    finally:
        paths.get_library_path = search


def bind() -> tuple[Any, ctypes.CDLL]:
    """hip-python's module, and the library that its calls reach."""
    from hip import hip

    path = os.environ.get(OVERRIDE) or next(iter(mapped_libraries(NAME)), None) or _of_pytorch()
    if path is None:
        hip.hipRuntimeGetVersion()
        return hip, ctypes.CDLL(mapped_libraries(NAME)[0])
    library = ctypes.CDLL(path)
    with _directed_to(path):
        hip.hipRuntimeGetVersion()
    return hip, library


def require_one_runtime() -> None:
    if len(paths := mapped_libraries(NAME)) > 1 and not os.environ.get(OVERRIDE):
        raise DeviceError(
            f"this process has {len(paths)} HIP runtimes ({', '.join(paths)}), and work on one is not ordered with "
            "work on another. Import the library that owns the arrays before anything else calls HIP, or set "
            f"{OVERRIDE} to its runtime"
        )
