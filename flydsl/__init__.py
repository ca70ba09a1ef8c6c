"""Fuses tensor graphs into GPU kernels. See `flydsl.graph`, `flydsl.expr` and `flydsl.compiler`."""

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
]
