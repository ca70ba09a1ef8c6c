"""Vectors: immutable run-time values of one thread, held as flat MLIR vectors."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flydsl.dsl import operations, trace
from flydsl.dsl.fastmath import fastmath as fastmath_context
from flydsl.dsl.numeric import Integer, Numeric, as_numeric, as_numeric_type, check_scalar
from flydsl.dsl.operand import Operand
from flydsl.dsl.promotion import arithmetic_type, promote
from flydsl.errors import ArgumentError, BoundsError, TraceError

if TYPE_CHECKING:
    from mlir import ir

Shape = tuple[Any, ...]  # extents, perhaps nested


class ReductionOp(enum.Enum):
    ADD = "add"
    MUL = "mul"
    MAX = "max"
    MIN = "min"


def _as_shape(shape: Any) -> Shape:
    def extent(mode: Any) -> Any:
        if isinstance(mode, tuple | list):
            return tuple(map(extent, mode))
        if not hasattr(mode, "__index__") or operator.index(mode) < 1:
            raise ArgumentError(f"shape: a vector's extents are positive static integers, not {shape!r}")
        return int(mode)

    modes = extent(shape.unpack() if hasattr(shape, "unpack") else shape)
    return modes if isinstance(modes, tuple) else (modes,)


def _extents(shape: Any) -> tuple[int, ...]:
    return tuple(leaf for mode in shape for leaf in _extents(mode)) if isinstance(shape, tuple) else (shape,)


def _positions(numbers: Sequence[int]) -> ir.Attribute:
    return trace.parse_attribute(f"array<i64: {', '.join(map(str, numbers))}>")


class Vector(Operand):
    """`Vector(value, shape=None, dtype=None)` wraps an MLIR vector or another `Vector`; `dtype` names its elements.

    Without a shape it is flat. One given here is a tensor's, and counts its first mode fastest, so
    `t.load()[i, j]` is `t[i, j]`.
    A shape given to `reshape` or `broadcast_to` counts its last axis fastest, as in NumPy.
    """

    __slots__ = ("_dtype", "_first_fastest", "_scope", "numel", "shape", "value")

    value: ir.Value
    shape: Shape
    numel: int
    _dtype: type[Numeric]
    _first_fastest: bool
    _scope: trace.Scope

    def __init__(self, value: Any, shape: Any = None, dtype: Any = None) -> None:
        if isinstance(value, Vector):
            self._fill(value.ir_value(), (value.numel,), value.numel, value.dtype, False)
        elif trace.is_ir_value(value) and isinstance(value.type, trace.ir.VectorType):
            (numel,) = value.type.shape
            self._fill(value, (numel,), numel, as_numeric_type(value.type.element_type), False)
        else:
            raise ArgumentError(f"value: {value!r} is not a vector; use Vector.filled or Vector.from_elements")
        if dtype is not None:
            dtype = as_numeric_type(dtype)
            if dtype.ir_name != self._dtype.ir_name:
                raise ArgumentError(f"dtype: the elements are {self._dtype}, not {dtype}; use .to() or .bitcast()")
            self._dtype = dtype
        if shape is not None:
            self.shape = self._same_size(shape)
            self._first_fastest = len(_extents(self.shape)) > 1

    def _fill(self, value: ir.Value, shape: Shape, numel: int, dtype: type[Numeric], first_fastest: bool) -> Vector:
        self.value, self.shape, self.numel, self._dtype = value, shape, numel, dtype
        self._first_fastest, self._scope = first_fastest, trace.current().scopes[-1]
        return self

    @staticmethod
    def wrap(value: ir.Value, numel: int, dtype: type[Numeric]) -> Vector:
        """The fast constructor, for a flat vector whose length and element type are known to be these."""
        return object.__new__(Vector)._fill(value, (numel,), numel, dtype, False)

    @staticmethod
    def make_type(shape: Any, dtype: Any) -> ir.Type:
        return trace.parse_type(f"vector<{math.prod(_extents(_as_shape(shape)))}x{as_numeric_type(dtype).ir_name}>")

    @staticmethod
    def filled(shape: Any, fill_value: Any, dtype: Any) -> Vector:
        shape = _as_shape(shape)
        numel = math.prod(_extents(shape))
        scalar = as_numeric(operations.cast(fill_value, dtype), "fill_value")
        return object.__new__(Vector)._fill(_splat(scalar, numel), shape, numel, scalar.dtype, False)

    @staticmethod
    def filled_like(template: Any, fill_value: Any, dtype: Any = None) -> Vector:
        if not isinstance(template, Vector):
            return Vector.filled(template.shape, fill_value, dtype or template.dtype)
        return template.splat(as_numeric(operations.cast(fill_value, dtype or template.dtype), "fill_value"))

    @staticmethod
    def zeros_like(template: Any, dtype: Any = None) -> Vector:
        return Vector.filled_like(template, 0, dtype)

    @staticmethod
    def from_elements(elements: Any, dtype: Any = None) -> Vector:
        """Without a `dtype`, the elements are promoted together."""
        elements = list(elements)
        if not elements:
            raise ArgumentError("elements: a vector needs at least one element")
        dtype = as_numeric_type(dtype) if dtype is not None else _common_type(elements)
        values = [as_numeric(operations.cast(element, dtype), "elements").ir_value() for element in elements]
        result = trace.parse_type(f"vector<{len(values)}x{dtype.ir_name}>")
        return Vector.wrap(trace.op("vector.from_elements", result, *values), len(values), dtype)

    @staticmethod
    def load(result_type: Any, memref: Any, indices: Any) -> Vector:
        """Neighbours in memory, starting at one element of a tensor or a pointer."""
        return _address(memref, indices).load(result_type)

    def store(self, memref: Any, indices: Any, *, alignment: int | None = None) -> None:
        _address(memref, indices)._store_vector(self, alignment)

    @property
    def dtype(self) -> type[Numeric]:
        return self._dtype

    @property
    def element_type(self) -> type[Numeric]:
        return self._dtype

    def is_static(self) -> bool:
        return False

    def ir_value(self) -> ir.Value:
        trace.check_visible(self._scope)
        return self.value

    def type_text(self, dtype: type[Numeric] | None = None) -> str:
        return f"vector<{self.numel}x{(dtype or self._dtype).ir_name}>"

    def with_value(self, value: ir.Value, dtype: type[Numeric] | None = None) -> Vector:
        return object.__new__(Vector)._fill(value, self.shape, self.numel, dtype or self._dtype, self._first_fastest)

    def splat(self, operand: Any) -> Vector:
        """A scalar repeated to this shape, keeping its own dtype. A vector passes through."""
        return operand if isinstance(operand, Vector) else self.with_value(_splat(operand, self.numel), operand.dtype)

    def bitcast(self, dtype: Any) -> Vector:
        """The same bits as a flat vector of another element type."""
        dest, bits = as_numeric_type(dtype), self.numel * self._dtype.width
        if bits % dest.width:
            raise ArgumentError(f"dtype: the {bits} bits of {self!r} are not a whole number of {dest}")
        numel, value = bits // dest.width, self.ir_value()
        if dest.ir_name != self._dtype.ir_name:
            value = trace.op("vector.bitcast", trace.parse_type(f"vector<{numel}x{dest.ir_name}>"), value)
        return Vector.wrap(value, numel, dest)

    def _same_size(self, shape: Any) -> Shape:
        shape = _as_shape(shape)
        if math.prod(_extents(shape)) != self.numel:
            raise ArgumentError(f"shape: {shape} does not have the {self.numel} elements of {self!r}")
        return shape

    def reshape(self, shape: Any) -> Vector:
        """The same lanes in the same order, under another shape."""
        shape = self._same_size(shape)
        return self if shape == self.shape else self._shaped(shape, False)

    def _shaped(self, shape: Shape, first_fastest: bool) -> Vector:
        return object.__new__(Vector)._fill(self.ir_value(), shape, self.numel, self._dtype, first_fastest)

    def _lanes(self) -> np.ndarray:
        """The lane that holds each coordinate."""
        return np.arange(self.numel).reshape(_extents(self.shape), order="F" if self._first_fastest else "C")

    def _gather(self, lanes: np.ndarray, shape: Shape, first_fastest: bool) -> Vector:
        mask = lanes.ravel("F" if first_fastest else "C").tolist()
        picked = self if mask == list(range(self.numel)) else self.shuffle(self, mask)
        return picked._shaped(shape, first_fastest)

    def broadcast_to(self, target_shape: Any) -> Vector:
        return self._broadcast(_as_shape(target_shape), self._first_fastest)

    def _broadcast(self, shape: Shape, first_fastest: bool) -> Vector:
        if _extents(shape) == _extents(self.shape):
            return self._shaped(shape, first_fastest)
        try:
            lanes = np.broadcast_to(self._lanes(), _extents(shape))
        except ValueError:
            raise ArgumentError(f"target_shape: cannot broadcast {self.shape} to {shape}") from None
        return self._gather(lanes, shape, first_fastest)

    def shuffle(self, other: Any, mask: Sequence[int]) -> Vector:
        """Picks lanes from this vector followed by `other`."""
        other, mask = Vector(other), [operator.index(lane) for lane in mask]
        if other.dtype is not self._dtype:
            raise ArgumentError(f"other: its elements are {other.dtype}, but this vector's are {self._dtype}")
        if not mask or not all(0 <= lane < self.numel + other.numel for lane in mask):
            raise BoundsError(f"mask: {mask} must pick from the lanes 0 to {self.numel + other.numel - 1}")
        result = trace.parse_type(f"vector<{len(mask)}x{self._dtype.ir_name}>")
        value = trace.op("vector.shuffle", result, self.ir_value(), other.ir_value(), mask=_positions(mask))
        return Vector.wrap(value, len(mask), self._dtype)

    def reduce(self, op: Any, init_val: Any = None, reduction_profile: Any = None, *, fastmath: Any = None) -> Any:
        """Combines the lanes as a balanced tree, in their own type. MAX and MIN propagate NaN."""
        try:
            name = ReductionOp(op.lower() if isinstance(op, str) else op).value
        except ValueError:
            raise ArgumentError(f"op: {op!r} is not a ReductionOp or one of 'add', 'mul', 'max', 'min'") from None
        dtype = arithmetic_type(self._dtype) if name in ("add", "mul") else self._dtype
        rest, pending = self.to(dtype), [] if init_val is None else [operations.cast(init_val, dtype)]
        with fastmath_context(fastmath):
            while rest.numel > 2:  # halves keep 16-bit lanes paired, for the packed instructions
                half = rest.numel // 2
                if rest.numel % 2:
                    pending.append(rest[-1])
                rest = operations.binary(name, rest[:half], rest[half : 2 * half])
            result, *others = list(rest) + pending
            for other in others:
                result = operations.binary(name, result, other)
        return result.to(dtype)

    def __len__(self) -> int:
        return self.numel

    def __iter__(self) -> Iterator[Any]:
        return (self[lane] for lane in range(self.numel))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.shuffle(self, range(self.numel)[index])
        if isinstance(index, tuple) or index is None:
            return self._at_coordinate(index)
        lane = checked_index(index, self.numel)
        if isinstance(lane, int):
            position = _positions([lane])
            value = trace.op("vector.extract", self._dtype.ir_type, self.ir_value(), static_position=position)
            return self._dtype.wrap(value)
        # Registers cannot be indexed, and selects spare the round trip through memory.
        result = self[0]
        for candidate in range(1, self.numel):
            result = (lane == candidate).select(self[candidate], result)
        return result

    def _at_coordinate(self, coordinate: Any) -> Any:
        def pieces(coordinate: Any, shape: Any) -> list[tuple[Any, Any]]:
            if not isinstance(coordinate, tuple):
                return [(coordinate, shape)]
            if not isinstance(shape, tuple) or len(coordinate) != len(shape):
                raise BoundsError(f"the coordinate {coordinate!r} does not match the vector's shape {shape}")
            return [piece for pair in zip(coordinate, shape, strict=True) for piece in pieces(*pair)]

        parts, order = pieces(coordinate, self.shape), "F" if self._first_fastest else "C"
        sizes = [math.prod(_extents(shape)) for _, shape in parts]
        lanes = np.arange(self.numel).reshape(sizes, order=order)  # type: ignore[call-overload]
        if all(index is not None for index, _ in parts):
            strides = [stride // lanes.itemsize for stride in lanes.strides]
            indices = [checked_index(index, size) for (index, _), size in zip(parts, sizes, strict=True)]
            return self[sum(index * stride for index, stride in zip(indices, strides, strict=True))]
        picks = [
            slice(None) if index is None else operator.index(checked_index(index, size))
            for (index, _), size in zip(parts, sizes, strict=True)
        ]
        kept = tuple(shape for index, shape in parts if index is None)
        return self._gather(lanes[tuple(picks)], kept, self._first_fastest and len(_extents(kept)) > 1)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TraceError("a vector is immutable; build a new one with Vector.from_elements, or use a register tensor")

    def __bool__(self) -> bool:
        raise TraceError(f"{self!r} is not one condition; use fx.where for each lane, or reduce it first")

    def __repr__(self) -> str:
        return f"Vector<{self._dtype}, {self.shape}>"


def _common_type(elements: Sequence[Any]) -> type[Numeric]:
    return functools.reduce(promote, (as_numeric(element, "elements").dtype for element in elements))


def _address(memref: Any, indices: Any) -> Any:
    if not hasattr(memref, "_address_of"):
        raise ArgumentError(f"memref: expected a tensor or a pointer, but found {memref!r}")
    if isinstance(indices, list | tuple):
        indices = indices[0] if len(indices) == 1 else tuple(indices)
    return memref._address_of(indices)


def checked_index(index: Any, extent: int) -> Any:
    """A Python int or a run-time integer, counted from the front."""
    if type(index) is not int:
        index = as_numeric(index, "index")
        if not isinstance(index, Integer):
            raise ArgumentError(f"index: a vector is indexed by integers, not by {index.dtype}")
        if not index.is_static():
            index = (index < 0).select(index + extent, index)
            check_scalar((index >= 0) & (index < extent), f"an index is out of range for a vector of {extent}")
            return index
        index = int(index)
    if not -extent <= index < extent:
        raise BoundsError(f"index {index} is out of range for a vector extent of {extent}")
    return index % extent


def _splat(scalar: Numeric, numel: int) -> ir.Value:
    text = f"vector<{numel}x{scalar.ir_name}>"
    if scalar.is_static():
        return trace.constant(scalar.literal(scalar.value), text)
    return trace.op("vector.broadcast", trace.parse_type(text), scalar.ir_value())


def broadcast_together(operands: Sequence[Any]) -> list[Any]:
    """Gives the vectors among `operands` one shape, by NumPy's rule. Anything else passes through."""
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    if all(v.shape == vectors[0].shape and v._first_fastest == vectors[0]._first_fastest for v in vectors[1:]):
        return list(operands)
    try:
        extents = np.broadcast_shapes(*(_extents(vector.shape) for vector in vectors))
    except ValueError:
        raise ArgumentError(f"vectors of shapes {' and '.join(str(v.shape) for v in vectors)} do not match") from None
    shape = next((vector.shape for vector in vectors if _extents(vector.shape) == extents), extents)
    first_fastest = any(vector._first_fastest for vector in vectors)
    return [x._broadcast(shape, first_fastest) if isinstance(x, Vector) else x for x in operands]


def broadcast(*operands: Any) -> list[Any]:
    """Gives scalars and vectors one shape, keeping their dtypes. Scalars alone stay scalars."""
    shaped = broadcast_together(operands)
    like = next((operand for operand in shaped if isinstance(operand, Vector)), None)
    return shaped if like is None else [like.splat(operand) for operand in shaped]


def full(shape: Any, fill_value: Any, dtype: Any) -> Vector:
    return Vector.filled(shape, fill_value, dtype)


def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Vector:
    return Vector.filled_like(a, fill_value, dtype)


def zeros_like(a: Any, dtype: Any = None) -> Vector:
    return Vector.filled_like(a, 0, dtype)


def ones_like(a: Any, dtype: Any = None) -> Vector:
    return Vector.filled_like(a, 1, dtype)


def empty_like(a: Any, dtype: Any = None) -> Vector:
    """A vector whose contents are not promised."""
    return Vector.filled_like(a, 0, dtype)
