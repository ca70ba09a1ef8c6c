"""Fuses tensor graphs into GPU kernels. See `flydsl.graph`, `flydsl.expr` and `flydsl.compiler`."""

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
    "DeviceError",
    "FlyError",
    "KernelFault",
    "ScheduleError",
    "TargetError",
    "TraceError",
    "__version__",
]
