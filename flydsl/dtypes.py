"""Element types. A dtype fixes its bits on every target."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from flydsl.errors import ArgumentError

Kind = Literal["bool", "int", "uint", "float"]
_IN_NUMPY = frozenset(np.dtype(code).name for code in "?bhiqBHIQefd")


@dataclass(frozen=True, repr=False, eq=False)
class DType:
    """`name` is also NumPy's (or ml_dtypes') and PyTorch's. A bool is one byte in memory.

    It equals all that `as_dtype` takes for it, such as `np.float32` and `torch.float32`.
    """

    name: str
    kind: Kind
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or self.name == name_of(other)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """NumPy's, so that a table of its dtypes finds this one."""
        return hash(np.dtype(self.name) if self.name in _IN_NUMPY else self.name)

    def __reduce__(self) -> Any:
        return as_dtype, (self.name,)

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name.startswith(("bfloat", "float8")):
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, self.name))
        return np.dtype(self.name)


bool_ = DType("bool", "bool", 8)
int8 = DType("int8", "int", 8)
int16 = DType("int16", "int", 16)
int32 = DType("int32", "int", 32)
int64 = DType("int64", "int", 64)
uint8 = DType("uint8", "uint", 8)
uint16 = DType("uint16", "uint", 16)
uint32 = DType("uint32", "uint", 32)
uint64 = DType("uint64", "uint", 64)
float8_e4m3fn = DType("float8_e4m3fn", "float", 8)
float8_e4m3fnuz = DType("float8_e4m3fnuz", "float", 8)
float8_e5m2 = DType("float8_e5m2", "float", 8)
float8_e5m2fnuz = DType("float8_e5m2fnuz", "float", 8)
float16 = DType("float16", "float", 16)
bfloat16 = DType("bfloat16", "float", 16)
float32 = DType("float32", "float", 32)
float64 = DType("float64", "float", 64)

BY_NAME: dict[str, DType] = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}


def name_of(value: Any) -> str | None:
    """What flydsl calls the dtype that `value` stands for, if it stands for one."""
    if isinstance(value, DType):
        return value.name
    if isinstance(value, type) and isinstance(name := getattr(value, "numpy_name", None), str):  # such as fx.Float32
        return name
    if isinstance(value, type | np.dtype):
        try:
            return np.dtype(value).name if np.dtype(value).isnative else None
        except TypeError:  # an abstract type, such as np.floating
            return None
    is_named = isinstance(value, str) or type(value).__module__ == "torch"
    return str(value).removeprefix("torch.") if is_named else None


def as_dtype(value: Any, argument: str = "dtype") -> DType:
    """Accepts a DType, a name, or a NumPy or PyTorch dtype."""
    if isinstance(value, DType):
        return value
    name = name_of(value) or str(value)
    if name not in BY_NAME:
        raise ArgumentError(f"{argument}: {value} is not a supported dtype; use one of {', '.join(BY_NAME)}")
    return BY_NAME[name]
