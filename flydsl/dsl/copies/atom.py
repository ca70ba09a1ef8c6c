"""What a copy operation must define, and how a copy of two tensors becomes calls of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from flydsl.dsl import arithmetic, trace
from flydsl.dsl.atom_state import Stateful
from flydsl.dsl.elements import stored_bits
from flydsl.dsl.layout import logical_divide, tuples
from flydsl.dsl.layout.types import Layout
from flydsl.dsl.numeric import Boolean, as_numeric_type
from flydsl.dsl.pointer import AddressSpace, Pointer, as_pointer
from flydsl.dsl.tensor import Tensor, as_tensor, contiguous_run, make_rmem_tensor
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError


class AtomLayouts(NamedTuple):
    """For the threads that make one call together, from (thread, value) to a position in the data that it moves."""

    source: Layout
    destination: Layout
    reference: Layout  # the one of the two by which a tiled copy's own layout numbers its values


class CopyOp:
    """A way to move `bit_size` bits for each thread. A subclass is a frozen dataclass that defines `emit`.

    One in which several threads work together also defines `layouts`. One that takes whole tiles overrides `copy`.
    """

    bit_size: int
    fields: ClassVar[Mapping[str, Any]] = {}  # the state that `set_value` may set, with its defaults

    def layouts(self, val_bits: int) -> AtomLayouts:
        return AtomLayouts(*[Layout((1, self.bit_size // val_bits), (1, 1))] * 3)

    def emit(self, atom: CopyAtom, source: Pointer, destination: Pointer, pred: Boolean | None) -> None:
        """One call, between contiguous values. `pred` is None or known only at run time; see `when`."""
        raise NotImplementedError

    def narrowed(self, bits: int) -> CopyOp | None:
        """The same operation for one element, if there is one, for memory in which the values are not neighbours."""
        return None

    def copy(self, atom: CopyAtom, src: Tensor, dst: Tensor, pred: Any) -> None:
        """Takes the elements in the order of their 1-D coordinates, one call's worth at a time."""
        src, dst = _from_address(self, src, dst), _from_address(self, dst, src)
        calls = _count_calls(self, src, dst)
        predicates = _predicates(pred, calls, src)
        source, destination = _Side(src, calls), _Side(dst, calls)
        operation, parts = self, 1
        if source.is_strided_memory or destination.is_strided_memory:
            narrow = self.narrowed(stored_bits(src.dtype)) if source.values == destination.values else None
            if narrow is None:
                strided = src if source.is_strided_memory else dst
                raise ArgumentError(f"{self} moves {self.bit_size} contiguous bits, which {strided} does not have")
            operation, parts = narrow, source.values
        elif not (source.is_contiguous and destination.is_contiguous):
            return self._copy_through_registers(atom, source, destination, pred)
        for call, predicate in enumerate(predicates):
            if predicate is not False:
                for part in range(parts):
                    operation.emit(atom, source.pointer(call, part), destination.pointer(call, part), predicate)

    def _copy_through_registers(self, atom: CopyAtom, source: _Side, destination: _Side, pred: Any) -> None:
        """Scattered registers are packed first, which costs nothing, so that the access keeps its width."""
        src, dst = (
            side.tensor if side.is_contiguous else make_rmem_tensor(side.tensor.layout.extents, side.tensor.dtype)
            for side in (source, destination)
        )
        if src is not source.tensor:
            src.store(source.tensor.load())
        if dst is not destination.tensor and pred is not None:
            dst.store(destination.tensor.load())
        self.copy(atom, src, dst, pred)
        if dst is not destination.tensor:
            destination.tensor.store(dst.load())


class _Side:
    def __init__(self, tensor: Tensor, calls: int) -> None:
        self.tensor = tensor
        self.values = tuples.product(tensor.layout.extents) // max(calls, 1)
        self.is_contiguous = self.values <= 1 or contiguous_run(tensor.layout) % self.values == 0
        self.is_strided_memory = not self.is_contiguous and tensor.address_space is not AddressSpace.Register

    def pointer(self, call: int, part: int) -> Pointer:
        index = call * self.values + part
        return self.tensor.iter_at(index) if index or not isinstance(self.tensor.layout, Layout) else self.tensor.iter


def _from_address(operation: CopyOp, side: Tensor, other: Tensor) -> Tensor:
    """One element of memory is the address of a whole call, if the other side is one call's worth or an address too."""

    def is_address(tensor: Tensor) -> bool:
        return tensor.address_space is not AddressSpace.Register and tensor.static_size("a copy") == 1

    values = operation.bit_size // stored_bits(side.dtype)
    if values <= 1 or not is_address(side):
        return side
    is_one_call = other.static_size("a copy") * stored_bits(other.dtype) == operation.bit_size
    return Tensor(side.iter_at(0), Layout(values, 1)) if is_one_call or is_address(other) else side


def _count_calls(operation: CopyOp, src: Tensor, dst: Tensor) -> int:
    if src.dtype is not dst.dtype and src.dtype.is_float and dst.dtype.is_float:
        raise ArgumentError(f"a copy moves bits, but src is {src.dtype} and dst {dst.dtype}; use dst.store(src.load())")
    bits, other = (side.static_size("a copy") * stored_bits(side.dtype) for side in (src, dst))
    if bits != other:
        raise ArgumentError(f"src has {bits} bits and dst has {other}: {src} and {dst}")
    if bits % operation.bit_size or any(operation.bit_size % stored_bits(side.dtype) for side in (src, dst)):
        raise ArgumentError(f"src: {src} has {bits} bits, which {operation} cannot move {operation.bit_size} at a time")
    return bits // operation.bit_size


def _decided(condition: Any) -> Any:
    """None for always, False for never, or a run-time Boolean."""
    truth = arithmetic.truth(condition)
    return truth if not truth.is_static() else None if truth.value else False


def _predicates(pred: Any, calls: int, data: Tensor) -> list[Any]:
    if pred is None:
        return [None] * calls
    entries = list(pred) if isinstance(pred, Tensor | Vector | tuple | list) else [pred]
    outer = tuples.product(tuples.modes(data.layout.extents)[1:])
    if len(entries) not in (calls, 1) and not (len(entries) == outer and calls % outer == 0):
        raise ArgumentError(f"pred: it has {len(entries)} entries, but the copy of {data} is {calls} atom calls")
    return [decided for decided in map(_decided, entries) for _ in range(calls // len(entries))]


def when(pred: Boolean | None, body: Callable[[], object]) -> None:
    """Traces `body` to run only where `pred` holds."""
    if pred is None:
        body()
        return
    branch = trace.create("scf.if", (), [pred.ir_value()], regions=2)
    with trace.Scope(trace.current(), branch.regions[0].blocks.append()):
        body()
        trace.create("scf.yield")


@dataclass(frozen=True, eq=False, repr=False)
class CopyAtom(Stateful):
    """A copy operation for elements of `val_bits` bits, with the values of its `fields`."""

    op: CopyOp
    val_bits: int
    state: dict[str, Any]

    @property
    def thr_layout(self) -> Layout:
        return Layout(tuples.product(self.layout_ref_tv.extents[0]), 1)

    @property
    def layout_src_tv(self) -> Layout:
        return self.op.layouts(self.val_bits).source

    @property
    def layout_dst_tv(self) -> Layout:
        return self.op.layouts(self.val_bits).destination

    @property
    def layout_ref_tv(self) -> Layout:
        return self.op.layouts(self.val_bits).reference

    @property
    def type(self) -> CopyAtomType:
        return CopyAtomType(self.op, self.val_bits)

    def __repr__(self) -> str:
        return f"CopyAtom<{self.op}, {self.val_bits}>"


@dataclass(frozen=True)
class CopyAtomType:
    """A copy atom without its state."""

    copy_op: CopyOp
    val_bits: int

    @classmethod
    def get(cls, copy_op: CopyOp, val_bits: int) -> CopyAtomType:
        return make_copy_atom(copy_op, val_bits).type


def make_copy_atom(copy_op_type: Any, elem_type: Any = None) -> CopyAtom:
    """`elem_type` is a scalar class, an MLIR type or a count of bits. A `CopyAtomType` needs none."""
    if isinstance(copy_op_type, CopyAtomType) and elem_type is None:
        copy_op_type, elem_type = copy_op_type.copy_op, copy_op_type.val_bits
    if not isinstance(copy_op_type, CopyOp):
        raise ArgumentError(f"copy_op_type: {copy_op_type!r} is not an operation such as fx.UniversalCopy128b()")
    bits = int(elem_type) if isinstance(elem_type, int) else stored_bits(as_numeric_type(elem_type, "elem_type"))
    if bits < 1 or copy_op_type.bit_size % bits:
        raise ArgumentError(f"elem_type: {copy_op_type} cannot move a whole number of {bits}-bit elements")
    return CopyAtom(copy_op_type, bits, dict(copy_op_type.fields))


def as_atom(value: Any, argument: str = "copy_atom") -> CopyAtom:
    """An atom itself, or a tiled copy's."""
    atom = getattr(value, "copy_atom", value)
    if not isinstance(atom, CopyAtom):
        raise ArgumentError(f"{argument}: expected the result of fx.make_copy_atom, but found {value!r}")
    return atom


def atom_set_value(atom: Any, field: Any, value: Any = None) -> Any:
    return atom.set_value(field, value)


def copy(copy_atom: Any, src: Any, dst: Any, *, pred: Any = None, **kwargs: Any) -> None:
    """Copies `src` to `dst` with as many atom calls as it takes. Keywords set the atom's fields.

    `pred` is one Boolean, or has one for each call. A call that it switches off leaves `dst` as it was.
    """
    trace.current_kernel("a copy")
    atom = as_atom(copy_atom).set_value(kwargs) if kwargs else as_atom(copy_atom)
    atom.op.copy(atom, as_tensor(src, "src"), as_tensor(dst, "dst"), pred)


def copy_atom_call(copy_atom: Any, src: Any, dst: Any, *, pred: Any = None) -> None:
    """`copy`, for tensors that hold one call's values."""
    copy(copy_atom, src, dst, pred=pred)


def _at_offsets(move: Callable[..., None], atom: Any, base_iter: Any, offsets: Any, data: Any, pred: Any) -> None:
    """Calls `move(memory, registers, pred=)` for each offset, with one atom call's values."""
    base, tensor = as_pointer(base_iter, "base_iter"), as_tensor(data, "the data tensor")
    entries = list(offsets if isinstance(offsets, Vector) else as_tensor(offsets, "offset_tensor"))
    values = as_atom(atom).op.bit_size // stored_bits(tensor.dtype)
    if tensor.static_size("a gather or a scatter") != values * len(entries):
        raise ArgumentError(f"offset_tensor: {len(entries)} offsets of {values} values each do not cover {tensor}")
    by_call = logical_divide(tensor, values)
    for call, predicate in enumerate(_predicates(pred, len(entries), tensor)):
        move(Tensor(base + entries[call], Layout(values, 1)), by_call[None, call], pred=predicate)


def gather(copy_atom: Any, base_iter: Any, offset_tensor: Any, dst_tensor: Any, *, pred: Any = None) -> None:
    """One atom call from `base_iter + offset` for each offset."""
    _at_offsets(functools.partial(copy, copy_atom), copy_atom, base_iter, offset_tensor, dst_tensor, pred)


def scatter(copy_atom: Any, src_tensor: Any, base_iter: Any, offset_tensor: Any, *, pred: Any = None) -> None:
    """One atom call to `base_iter + offset` for each offset."""

    def move(memory: Tensor, data: Tensor, pred: Any) -> None:
        copy(copy_atom, data, memory, pred=pred)

    _at_offsets(move, copy_atom, base_iter, offset_tensor, src_tensor, pred)
