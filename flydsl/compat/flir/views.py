"""FLIR's tensors, tiled copies and fragments. A view knows its coordinates, so a copy stays within the tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import flydsl.expr as fx
from flydsl.dsl.copies.atom import when
from flydsl.dsl.elements import stored_bits
from flydsl.dsl.layout import tuples
from flydsl.dsl.layout.int_tuple import as_nested
from flydsl.dsl.numeric import as_numeric_type
from flydsl.errors import ArgumentError


def _modes(value: Any) -> tuple[Any, ...]:
    return tuples.modes(as_nested(value, "shape"))


def _row_major(shape: Any) -> fx.Layout:
    return fx.make_ordered_layout(_modes(shape), tuple(reversed(range(len(_modes(shape))))))


def _coordinates(shape: tuple[Any, ...]) -> fx.Tensor:
    return fx.make_view((0,) * len(shape), fx.make_identity_layout(shape))


@dataclass(frozen=True, eq=False)
class TensorView:
    """`coordinates` says where in `bounds` each element lies. A thread's part is indexed like its `values` layout."""

    tensor: fx.Tensor
    shape: tuple[Any, ...]
    coordinates: fx.Tensor | None = None
    bounds: tuple[Any, ...] = ()
    values: fx.Layout | None = None

    def mapped(self, function: Callable[[Any], Any], shape: Any, values: fx.Layout | None = None) -> TensorView:
        coordinates = None if self.coordinates is None else function(self.coordinates)
        return TensorView(function(self.tensor), _modes(shape), coordinates, self.bounds, values)

    def _index(self, coords: Any) -> Any:
        return _modes(coords) if self.values is None else fx.crd2idx(_modes(coords), self.values)

    def __getitem__(self, coords: Any) -> Any:
        return self.tensor[self._index(coords)]

    def __setitem__(self, coords: Any, value: Any) -> None:
        self.tensor[self._index(coords)] = value

    def load(self) -> Any:
        return self.tensor.load()

    def store(self, value: Any) -> None:
        self.tensor.store(value)

    def offsets_from_linear(self, linear_idx: Any) -> tuple[Any, ...]:
        """The coordinate in this view, counting its last axis fastest."""
        return _modes(_row_major(self.shape).get_flat_coord(linear_idx))

    def coords_from_linear(self, linear_idx: Any) -> tuple[Any, ...]:
        """The same element's coordinate in the whole tensor."""
        in_view, whole = self.offsets_from_linear(linear_idx), self.coordinates
        return in_view if whole is None else _modes(whole[self._index(in_view)])


def make_tensor(memref: Any, layout: Any = None, shape: Any = None, strides: Any = None) -> TensorView:
    """By default it is row-major, and has the shape of `memref`."""
    if not isinstance(memref, fx.Tensor):
        raise ArgumentError(f"memref: expected a tensor argument, but found {memref!r}")
    if layout is None and shape is not None:
        layout = _row_major(shape) if strides is None else fx.make_layout(_modes(shape), _modes(strides))
    tensor = memref if layout is None else fx.make_view(memref.iter, layout)
    extents = _modes(tensor.shape)
    return TensorView(tensor, extents, _coordinates(extents), extents)


def make_identity_tensor(shape: Any) -> TensorView:
    extents = _modes(shape)
    return TensorView(_coordinates(extents), extents, _coordinates(extents), extents)


def make_rmem_tensor(shape: Any, element_type: Any) -> TensorView:
    return TensorView(fx.make_rmem_tensor(_row_major(shape), element_type), _modes(shape))


def make_fragment_like(template: TensorView, element_type: Any = None) -> TensorView:
    return replace(template, tensor=fx.make_fragment_like(template.tensor, element_type), coordinates=None)


def elem_less(a: Any, b: Any) -> Any:
    """Whether every entry of `a` is below that of `b`."""
    return functools.reduce(operator.and_, map(operator.lt, _modes(a), _modes(b)), fx.Boolean(True))


@dataclass(frozen=True, eq=False)
class _Tiles:
    view: TensorView
    tile: tuple[int, ...]

    def __getitem__(self, block: Any) -> TensorView:
        return self.view.mapped(lambda tensor: fx.local_tile(tensor, self.tile, _modes(block)), self.tile)


def zipped_divide(layout_or_tensor: Any, tiler_or_shape: Any) -> Any:
    """Of a layout, as in `fx`. A tensor's tiles are subscripted by a block's coordinates alone."""
    if isinstance(layout_or_tensor, TensorView):
        return _Tiles(layout_or_tensor, _modes(tiler_or_shape))
    return fx.zipped_divide(layout_or_tensor, tiler_or_shape)


@dataclass(frozen=True)
class _VectorCopy(fx.CopyOp):
    """Unlike `fx.UniversalCopy`, it asks only for the alignment of one element, since a row may have any length."""

    bit_size: int

    def narrowed(self, bits: int) -> _VectorCopy:
        return _VectorCopy(bits)

    def emit(self, atom: Any, source: fx.Pointer, destination: fx.Pointer, pred: Any) -> None:
        count = self.bit_size // stored_bits(source.dtype)
        when(pred, lambda: destination.put(source.fetch(source.dtype, count, source.alignment), destination.alignment))


def make_copy_atom(element_type: Any, vector_size: int = 8, is_coalesced: bool = True) -> fx.CopyAtom:
    """`is_coalesced` only describes the copy: the layout of its threads decides that."""
    if not isinstance(vector_size, int) or vector_size < 1:
        raise ArgumentError(f"vector_size: {vector_size!r} is not a positive integer")
    dtype = as_numeric_type(element_type, "element_type")
    return fx.make_copy_atom(_VectorCopy(vector_size * stored_bits(dtype)), dtype)


@dataclass(frozen=True, eq=False)
class TiledCopy:
    tiled: Any  # of `fx`: the whole, or one thread's
    values: fx.Layout

    @property
    def val_shape(self) -> tuple[int, ...]:
        return _modes(self.values.shape)

    def get_slice(self, thread_idx: Any) -> TiledCopy:
        return replace(self, tiled=self.tiled.get_slice(thread_idx))

    def partition_S(self, tensor: TensorView) -> TensorView:
        """This thread's values in one tile."""
        if tensor.shape != (tile := self.tiled.tile_mn.unpack()):
            raise ArgumentError(f"tensor: its shape is {tensor.shape}, but the threads and values cover {tile}")
        return tensor.mapped(self.tiled.partition_S, self.val_shape, self.values)

    partition_D = partition_S


def make_tiled_copy_tv(
    copy_atom: Any, thr_layout: Any, val_layout: Any, thr_shape: Any = None, val_shape: Any = None
) -> TiledCopy:
    for argument, shape, layout in ("thr_shape", thr_shape, thr_layout), ("val_shape", val_shape, val_layout):
        if shape is not None and _modes(shape) != _modes(layout.shape):
            raise ArgumentError(f"{argument}: {shape} is not the shape of {layout}")
    return TiledCopy(fx.make_tiled_copy_tv(copy_atom, thr_layout, val_layout), val_layout)


def _all(conditions: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, conditions, fx.Boolean(True))


def copy(copy_desc: Any, src: TensorView, dst: TensorView, pred: TensorView | None = None) -> None:
    """Copies a thread's part by whole vectors where it can. It skips elements out of bounds, or with a false `pred`."""
    if not isinstance(copy_desc, TiledCopy) or not all(isinstance(side, TensorView) for side in (src, dst)):
        raise ArgumentError("copy takes a tiled copy, and two of a thread's parts or fragments")
    atom, values = copy_desc.tiled.copy_atom, copy_desc.values
    wanted = []
    for number in range(tuples.product(values.extents)):
        inside = [
            elem_less(side.coordinates[number], side.bounds) for side in (src, dst) if side.coordinates is not None
        ]
        wanted.append(_all(inside if pred is None else [*inside, pred[values.get_flat_coord(number)] != 0]))
    width = atom.op.bit_size // atom.val_bits
    whole = [_all(wanted[start : start + width]) for start in range(0, len(wanted), width)]
    source, destination = (_by_value_number(side, values) for side in (src, dst))
    fx.copy(atom, source, destination, pred=whole)
    ragged = [each & ~whole[number // width] for number, each in enumerate(wanted)]
    single = fx.make_copy_atom(_VectorCopy(atom.val_bits), atom.val_bits)
    fx.branch(~_all(whole), lambda: fx.copy(single, source, destination, pred=ragged))


def _by_value_number(view: TensorView, values: fx.Layout) -> fx.Tensor:
    return view.tensor if view.values is not None else fx.composition(view.tensor, fx.right_inverse(values))
