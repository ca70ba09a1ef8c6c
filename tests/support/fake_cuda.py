"""A CUDA driver that runs nothing, and keeps the books: what is allocated, loaded and launched, and on which stream."""

import ctypes
import itertools
import threading
from collections import Counter

from cuda.bindings import driver

OK, FULL = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 9, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10}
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
    *("cuStreamSynchronize", "cuCtxSynchronize", "cuEventRecord", "cuEventSynchronize", "cuStreamBeginCapture"),
}
_ANSWERS = {
    "cuDeviceGet": 0,
    "cuDeviceGetName": b"A fake",
    "cuDevicePrimaryCtxRetain": 77,
    "cuModuleGetFunction": 1,
    "cuFuncGetAttribute": 0,
    "cuEventElapsedTime": 1.0,
    "cuThreadExchangeStreamCaptureMode": 0,
    "cuGetErrorString": b"out of memory",
}


class FakeDriver:
    def __init__(self):
        self.handles, self.blocks, self.launches = {}, {}, 0
        self.failing, self.asked = None, 0  # the allocation or load that finds memory full, counted by `asked`
        self.on_launch = None
        self._numbers, self._thread = itertools.count(1), threading.local()

    def __getattr__(self, name):
        if name in _CREATES:
            return lambda *_: self._create(_CREATES[name])
        if name in _DESTROYS:
            return lambda handle: (self.handles.pop(handle) and OK,)
        if name in _ANSWERS:
            return lambda *_: (OK, _ANSWERS[name])
        if name in _DOES_NOTHING:
            return lambda *_: (OK,)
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

    def cuModuleLoadDataEx(self, *_):
        return FULL, None

    def cuDeviceGetAttribute(self, which, device):
        return OK, _ATTRIBUTES.get(which.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self._contexts.pop()

    def cuCtxGetCurrent(self):
        return OK, self._contexts[-1] if self._contexts else None

    def cuMemAlloc(self, size, stream=None):
        assert size > 0 and self._contexts
        if self._is_full():
            return FULL, None
        self.blocks[address := next(self._numbers) << 24] = stream
        return OK, address

    def cuMemFree(self, address, stream=None):
        assert self.blocks.pop(address) == stream
        return (OK,)

    cuMemAllocAsync, cuMemFreeAsync = cuMemAlloc, cuMemFree

    def cuLaunchKernel(self, function, *arguments):
        assert self._contexts
        self.launches += 1
        if self.on_launch:
            slots = ctypes.cast(arguments[-2], ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
            self.on_launch(lambda position: slots[position][0])
        return (OK,)
