"""TMA: copies of whole tiles, or of plain runs of bytes, that one thread starts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.copies.atom import CopyAtom, CopyOp, as_atom, when
from flydsl.dsl.layout import leaves, tuples
from flydsl.dsl.layout.leaves import Basis
from flydsl.dsl.layout.types import Layout, as_layout, layout_of, plain_layout_of
from flydsl.dsl.numeric import Boolean, Float32, Int16, Int32, Int64, Numeric, as_numeric
from flydsl.dsl.nvvm.operands import execute, integer, mbarrier_pointer, pointer_in, require, static_integer
from flydsl.dsl.nvvm.tiles import PLAIN, SharedTile, item_size, row_bytes, tabulate
from flydsl.dsl.pointer import AddressSpace, ptrtoint
from flydsl.dsl.tensor import CoordinateTensor, Tensor, as_tensor, make_view
from flydsl.errors import ArgumentError, TraceError
from flydsl.isa.nvidia_tensor_map import IR_TYPE, MAX_BOX, MAX_RANK, NAN_TYPES, ROUNDS_TO_TF32

if TYPE_CHECKING:
    from mlir import ir


def _condition(pred: Any) -> Boolean | None:
    if isinstance(pred, Tensor | tuple | list):
        raise ArgumentError(f"pred: a bulk copy takes one Boolean, not {pred!r}")
    return None if pred is None else arithmetic.truth(pred)


def _signals(atom: CopyAtom, loads: bool) -> tuple[str, list[ir.Value]]:
    """Which instruction this is, and its mbarrier and mask of ranks."""
    mbarrier, mask = atom.state["mbarrier"], atom.state["multicast"]
    if not loads:
        if mbarrier is not None or mask is not None:
            raise ArgumentError("mbarrier, multicast: a copy to global memory has neither; use bulk_commit, bulk_wait")
        return "store", []
    if mbarrier is None:
        raise ArgumentError("mbarrier: a bulk copy to shared memory needs one, to count its bytes")
    operands = [mbarrier_pointer(mbarrier).ir_value()]
    if mask is None:
        return "load", operands
    everyone = (1 << math.prod(trace.current().cluster)) - 1
    return "multicast", [*operands, integer(mask, "multicast", 1, everyone).to(Int16).ir_value()]


def _coordinates(tensor: Tensor, modes: Sequence[int], argument: str) -> np.ndarray:
    """How far each element of a coordinate tensor is from the first, with a column for each of `modes`."""
    pairs = as_layout(tensor.layout, argument).leaves()
    if not tensor.layout.is_static or not all(isinstance(step, Basis) or step == 0 for _, step in pairs):
        raise ArgumentError(f"{argument}: expected a static tile of the atom's coordinates, but found {tensor}")

    def along(mode: int) -> np.ndarray:
        return tabulate(
            [(n, step.value if isinstance(step, Basis) and step.modes == (mode,) else 0) for n, step in pairs]
        )

    return np.stack([along(mode) for mode in modes], axis=1)


@dataclass(frozen=True, repr=False)
class TMA(CopyOp):
    """One instruction moves a `box` of the tensor, whose `modes` it takes fastest first. See `make_tma_atom`."""

    dtype: type[Numeric]
    modes: tuple[int, ...]
    box: tuple[int, ...]
    width: int  # of the swizzle

    bit_size = 128
    fields: ClassVar[Mapping[str, Any]] = {"descriptor": None, "mbarrier": None, "multicast": None}

    def __repr__(self) -> str:
        return f"TMA({self.dtype}, box {leaves.show(self.box)} of modes {leaves.show(self.modes)})"

    def copy(self, atom: CopyAtom, src: Tensor, dst: Tensor, pred: Any) -> None:
        loads = isinstance(src, CoordinateTensor)
        if loads == isinstance(dst, CoordinateTensor):
            raise ArgumentError(f"src, dst: one must be a tile of make_tma_atom's coordinates, but found {src}, {dst}")
        (place, place_name), (memory, memory_name) = ((dst, "dst"), (src, "src"))[:: -1 if loads else 1]
        tile, descriptor = SharedTile.of(memory, memory_name), descriptor_of(atom)
        if memory.dtype is not self.dtype or tile.width != self.width:
            raise ArgumentError(f"{memory_name}: {memory} lacks the element type or the swizzle of the atom's tile")
        kind, signals = _signals(atom, loads)
        first = tuples.modes(place.iter.unpack()) + (0,) * len(self.modes)
        calls = []
        for offset, steps in self._boxes(tile, _coordinates(place, self.modes, place_name), f"{src} and {dst}"):
            start = (tile.base + tile.origin + offset).ir_value()
            corner = [coordinate(leaves.add(first[mode], step)) for mode, step in zip(self.modes, steps, strict=True)]
            calls.append((start, descriptor, *signals, *corner))
        when(_condition(pred), lambda: [trace.instruction(f"tma_{kind}.{len(self.box)}d", *call) for call in calls])

    def _boxes(self, tile: SharedTile, coordinates: np.ndarray, both: str) -> list[tuple[int, list[int]]]:
        """The offset and the corner of each instruction."""
        volume = math.prod(self.box)
        if len(coordinates) == len(tile.offsets) and len(coordinates) % volume == 0:
            order = np.argsort(tile.offsets, kind="stable").reshape(-1, volume)
            offsets, corners = tile.offsets[order], coordinates[order]
            within = np.stack(np.unravel_index(np.arange(volume), self.box, order="F"), axis=1)
            is_dense = (offsets - offsets[:, :1] == np.arange(volume)).all()
            if is_dense and (corners - corners[:, :1] == within).all() and not (offsets[:, 0] * tile.size % 128).any():
                return list(zip(offsets[:, 0].tolist(), corners[:, 0].tolist(), strict=True))
        raise ArgumentError(f"src, dst: {both} are not the same whole boxes of {self}, each starting on 128 bytes")


def coordinate(value: Any) -> ir.Value:
    return integer(value, "a TMA coordinate", -(2**31), 2**31 - 1).ir_value()


def descriptor_of(atom: CopyAtom) -> ir.Value:
    descriptor = atom.state.get("descriptor")
    if descriptor is None:
        raise ArgumentError(f"copy_atom: expected the atom that fx.nvvm.make_tma_atom gives, but found {atom}")
    if str(descriptor.type) == IR_TYPE:
        raise TraceError("a TMA atom belongs to the jit function that made it; pass it to the kernel as an argument")
    return descriptor


def _largest_box(layout: Layout, modes: Sequence[int]) -> dict[int, int]:
    """Follows the tile through memory for as long as it is a dense block. Gives extents by mode, fastest first."""
    pieces = []
    for mode, part in zip(modes, layout, strict=True):
        steps = tuples.flatten(tuples.compact_strides(tuples.flatten(part.extents)))
        pieces += [(stride, n, mode, step) for (n, stride), step in zip(part.leaves(), steps, strict=True) if n > 1]
    box: dict[int, int] = {}
    for stride, extent, mode, step in sorted(pieces):
        if stride != math.prod(box.values()) or step != box.get(mode, 1) or mode in list(box)[:-1]:
            break
        box[mode] = step * extent
        if box[mode] > MAX_BOX:
            box[mode] = math.gcd(box[mode], MAX_BOX)
            break
    return box


def nan_type(fill: Any, dtype: type[Numeric], tf32: bool) -> int:
    is_zero = isinstance(fill, int | float) and fill == 0
    if tf32 and not (is_zero and dtype is Float32):
        raise ArgumentError(f"tf32: TMA rounds only Float32, and then fills with 0; not {dtype} with {fill!r}")
    if is_zero:
        return ROUNDS_TO_TF32 if tf32 else 0
    if isinstance(fill, float) and math.isnan(fill) and dtype.is_float and dtype.numpy_dtype.name in NAN_TYPES:
        return 1 + NAN_TYPES.index(dtype.numpy_dtype.name)
    raise ArgumentError(f"fill: TMA fills with 0, or with NaN in floats of 16 bits or more; not {fill!r} in {dtype}")


def make_tma_atom(
    tensor: Any, tile_layout: Any, *, modes: Any = None, fill: Any = 0, tf32: bool = False
) -> tuple[CopyAtom, Tensor]:
    """In a jit function: an atom that copies tiles of `tensor`, and the tensor's coordinates. Pass both to a kernel.

    `tile_layout` is one tile's layout in shared memory; its modes cover the tensor's `modes`, by default the last.
    A load gives `fill` outside the tensor, and a store leaves out what is outside. With `tf32` a load rounds to the
    nearest TF32, which the tensor cores would otherwise truncate to.
    """
    host = trace.current()
    if host.is_kernel:
        raise TraceError("make_tma_atom describes a tensor on the host; call it in the jit function")
    require("make_tma_atom", "tma_load.1d", host.target)
    tensor = as_tensor(tensor, "tensor")
    address, size = ptrtoint(pointer_in(AddressSpace.Global, tensor.iter, "tensor")), item_size(tensor.dtype)
    pairs, tile = as_layout(tensor.layout, "tensor").leaves(), plain_layout_of(tile_layout, "tile_layout")
    rank = len(pairs)
    if rank != tensor.layout.rank or rank > MAX_RANK:
        raise ArgumentError(f"tensor: TMA takes up to {MAX_RANK} modes, none of them nested, unlike {tensor}")
    covered = tuple(range(rank - tile.rank, rank)) if modes is None else tuples.modes(modes)
    if not tile.is_static or len(covered) != tile.rank or len(set(covered) & set(range(rank))) != tile.rank:
        raise ArgumentError(f"tile_layout: {tile} must be static, with a mode for each of {covered} of {tensor}")
    width, box = row_bytes(layout_of(tile_layout), size, "tile_layout"), _largest_box(tile, covered)
    row = next(iter(box.values()), 1) * size
    if row % PLAIN or width not in (PLAIN, row):
        needed = "a multiple of 16" if width == PLAIN else f"the swizzle's {width}"
        raise ArgumentError(f"tile_layout: the rows of {tile} are {row} contiguous bytes, and not {needed}")
    box |= {mode: 1 for mode in reversed(range(rank)) if mode not in box}

    numbers = [address, size, 0 if width == PLAIN else width, nan_type(fill, tensor.dtype, tf32)]
    for mode, extent in box.items():
        numbers += [pairs[mode][0], Int64(pairs[mode][1]) * size, extent]
    descriptor = host.state["launcher"].tensor_map([as_numeric(number).to(Int64).ir_value() for number in numbers])
    operation = TMA(tensor.dtype, tuple(box), tuple(box.values()), width)
    identity = Layout(tuple(extent for extent, _ in pairs), tuple(map(leaves.E, range(rank))))
    return CopyAtom(operation, 8 * size, {**TMA.fields, "descriptor": descriptor}), make_view((0,) * rank, identity)


def prefetch_descriptor(atom: Any) -> None:
    """Starts fetching a TMA atom's descriptor, so that its first copy need not wait for it."""
    execute("prefetch_descriptor", "tma_prefetch", descriptor_of(as_atom(atom, "atom")))


@dataclass(frozen=True, repr=False)
class BulkCopy(CopyOp):
    """One contiguous run of bytes between global and shared memory, with no descriptor. All are multiples of 16."""

    bit_size = 128
    fields: ClassVar[Mapping[str, Any]] = {"mbarrier": None, "multicast": None}

    def __repr__(self) -> str:
        return "BulkCopy"

    def copy(self, atom: CopyAtom, src: Tensor, dst: Tensor, pred: Any) -> None:
        require(self, "bulk_load")
        loads = src.address_space is AddressSpace.Global
        source = pointer_in(AddressSpace.Global if loads else AddressSpace.Shared, src.iter, "src")
        destination = pointer_in(AddressSpace.Shared if loads else AddressSpace.Global, dst.iter, "dst")
        if src.dtype is not dst.dtype:
            raise ArgumentError(f"a copy moves bits, but src is {src.dtype} and dst {dst.dtype}")
        size = leaves.mul(_common_run(as_layout(src.layout, "src"), as_layout(dst.layout, "dst")), item_size(src.dtype))
        count = integer(size, "the bytes of src", 16, 2**20 - 16, 16).to(Int32)
        kind, signals = _signals(atom, loads)
        operands = destination.ir_value(), source.ir_value(), count.ir_value(), *signals
        when(_condition(pred), lambda: trace.instruction(f"bulk_{kind}", *operands))


def _common_run(source: Layout, destination: Layout) -> Any:
    """How many elements two layouts have, which must fill memory in the same order."""
    if source.is_static and destination.is_static:
        offsets = tabulate(source.leaves())
        is_dense = np.array_equal(np.sort(offsets), np.arange(len(offsets)))
        if is_dense and np.array_equal(offsets, tabulate(destination.leaves())):
            return len(offsets)
    elif all(len(side.leaves()) == 1 and leaves.equals(side.leaves()[0][1], 1) for side in (source, destination)):
        count = tuples.product(source.extents)
        leaves.require(count == tuples.product(destination.extents), "src and dst have different sizes")
        return count
    raise ArgumentError(f"src, dst: {source.notation()} and {destination.notation()} are not the same contiguous run")


def bulk_add(source: Any, destination: Any, count: Any) -> None:
    """Adds `count` Float32s, a multiple of 4, from shared memory to those in global memory, each atomically."""
    source = pointer_in(AddressSpace.Shared, source, "source")
    destination = pointer_in(AddressSpace.Global, destination, "destination")
    if source.dtype is not Float32 or destination.dtype is not Float32:
        raise ArgumentError(f"bulk_add takes Float32, but source is {source.dtype} and destination {destination.dtype}")
    nbytes = integer(count, "count", 4, 2**18 - 4, 4).to(Int32) * 4
    execute("bulk_add", "bulk_add", destination.ir_value(), source.ir_value(), nbytes.ir_value())


def bulk_commit() -> None:
    """Closes this thread's group of TMA and bulk copies to global memory."""
    execute("bulk_commit", "bulk_commit")


def bulk_wait(pending: int = 0, *, read: bool = False) -> None:
    """Waits for all but this thread's `pending` newest groups; with `read`, only until their sources are free."""
    execute("bulk_wait", "bulk_wait", pending=static_integer(pending, "pending", 0, 63), until=".read" if read else "")
