"""A CUDA driver that runs nothing, and keeps the books: what is allocated, loaded and launched, and on which stream."""

import contextlib
import ctypes
import itertools
import threading
import time
from collections import Counter

import pytest
from cuda.bindings import driver

from flydsl.backend.devices import device as devices
from flydsl.backend.nvidia import device as nvidia
from flydsl.backend.nvidia import tensor_maps
from flydsl.runtime.arrays import description

OK, FULL = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_CREATES = {
    "cuModuleLoadData": "module",
    "cuEventCreate": "event",
    "cuStreamCreate": "stream",
    "cuStreamEndCapture": "graph",
    "cuGraphInstantiate": "graph",
}
_DESTROYS = {"cuEventDestroy", "cuStreamDestroy", "cuGraphDestroy", "cuGraphExecDestroy"}
_DOES_NOTHING = {
    *("cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemsetD8Async", "cuMemsetD32Async", "cuFuncSetAttribute", "cuGraphLaunch"),
    *("cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize", "cuStreamBeginCapture", "cuMemcpyDtoDAsync"),
}
_ANSWERS = {
    "cuDeviceGet": 0,
    "cuDeviceTotalMem": 1 << 30,
    "cuDriverGetVersion": 12040,
    "cuDeviceGetName": b"A fake",
    "cuDevicePrimaryCtxRetain": 77,
    "cuModuleGetFunction": 1,
    "cuFuncGetAttribute": 0,
    "cuEventElapsedTime": 1.0,
    "cuThreadExchangeStreamCaptureMode": 0,
    "cuGetErrorString": b"out of memory",
}


class FakeDriver:
    def __init__(self, capability=90, units=132, shared_kib=227):
        self.attributes = {
            "COMPUTE_CAPABILITY_MAJOR": capability // 10,
            "COMPUTE_CAPABILITY_MINOR": capability % 10,
            "MULTIPROCESSOR_COUNT": units,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_kib << 10,
            "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
        }
        self.handles, self.blocks, self.launches = {}, set(), 0
        self.log = None  # a list, to hear of launches, allocations and waits
        self.busy, self.capturing, self._recorded = set(), set(), {}  # streams, and the stream of each event
        self.failing, self.asked = None, 0  # the allocation or load that finds memory full, counted by `asked`
        self.launch_status = OK
        self.on_launch, self.dependent_launches, self._natives = None, 0, []
        self._numbers, self._thread = itertools.count(1), threading.local()

    def __getattr__(self, name):
        if name in _CREATES:
            return lambda *_: self._create(_CREATES[name])
        if name in _DESTROYS:
            return self._destroy
        if name in _ANSWERS:
            return lambda *_: (OK, _ANSWERS[name])
        if name in _DOES_NOTHING:
            return lambda *_: self._note(name)
        assert not name.startswith("cu"), f"the fake driver lacks {name}"
        return getattr(driver, name)

    @property
    def held(self):
        return Counter(self.handles.values()) + Counter(blocks=len(self.blocks), contexts=len(self._contexts))

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _is_full(self):
        self.asked += 1
        return self.asked == self.failing

    def _create(self, kind):
        if kind == "module" and self._is_full():
            return FULL, None
        self.handles[handle := next(self._numbers)] = kind
        return OK, handle

    def _destroy(self, handle):
        del self.handles[handle]
        self._recorded.pop(handle, None)
        return (OK,)

    def _note(self, *entry):
        if self.log is not None:
            self.log.append(entry)
        return (OK,)

    def cuEventRecord(self, event, stream):
        self._recorded[event] = stream
        return (OK,)

    def cuEventQuery(self, event):
        return (driver.CUresult.CUDA_ERROR_NOT_READY if self._recorded[event] in self.busy else OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        return self._note("wait", stream, self._recorded[event])

    def cuStreamIsCapturing(self, stream):
        return OK, stream in self.capturing

    def cuModuleLoadDataEx(self, *_):
        return FULL, None

    def cuDeviceGetAttribute(self, which, device):
        return OK, self.attributes.get(which.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self._contexts.pop()

    def cuCtxGetCurrent(self):
        return OK, self._contexts[-1] if self._contexts else None

    def cuMemAlloc(self, size):
        assert size > 0 and self._contexts
        if self._is_full():
            return FULL, None
        self.blocks.add(address := next(self._numbers) << 24)
        return *self._note("cuMemAlloc"), address

    def cuMemFree(self, address):
        self.blocks.remove(address)
        return self._note("cuMemFree")

    def cuGetProcAddress(self, name, version, flags):
        """As a tape calls them: with plain words, and structures by their addresses."""

        def launch_ex(config, function, table, extra, *_):
            attribute = driver.CUlaunchAttribute(_ptr=ctypes.c_int64.from_address(config + 40).value)
            return self.cuLaunchKernelEx(driver.CUlaunchConfig(_ptr=config), function, table, extra, [attribute])

        special = {"cuLaunchKernelEx": launch_ex, "cuCtxPopCurrent": lambda *_: self.cuCtxPopCurrent()}
        special["cuCtxPushCurrent"] = lambda context, *_: self.cuCtxPushCurrent(context)
        function = special.get(name.decode()) or getattr(self, name.decode())
        native = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 11)(lambda *words: int(function(*words)[0]))
        self._natives.append(native)
        return OK, ctypes.cast(native, ctypes.c_void_p).value, 0

    def cuTensorMapReplaceAddress(self, descriptor, address, *_):
        assert descriptor % 64 == 0
        ctypes.c_int64.from_address(descriptor).value = address
        return (OK,)

    def cuLaunchKernelEx(self, config, function, table, extra, attributes=None):
        (attribute,) = attributes or config.attrs
        assert config.numAttrs == 1
        assert attribute.id.name.endswith("STREAM_SERIALIZATION")
        self.dependent_launches += attribute.value.programmaticStreamSerializationAllowed
        geometry = [getattr(config, f"{name}Dim{axis}") for name in ("grid", "block") for axis in "XYZ"]
        return self.cuLaunchKernel(function, *geometry, config.sharedMemBytes, int(config.hStream), table, extra)

    def cuLaunchKernel(self, function, *arguments):
        assert self._contexts
        self.launches += 1
        self._note("launch", arguments[7], arguments[:3], arguments[6])  # stream, grid, shared memory
        if self.on_launch:
            slots = ctypes.cast(arguments[-2], ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
            self.on_launch(lambda position: slots[position][0])
        return (self.launch_status,)


@contextlib.contextmanager
def fake_card(**card):
    """A machine whose one GPU, `.gpu`, is served by the driver that this gives."""
    fake = FakeDriver(**card)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvidia, "_driver", lambda: fake)
        patch.setattr(tensor_maps, "encode", lambda *_: bytes(128))
        fake.gpu = nvidia.CudaGpu(0)
        patch.setattr(devices, "_found", {"amd": (), "nvidia": (fake.gpu,)})
        description.find_gpu.cache_clear()
        try:
            yield fake
        finally:
            fake.gpu.free = lambda address: None  # for blocks that outlive the fake
            fake.busy.clear()
            eventually(lambda: "event" not in list(fake.handles.values()))
            description.find_gpu.cache_clear()


def eventually(condition):
    """Borrowed arrays are let go by another thread."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
