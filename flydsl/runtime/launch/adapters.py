"""Wrappers that tell a jit function more about an argument, and the registry of users' own argument types."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar

from flydsl import dtypes
from flydsl.abi import Dynamic, PointerSpec, TensorSpec
from flydsl.backend.devices.device import gpus
from flydsl.dtypes import DType
from flydsl.errors import ArgumentError, BoundsError
from flydsl.runtime import placement
from flydsl.runtime.arrays import description as arrays
from flydsl.runtime.arrays.description import Array

INT32_MAX = 2**31 - 1
GENERIC, GLOBAL = 0, 1
Converter = TypeVar("Converter", bound=Callable[[Any], Any])


def dtype_of(element_type: Any, argument: str) -> DType:
    """Takes a scalar class such as `fx.Float32` too."""
    return dtypes.as_dtype(getattr(element_type, "numpy_name", element_type), argument)


def _power_of_two(value: Any, argument: str) -> int:
    if not isinstance(value, int) or value < 1 or value & (value - 1):
        raise ArgumentError(f"{argument}: {value!r} is not a power of two")
    return value


def _check_alignment(address: int, alignment: int, name: str) -> None:
    if address % alignment:
        raise ArgumentError(f"{name}: its address {address:#x} is not a multiple of assumed_align={alignment}")


class TensorArgument:
    """An array whose extents and strides are all static, but for those that are marked dynamic."""

    def __init__(self, tensor: Any, assumed_align: int | None = None, use_32bit_stride: bool = False) -> None:
        self.tensor = tensor
        self._rank = len(arrays.view(tensor, "tensor").shape)
        self._alignment = None if assumed_align is None else _power_of_two(assumed_align, "assumed_align")
        self._stride_bits = 32 if use_32bit_stride else 64
        self._extents: dict[int, int] = {}  # the divisibility of each dynamic one
        self._strides: dict[int, int] = {}

    def mark_layout_dynamic(self, leading_dim: int | None = None, divisibility: int = 1) -> Self:
        """Every extent becomes dynamic, and every stride but the leading one, which must be 1."""
        array = arrays.view(self.tensor, "tensor")
        leading = leading_axis(array) if leading_dim in (None, -1) else self._axis(leading_dim, "leading_dim")
        if array.shape and array.strides[leading] != 1 and array.shape[leading] > 1:
            raise ArgumentError(f"leading_dim: axis {leading} has the stride {array.strides[leading]}, not 1")
        multiple = _power_of_two(divisibility, "divisibility")
        self._extents = {axis: self._extents.get(axis, 1) for axis in range(self._rank)}
        self._strides = {axis: multiple for axis in range(self._rank) if axis != leading}
        return self

    def mark_shape_dynamic(self, dims: int | Sequence[int], divisibility: int | Sequence[int] = 1) -> Self:
        self._extents.update(self._marks(dims, divisibility))
        return self

    def mark_stride_dynamic(self, dims: int | Sequence[int], divisibility: int | Sequence[int] = 1) -> Self:
        self._strides.update(self._marks(dims, divisibility))
        return self

    def _axis(self, axis: Any, argument: str) -> int:
        if not isinstance(axis, int) or not -self._rank <= axis < self._rank:
            raise BoundsError(f"{argument}: {axis!r} is not an axis of a tensor of rank {self._rank}")
        return axis % self._rank

    def _marks(self, dims: int | Sequence[int], divisibility: int | Sequence[int]) -> dict[int, int]:
        axes = [self._axis(axis, "dims") for axis in (dims if isinstance(dims, Sequence) else [dims])]
        multiples = divisibility if isinstance(divisibility, Sequence) else [divisibility] * len(axes)
        if len(multiples) != len(axes):
            raise ArgumentError(f"divisibility: {divisibility} does not have an entry for each of the axes {dims}")
        return {axis: _power_of_two(value, "divisibility") for axis, value in zip(axes, multiples, strict=True)}

    def describe(self, name: str) -> tuple[TensorSpec, list[int], Array]:
        """The spec, the values that are passed for it, and the array."""
        array = arrays.view(self.tensor, name)
        alignment = self._alignment or array.dtype.itemsize
        _check_alignment(array.address, alignment, name)
        values = [array.address]

        def entries(what: str, sizes: Sequence[int], marks: dict[int, int], bits: int) -> tuple[int | Dynamic, ...]:
            for axis in sorted(marks):
                if sizes[axis] % marks[axis]:
                    raise ArgumentError(f"{name}: {what} {axis} is {sizes[axis]}, not a multiple of {marks[axis]}")
                values.append(sizes[axis])
            return tuple(Dynamic(bits, marks[axis]) if axis in marks else size for axis, size in enumerate(sizes))

        if self._stride_bits == 32 and array.span[1] // array.dtype.itemsize > INT32_MAX:
            raise ArgumentError(f"{name}: use_32bit_stride=True cannot reach all of {array.shape}:{array.strides}")
        shape = entries("extent", array.shape, self._extents, extent_bits(array))
        strides = entries("stride", array.strides, self._strides, self._stride_bits)
        return TensorSpec(array.dtype, shape, strides, alignment, beyond_4gib(array.span[1])), values, array


def beyond_4gib(span_bytes: int) -> bool:
    return span_bytes >= 2**32


def extent_bits(array: Array) -> int:
    """Extents are Int32 as long as their product is."""
    product = 1
    for extent in array.shape:
        product *= extent or 1
    return 32 if product <= INT32_MAX else 64


def leading_axis(array: Array) -> int:
    """The first axis of stride 1, or else one whose stride is never used. A rank of 0 needs none."""
    if not array.shape:
        return 0
    if 1 in array.strides:
        return array.strides.index(1)
    for axis in reversed(range(len(array.shape))):
        if array.shape[axis] == 1 or 0 in array.shape:
            return axis
    raise ArgumentError(
        f"{array.name}: a tensor with a dynamic layout needs an axis of stride 1, and this has the strides "
        f"{array.strides}; pass flyc.from_dlpack({array.name}) for a static layout"
    )


def from_dlpack(tensor: Any, *, assumed_align: int | None = None, use_32bit_stride: bool = False) -> TensorArgument:
    """Passes any array with a static layout. `assumed_align` is in bytes, and is checked at every call."""
    return TensorArgument(tensor, assumed_align, use_32bit_stride)


def from_torch_tensor(
    tensor: Any, *, assumed_align: int | None = None, use_32bit_stride: bool = False
) -> TensorArgument:
    """The same as `from_dlpack`."""
    return TensorArgument(tensor, assumed_align, use_32bit_stride)


class PointerArgument:
    def __init__(self, spec: PointerSpec, address: int) -> None:
        self.spec, self.address = spec, address

    def array(self, name: str) -> Array | None:
        """Stands for the memory pointed at, whose size nobody knows."""
        if not self.address:
            return None
        candidates = (gpu for vendor in placement.VENDORS for gpu in gpus(vendor))
        owner = next((gpu for gpu in candidates if gpu.owns(self.address)), None)
        return Array(name, self.spec.dtype, (), (), self.address, owner, True, "pointer", None)


def from_c_void_p(
    element_type: Any, pointer: Any, *, address_space: int = GLOBAL, assumed_align: int | None = None
) -> PointerArgument:
    """Passes a raw address (an int, a `ctypes.c_void_p` or None) as an `fx.Pointer`."""
    dtype = dtype_of(element_type, "element_type")
    address = pointer.value if isinstance(pointer, ctypes.c_void_p) else pointer
    try:
        address = 0 if address is None else operator.index(address)
    except TypeError:
        raise ArgumentError(f"pointer: expected an int, a c_void_p or None, not {pointer!r}") from None
    if not 0 <= address < 2**63:
        raise ArgumentError(f"pointer: {address:#x} is not an address")
    if address_space not in (GENERIC, GLOBAL):
        raise ArgumentError(
            f"address_space: the host can point only to generic or global memory, not {address_space!r}"
        )
    alignment = dtype.itemsize if assumed_align is None else _power_of_two(assumed_align, "assumed_align")
    _check_alignment(address, alignment, "pointer")
    return PointerArgument(PointerSpec(dtype, alignment, int(address_space)), address)


class JitArgumentRegistry:
    """Lets values of your own type be passed to jit functions.

        @JitArgumentRegistry.register(Image)
        def image_argument(image):
            return flyc.from_dlpack(image.pixels)

    The converter (a function or a class) returns anything that can be passed.
    """

    _converters: ClassVar[dict[type, tuple[Callable[[Any], Any], Any]]] = {}

    @classmethod
    def register(cls, py_type: type, *, dsl_type: Any = None) -> Callable[[Converter], Converter]:
        """With `dsl_type`, the trace sees `dsl_type(*parts)` for a tuple of parts, and else `dsl_type(value)`."""
        if not isinstance(py_type, type):
            raise ArgumentError(f"py_type: {py_type!r} is not a class")

        def record(converter: Converter) -> Converter:
            cls._converters[py_type] = (converter, dsl_type)
            return converter

        return record

    @classmethod
    def get(cls, py_type: type) -> tuple[Callable[[Any], Any] | None, Any]:
        """The converter and the DSL type for a class or its nearest registered base, or two Nones."""
        for base in py_type.__mro__ if cls._converters else ():
            if base in cls._converters:
                return cls._converters[base]
        return None, None
