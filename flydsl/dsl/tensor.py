"""Tensors: a pointer, or a coordinate, and a layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from flydsl.abi import Dynamic, TensorSpec
from flydsl.dsl import arithmetic
from flydsl.dsl.elements import stored_bits, stored_bytes
from flydsl.dsl.layout import coalesce, cosize, leaves, make_fragment_layout_like, make_layout, tuples
from flydsl.dsl.layout.int_tuple import as_nested, wrap
from flydsl.dsl.layout.ranges import apply_ranges
from flydsl.dsl.layout.tuples import Nested
from flydsl.dsl.layout.types import AnyLayout, ComposedLayout, Layout, Swizzle, layout_of
from flydsl.dsl.numeric import Int32, Numeric, as_numeric_type, integer_type
from flydsl.dsl.operations import provide
from flydsl.dsl.pointer import AddressSpace, Pointer, SwizzledPointer, allocate_registers, as_pointer
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError, BoundsError

if TYPE_CHECKING:
    from mlir import ir

_WIDEST_ACCESS_BITS = 128


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Tensor:
    """Element c is at `iter + layout(c)`. `Tensor(t)` is `t` again; `make_view` makes a new one."""

    iter: Any
    layout: AnyLayout

    def __new__(cls, iter: Any = None, layout: AnyLayout | None = None) -> Any:
        if layout is None and not isinstance(iter, Tensor):
            raise ArgumentError(f"{iter!r} is not a tensor; make one with fx.make_view(pointer, layout)")
        return iter if layout is None else object.__new__(cls)

    def __init__(self, iter: Any, layout: AnyLayout | None = None) -> None:
        if layout is not None:
            object.__setattr__(self, "iter", iter)
            object.__setattr__(self, "layout", layout)

    @property
    def shape(self) -> Any:
        return self.layout.shape

    @property
    def stride(self) -> Any:
        return self.layout.stride

    @property
    def dtype(self) -> type[Numeric]:
        return self.iter.dtype

    element_type = value_type = dtype

    @property
    def address_space(self) -> AddressSpace:
        return self.iter.address_space

    memspace = address_space

    @property
    def alignment(self) -> int:
        return self.iter.alignment

    @property
    def leading_dim(self) -> int | tuple[int, ...] | None:
        """The mode, or the path to the leaf, whose stride is a static 1."""

        def paths(stride: Nested, path: tuple[int, ...]) -> list[tuple[int, ...]]:
            if isinstance(stride, tuple):
                return [found for index, mode in enumerate(stride) for found in paths(mode, (*path, index))]
            return [path] if leaves.equals(stride, 1) else []

        found = paths(tuples.modes(self.stride.unpack()), ())
        wide = [path for path in found if not leaves.equals(tuples.at(self.layout.extents, path), 1)]
        return tuples.unwrap((wide or found)[0]) if found else None

    def map_layout(self, function: Callable[[Any], Any]) -> Self:
        return type(self)(self.iter, function(self.layout))

    def iter_at(self, coord: Nested) -> Any:
        """The iterator at a coordinate, in which None counts as 0."""
        offset = self.layout.offset_of(coord, wide=self.address_space <= AddressSpace.Global)
        if isinstance(offset, tuple):
            raise ArgumentError(f"layout: {self.layout} gives coordinates, which cannot be added to a pointer")
        if type(offset) is int or isinstance(self.layout, ComposedLayout):
            return self.iter.advanced(offset)
        return self.iter.advanced(offset, self.layout.offset_multiple(coord))

    def _address_of(self, coord: Any) -> Pointer:
        return as_pointer(self.iter_at(as_nested(coord, "indices")), "memref")

    def sliced(self, coord: Nested) -> Self:
        if isinstance(self.layout, ComposedLayout):
            return type(self)(self.iter, self.layout.sliced(coord))
        return type(self)(self.iter_at(coord), self.layout.sliced(coord))

    def _locate(self, index: Any) -> Any:
        """A view, or the iterator of one element."""
        entries = index if isinstance(index, tuple) else (index,)
        if any(isinstance(entry, slice) or entry is Ellipsis for entry in entries):
            return apply_ranges(self, entries)
        coord = as_nested(index, "index")
        if tuples.has_none(coord):
            return self.sliced(coord)
        self._check_register_index(coord)
        return self.iter_at(coord)

    def _check_register_index(self, coord: Nested) -> None:
        if isinstance(self.iter, Pointer) and self.address_space is AddressSpace.Register:
            extents = self.layout.extents
            for digit, extent in zip(tuples.natural(coord, extents), tuples.flatten(extents), strict=True):
                if type(digit) is int and type(extent) is int and not 0 <= digit < extent:
                    raise BoundsError(f"index: {leaves.show(coord)} is outside {self}")

    def __getitem__(self, index: Any) -> Any:
        place = self._locate(index)
        return place.load() if isinstance(place, Pointer) else place

    def __setitem__(self, index: Any, value: Any) -> None:
        place = self._locate(index)
        if isinstance(place, Tensor):
            place.store(value.load() if isinstance(value, Tensor) else value)
        elif not isinstance(place, Pointer):
            raise ArgumentError(f"{self} computes its elements, so it cannot be stored to")
        elif isinstance(value, Vector) and value.numel > 1:
            raise ArgumentError(f"value: {value!r} cannot go in one element; put None in the index to store a slice")
        else:
            place.store(value[0] if isinstance(value, Vector) else value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.static_size("iteration")))

    def static_size(self, use: str) -> int:
        if not self.layout.is_static_shape:
            raise ArgumentError(f"{use} needs a static shape, but the tensor is {self}")
        return tuples.product(self.layout.extents)

    def _accesses(self, use: str) -> tuple[list[Pointer], int]:
        """Where each access to the whole tensor starts, and how many elements it covers."""
        size = self.static_size(use)
        if size == 0:
            raise ArgumentError(f"{use} needs at least one element, but the tensor is {self}")
        run = contiguous_run(self.layout) if isinstance(self.layout, Layout) else 1
        if self.address_space is not AddressSpace.Register:
            run = math.gcd(run, max(_WIDEST_ACCESS_BITS // stored_bits(self.dtype), 1))
        return [self.iter_at(index) for index in range(0, size, run)], run

    def load(self) -> Vector:
        """Every element, in the order of the 1-D coordinate."""
        places, run = self._accesses("load()")
        if run == 1:
            vector = Vector.from_elements([place.load() for place in places], self.dtype)
        else:
            vector = concatenate([place.fetch(self.dtype, run, place.alignment) for place in places])
        return vector if self.layout.is_leaf else Vector(vector, self.layout.extents)

    def store(self, vector: Any) -> None:
        """Converts the lanes and stores them in the order of the 1-D coordinate. A scalar goes everywhere."""
        places, run = self._accesses("store()")
        value = arithmetic.cast(vector, self.dtype)
        if not isinstance(value, Vector):
            parts = [Vector.filled(run, value, self.dtype) if run > 1 else value] * len(places)
        elif value.numel != run * len(places):
            raise ArgumentError(f"vector: it has {value.numel} elements, but {self} has {run * len(places)}")
        elif run == 1:
            parts = list(value)
        else:
            parts = [value] if len(places) == 1 else [value[at : at + run] for at in range(0, value.numel, run)]
        for place, part in zip(places, parts, strict=True):
            place.put(part, place.alignment)

    def fill(self, value: Any) -> None:
        self.store(value)

    @property
    def type(self) -> Self:
        """A tensor is its own type: it has the element type, address space, alignment and layout."""
        return self

    def __repr__(self) -> str:
        return f"Tensor<{self.iter.notation()}, {self.layout.notation()}{self.iter.alignment_note()}>"


class CoordinateTensor(Tensor):
    """Element c is the integer or the tuple `iter + layout(c)` itself. Tile it like the data to build predicates."""

    def _refuse(self, what: str) -> Any:
        raise ArgumentError(f"{self} holds coordinates, not data, so it has no {what}")

    dtype = element_type = value_type = property(lambda self: self._refuse("dtype"))
    address_space = memspace = property(lambda self: self._refuse("address space"))
    alignment = property(lambda self: self._refuse("alignment"))

    def iter_at(self, coord: Nested) -> Any:
        return wrap(leaves.add(self.iter.unpack(), self.layout.offset_of(coord)))

    def load(self) -> Vector:
        elements = [element.unpack() for element in self]
        if isinstance(elements[0], tuple):
            raise ArgumentError(f"the elements of {self} are tuples, which a vector cannot hold")
        return Vector(Vector.from_elements(elements, arithmetic.common_type(Int32(0), *elements)), self.layout.extents)

    def __repr__(self) -> str:
        return f"Tensor<{leaves.show(self.iter.unpack())}, {self.layout.notation()}>"


def contiguous_run(layout: AnyLayout) -> int:
    """The largest n such that each n coordinates in a row, from a multiple of n, are neighbours in memory.

    Under a swizzle this holds for runs that are aligned in memory, as those of a copy atom must be.
    """
    if isinstance(layout, ComposedLayout):
        if not isinstance(layout.inner, Swizzle):
            return 1
        run = contiguous_run(layout.outer)
        return math.gcd(run, 1 << layout.inner.base) if layout.inner.mask else run
    extent, stride = (layout.extents, layout.strides) if layout.is_leaf else coalesce(layout).leaves()[0]
    return extent if type(extent) is int and leaves.equals(stride, 1) else 1


def concatenate(parts: Sequence[Vector]) -> Vector:
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return left.shuffle(right, range(left.numel + right.numel))


def as_tensor(value: Any, argument: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{argument}: expected a tensor, but found {value!r}")
    return value


@provide
def make_view(iter: Any, layout: Any) -> Tensor:
    """A tensor over a pointer; or, over an integer or a tuple, a coordinate tensor."""
    if not isinstance(layout, Layout | ComposedLayout):
        raise ArgumentError(f"layout: expected a layout, but found {layout!r}")
    if isinstance(iter, Pointer):
        return Tensor(iter, layout)
    if isinstance(iter, SwizzledPointer):
        return Tensor(iter.pointer, ComposedLayout(iter.swizzle, iter.offset, layout))
    if isinstance(iter, Tensor):
        raise ArgumentError(f"iter: expected a pointer, but found {iter}; use fx.get_iter on it")
    return CoordinateTensor(wrap(as_nested(iter, "iter")), layout)


def tensor_from_spec(spec: TensorSpec, ir_values: Sequence[ir.Value]) -> Tensor:
    """From its address, then each run-time extent, then each run-time stride."""
    address, *rest = ir_values

    def leaf(entry: int | Dynamic) -> Any:
        if not isinstance(entry, Dynamic):
            return entry
        return leaves.multiple_of(integer_type(entry.bits).wrap(rest.pop(0)), entry.divisibility)

    layout = Layout(tuples.unwrap(map(leaf, spec.shape)), tuples.unwrap(map(leaf, spec.strides)))
    dtype = as_numeric_type(spec.dtype)
    huge = spec.beyond_4gib or (layout.is_static and stored_bytes(dtype, cosize(layout)) >= 2**32)
    return Tensor(Pointer(address, dtype, AddressSpace.Global, spec.alignment, beyond_4gib=huge), layout)


def make_rmem_tensor(shape_or_layout: Any, dtype: Any) -> Tensor:
    """A tensor in registers, whose contents start undefined. A shape is laid out first mode fastest."""
    is_layout = isinstance(shape_or_layout, Layout | ComposedLayout)
    layout = shape_or_layout if is_layout else make_layout(shape_or_layout)
    if not layout.is_static:
        raise ArgumentError(f"shape_or_layout: registers need a static layout, not {layout.notation()}")
    if isinstance(layout, Layout) and all(type(stride) is int and stride >= 0 for _, stride in layout.leaves()):
        room = 1 + sum((extent - 1) * stride for extent, stride in layout.leaves())
    else:
        offsets = [layout.offset_of(index) for index in range(tuples.product(layout.extents))]
        if not all(type(offset) is int and offset >= 0 for offset in offsets):
            raise ArgumentError(f"shape_or_layout: {layout.notation()} must give offsets from 0 up")
        room = 1 + max(offsets, default=0)
    return Tensor(allocate_registers(as_numeric_type(dtype), room), layout)


def make_fragment_like(tensor: Any, dtype: Any = None) -> Tensor:
    """Registers with the shape of `tensor`, and by default its dtype."""
    if dtype is None and (isinstance(tensor, CoordinateTensor) or not isinstance(tensor, Tensor)):
        raise ArgumentError(f"dtype: it is needed, because {tensor!r} has none")
    return make_rmem_tensor(make_fragment_layout_like(tensor), tensor.dtype if dtype is None else dtype)


def get_iter(memref: Any) -> Any:
    return as_tensor(memref, "memref").iter


def get_layout(memref: Any) -> AnyLayout:
    return layout_of(memref, "memref")


def memref_load(memref: Any, indices: Any) -> Any:
    return as_tensor(memref, "memref")[indices]


def memref_store(value: Any, memref: Any, indices: Any) -> None:
    as_tensor(memref, "memref")[indices] = value


def memref_load_vec(memref: Any) -> Vector:
    return as_tensor(memref, "memref").load()


def memref_store_vec(vector: Any, memref: Any) -> None:
    as_tensor(memref, "memref").store(vector)
