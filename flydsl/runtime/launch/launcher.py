"""A traced `@flyc.jit` function in the form that runs: a host program and its kernels, with no MLIR objects."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from flydsl.abi import Dim3, KernelIR, LauncherIR
from flydsl.backend.codegen.binaries import Binary
from flydsl.backend.codegen.resources import Resources, resources
from flydsl.backend.devices.device import ArgumentBlock, Geometry, Gpu, check_geometry
from flydsl.backend.devices.simulated import Region
from flydsl.errors import CompileError, Location
from flydsl.runtime import dump
from flydsl.runtime.export.forms import conformed, record_of
from flydsl.runtime.launch.host import HostProgram, python_factory, show
from flydsl.runtime.launch.kernel import Kernel, kernel_for
from flydsl.targets import Target

MAX_STORED_TURNS = 100_000


@dataclass(frozen=True)
class LaunchShape:
    grid: Dim3
    block: Dim3
    cluster: Dim3
    dynamic_shared_bytes: int

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        """Of one block."""
        return math.prod(self.block)


class LaunchedKernel:
    """A kernel as a program or a compiled function launches it. `plan`, `source` and `lines` are a program's."""

    def __init__(
        self,
        kernel: Kernel,
        launch: LaunchShape,
        name: str = "",
        plan: Any = None,
        source: str = "",
        lines: tuple[Location, ...] = (),
    ) -> None:
        self.kernel = kernel
        self.launch = launch
        self.name = name or kernel.ir.name
        self.plan = plan
        self.source = source
        self.lines = lines

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self.kernel.ir.target}: grid {self.launch.grid}, block {self.launch.block}>"

    @property
    def ir(self) -> str:
        """The MLIR that both the code generator and the simulator get."""
        return self.kernel.ir.text

    @property
    def assembly(self) -> str:
        return self.kernel.assembly

    @property
    def binary(self) -> bytes:
        return self.kernel.binary.image

    @property
    def resources(self) -> Resources:
        shape = self.launch
        return resources(self.kernel.ir.target, self.kernel.usage, shape.threads, shape.dynamic_shared_bytes)

    @property
    def fingerprint(self) -> str:
        return self.kernel.fingerprint


class Launcher:
    """Its host functions take the caller's current stream, then the flattened arguments."""

    def __init__(self, host: HostProgram, kernels: Iterable[Kernel]) -> None:
        self.host = host
        self.kernels = tuple(kernels)
        self._bind = python_factory(host, len(self.kernels))

    @classmethod
    def from_ir(cls, ir: LauncherIR, source: str | None = None) -> Launcher:
        from flydsl.runtime.launch.host_reader import read_host

        launcher = cls(read_host(ir.host), map(kernel_for, ir.kernels))
        if dump.wanted():
            for kernel in launcher.kernels:
                kernel.dump(**({"source_py": source} if source else {}), host_mlir=ir.host)
        return launcher

    def to_json(self) -> dict[str, Any]:
        fields = ("name", "text", "parameters", "block", "cluster", "static_shared_bytes")
        kernels = [{field: getattr(kernel.ir, field) for field in fields} for kernel in self.kernels]
        return {"host": self.host, "kernels": kernels}

    @classmethod
    def from_json(cls, data: dict[str, Any], target: Target, binaries: Sequence[Binary] | None = None) -> Launcher:
        kernels = [record_of(KernelIR, entry, target=target, libraries=()) for entry in data["kernels"]]
        for kernel in kernels:
            ArgumentBlock(kernel.parameters)  # refuses a type that no kernel can take
        if binaries is None:
            return cls(data["host"], map(kernel_for, kernels))
        return cls(data["host"], [Kernel.prebuilt(*pair) for pair in zip(kernels, binaries, strict=True)])

    def check_ends(self, sizes: Sequence[int] = ()) -> None:
        """For a step's launcher that is stored: its host program comes to an end, and fits its kernels."""
        turns = itertools.count(1)
        if self.host["statements"][-1]["op"] != "func.return":
            raise ValueError("a host program is cut short")

        def each_turn() -> None:
            if next(turns) > MAX_STORED_TURNS:
                raise CompileError(f"a saved launcher's loops take at most {MAX_STORED_TURNS:,} turns")

        def launch(kernel: KernelIR, geometry: Geometry, stream: int, values: Sequence[Any], **_: bool) -> None:
            check_geometry(kernel, conformed(geometry, Geometry, "a grid or a block"))
            if len(values) != len(kernel.parameters):
                raise ValueError(f"{kernel.name} takes {len(kernel.parameters)} arguments, and gets {len(values)}")

        bind = python_factory(self.host, len(self.kernels), each_turn)
        host = bind(lambda *_: None, *(functools.partial(launch, kernel.ir) for kernel in self.kernels))
        host(0, *sizes, *[0] * (len(self.host["arguments"]) - len(sizes)))

    def when_made(self, listener: Callable[[], object]) -> None:
        """Calls it as soon as the kernels are traced."""
        listener()

    def compile(self) -> None:
        for kernel in self.kernels:
            _ = kernel.binary

    def on(self, gpu: Gpu, dependent: bool = False) -> Callable[..., None]:
        return self.bound([kernel.on(gpu).launch for kernel in self.kernels], dependent)

    def simulated(self, memory: Sequence[Region], sanitize: bool, dependent: bool = False) -> Callable[..., None]:
        launches = [functools.partial(kernel.simulated().launch, memory, sanitize) for kernel in self.kernels]
        return self.bound(launches, dependent)

    def bound(self, launches: Sequence[Callable[..., None]], dependent: bool) -> Callable[..., None]:
        """With a function to launch each kernel. `dependent` makes a dependent launch of each kernel that waits."""
        pairs = zip(launches, self.kernels, strict=True)
        return self._bind(
            show, *(functools.partial(f, dependent=True) if dependent and k.ir.waits else f for f, k in pairs)
        )

    def rehearse(self, arguments: Sequence[Any]) -> list[tuple[Kernel, LaunchShape]]:
        """The launches that these arguments lead to, checked but not made."""
        launches = []

        def record(kernel: Kernel, geometry: Geometry, stream: int, values: Sequence[Any], **_: bool) -> None:
            check_geometry(kernel.ir, geometry)
            launches.append((kernel, LaunchShape(geometry[:3], geometry[3:6], kernel.ir.cluster, geometry[6])))

        self._bind(lambda *_: None, *(functools.partial(record, kernel) for kernel in self.kernels))(0, *arguments)
        return launches
