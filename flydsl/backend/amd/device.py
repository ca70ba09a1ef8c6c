"""AMD GPUs, through hip-python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flydsl.abi import Dim3, KernelIR
from flydsl.backend.devices import replay
from flydsl.backend.devices.device import DEFAULT_STREAM, Geometry, Gpu, LoadedKernel
from flydsl.errors import DeviceError
from flydsl.targets import target_of_chip


@functools.cache
def _hip() -> Any:
    from hip import hip

    return hip


def _failure(call: str, status: Any, detail: str = "") -> DeviceError:
    _hip().hipGetLastError()  # HIP keeps the error, and PyTorch would take it for its own
    return DeviceError(f"{call} failed with {getattr(status, 'name', status)}{detail}")


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_hip(), name)(*arguments)
    if int(status):
        raise _failure(name, status)
    return results[0] if len(results) == 1 else results


def _handle(stream: int) -> int:
    return 0 if stream == DEFAULT_STREAM else stream  # older runtimes have no name for it but 0


def discover() -> list[Gpu]:
    has_driver = os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg")
    if not (has_driver or os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME")):
        return []
    try:
        _call("hipInit", 0)
        return [HipGpu(ordinal) for ordinal in range(_call("hipGetDeviceCount"))]
    except (ImportError, RuntimeError):
        return []


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


class HipGpu(Gpu):
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        try:
            properties = _call("hipGetDeviceProperties", ordinal)
        except TypeError:  # older bindings fill a structure that they are given
            properties = _hip().hipDeviceProp_t()
            _call("hipGetDeviceProperties", properties, ordinal)
        self.name = _text(properties.name)
        self.architecture = _text(properties.gcnArchName).split(":")[0]
        self.target = target_of_chip(self.architecture)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        previous = _call("hipGetDevice")
        _call("hipSetDevice", self.ordinal)
        try:
            yield
        finally:
            _call("hipSetDevice", previous)

    def load(self, kernel: KernelIR, image: bytes) -> HipKernel:
        with self.current():
            return HipKernel(self, kernel, image)

    def allocate(self, size: int, stream: int | None = None) -> int:
        with self.current():
            return int(_call("hipMalloc", size) if stream is None else _call("hipMallocAsync", size, _handle(stream)))

    def free(self, address: int, stream: int | None = None) -> None:
        with self.current():
            if stream is None:
                _call("hipFree", address)
            else:
                _call("hipFreeAsync", address, _handle(stream))

    def upload(self, address: int, host_address: int, size: int) -> None:
        with self.current():
            _call("hipMemcpyHtoD", address, host_address, size)
            _call("hipStreamSynchronize", 0)

    def download(self, host_address: int, address: int, size: int) -> None:
        with self.current():
            _call("hipMemcpyDtoH", host_address, address, size)

    def copy(self, address: int, source: int, size: int, stream: int) -> None:
        with self.current():
            _call("hipMemcpyDtoDAsync", address, source, size, _handle(stream))

    def _set(self, address: int, pattern: bytes, count: int, stream: int) -> None:
        value = int.from_bytes(pattern, "little", signed=len(pattern) == 4)  # only the 32-bit form takes an int
        with self.current():
            _call(f"hipMemsetD{8 * len(pattern)}Async", address, value, count, _handle(stream))

    def synchronize(self) -> None:
        with self.current():
            _call("hipDeviceSynchronize")

    def owns(self, address: int) -> bool:
        try:
            attributes = _call("hipPointerGetAttributes", address)
        except DeviceError:
            return False
        return int(attributes.type) != int(_hip().hipMemoryType.hipMemoryTypeUnregistered) and (
            attributes.device == self.ordinal
        )

    def time(self, work: Callable[[], object], stream: int) -> float:
        with self.current():
            start, end = _call("hipEventCreate"), _call("hipEventCreate")
            try:
                _call("hipEventRecord", start, _handle(stream))
                work()
                _call("hipEventRecord", end, _handle(stream))
                _call("hipEventSynchronize", end)
                return _call("hipEventElapsedTime", start, end)
            finally:
                _call("hipEventDestroy", start)
                _call("hipEventDestroy", end)

    def time_replays(self, works: Sequence[replay.Work], before: replay.Work, rounds: int) -> list[list[float]]:
        def call(name: str, *arguments: Any) -> Any:
            return _call(f"hip{name}", *arguments)

        relaxed = _hip().hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        with self.current():
            return replay.time_replays(call, relaxed, works, before, rounds)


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

    def _enqueue(self, geometry: Geometry, stream: int, table: int) -> None:
        if self._current_device()[1] == self.gpu.ordinal:
            (status,) = self._launch_kernel(self._function, *geometry, _handle(stream), table, None)
        else:
            with self.gpu.current():
                (status,) = self._launch_kernel(self._function, *geometry, _handle(stream), table, None)
        if int(status):
            shape = f" (grid {geometry[:3]}, block {geometry[3:6]}, {geometry[6]:,} B of dynamic shared memory)"
            raise _failure(f"launching {self.kernel.name}", status, shape)

    def variable(self, name: str) -> tuple[int, int]:
        with self.gpu.current():
            address, size = _call("hipModuleGetGlobal", self.module, name.encode())
        return int(address), size

    def blocks_per_unit(self, threads: int, dynamic_shared_bytes: int) -> int:
        query = "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor"
        with self.gpu.current():
            return _call(query, self._function, threads, dynamic_shared_bytes)
