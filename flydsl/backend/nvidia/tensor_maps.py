"""TMA descriptors in the driver's own encoding."""

from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING

from flydsl.errors import DeviceError
from flydsl.isa.nvidia_tensor_map import ROUNDS_TO_TF32, TensorMap

if TYPE_CHECKING:
    from flydsl.backend.nvidia.device import CudaGpu

_PLAIN_TYPES = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64"}


@functools.lru_cache(maxsize=1 << 15)  # all of a large model's step, or each would be gone before its next use
def encode(gpu: CudaGpu, description: TensorMap) -> bytes:
    """The launch copies these bytes, so a captured graph keeps them too."""
    with gpu.current():
        return _encode(description.checked())


def _encode(valid: TensorMap) -> bytes:
    from cuda.bindings import driver

    dtype = "tfloat32" if valid.nan_type == ROUNDS_TO_TF32 else valid.nan_name or _PLAIN_TYPES[valid.itemsize]
    swizzle = f"{valid.swizzle}B" if valid.swizzle else "NONE"
    fill = "NAN_REQUEST_ZERO_FMA" if valid.nan_name else "NONE"
    if valid.pixels:
        name, steps = "cuTensorMapEncodeIm2col", (1, *valid.walk[2::3], 1)
        box: list[object] = [list(valid.walk[0::3]), list(valid.walk[1::3]), valid.box[0], valid.pixels]
    else:
        name, steps = "cuTensorMapEncodeTiled", (1,) * len(valid.box)
        box = [[driver.cuuint32_t(extent) for extent in valid.box]]
    status, encoded = getattr(driver, name)(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype.upper()}"),
        len(valid.box),
        valid.address,
        [driver.cuuint64_t(extent) for extent in valid.extents],
        [driver.cuuint64_t(stride) for stride in valid.strides[1:] or (16,)],  # never a null array
        *box,
        [driver.cuuint32_t(step) for step in steps],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        getattr(driver.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}"),
    )
    if int(status):
        raise DeviceError(f"{name} failed with {getattr(status, 'name', status)} for {valid}")
    return ctypes.string_at(encoded.getPtr(), 128)
