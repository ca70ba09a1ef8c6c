"""NVIDIA GPUs, through cuda-bindings and each device's primary context (the one that PyTorch uses)."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from flydsl.abi import KernelIR
from flydsl.backend.codegen.resources import Usage
from flydsl.backend.devices import replay
from flydsl.backend.devices.device import Geometry, Gpu, LoadedKernel, mapped_libraries
from flydsl.backend.devices.player import Player
from flydsl.backend.devices.tape import FRAME_ALIGNMENT, Tape, Value, Word
from flydsl.backend.nvidia import mailbox, tensor_maps
from flydsl.errors import DeviceError
from flydsl.isa.debug import MAILBOX
from flydsl.targets import target_of_chip

OLDEST_DRIVER = (12, 0)  # R525, the first that reads PTX 8.0
_CAPTURES_DEPENDENT_LAUNCHES = (12, 3)  # the first driver that can put them in a graph
_LEGACY_STREAM = 1  # asks for the functions in which stream 0 is the device's default one, as it is for PyTorch
_MAY_OVERLAP = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_ENTERING, _LEAVING = "cuCtxPushCurrent", "cuCtxPopCurrent"


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _failure(call: str, status: Any, detail: str = "") -> DeviceError:
    _, text = _driver().cuGetErrorString(status)
    name = getattr(status, "name", status)
    return DeviceError(f"{call} failed with {name}: {(text or b'no description').decode()}{detail}{mailbox.message()}")


def _call(name: str, *arguments: Any, tolerated: int = 0) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if int(status):
        if int(status) == tolerated:
            return None
        raise _failure(name, status)
    return results[0] if len(results) == 1 else results


@functools.cache
def _entry(driver: Any, name: str) -> int:
    major, minor = OLDEST_DRIVER
    return int(_call("cuGetProcAddress", name.encode(), 1000 * major + 10 * minor, _LEGACY_STREAM)[0])


def _driver_version() -> tuple[int, int]:
    return divmod(_call("cuDriverGetVersion") // 10, 100)


def discover() -> list[Gpu]:
    try:
        ctypes.CDLL("libcuda.so.1")  # far cheaper than the import
    except OSError:
        return []
    if (version := _driver_version()) < OLDEST_DRIVER:
        raise DeviceError("its driver is for CUDA {}.{}, and flydsl needs {}.{}".format(*version, *OLDEST_DRIVER))
    _call("cuInit", 0)
    return [CudaGpu(ordinal) for ordinal in range(_call("cuDeviceGetCount"))]


class CudaGpu(Gpu):
    vendor = "nvidia"

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device = _call("cuDeviceGet", ordinal)
        self.name = _call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self.memory_bytes = _call("cuDeviceTotalMem", self._device)
        major, minor = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = f"sm_{major}{minor}"
        self.overlaps_launches = _driver_version() >= _CAPTURES_DEPENDENT_LAUNCHES
        self.target = usual = target_of_chip(self.architecture)
        if usual is not None:
            self.target = replace(
                usual,
                units=self.attribute("MULTIPROCESSOR_COUNT"),
                shared_bytes=self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
                threads_per_unit=self.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            )

    def attribute(self, name: str) -> int:
        which = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call("cuDeviceGetAttribute", which, self._device)

    @functools.cached_property
    def context(self) -> Any:
        return _call("cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def outside_capture(self) -> Iterator[None]:
        relaxed = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            previous = _call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                _call("cuThreadExchangeStreamCaptureMode", previous)

    def _api(self, name: str, *arguments: Any, tolerated: int = 0) -> Any:
        return _call(f"cu{name.removesuffix('WithFlags')}", *arguments, tolerated=tolerated)

    def software(self) -> dict[str, str]:
        return {
            "NVIDIA driver": "for CUDA {}.{}".format(*_driver_version()),
            "driver library": ", ".join(mapped_libraries("libcuda.so")),
        }

    def require_shared_runtime(self) -> None:
        """Every copy of the CUDA runtime goes through the one driver."""

    def load(self, kernel: KernelIR, image: bytes) -> CudaKernel:
        with self.outside_capture():
            status, module = _driver().cuModuleLoadData(image + b"\0")
            if int(status):
                raise _failure(f"loading {kernel.name}", status, _compiler_log(image))
            loaded = (_KernelWithMaps if "bytes128" in kernel.parameters else CudaKernel)(self, kernel, module)
            if MAILBOX.encode() in image:
                page = ctypes.c_uint64(mailbox.address(_call))
                self.upload(loaded.variable(MAILBOX)[0], ctypes.addressof(page), ctypes.sizeof(page))
            return loaded

    def allocate(self, size: int) -> int:
        with self.outside_capture():
            return int(_call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        with self.outside_capture():
            _call("cuMemFree", address)

    def upload(self, address: int, host_address: int, size: int) -> None:
        with self.outside_capture():
            _call("cuMemcpyHtoD", address, host_address, size)
            _call("cuStreamSynchronize", 0)  # the copy returns once pageable memory is staged

    def download(self, host_address: int, address: int, size: int) -> None:
        with self.current():
            _call("cuMemcpyDtoH", host_address, address, size)

    def copy(self, address: int, source: int, size: int, stream: int) -> None:
        with self.current():
            _call("cuMemcpyDtoDAsync", address, source, size, stream)

    def _set(self, address: int, pattern: bytes, count: int, stream: int) -> None:
        with self.current():
            _call(f"cuMemsetD{8 * len(pattern)}Async", address, int.from_bytes(pattern, "little"), count, stream)

    def synchronize(self) -> None:
        with self.current():
            _call("cuCtxSynchronize")

    def owns(self, address: int) -> bool:
        attribute = _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = _driver().cuPointerGetAttribute(attribute, address)
        return not int(status) and int(ordinal) == self.ordinal

    def entry(self, name: str) -> int:
        return _entry(_driver(), f"cu{name}")

    @contextlib.contextmanager
    def recording(self, tape: Tape) -> Iterator[None]:
        tape.call(_ENTERING, self.entry("CtxPushCurrent"), int(self.context))
        yield
        tape.call(_LEAVING, self.entry("CtxPopCurrent"), tape.words([0]))

    def playing(self, tape: Tape, player: Player) -> Callable[..., object]:
        def fail(purpose: str, status: int) -> NoReturn:
            if purpose not in (_ENTERING, _LEAVING):
                _driver().cuCtxPopCurrent()
            raise _failure(purpose, _driver().CUresult(status))

        return player.function(tape, fail)

    def time_replays(self, works: Sequence[replay.Work], before: replay.Work, rounds: int) -> list[list[float]]:
        relaxed = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            return replay.time_replays(self._api, relaxed, works, before, rounds)


def _compiler_log(image: bytes) -> str:
    """Loads a refused image again, to hear why."""
    options, log = _driver().CUjit_option, bytearray(4096)
    names = [options.CU_JIT_ERROR_LOG_BUFFER, options.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    _driver().cuModuleLoadDataEx(image + b"\0", 2, names, [log, len(log)])
    text = log.split(b"\0")[0].decode(errors="replace").strip()
    if "Unsupported .version" in text:
        text += "\nThis kernel's instructions need a newer NVIDIA driver than this one, for CUDA {}.{}".format(
            *_driver_version()
        )
    return f"\n{text}" if text else ""


def _launch_dependent(function: Any, *arguments: Any) -> Any:
    """cuLaunchKernel, for a kernel that may start before the one ahead of it has ended."""
    driver, (*geometry, stream, table, extra) = _driver(), arguments
    config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ = geometry[
        :6
    ]
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = geometry[6], stream, [attribute], 1
    return driver.cuLaunchKernelEx(config, function, table, extra)


class CudaKernel(LoadedKernel):
    """A cluster's size is part of the PTX, so a plain launch serves every kernel."""

    gpu: CudaGpu

    def __init__(self, gpu: CudaGpu, kernel: KernelIR, module: Any) -> None:
        super().__init__(gpu, kernel, module)
        self._function = _call("cuModuleGetFunction", module, kernel.name.encode())
        self._context = int(gpu.context)
        self._current_context = _driver().cuCtxGetCurrent
        self._launch_kernel = _driver().cuLaunchKernel
        # Over 48 KiB needs leave. Asking for all of it once reserves nothing, and keeps launches free of state.
        room = gpu.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - self._attribute("SHARED_SIZE_BYTES")
        limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", self._function, limit, room)

    def _attribute(self, name: str) -> int:
        which = getattr(_driver().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return _call("cuFuncGetAttribute", which, self._function)

    def _enqueue(self, geometry: Geometry, stream: int, table: int, dependent: bool) -> None:
        launch = _launch_dependent if dependent and self.gpu.overlaps_launches else self._launch_kernel
        if int(self._current_context()[1] or 0) == self._context:
            (status,) = launch(self._function, *geometry, stream, table, 0)
        else:
            with self.gpu.current():
                (status,) = launch(self._function, *geometry, stream, table, 0)
        if int(status):
            shape = f" (grid {geometry[:3]}, block {geometry[3:6]}, {geometry[6]:,} B of dynamic shared memory)"
            raise _failure(f"launching {self.kernel.name}", status, shape)

    def record(self, tape: Tape, geometry: Geometry, stream: Word, table: Word, dependent: bool) -> None:
        purpose, function = f"launching {self.kernel.name}", int(self._function)
        if dependent and self.gpu.overlaps_launches:
            attribute = tape.words([_MAY_OVERLAP, 1, *[0] * 7])  # a CUlaunchAttribute, in a CUlaunchConfig
            config = tape.words([*array("q", struct.pack("7I4x", *geometry)), stream, attribute, 1])
            tape.call(purpose, self.gpu.entry("LaunchKernelEx"), config, function, table, 0)
        else:
            tape.call(purpose, self.gpu.entry("LaunchKernel"), function, *geometry, stream, table, 0)

    def record_descriptor(self, tape: Tape, description: Any, address: Value) -> Word:
        descriptor = tape.data(tensor_maps.encode(self.gpu, description), FRAME_ALIGNMENT)
        replace_address = self.gpu.entry("TensorMapReplaceAddress")
        tape.call(f"describing a tensor of {self.kernel.name}", replace_address, descriptor, address, preparing=True)
        return descriptor

    def variable(self, name: str) -> tuple[int, int]:
        with self.gpu.current():
            address, size = _call("cuModuleGetGlobal", self.module, name.encode())
        return int(address), size

    def blocks_per_unit(self, threads: int, dynamic_shared_bytes: int) -> int:
        with self.gpu.current():
            return _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", self._function, threads, dynamic_shared_bytes)

    def usage(self) -> Usage:
        """The driver does not tell spills from other private memory, so all of that counts as spilled."""
        with self.gpu.current():
            scratch = self._attribute("LOCAL_SIZE_BYTES")
            return Usage(self._attribute("NUM_REGS"), None, scratch // 4, scratch, self._attribute("SHARED_SIZE_BYTES"))


class _KernelWithMaps(CudaKernel):
    """Takes TMA descriptors, which the host program gives as `TensorMap`s."""

    def launch(self, geometry: Geometry, stream: int, arguments: Sequence[Any], dependent: bool = False) -> None:
        if min(geometry[:3]) > 0:  # an empty tensor has no descriptor
            pairs = zip(self.kernel.parameters, arguments, strict=True)
            arguments = [tensor_maps.encode(self.gpu, value) if kind == "bytes128" else value for kind, value in pairs]
        super().launch(geometry, stream, arguments, dependent)
