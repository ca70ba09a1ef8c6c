"""Scalar types. A scalar is static (it holds a Python number) or run-time (it holds an MLIR value)."""

from __future__ import annotations

import functools
import math
import numbers
import struct
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from flydsl import dtypes
from flydsl.dsl import convert, trace
from flydsl.dsl.operand import Operand
from flydsl.dtypes import name_of
from flydsl.errors import ArgumentError, TraceError

if TYPE_CHECKING:
    from mlir import ir

Number = bool | int | float


class NumericMeta(type):
    """The class of the scalar classes."""

    width: int
    ir_name: str
    numpy_name: str
    is_storage_only: bool

    @property
    def ir_type(cls) -> ir.Type:
        return _storage_type(cls) if cls.is_storage_only else trace.parse_type(cls.ir_name)

    @property
    def numpy_dtype(cls) -> np.dtype[Any]:
        if cls.numpy_name in np.sctypeDict:
            return np.dtype(cls.numpy_name)
        import ml_dtypes  # only now, since loading it can take a second

        return np.dtype(getattr(ml_dtypes, cls.numpy_name, cls.numpy_name))

    def __repr__(cls) -> str:
        return cls.__name__

    def __eq__(cls, other: object) -> bool:
        """`tensor.dtype == np.float32` is true in a kernel as it is outside. Python's own types are no dtypes here."""
        if isinstance(other, NumericMeta) or getattr(other, "__module__", "") == "builtins":
            return cls is other
        return bool(cls.width) and cls.numpy_name == name_of(other)

    __hash__ = type.__hash__


@functools.cache
def _storage_type(dtype: NumericMeta) -> ir.Type:
    """The integer type that holds a narrow float's bits, as an object that remembers which float it stands for."""
    bits = trace.parse_type(dtype.ir_name)
    return type(type(bits).__name__, (type(bits),), {"stands_for": dtype})(bits)


class Numeric(Operand, metaclass=NumericMeta):
    """`Type(x)` makes a scalar from a Python number or an MLIR value, or converts another scalar."""

    __slots__ = ("_scope", "value")

    width: ClassVar[int] = 0
    log_width: ClassVar[int]
    signed: ClassVar[bool] = True
    is_float: ClassVar[bool] = False
    is_storage_only: ClassVar[bool] = False  # held as integer bits; converted before any arithmetic
    ir_name: ClassVar[str]  # MLIR's spelling of the type in registers
    numpy_name: ClassVar[str]  # also its name in `flydsl.dtypes`, where it has one

    value: Any
    _scope: trace.Scope | None

    def __init_subclass__(cls, width: int = 0, signed: bool = True, ir_name: str = "", numpy_name: str = "") -> None:
        if width:
            cls.width, cls.log_width, cls.signed = width, (width - 1).bit_length(), signed
            cls.ir_name, cls.numpy_name = ir_name or f"i{width}", numpy_name or cls.__name__.lower()
            cls.is_storage_only = cls.is_float and not ir_name

    def __init__(self, x: Any) -> None:
        cls = type(self)
        if not cls.width:
            raise ArgumentError(f"{cls} is abstract; use a type such as Int32 or Float32")
        if type(x) in (int, float, bool):
            self.value, self._scope = cls.represent(x), None
        elif trace.is_ir_value(x) and x.type == cls.ir_type:
            self.value, self._scope = x, trace.current().scopes[-1]
        else:
            converted = as_numeric(x, f"{cls}()").to(cls)
            self.value, self._scope = converted.value, converted._scope

    @classmethod
    def wrap(cls, value: ir.Value) -> Self:
        """The fast constructor, for a value known to have the type `ir_type`."""
        scalar = object.__new__(cls)
        scalar.value, scalar._scope = value, trace.current().scopes[-1]
        return scalar

    @classmethod
    def represent(cls, number: Number) -> Number:
        """`number` wrapped or rounded into this type."""
        return convert.convert_static(number, cls)

    @classmethod
    def to_bits(cls, number: Number) -> int:
        """The encoding of a representable number, as an unsigned integer."""
        return int(number) & ((1 << cls.width) - 1)

    @classmethod
    def from_bits(cls, bits: int) -> Self:
        return cls(bits)

    @classmethod
    def literal(cls, number: Number) -> str:
        """MLIR's spelling of a representable number."""
        return str(int(number))

    @property
    def dtype(self) -> type[Self]:
        return type(self)

    @property
    def ir_type(self) -> ir.Type:
        return trace.parse_type(self.ir_name)

    def is_static(self) -> bool:
        return self._scope is None

    def ir_value(self) -> ir.Value:
        if self._scope is None:
            return trace.constant(self.literal(self.value), self.ir_name)
        trace.check_visible(self._scope)
        return self.value

    def type_text(self, dtype: type[Numeric] | None = None) -> str:
        return (dtype or self).ir_name

    def with_value(self, value: ir.Value, dtype: type[Numeric] | None = None) -> Any:
        return (dtype or self).wrap(value)

    def bitcast(self, dtype: Any) -> Any:
        """The same bits as another type of the same width."""
        dest = as_numeric_type(dtype)
        if dest.width != self.width:
            raise ArgumentError(f"dtype: cannot bitcast {self.dtype} ({self.width} bits) to {dest} ({dest.width} bits)")
        if dest is self.dtype:
            return self
        if self.is_static():
            bits = self.to_bits(self.value)
            result = dest.from_bits(bits)
            if result.value == result.value or trace.active() is None:
                return result
            # A Python float does not keep every NaN's payload, and masks such as 0xFFFFFFFF are NaNs.
            return dest.wrap(trace.constant(f"0x{bits:X}", dest.ir_name))
        if dest.ir_name == self.ir_name:
            return dest.wrap(self.ir_value())
        return dest.wrap(trace.op("arith.bitcast", dest.ir_type, self.ir_value()))

    def _force(self, use: str) -> Any:
        if self._scope is not None:
            raise TraceError(f"a run-time {self.dtype} has no value while tracing, so it cannot be {use}")
        return self.value

    def __bool__(self) -> bool:
        use = (
            "a Python condition; decorate this function with @flyc.jit, or use fx.where or fx.branch. "
            "For Python's max, min, any and all, use fx.max, fx.min, | and &"
        )
        return bool(self._force(use))

    def __int__(self) -> int:
        return int(self._force("a Python int"))

    def __float__(self) -> float:
        return float(self._force("a Python float"))

    def __hash__(self) -> int:
        return hash(self.value) if self._scope is None else id(self)

    def __str__(self) -> str:
        return "?"

    def __repr__(self) -> str:
        return f"{self.dtype}({self.value if self._scope is None else '?'})"


class Integer(Numeric):
    __slots__ = ()

    @classmethod
    def represent(cls, number: Number) -> Number:
        if isinstance(number, float):
            return convert.convert_static(number, cls)
        bias = 1 << (cls.width - 1) if cls.signed else 0
        return ((number + bias) & ((1 << cls.width) - 1)) - bias

    def __index__(self) -> int:
        return int(self._force("a Python index or bound; unroll the loop with fx.range_constexpr, or index a tensor"))


class Float(Numeric):
    __slots__ = ()
    is_float = True

    @classmethod
    def to_bits(cls, number: Number) -> int:
        return int.from_bytes(np.array(number, np.float64).astype(cls.numpy_dtype).tobytes(), "little")

    @classmethod
    def from_bits(cls, bits: int) -> Self:
        dtype = cls.numpy_dtype
        with np.errstate(invalid="ignore"):
            return cls(float(np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype)[0]))

    @classmethod
    def literal(cls, number: Number) -> str:
        return _float_literal(cls, struct.pack("d", number))


@functools.lru_cache(maxsize=4096)
def _float_literal(dtype: type[Float], packed: bytes) -> str:
    """Keyed by bytes, because 0.0 equals -0.0 and NaN equals nothing."""
    (number,) = struct.unpack("d", packed)
    if math.isfinite(number) and not dtype.is_storage_only:
        return f"{number:.17e}"
    return f"0x{dtype.to_bits(number):X}"


class Boolean(Integer, width=1, signed=False, numpy_name="bool"):
    @classmethod
    def represent(cls, number: Number) -> Number:
        return bool(number)


# fmt: off
class Int4(Integer, width=4): ...
class Int8(Integer, width=8): ...
class Int16(Integer, width=16): ...
class Int32(Integer, width=32): ...
class Int64(Integer, width=64): ...
class Int128(Integer, width=128): ...
class Index(Integer, width=64, numpy_name="int64"): ...
class Uint8(Integer, width=8, signed=False): ...
class Uint16(Integer, width=16, signed=False): ...
class Uint32(Integer, width=32, signed=False): ...
class Uint64(Integer, width=64, signed=False): ...
class Uint128(Integer, width=128, signed=False): ...

class Float16(Float, width=16, ir_name="f16"): ...
class BFloat16(Float, width=16, ir_name="bf16"): ...
class Float32(Float, width=32, ir_name="f32"): ...
class Float64(Float, width=64, ir_name="f64"): ...

class Float8E5M2(Float, width=8, numpy_name="float8_e5m2"): ...
class Float8E5M2FNUZ(Float, width=8, numpy_name="float8_e5m2fnuz"): ...
class Float8E4M3(Float, width=8, numpy_name="float8_e4m3"): ...
class Float8E4M3FN(Float, width=8, numpy_name="float8_e4m3fn"): ...
class Float8E4M3FNUZ(Float, width=8, numpy_name="float8_e4m3fnuz"): ...
class Float8E4M3B11FNUZ(Float, width=8, numpy_name="float8_e4m3b11fnuz"): ...
class Float8E8M0FNU(Float, width=8, signed=False, numpy_name="float8_e8m0fnu"): ...
class Float6E2M3FN(Float, width=6, numpy_name="float6_e2m3fn"): ...
class Float6E3M2FN(Float, width=6, numpy_name="float6_e3m2fn"): ...
class Float4E2M1FN(Float, width=4, numpy_name="float4_e2m1fn"): ...
# fmt: on


SCALAR_TYPES: tuple[type[Numeric], ...] = (*Integer.__subclasses__(), *Float.__subclasses__())
_BY_NUMPY_NAME = {cls.numpy_name: cls for cls in reversed(SCALAR_TYPES)}
_BY_IR_NAME = {cls.ir_name: cls for cls in reversed(SCALAR_TYPES)}  # MLIR's integers have no sign: signed wins
_BY_IR_NAME |= {f"f{cls.__name__.removeprefix('Float')}": cls for cls in SCALAR_TYPES if cls.is_storage_only}
_BY_IR_NAME["index"] = Index
_BY_PYTHON_TYPE: dict[type, type[Numeric]] = {bool: Boolean, int: Int32, float: Float32}


def integer_type(width: int, signed: bool = True) -> type[Numeric]:
    name = "bool" if width == 1 else f"{'int' if signed else 'uint'}{width}"
    if name not in _BY_NUMPY_NAME:
        raise ArgumentError(f"there is no {'signed' if signed else 'unsigned'} integer type of {width} bits")
    return _BY_NUMPY_NAME[name]


def as_numeric_type(dtype: Any, argument: str = "dtype") -> type[Numeric]:
    """The scalar class for a scalar class, a `flydsl.dtypes` entry, a scalar MLIR type, or int, float or bool."""
    if isinstance(dtype, NumericMeta) and dtype.width:
        return dtype  # type: ignore[return-value]
    if isinstance(dtype, dtypes.DType):
        return _BY_NUMPY_NAME[dtype.name]
    if isinstance(dtype, type) and dtype in _BY_PYTHON_TYPE:
        return _BY_PYTHON_TYPE[dtype]
    if trace.is_ir_type(dtype) and str(dtype) in _BY_IR_NAME:
        return getattr(dtype, "stands_for", None) or _BY_IR_NAME[str(dtype)]
    raise ArgumentError(f"{argument}: {dtype!r} is not a scalar type such as fx.Float32")


def literal_type(number: Number) -> type[Numeric]:
    """The type of a Python number: Boolean, Float32, or the first integer type from Int32 up that holds it."""
    if type(number) is not int:
        return _BY_PYTHON_TYPE[type(number)]
    if -(1 << 31) <= number < 1 << 31:
        return Int32
    for cls in (Int64, Uint64, Int128, Uint128):
        if cls.represent(number) == number:
            return cls
    raise ArgumentError(f"{number} does not fit in any integer type")


def as_numeric(obj: Any, argument: str = "value") -> Numeric:
    """A scalar from a scalar, a Python or NumPy number, or a scalar MLIR value."""
    if isinstance(obj, Numeric):
        return obj
    if type(obj) in _BY_PYTHON_TYPE:
        return literal_type(obj)(obj)
    if isinstance(obj, np.generic) and obj.dtype.name in _BY_NUMPY_NAME:
        return _BY_NUMPY_NAME[obj.dtype.name](obj.item())
    if isinstance(obj, numbers.Real):
        return as_numeric(int(obj) if isinstance(obj, numbers.Integral) else float(obj))
    if hasattr(obj, "__fly_scalar__"):  # a leaf of an integer tuple, or an MLIR value that knows its sign
        return as_numeric(obj.__fly_scalar__(), argument)
    if trace.is_ir_value(obj):
        return as_numeric_type(obj.type, argument).wrap(obj)
    raise ArgumentError(f"{argument}: expected a scalar, got {obj!r}")


def check_scalar(condition: Numeric, message: str) -> None:
    """`fx.check` of one Boolean."""
    if condition.is_static() and condition.value:
        return
    current = trace.current()
    if current.is_kernel:
        trace.instruction("check", condition.ir_value(), message=str(message))
    elif condition.is_static() and len(current.scopes) == 1:
        raise TraceError(f"check failed: {message}")
