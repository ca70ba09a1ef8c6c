"""The records that pass between tracing, the back ends and the runtime. They hold plain data only."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flydsl.dtypes import DType
from flydsl.targets import Target

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Dynamic:
    """An extent or stride that is passed at run time, and known to be a multiple of `divisibility`."""

    bits: int = 32
    divisibility: int = 1


@dataclass(frozen=True)
class TensorSpec:
    """Passed as its address, then each dynamic extent, then each dynamic stride. Strides count elements."""

    dtype: DType
    shape: tuple[int | Dynamic, ...]
    strides: tuple[int | Dynamic, ...]
    alignment: int
    beyond_4gib: bool = False  # it spans more than a 32-bit byte offset can, whatever its static sizes say


@dataclass(frozen=True)
class PointerSpec:
    """Passed as an address."""

    dtype: DType
    alignment: int
    address_space: int = 1


@dataclass(frozen=True)
class ScalarSpec:
    """Passed as a number."""

    dtype: DType


@dataclass(frozen=True)
class StreamSpec:
    """Passed as a 64-bit handle, in which 0 means the caller's current stream."""


@dataclass(frozen=True)
class ConstantSpec:
    """Not passed: the trace sees `value` itself."""

    value: Any


@dataclass(frozen=True)
class GroupSpec:
    """Passed as its parts, one after another. The trace sees `build(*parts)`."""

    parts: tuple[ArgumentSpec, ...]
    build: Callable[..., Any]


ArgumentSpec = TensorSpec | PointerSpec | ScalarSpec | StreamSpec | ConstantSpec | GroupSpec


@dataclass(frozen=True)
class Library:
    """LLVM bitcode to link into a kernel, and the functions to call with the module once a GPU has loaded it."""

    bitcode: bytes = field(repr=False)
    post_load: tuple[Callable[[Any], None], ...] = ()


@dataclass(frozen=True)
class KernelIR:
    """One traced kernel, as every back end receives it.

    `text` is a `builtin.module` holding one `gpu.module`, which holds the `llvm.func` called `name` with its
    vendor's kernel attributes, and its shared-memory globals. Its operations carry the user's source lines.
    Each parameter is "ptr", an MLIR scalar type such as "i32", or "bytes128" for a descriptor passed by value.
    """

    name: str
    target: Target
    text: str
    parameters: tuple[str, ...]
    block: Dim3 | None  # None when it is only known at the launch
    cluster: Dim3 = (1, 1, 1)
    static_shared_bytes: int = 0
    libraries: tuple[Library, ...] = ()

    @property
    def waits(self) -> bool:
        """Whether it waits for the kernel before it by itself, and so can be a dependent launch."""
        return "griddepcontrol.wait;" in self.text


@dataclass(frozen=True)
class LauncherIR:
    """One traced `@flyc.jit` function.

    `host` is MLIR text with a `func.func @host` whose parameters are the flattened arguments (addresses as i64).
    It launches `kernels[k]` with `func.call @launch_k(grid x, y, z, block x, y, z, dynamic shared bytes : i32,
    stream : i64, the kernel's parameters)`, or `@dependent_launch_k`, and otherwise uses scalar `arith` and `scf`
    operations.
    """

    name: str
    target: Target
    host: str
    kernels: tuple[KernelIR, ...]
