"""Fuses tensor graphs into GPU kernels. See `flydsl.graph`, `flydsl.expr` and `flydsl.compiler`."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from flydsl.autotune import Config, autotune
from flydsl.errors import (
    ArgumentError,
    CompileError,
    DeviceError,
    FlyError,
    KernelFault,
    ScheduleError,
    TargetError,
    TraceError,
)
from flydsl.version import __version__

if TYPE_CHECKING:
    from flydsl.runtime.export.saved import SavedProgram

__all__ = [
    "ArgumentError",
    "CompileError",
    "Config",
    "DeviceError",
    "FlyError",
    "KernelFault",
    "ScheduleError",
    "TargetError",
    "TraceError",
    "__version__",
    "autotune",
    "compile",
    "load",
]


def load(path: str | PathLike[str], *, target: str | None = None) -> "SavedProgram":
    """Reads what `program.save` wrote, and refuses it if `target` is given and is not its own."""
    from flydsl.runtime.export import saved

    return saved.load(path, target)


def compile(module: Any) -> Any:
    """A callable for the host functions of a FLIR module. For a `@flyc.jit` function, see `flyc.compile`."""
    from flydsl.compat.flir.modules import Executor

    return Executor(module)
