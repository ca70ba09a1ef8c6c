"""One traced kernel, and what is made from it when it is first needed: its binary, and its forms on devices."""

from __future__ import annotations

import base64
import dataclasses
import functools
import logging
import threading
import time
import warnings
from collections.abc import Hashable
from typing import Any

from flydsl.abi import KernelIR
from flydsl.backend.codegen import registry
from flydsl.backend.codegen.binaries import BaseBackend, Binary, GPUTarget
from flydsl.backend.codegen.resources import Usage
from flydsl.backend.devices.device import Gpu, LoadedKernel
from flydsl.backend.devices.simulated import SimulatedKernel
from flydsl.errors import CompileError
from flydsl.runtime import cache, dump, environment, placement
from flydsl.runtime.export.forms import conformed, record_of

_log = logging.getLogger("flydsl")
_loaded: dict[Hashable, LoadedKernel] = {}  # for good: modules are never unloaded, so none is loaded twice
_loading: dict[Hashable, threading.RLock] = {}  # one for each, since a driver compiles PTX as it loads it


def binary_to_json(binary: Binary) -> dict[str, Any]:
    image = base64.b64encode(binary.image).decode()
    return {"image": image, "assembly": binary.assembly, "usage": dataclasses.asdict(binary.usage)}


def binary_from_json(entry: dict[str, Any]) -> Binary:
    image, usage = base64.b64decode(entry["image"], validate=True), record_of(Usage, entry["usage"])
    if not image or any(not 0 <= (count or 0) < 2**32 for count in dataclasses.astuple(usage)):
        raise ValueError("a binary is empty, or its usage impossible")
    return Binary(image, conformed(entry["assembly"], str, "assembly"), usage)


class Kernel:
    def __init__(self, ir: KernelIR, backend: type[BaseBackend], target: GPUTarget, debug_info: bool) -> None:
        self.ir = ir
        self._backend = backend(target)
        self._storable = backend in registry.BUILT_IN.values()  # the cache's key covers only flydsl's own code
        self._debug_info = debug_info
        bitcode = [library.bitcode for library in ir.libraries]
        self._key = cache.digest(dataclasses.astuple(ir.target), ir.text, bitcode, debug_info)
        self._binary: Binary | None = None
        self._simulated: SimulatedKernel | None = None
        self._usage: Usage | None = None

    @classmethod
    def prebuilt(cls, ir: KernelIR, binary: Binary) -> Kernel:
        """It shares nothing with kernels that were compiled here, whatever its MLIR says."""
        backend = registry.get_backend(registry.usual_name(ir.target.name), arch=ir.target.name)
        kernel = cls(ir, type(backend), backend.target, debug_info=False)
        kernel._binary, kernel._key = binary, cache.digest(kernel._key, binary.image)
        return kernel

    @property
    def binary(self) -> Binary:
        if self._binary is None:
            self._binary = self._from_disk() or self._generate(None)
        return self._binary

    @property
    def assembly(self) -> str:
        """AMD's is printed only for a reader, since that takes as long as generating the code."""
        if not self.binary.assembly:
            listed = self._backend.compile(self.ir, None, self._debug_info)
            self._binary = dataclasses.replace(self.binary, assembly=listed.assembly)
            self._store(self._binary)
        return self.binary.assembly

    def _from_disk(self) -> Binary | None:
        binary = cache.load("binaries", self._key, binary_from_json) if self._storable else None
        if binary is not None:
            _log.debug("found %s for %s in the disk cache", self.ir.name, self.ir.target)
        return binary

    def _generate(self, observer: dump.Dump | None) -> Binary:
        if environment.flag("FLYDSL_RUNTIME_RUN_ONLY"):
            raise CompileError(
                f"FLYDSL_RUNTIME_RUN_ONLY is set, and the cache lacks {self.ir.name} for {self.ir.target}"
            )
        start = time.perf_counter()
        brief = {"listing": False} if self._storable and observer is None else {}  # another back end may read it
        binary = self._backend.compile(self.ir, observer, self._debug_info, **brief)
        _log.info("compiled %s for %s in %.0f ms", self.ir.name, self.ir.target, 1e3 * (time.perf_counter() - start))
        self._store(binary)
        return binary

    def _store(self, binary: Binary) -> None:
        if self._storable:
            cache.store("binaries", self._key, binary_to_json(binary))

    def dump(self, **earlier_stages: str) -> None:
        """Compiles afresh and shows every stage. A keyword is a file's name, with `_` before its suffix."""
        observer = dump.Dump(self.ir.name, self.ir.target.name, self._key)
        for name, text in earlier_stages.items():
            observer(name.replace("_", "."), text)
        self._binary = self._generate(observer)
        observer(f"assembly.{self._backend.assembly_suffix}", self._binary.assembly)

    @property
    def usage(self) -> Usage:
        if self._usage is None:
            self._usage = self.binary.usage if self.binary.usage.registers is not None else self._ask_nvidia()
        return self._usage

    def _ask_nvidia(self) -> Usage:
        from flydsl.backend.nvidia import device, ptxas

        gpu = placement.matching_gpu(self.ir.target)
        is_own = gpu is not None and placement.is_own_chip(gpu, self.ir.target)  # a later chip allots other registers
        if gpu is not None and is_own and isinstance(loaded := self.on(gpu), device.CudaKernel):
            return loaded.usage()
        return ptxas.assemble(self.binary.assembly, self.ir.name) or self.binary.usage

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for kernels that differ only in their name and their source lines."""
        from flydsl.backend.codegen.pipeline import new_context, parse

        with new_context():
            text = str(parse(self.ir.text)).replace(self.ir.name, "")
        return cache.digest(self.ir.target.name, text)[:16]

    def simulated(self) -> SimulatedKernel:
        if self._simulated is None:
            self._simulated = SimulatedKernel(self.ir)
        return self._simulated

    def on(self, gpu: Gpu) -> LoadedKernel:
        processors = tuple(dict.fromkeys(step for library in self.ir.libraries for step in library.post_load))
        key, binary = (gpu, self._key, type(self._backend), processors), self.binary
        with _loading.setdefault(key, threading.RLock()):
            if key not in _loaded:
                if self.ir.target.vendor == "amd" and "'annotation': 'printf'" in self.ir.text:
                    warnings.warn(f"{self.ir.name}: fx.printf prints nothing on an AMD GPU", RuntimeWarning, 2)
                loaded = gpu.load(self.ir, binary.image)
                for processor in processors:
                    processor(loaded)
                _loaded[key] = loaded
            return _loaded[key]


_interned = functools.lru_cache(maxsize=512)(Kernel)


def kernel_for(ir: KernelIR) -> Kernel:
    """Equal kernels share their work."""
    dump.configure_logging()
    backend = registry.get_backend(arch=ir.target.name)
    return _interned(ir, type(backend), backend.target, environment.flag("FLYDSL_DEBUG_ENABLE_DEBUG_INFO"))
