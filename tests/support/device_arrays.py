"""Arrays in a GPU's memory, for tests that cannot use PyTorch's (the emulated GPU is hidden from it)."""

import numpy as np

from flydsl import dtypes
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.arrays import memory
from flydsl.schedule.ir.buffers import row_major


def to_device(gpu, array):
    array = np.ascontiguousarray(array)
    result, address = memory.allocator(
        "dlpack", gpu, dtypes.as_dtype(array.dtype), array.shape, row_major(array.shape)
    )()
    gpu.upload(address, array.ctypes.data, array.nbytes)
    return result


def from_device(value):
    array = arrays.view(value, "value")
    assert array.gpu is not None and array.spec.strides == row_major(array.shape)
    result = np.empty(array.shape, array.dtype.numpy)
    array.gpu.synchronize()
    array.gpu.download(result.ctypes.data, array.address, result.nbytes)
    return result
