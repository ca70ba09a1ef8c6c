"""Reads and makes DLPack capsules, for every dtype and for GPU memory too."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.errors import ArgumentError

CPU = 1
DEVICE_TYPES = {"nvidia": 2, "amd": 10}
_VENDORS = {2: "nvidia", 13: "nvidia", 10: "amd"}  # 13 is managed memory
_HOST_TYPES = (CPU, 3, 11)  # the last two are pinned
_DEFAULT_STREAMS = {"nvidia": 1, "amd": 0}
_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_NAME_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_CODES = {dtype: _NAME_CODES.get(name, _KIND_CODES[dtype.kind]) for name, dtype in dtypes.BY_NAME.items()}
_DTYPES = {(code, dtype.bits, 1): dtype for dtype, code in _CODES.items()}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Imported(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    address: int
    gpu: tuple[str, int] | None  # vendor and ordinal
    writable: bool
    capsule: Any  # left unconsumed, so dropping it gives the memory back
    producer: Any
    name: str


def read(value: Any, name: str, stream: int | None = None) -> Imported:
    """GPU data is ready for work on `stream`, or else on the default one."""
    try:
        device_type, ordinal = map(int, value.__dlpack_device__())
        vendor = _VENDORS.get(device_type)
        options = {"stream": stream or _DEFAULT_STREAMS[vendor]} if vendor else {}
        try:
            capsule = value.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = value.__dlpack__(**options)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name}: this {type(value).__name__} cannot be shared by DLPack: {error}") from error
    if vendor is None and device_type not in _HOST_TYPES:
        raise ArgumentError(f"{name}: DLPack device type {device_type} is neither the host nor a CUDA or ROCm GPU")

    if _is_valid(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        if versioned.version[0] != 1:
            raise ArgumentError(f"{name}: DLPack version {versioned.version[0]} is not supported")
        tensor, writable = versioned.tensor, not versioned.flags & _READ_ONLY
    elif _is_valid(capsule, b"dltensor"):
        tensor, writable = _Tensor.from_address(_pointer(capsule, b"dltensor")), True
    else:
        raise ArgumentError(f"{name}: __dlpack__ gave {capsule!r}, which is not an unused DLPack capsule")
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise ArgumentError(f"{name}: DLPack type code {tensor.code} of {tensor.bits} bits is not a supported dtype")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.rank))
    strides = tuple(tensor.strides[axis] for axis in range(tensor.rank)) if tensor.strides else None
    gpu = (vendor, ordinal) if vendor else None
    return Imported(dtype, shape, strides, tensor.data + tensor.byte_offset, gpu, writable, capsule, value, name)


def bits_at(address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int], owner: Any = None) -> Any:
    """A NumPy array of unsigned integers over any memory. Making it touches none of that memory."""
    interface = {
        "version": 3,
        "data": (address or itemsize, False),
        "typestr": f"<u{itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def export(bits: Any, dtype: DType, device: tuple[int, int]) -> Any:
    """NumPy makes the capsule and minds its lifetime; only the dtype and the device are put right."""
    capsule = bits.__dlpack__()
    tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    tensor.code = _CODES[dtype]
    tensor.device_type, tensor.device_id = device
    return capsule
