"""One description for NumPy arrays, torch tensors and anything else that speaks DLPack."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from flydsl.abi import TensorSpec
from flydsl.backend.devices.device import Gpu, discovery_failure, gpus
from flydsl.dtypes import DType, as_dtype
from flydsl.errors import ArgumentError, DeviceError
from flydsl.runtime import environment, placement
from flydsl.runtime.arrays import dlpack
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, row_major
from flydsl.targets import Target

_CONSTANTS = frozenset((bool, int, float, str, type(None)))
_dtypes: dict[Any, DType] = {}
_torch_types: set[type] = set()  # tensor classes that have been seen to be plain memory


class Array(NamedTuple):
    """Strides count elements. `owner` keeps the memory alive."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    gpu: Gpu | None
    writable: bool
    kind: Literal["numpy", "torch", "dlpack", "pointer"]
    owner: Any

    @property
    def alignment(self) -> int:
        return math.gcd(self.address, ALLOCATION_ALIGNMENT)

    @property
    def span(self) -> tuple[int, int]:
        """The address of its lowest byte, and the number of bytes from there to past its highest."""
        offset, size = span(self.dtype, self.shape, self.strides)
        return self.address + offset, size

    @property
    def spec(self) -> TensorSpec:
        return canonical_spec(self.dtype, self.shape, self.strides, self.alignment)

    def bits(self, address: int | None = None) -> Any:
        start = self.address if address is None else address
        return dlpack.bits_at(start, self.dtype.itemsize, self.shape, self.strides, self.owner)


def span(dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """Where an array's bytes start, counted from element 0, and how far they reach from there."""
    if 0 in shape:
        return 0, 0
    below = above = 0
    for extent, stride in zip(shape, strides, strict=True):
        if stride < 0:
            below += (extent - 1) * stride
        else:
            above += (extent - 1) * stride
    return below * dtype.itemsize, (above - below + 1) * dtype.itemsize


def canonical_spec(dtype: DType, shape: Sequence[int], strides: Sequence[int], alignment: int) -> TensorSpec:
    """Strides that address nothing become row-major, so that equal layouts have equal specs."""
    dense = row_major(shape)
    if 0 in shape:
        return TensorSpec(dtype, tuple(shape), dense, ALLOCATION_ALIGNMENT)
    used = tuple(dense[axis] if shape[axis] == 1 else stride for axis, stride in enumerate(strides))
    return TensorSpec(dtype, tuple(shape), used, alignment)


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__") or isinstance(value, np.generic)


def view(value: Any, name: str) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        array = _view_torch(torch, value, name)
    elif isinstance(value, np.ndarray | np.generic):
        array = _view_numpy(value, name)
    elif is_array(value):
        data = dlpack.read(value, name)
        strides = row_major(data.shape) if data.strides is None else data.strides
        gpu = find_gpu(*data.gpu, name) if data.gpu else None
        array = Array(name, data.dtype, data.shape, strides, data.address, gpu, data.writable, "dlpack", data)
    else:
        raise ArgumentError(f"{name}: expected a NumPy, torch or DLPack array, not {type(value).__name__}")
    if array.address % array.dtype.itemsize and 0 not in array.shape:
        raise ArgumentError(f"{name}: its address {array.address:#x} is not aligned for {array.dtype}; pass a copy")
    return array


def _dtype(native: Any, name: str) -> DType:
    if native not in _dtypes:
        _dtypes[native] = as_dtype(native, name)
    return _dtypes[native]


def _view_numpy(value: Any, name: str) -> Array:
    if type(value).__name__ == "MaskedArray":
        raise ArgumentError(f"{name}: the mask of a masked array would be ignored; pass {name}.filled()")
    array = np.asarray(value)
    dtype = _dtype(array.dtype, name)
    if any(stride % dtype.itemsize and extent > 1 for extent, stride in zip(array.shape, array.strides, strict=True)):
        raise ArgumentError(f"{name}: its strides of {array.strides} bytes are not whole elements; pass a copy")
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    writable = array.flags.writeable and isinstance(value, np.ndarray)
    return Array(name, dtype, array.shape, strides, array.ctypes.data, None, writable, "numpy", array)


def _view_torch(torch: Any, tensor: Any, name: str) -> Array:
    dtype = _dtype(tensor.dtype, name)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentError(f"{name}: a sparse or nested tensor has no strides; pass a dense one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentError(f"{name}: a {type(tensor).__name__} is not plain memory; pass an ordinary tensor")
    if tensor.is_neg():
        raise ArgumentError(f"{name}: its negation is still pending; pass {name}.resolve_neg()")
    gpu = torch_gpu(tensor.device, name)
    try:
        address = tensor.data_ptr()
    except RuntimeError as error:
        raise ArgumentError(f"{name}: this tensor has no memory of its own: {error}") from error
    if not address and tensor.numel():
        raise ArgumentError(f"{name}: this tensor's memory has been released")
    _torch_types.add(type(tensor))
    return Array(name, dtype, tuple(tensor.shape), tensor.stride(), address, gpu, True, "torch", tensor)


def torch_gpu(device: Any, name: str) -> Gpu | None:
    torch = sys.modules["torch"]
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ArgumentError(f"{name}: is on the device '{device}'; flydsl takes CPU, CUDA and ROCm tensors")
    ordinal = torch.cuda.current_device() if device.index is None else device.index
    return find_gpu("amd" if torch.version.hip else "nvidia", ordinal, name)


@functools.cache
def find_gpu(vendor: str, ordinal: int, name: str) -> Gpu:
    found = gpus(vendor)
    if ordinal >= len(found):
        reason = discovery_failure(vendor) or f"it finds {len(found)} {vendor.upper()} GPUs"
        raise DeviceError(f"{name}: is on GPU {ordinal}, which flydsl cannot reach: {reason}")
    found[ordinal].require_shared_runtime()
    return found[ordinal]


def describe(value: Any, name: str) -> TensorSpec:
    """All that code generation may assume about an array."""
    return view(value, name).spec


def target_for(values: Sequence[Any]) -> Target:
    """The target of the GPU that holds the arrays among `values`, else the default one."""
    arrays = [view(value, f"argument {index}") for index, value in enumerate(values) if is_array(value)]
    return placement.choose_target(arrays)


def scan(values: Sequence[Any], names: Sequence[str] | None) -> tuple[Hashable, list[int], list[Any]]:
    """The per-call look at arrays: a key of all but their addresses, those addresses, and what must stay alive."""
    key: list[Any] = [environment.snapshot()]
    addresses, held = [], []
    for value in values:
        if type(value) in _torch_types:
            try:
                address = value.data_ptr()
                key.append(
                    (
                        value.shape,
                        value.stride(),
                        value.dtype,
                        value.device,
                        address and address % 16 + 1,
                        value.is_neg(),
                    )
                )
                addresses.append(address)
                continue
            except RuntimeError:
                pass  # `view` says what is wrong with it
        index = len(addresses)
        array = view(value, names[index] if names and index < len(names) else f"argument {index}")
        key.append((type(value), array.dtype, array.shape, array.strides, array.alignment, array.gpu, array.writable))
        addresses.append(array.address)
        held.append(array.owner)
    return tuple(key), addresses, held


def glance(values: Sequence[Any]) -> tuple[Hashable, list[int]] | None:
    """`scan` for a call that has only torch tensors and plain constants. None for any other."""
    key: list[Any] = [environment.snapshot()]
    addresses = []
    try:
        for value in values:
            kind = type(value)
            if kind in _torch_types:
                address = value.data_ptr()
                key += (
                    value.shape,
                    value.stride(),
                    value.dtype,
                    value.get_device(),  # quicker than `device`, and a build of PyTorch has one kind of GPU
                    address and address % 16 + 1,
                    value.is_neg(),
                    value.requires_grad,
                )
                addresses.append(address)
            elif kind in _CONSTANTS:
                key.append(repr(value))
            else:
                return None
    except RuntimeError:
        return None
    return tuple(key), addresses


def result_kind(inputs: Sequence[Array]) -> str:
    kinds = {array.kind for array in inputs}
    return "torch" if "torch" in kinds else "dlpack" if "dlpack" in kinds else "numpy"
