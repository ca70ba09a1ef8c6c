"""AMD GPUs, through hip-python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from flydsl.abi import Dim3, KernelIR
from flydsl.backend.amd import assertions, hip_library
from flydsl.backend.devices import replay
from flydsl.backend.devices.device import Geometry, Gpu, LoadedKernel, mapped_libraries, stream_handle
from flydsl.backend.devices.player import Player
from flydsl.backend.devices.tape import Tape, Unrecordable, Word
from flydsl.errors import DeviceError
from flydsl.targets import target_of_chip

OLDEST_RUNTIME = (6, 3)  # the first that loads code objects of version 6
_RELAXED = 2  # hipStreamCaptureModeRelaxed
_LAUNCH_FAILURE = 719  # hipErrorLaunchFailure, which a trap gives
_binding = threading.Lock()


@functools.cache
def _bound() -> tuple[Any, ctypes.CDLL]:
    with _binding:
        return hip_library.bind()


def _hip() -> Any:
    return _bound()[0]


def _failure(call: str, status: Any, detail: str = "") -> DeviceError:
    _hip().hipGetLastError()  # HIP keeps the error, and PyTorch would take it for its own
    suspects = assertions.report() if int(status) == _LAUNCH_FAILURE else ""
    return DeviceError(f"{call} failed with {getattr(status, 'name', status)}{detail}{suspects}")


def _has_trapped() -> bool:
    """It does not wait. Once a kernel has failed, so does every later call."""
    return _LAUNCH_FAILURE in (int(_hip().hipPeekAtLastError()[0]), int(_hip().hipStreamQuery(0)[0]))


def _call(name: str, *arguments: Any, tolerated: int = 0) -> Any:
    status, *results = getattr(_hip(), name)(*arguments)
    if int(status):
        if int(status) == tolerated:
            _hip().hipGetLastError()
            return None
        raise _failure(name, status)
    return results[0] if len(results) == 1 else results


def _query(name: str, structure: str, argument: int) -> Any:
    try:
        return _call(name, argument)
    except TypeError:  # older bindings fill a structure that they are given
        result = getattr(_hip(), structure)()
        _call(name, result, argument)
        return result


def _runtime_version() -> tuple[int, int]:
    return divmod(_call("hipRuntimeGetVersion") // 100_000, 100)


def discover() -> list[Gpu]:
    has_driver = os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg")
    if not (has_driver or any(map(os.environ.get, ("ROCM_PATH", "ROCM_HOME", hip_library.OVERRIDE)))):
        return []
    if (version := _runtime_version()) < OLDEST_RUNTIME:
        raise DeviceError("its HIP runtime is {}.{}, and flydsl needs {}.{} or later".format(*version, *OLDEST_RUNTIME))
    _call("hipInit", 0)
    return [HipGpu(ordinal) for ordinal in range(_call("hipGetDeviceCount"))]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


class HipGpu(Gpu):
    vendor = "amd"

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        properties = _query("hipGetDeviceProperties", "hipDeviceProp_t", ordinal)
        self.name, self.memory_bytes = _text(properties.name), properties.totalGlobalMem
        self.architecture = _text(properties.gcnArchName).split(":")[0]
        self.target = usual = target_of_chip(self.architecture)
        if usual is not None:
            shared = min(usual.shared_bytes, properties.sharedMemPerBlock)
            self.target = replace(usual, units=properties.multiProcessorCount, shared_bytes=shared)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        previous = _call("hipGetDevice")
        _call("hipSetDevice", self.ordinal)
        try:
            yield
        finally:
            _call("hipSetDevice", previous)

    @contextlib.contextmanager
    def outside_capture(self) -> Iterator[None]:
        exchange = _bound()[1].hipThreadExchangeStreamCaptureMode  # hip-python's wrapper cannot pass a mode in
        mode = ctypes.c_int(_RELAXED)
        with self.current():
            exchange(ctypes.byref(mode))
            try:
                yield
            finally:
                exchange(ctypes.byref(mode))

    def _api(self, name: str, *arguments: Any, tolerated: int = 0) -> Any:
        return _call(f"hip{name}", *arguments, tolerated=tolerated)

    def software(self) -> dict[str, str]:
        module = Path("/sys/module/amdgpu/version")  # which only AMD's own build of the driver has
        return {
            "amdgpu driver": module.read_text().strip() if module.exists() else f"that of Linux {os.uname().release}",
            "HIP runtime": "{}.{}".format(*_runtime_version()),
            "HIP library in use": _bound()[1]._name,
            "HIP libraries loaded": ", ".join(mapped_libraries(hip_library.NAME)),
        }

    def require_shared_runtime(self) -> None:
        hip_library.require_one_runtime()

    def load(self, kernel: KernelIR, image: bytes) -> HipKernel:
        if self.architecture == "gfx1250":
            message = "gfx1250 is for compiling only: LLVM 22 leaves out an entry sequence that this chip needs"
            warnings.warn(message, RuntimeWarning, 1)
        assertions.watch(kernel, _has_trapped)
        with self.outside_capture():
            return HipKernel(self, kernel, image)

    def allocate(self, size: int) -> int:
        with self.outside_capture():
            return int(_call("hipMalloc", size))

    def free(self, address: int) -> None:
        with self.outside_capture():
            _call("hipFree", address)

    def upload(self, address: int, host_address: int, size: int) -> None:
        with self.outside_capture():
            _call("hipMemcpyHtoD", address, host_address, size)
            _call("hipStreamSynchronize", 0)

    def download(self, host_address: int, address: int, size: int) -> None:
        with self.current():
            _call("hipMemcpyDtoH", host_address, address, size)

    def copy(self, address: int, source: int, size: int, stream: int) -> None:
        with self.current():
            _call("hipMemcpyDtoDAsync", address, source, size, stream_handle(stream))

    def _set(self, address: int, pattern: bytes, count: int, stream: int) -> None:
        value = int.from_bytes(pattern, "little", signed=len(pattern) == 4)  # only the 32-bit form takes an int
        with self.current():
            _call(f"hipMemsetD{8 * len(pattern)}Async", address, value, count, stream_handle(stream))

    def synchronize(self) -> None:
        with self.current():
            _call("hipDeviceSynchronize")

    def owns(self, address: int) -> bool:
        try:
            attributes = _query("hipPointerGetAttributes", "hipPointerAttribute_t", address)
        except DeviceError:
            return False
        return int(attributes.type) != int(_hip().hipMemoryType.hipMemoryTypeUnregistered) and (
            attributes.device == self.ordinal
        )

    def entry(self, name: str) -> int:
        return ctypes.cast(getattr(_bound()[1], f"hip{name}"), ctypes.c_void_p).value or 0

    def playing(self, tape: Tape, player: Player) -> Callable[..., object]:
        def fail(purpose: str, status: int) -> NoReturn:
            raise _failure(purpose, _hip().hipError_t(status))

        play, current_device = player.function(tape, fail), _hip().hipGetDevice

        def run(stream: int, *addresses: int) -> object:
            if current_device()[1] == self.ordinal:
                return play(stream_handle(stream), *addresses)
            with self.current():
                return play(stream_handle(stream), *addresses)

        return run

    def time_replays(self, works: Sequence[replay.Work], before: replay.Work, rounds: int) -> list[list[float]]:
        relaxed = _hip().hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        with self.current():
            return replay.time_replays(self._api, relaxed, works, before, rounds)


class _ClusterAttribute(ctypes.Structure):
    """A hipLaunchAttribute, whose value hip-python cannot set. The value is a union of 64 bytes."""

    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("geometry", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_ClusterAttribute)),
        ("count", ctypes.c_uint),
    )


def launch_clusters(cluster: Dim3, function: Any, *arguments: Any) -> Any:
    """hipModuleLaunchKernel, for blocks in clusters."""
    *geometry, stream, table, extra = arguments
    attribute = _ClusterAttribute(int(_hip().hipLaunchAttributeID.hipLaunchAttributeClusterDimension), cluster)
    config = _LaunchConfig(tuple(geometry), stream, ctypes.pointer(attribute), 1)
    return _hip().hipDrvLaunchKernelEx(ctypes.addressof(config), function, table, extra)


class HipKernel(LoadedKernel):
    gpu: HipGpu

    def __init__(self, gpu: HipGpu, kernel: KernelIR, image: bytes) -> None:
        super().__init__(gpu, kernel, _call("hipModuleLoadData", image))
        self._image = image  # HIP may go on reading it
        self._function = _call("hipModuleGetFunction", self.module, kernel.name.encode())
        self._current_device = _hip().hipGetDevice
        self._launch_kernel = _hip().hipModuleLaunchKernel
        if kernel.cluster != (1, 1, 1):
            self._launch_kernel = functools.partial(launch_clusters, kernel.cluster)

    def _enqueue(self, geometry: Geometry, stream: int, table: int, dependent: bool) -> None:
        if self._current_device()[1] == self.gpu.ordinal:
            (status,) = self._launch_kernel(self._function, *geometry, stream_handle(stream), table, None)
        else:
            with self.gpu.current():
                (status,) = self._launch_kernel(self._function, *geometry, stream_handle(stream), table, None)
        if int(status):
            shape = f" (grid {geometry[:3]}, block {geometry[3:6]}, {geometry[6]:,} B of dynamic shared memory)"
            raise _failure(f"launching {self.kernel.name}", status, shape)

    def record(self, tape: Tape, geometry: Geometry, stream: Word, table: Word, dependent: bool) -> None:
        if self.kernel.cluster != (1, 1, 1):
            raise Unrecordable
        launch = self.gpu.entry("ModuleLaunchKernel")
        tape.call(f"launching {self.kernel.name}", launch, int(self._function), *geometry, stream, table, 0)

    def variable(self, name: str) -> tuple[int, int]:
        with self.gpu.current():
            address, size = _call("hipModuleGetGlobal", self.module, name.encode())
        return int(address), size

    def blocks_per_unit(self, threads: int, dynamic_shared_bytes: int) -> int:
        query = "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor"
        with self.gpu.current():
            return _call(query, self._function, threads, dynamic_shared_bytes)
