"""How a product of fragments becomes calls of a matrix atom."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable
from typing import Any

from flydsl.dsl import trace
from flydsl.dsl.elements import stored_bits
from flydsl.dsl.layout import leaves, tuples
from flydsl.dsl.layout.types import as_layout
from flydsl.dsl.mma.atom import MmaAtom, MmaOperand, as_mma_atom
from flydsl.dsl.numeric import Boolean
from flydsl.dsl.pointer import AddressSpace
from flydsl.dsl.tensor import Tensor, as_tensor
from flydsl.errors import ArgumentError

Place = tuple[int, ...]  # of a call, in repeats of (M, N, K)


class GemmTraversalOrder(enum.Enum):
    """Names the fastest loop first. A serpentine order runs back and forth in M and N, to reuse an operand."""

    KMN = enum.auto()
    KNM = enum.auto()
    MKN = enum.auto()
    MNK = enum.auto()
    NKM = enum.auto()
    NMK = enum.auto()
    KMN_Serpentine = enum.auto()
    KNM_Serpentine = enum.auto()
    MKN_Serpentine = enum.auto()
    MNK_Serpentine = enum.auto()
    NKM_Serpentine = enum.auto()
    NMK_Serpentine = enum.auto()


def _in_order(counts: Place, order: Any) -> list[Place]:
    """K always ascends, so that every order rounds alike."""
    if not isinstance(order, GemmTraversalOrder):
        raise ArgumentError(f"traversal_order: {order!r} is not an fx.GemmTraversalOrder")
    slowest_first = order.name[2::-1]
    places: list[dict[str, int]] = [{}]
    for axis in slowest_first:
        steps = range(counts["MNK".index(axis)])
        turns = order.name.endswith("Serpentine") and axis != "K"
        places = [
            {**place, axis: step}
            for number, place in enumerate(places)
            for step in (reversed(steps) if turns and number % 2 else steps)
        ]
    return [(place["M"], place["N"], place["K"]) for place in places]


def _by_layout(counts: Place, traversal: Any) -> list[Place]:
    layout, total = as_layout(traversal, "traversal_layout"), math.prod(counts)
    numbers = [layout.offset_of(step) for step in range(tuples.product(layout.extents))] if layout.is_static else []
    if not all(type(number) is int for number in numbers) or sorted(numbers) != list(range(total)):
        raise ArgumentError(f"traversal_layout: {layout.notation()} must number each of the {total} calls once")
    return [tuple(tuples.natural(number, counts)) for number in numbers]


class _Fragment:
    """An operand as a grid of parts, each of which is one call's and is read at most once."""

    def __init__(self, atom: MmaAtom, which: MmaOperand, operand: Any) -> None:
        self.atom, self.which, self.name = atom, which, which.name.lower()
        has_scales = isinstance(operand, list | tuple) and len(operand) == 2 and which <= MmaOperand.B
        data, scales = operand if has_scales else (operand, None)
        self.tensor = as_tensor(data, self.name)
        values = self._values_in_a_call()
        self.is_one_call = self.tensor.static_size("fx.gemm") == values
        first, *rest = map(tuples.product, tuples.modes(self.tensor.layout.extents))
        ranks = (2, 3) if which <= MmaOperand.B else (3,)
        if not self.is_one_call and (first != values or 1 + len(rest) not in ranks):
            rows, columns = ("MNK"[axis] for axis in which.axes)
            raise ArgumentError(
                f"{self.name}: {atom.op} needs the shape ({values}, repeats in {rows}, repeats in {columns}), "
                f"but found {self.tensor}"
            )
        self.grid = (1, 1) if self.is_one_call else (*rest, 1)[:2]
        self.scales = self._scales(scales) if has_scales else []
        self.parts: dict[Place, Any] = {}

    def _values_in_a_call(self) -> int:
        spec, dtype = self.atom.op.operand(self.which), self.tensor.dtype
        if spec.in_shared and self.tensor.address_space is not AddressSpace.Shared:
            raise ArgumentError(f"{self.name}: {self.atom.op} reads it from shared memory, but it is {self.tensor}")
        if dtype is spec.dtype:
            return spec.values
        bits = spec.values * spec.dtype.width
        may_be_packed = (spec.dtype.is_storage_only or spec.dtype.width < 8) and not spec.in_shared
        if not may_be_packed or dtype.is_float or dtype is Boolean or bits % dtype.width:
            raise ArgumentError(f"{self.name}: its elements are {dtype}, but {self.atom.op} takes {spec.dtype}")
        return bits // stored_bits(dtype)

    def _scales(self, scales: Any) -> list[Any]:
        tensor, calls = as_tensor(scales, f"the scales of {self.name}"), math.prod(self.grid)
        each, surplus = divmod(tensor.static_size("fx.gemm"), calls)
        if surplus or not each:
            raise ArgumentError(f"{self.name}: its scales are {tensor}, but it has {leaves.show(self.grid)} repeats")
        values = tensor.load()
        return list(values) if each == 1 else [values[call * each : (call + 1) * each] for call in range(calls)]

    def view(self, row: int, column: int) -> Tensor:
        return self.tensor if self.is_one_call else self.tensor.sliced((None, row, column)[: self.tensor.layout.rank])

    def read(self, row: int, column: int) -> Any:
        if (row, column) not in self.parts:
            self.parts[row, column] = self.atom.op.read(self.atom, self.which, self.view(row, column))
        return self.parts[row, column]

    def scaled(self, atom: MmaAtom, row: int, column: int) -> MmaAtom:
        return atom.set_value(f"scale_{self.name}", self.scales[row + self.grid[0] * column]) if self.scales else atom


def gemm(
    mma_atom: Any,
    d: Any,
    a: Any,
    b: Any,
    c: Any,
    *,
    traversal_order: GemmTraversalOrder | None = None,
    traversal_layout: Any = None,
    atom_callback: Callable[[MmaAtom, Place], MmaAtom | None] | None = None,
    **kwargs: Any,
) -> None:
    """d = a bᵀ + c, unrolled into atom calls. `d` may be `c`. Keywords set the atom's fields.

    `a` is (values, M, K), `b` is (values, N, K), and `c` and `d` are (values, M, N). For a scaled atom, `a` and `b`
    may be `[data, scales]`. `traversal_layout` maps each step to a call, numbered over (M, N, K) with M fastest.
    `atom_callback(atom, (m, n, k))` runs before each call, and may return another atom to make it with.
    """
    atom = as_mma_atom(mma_atom).set_value(kwargs)
    atom.op.check(trace.current_kernel("a matrix instruction").target)
    left, right, sums, result = map(_Fragment, [atom] * 4, MmaOperand, (a, b, c, d))
    (rows, depth), columns = left.grid, right.grid[0]
    if right.grid[1] != depth or sums.grid != (rows, columns) or result.grid != (rows, columns):
        grids = ", ".join(f"{part.name} has {leaves.show(part.grid)}" for part in (left, right, sums, result))
        raise ArgumentError(f"the repeats must be (M, K) in a, (N, K) in b and (M, N) in c and d, but {grids}")
    if traversal_layout is None:
        places = _in_order((rows, columns, depth), traversal_order or GemmTraversalOrder.NMK)
    elif traversal_order is None:
        places = _by_layout((rows, columns, depth), traversal_layout)
    else:
        raise ArgumentError("traversal_order, traversal_layout: give one of them, not both")

    for m, n, k in places:
        call = right.scaled(left.scaled(atom, m, k), n, k)
        if atom_callback is not None:
            call = as_mma_atom(atom_callback(call, (m, n, k)) or call)
            if any(call.op.operand(which) != atom.op.operand(which) for which in MmaOperand):
                raise ArgumentError(f"atom_callback: it returned {call}, whose operands are not those of {atom}")
        sums.parts[m, n] = call.op.emit(call, left.read(m, k), right.read(n, k), sums.read(m, n))
    # Nothing is stored until everything has been read, so `d` may overlap any operand.
    totals = {place: sums.read(*place) for place in itertools.product(range(rows), range(columns))}
    for (m, n), total in totals.items():
        result.view(m, n).store(total)


def mma_atom_call(mma_atom: Any, d: Any, a: Any, b: Any, c: Any, **kwargs: Any) -> None:
    """`gemm`, for tensors that hold one call's values."""
    gemm(mma_atom, d, a, b, c, **kwargs)
