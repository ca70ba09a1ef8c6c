"""What the array API standard lets a library ask about dtypes, devices and this namespace."""

from __future__ import annotations

from typing import Any, NamedTuple

from flydsl import dtypes
from flydsl.dtypes import DType, as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph.ir.rounding import holds, integer_range
from flydsl.graph.tracing.tensor import DEVICE, check_device

_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": (),
    "numeric": ("int", "uint", "float"),
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any, argument: str) -> DType:
    return as_dtype(value if isinstance(value, type) else getattr(value, "dtype", value), argument)


def finfo(type: Any) -> FloatInfo:
    """Of a float dtype, or of a tensor's."""
    import ml_dtypes

    if not (dtype := _dtype_of(type, "type")).is_float:
        raise ArgumentError(f"type: finfo takes a float dtype, not {dtype}")
    info = ml_dtypes.finfo(dtype.numpy)
    return FloatInfo(dtype.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: Any) -> IntegerInfo:
    """Of an integer dtype, or of a tensor's."""
    if not (dtype := _dtype_of(type, "type")).is_integer:
        raise ArgumentError(f"type: iinfo takes an integer dtype, not {dtype}")
    low, high = integer_range(dtype)
    return IntegerInfo(dtype.bits, high, low, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """`kind` is a dtype, a name such as "integral" or "real floating", or a tuple of those."""
    dtype = as_dtype(dtype)
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, each) for each in kind]
    if not isinstance(kind, str):
        return dtype == as_dtype(kind, "kind")
    if kind not in _KINDS:
        raise ArgumentError(f"kind: expected a dtype or one of {', '.join(map(repr, _KINDS))}, got {kind!r}")
    return dtype.kind in _KINDS[kind]


def can_cast(from_: Any, to: Any) -> bool:
    """Whether `to` holds every value, and both are bools, integers or floats."""
    source, to = _dtype_of(from_, "from_"), as_dtype(to, "to")
    return (source.is_integer, source.is_float) == (to.is_integer, to.is_float) and holds(to, source)


class NamespaceInfo:
    """What `fg.__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": None}

    def default_device(self) -> str:
        return DEVICE

    def devices(self) -> list[str]:
        return [DEVICE]

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        check_device(device)
        return {"real floating": dtypes.float32, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard's own, which have no floats below 32 bits."""
        check_device(device)
        standard = {name: each for name, each in dtypes.BY_NAME.items() if each.bits >= 32 or not each.is_float}
        return {name: each for name, each in standard.items() if kind is None or isdtype(each, kind)}
