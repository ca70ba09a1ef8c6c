"""Turns the Python arguments of a jit function into specs, which are compiled for, and values, which are passed."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import numbers
import operator
import types
import typing
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.abi import ArgumentSpec, ConstantSpec, Dynamic, GroupSpec, ScalarSpec, StreamSpec, TensorSpec
from flydsl.backend.devices.device import DEFAULT_STREAM
from flydsl.dsl.numeric import Numeric, as_numeric_type
from flydsl.dsl.typing import Stream, is_constexpr
from flydsl.dtypes import DType
from flydsl.errors import ArgumentError
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.arrays.description import Array
from flydsl.runtime.launch import adapters
from flydsl.runtime.launch.adapters import JitArgumentRegistry, PointerArgument, TensorArgument

_ATOMS = frozenset((type(None), bool, int, str, bytes))
_STREAM = StreamSpec()
_SCALARS = {name: ScalarSpec(dtype) for name, dtype in dtypes.BY_NAME.items()}


class Arguments:
    """One call's arguments. `key` has an entry for each spec, and calls with equal keys share a trace."""

    __slots__ = ("arrays", "constants", "key", "specs", "streams", "values")

    def __init__(self) -> None:
        self.specs: list[ArgumentSpec] = []
        self.key: list[Hashable] = []
        self.values: list[Any] = []
        self.constants: list[Any] = []
        self.streams: list[int] = []
        self.arrays: list[tuple[int, Array]] = []  # each with the place of its address in `values`

    def add(self, spec: ArgumentSpec, key: Hashable, *values: Any, array: Array | None = None) -> None:
        if array is not None:
            self.arrays.append((len(self.values), array))
        self.specs.append(spec)
        self.key.append(key)
        self.values += values


Binder = Callable[[Arguments, str, Any], None]


def binder_for(annotation: Any) -> Binder:
    """What takes the arguments of a parameter with this annotation."""
    if is_constexpr(annotation):
        return functools.partial(bind_constant, expected=annotation.value_type)
    if annotation is type or typing.get_origin(annotation) is type:
        return functools.partial(bind_constant, expected=type)
    if annotation is Stream:
        return _bind_stream
    if isinstance(annotation, type) and issubclass(annotation, Numeric) and annotation.width:
        return functools.partial(_bind_scalar, annotation)
    if getattr(annotation, "__name__", None) in ("Tensor", "Pointer") and annotation.__module__.startswith("flydsl."):
        return functools.partial(_bind_memory, annotation.__name__)
    return bind_by_value


def bind_by_value(out: Arguments, name: str, value: Any) -> None:
    if _bind_registered(out, name, value) or _bind_if_memory(out, name, value):
        return
    if isinstance(value, Numeric):
        _bind_scalar(type(value), out, name, value)
    elif isinstance(value, np.generic):
        _bind_scalar(as_numeric_type(dtypes.as_dtype(value.dtype, name)), out, name, value)
    elif isinstance(value, bool):
        _bind_scalar(as_numeric_type(dtypes.bool_), out, name, value)
    elif isinstance(value, int):
        wide = not -adapters.INT32_MAX - 1 <= value <= adapters.INT32_MAX
        _bind_scalar(as_numeric_type(dtypes.int64 if wide else dtypes.int32), out, name, value)
    elif isinstance(value, float):
        _bind_scalar(as_numeric_type(dtypes.float32), out, name, value)
    elif isinstance(value, Stream) or hasattr(value, "cuda_stream"):
        _bind_stream(out, name, value)
    elif value is None or isinstance(value, str | type | enum.Enum) or callable(value):
        bind_constant(out, name, value)
    elif not _bind_if_composite(out, name, value):
        raise ArgumentError(
            f"{name}: a {type(value).__name__} cannot be passed to a jit function; annotate the parameter with "
            "fx.Constexpr, or register the type with flyc.JitArgumentRegistry"
        )


def _bind_registered(out: Arguments, name: str, value: Any) -> bool:
    converter, dsl_type = JitArgumentRegistry.get(type(value))
    if converter is None:
        return False
    converted = converter(value)
    if type(converted) is type(value):
        raise ArgumentError(f"{name}: the converter for {type(value).__name__} must return another type")
    if dsl_type is None:
        bind_by_value(out, name, converted)
    else:
        _bind_group(out, name, converted if isinstance(converted, tuple) else (converted,), dsl_type, dsl_type)
    return True


def _bind_if_composite(out: Arguments, name: str, value: Any) -> bool:
    kind: Any = type(value)
    if hasattr(kind, "__fly_flatten__"):
        children, static = value.__fly_flatten__()
        out.constants.append(static)
        key = (kind, constant_key(static))
        _bind_group(out, name, children, lambda *parts: kind.__fly_unflatten__(static, list(parts)), key)
    elif isinstance(value, tuple | list):
        _bind_group(out, name, value, lambda *parts: getattr(kind, "_make", kind)(parts), kind)
    elif dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
        binders = [binder_for(field.type if is_constexpr(field.type) else None) for field in dataclasses.fields(value)]

        def build(*parts: Any) -> Any:
            result = object.__new__(kind)  # __init__ was written for the host's values
            for field, part in zip(fields, parts, strict=True):
                object.__setattr__(result, field, part)
            return result

        _bind_group(out, name, [getattr(value, field) for field in fields], build, kind, binders)
    else:
        return False
    out.constants.append(kind)  # its methods are traced
    return True


def _bind_group(
    out: Arguments,
    name: str,
    parts: Iterable[Any],
    build: Callable[..., Any],
    key: Hashable,
    binders: Sequence[Binder] = (),
) -> None:
    first = len(out.specs)
    for index, part in enumerate(parts):
        (binders[index] if binders else bind_by_value)(out, f"{name}[{index}]", part)
    specs, keys = tuple(out.specs[first:]), tuple(out.key[first:])
    del out.specs[first:], out.key[first:]
    out.add(GroupSpec(specs, build), (key, keys))


def _bind_memory(wanted: str, out: Arguments, name: str, value: Any) -> None:
    if value is None:  # an optional tensor, which the trace tests for
        bind_constant(out, name, None)
    elif not (_bind_registered(out, name, value) or _bind_if_memory(out, name, value)):
        expected = "a NumPy, torch or DLPack array" if wanted == "Tensor" else "flyc.from_c_void_p(...)"
        raise ArgumentError(f"{name}: an fx.{wanted} parameter takes {expected}, not {type(value).__name__}")


def _bind_if_memory(out: Arguments, name: str, value: Any) -> bool:
    if isinstance(value, TensorArgument):
        spec, values, array = value.describe(name)
        out.add(spec, spec, *values, array=array)
    elif isinstance(value, PointerArgument):
        out.add(value.spec, value.spec, value.address, array=value.array(name))
    elif arrays.is_array(value) and not isinstance(value, np.generic):
        array = arrays.view(value, name)
        spec, key, dynamic = _dynamic_layout(array.dtype.name, array.shape, array.strides, name)
        out.add(spec, key, array.address, *dynamic, array=array)
    else:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _dynamic_layout(
    dtype_name: str, shape: tuple[int, ...], strides: tuple[int, ...], name: str
) -> tuple[TensorSpec, Hashable, tuple[int, ...]]:
    """The spec of an array that is passed as it is, a key that is quicker to hash, and its dynamic values."""
    dtype = dtypes.BY_NAME[dtype_name]
    array = Array(name, dtype, shape, strides, 0, None, False, "numpy", None)
    leading, bits, huge = adapters.leading_axis(array), adapters.extent_bits(array), adapters.beyond_4gib(array.span[1])
    marked = tuple(1 if axis == leading else Dynamic(64) for axis in range(len(shape)))
    spec = TensorSpec(dtype, (Dynamic(bits),) * len(shape), marked, dtype.itemsize, huge)
    return spec, repr(spec), (*shape, *strides[:leading], *strides[leading + 1 :])


def _bind_scalar(kind: type[Numeric], out: Arguments, name: str, value: Any) -> None:
    dtype = dtypes.BY_NAME.get(kind.numpy_name) or adapters.dtype_of(kind, name)
    number = value.value if isinstance(value, Numeric) else value
    if isinstance(number, np.generic):
        number = number.item()
    if not dtype.is_float:
        passed: Any = _integer(dtype, kind, name, number)
    elif isinstance(number, (float, numbers.Real)):
        passed = kind.represent(number if isinstance(number, int) else float(number))
        if dtype.bits == 8:  # these are i8 in MLIR
            passed = (kind.to_bits(passed) + 128) % 256 - 128
    else:
        raise ArgumentError(f"{name}: an fx.{kind} parameter takes a number, not {value!r}")
    out.add(_SCALARS[dtype.name], kind, passed)


def _integer(dtype: DType, kind: type[Numeric], name: str, number: Any) -> int:
    """As the host program holds it: signed."""
    try:
        number = operator.index(number)
    except TypeError:
        raise ArgumentError(f"{name}: an fx.{kind} parameter takes an integer, not {number!r}") from None
    if dtype.kind == "bool":
        return -bool(number)
    half = 1 << dtype.bits - 1
    low, high = (-half, half) if dtype.kind == "int" else (0, 2 * half)
    if not low <= number < high:
        raise ArgumentError(f"{name}: {number} does not fit in fx.{kind}")
    return number - 2 * half if number >= half else number


def _bind_stream(out: Arguments, name: str, value: Any) -> None:
    while isinstance(value, Stream):
        value = value.value
    if hasattr(value, "cuda_stream"):
        value = value.cuda_stream or DEFAULT_STREAM
    try:
        handle = 0 if value is None else operator.index(value)
    except TypeError:
        handle = -1
    if not 0 <= handle < 2**63:
        raise ArgumentError(f"{name}: a stream is None, a raw handle or an object with .cuda_stream, not {value!r}")
    out.add(_STREAM, Stream, handle)
    out.streams.append(handle)


def bind_constant(out: Arguments, name: str, value: Any, expected: Any = None) -> None:
    expected = typing.get_origin(expected) or expected
    accepted: Any = {int: numbers.Integral, float: numbers.Real, bool: (numbers.Integral, np.bool_)}.get(
        expected, expected
    )
    checkable = isinstance(expected, type) and expected is not Any
    if checkable and value is not None and not isinstance(value, accepted):
        raise ArgumentError(f"{name}: expected a constant {expected.__name__}, not {value!r}")
    out.add(ConstantSpec(value), constant_key(value))
    out.constants.append(value)


class _Identity:
    """Holds the object, so that its id is not given to another."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def constant_key(value: Any, depth: int = 0) -> Hashable:
    """Equal only for values that trace alike: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, float | complex | np.generic | range | slice):
        return kind, repr(value)
    if isinstance(value, Numeric):
        return kind, repr(value.value)
    parts = _parts(value) if depth < 8 else None  # past that, a value probably holds itself
    if parts is None:
        return _Identity(value)
    return kind, tuple(constant_key(part, depth + 1) for part in parts)


def _parts(value: Any) -> Any:
    """What a value is made of, for those that are made anew for each call."""
    if hasattr(type(value), "__cache_signature__"):
        return (value.__cache_signature__(),)
    if isinstance(value, tuple | list):
        return value
    if hasattr(type(value), "__fly_flatten__"):
        children, static = value.__fly_flatten__()
        return *children, static
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.FunctionType) and not vars(value):
        try:
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:
            return None
        return value.__code__, id(value.__globals__), value.__defaults__, value.__kwdefaults__, *captured
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None
