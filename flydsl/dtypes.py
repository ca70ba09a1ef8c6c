"""Element types. A dtype fixes its bits on every target."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from flydsl.errors import ArgumentError

Kind = Literal["bool", "int", "uint", "float"]


@dataclass(frozen=True, repr=False)
class DType:
    """`name` is also NumPy's (or ml_dtypes') and PyTorch's. A bool is one byte in memory."""

    name: str
    kind: Kind
    bits: int

    def __repr__(self) -> str:
        return self.name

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


def as_dtype(value: Any, argument: str = "dtype") -> DType:
    """Accepts a DType, a name, or a NumPy or PyTorch dtype."""
    if isinstance(value, DType):
        return value
    name = str(value).removeprefix("torch.")
    if name not in BY_NAME and isinstance(value, type | np.dtype) and np.dtype(value).isnative:
        name = np.dtype(value).name
    if name not in BY_NAME:
        raise ArgumentError(f"{argument}: {value} is not a supported dtype; use one of {', '.join(BY_NAME)}")
    return BY_NAME[name]
