"""Rewrites wrapped and clamped reads of a pipeline as plain shifts, so that a chain of them still has small halos."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from flydsl import dtypes
from flydsl.schedule.ir.funcs import Func, Read, own_coordinates
from flydsl.schedule.ir.guards import in_bounds
from flydsl.schedule.ir.index import ZERO, Division, Index, Ramp, Variable, variable
from flydsl.schedule.ir.scalar import Apply, Expr, Holds
from flydsl.sizes import is_dynamic, lower_bound, upper_bound

MOST_EXCEPTIONS = 3  # at each end of an axis; every one costs each element a select


def _rewritten(func: Func, read_of: Callable[[Read], Expr]) -> Func:
    done: dict[Expr, Expr] = {}
    for expr in func.exprs:
        operands = tuple(done[operand] for operand in expr.operands)
        done[expr] = read_of(expr) if isinstance(expr, Read) else replace(expr, operands=operands)
    return replace(func, values=tuple(done[value] for value in func.values))


def _alias(name: str, func: Func, wrapped: frozenset[int]) -> Func:
    read = Read(dtype=func.dtype, indices=own_coordinates(name, func.shape), func=func)
    return Func(name, func.shape, (read,), wrapped, continues=True)


def _atoms(index: Index) -> list[Variable | Division | Ramp]:
    inner = (each for atom, _ in index.terms if not isinstance(atom, Variable) for each in _atoms(atom.operand))
    return [*(atom for atom, _ in index.terms), *inner]


def _unwrapped(index: Index, extent: int) -> Index | None:
    """The index that this one is the remainder of, by the extent of the axis that it reads, with the least shift."""
    (atom, scale), *others = index.terms or [(None, 0)]
    if others or scale != 1 or index.constant or not (isinstance(atom, Division) and atom.remainder):
        return None
    if atom.divisor != extent:
        return None
    return min((atom.operand, atom.operand - extent), key=lambda option: abs(upper_bound(option.constant)))


def without_wrapping(funcs: list[Func]) -> list[Func]:
    """Continues each func that is read modulo its extent periodically, so that only the inputs' coordinates wrap."""
    periodic: dict[Func, set[int]] = defaultdict(set)
    wraps: dict[Func, frozenset[int]] = {}
    for func in reversed(funcs):
        wraps[func] = frozenset(axis for axis in periodic[func] if not _commutes_with_shifts(func, axis))
        passed = {func.axes[axis]: func.shape[axis] for axis in periodic[func] - wraps[func]}
        for read in func.reads:
            for axis, (index, extent) in enumerate(zip(read.indices, read.func.shape, strict=True)):
                if _unwrapped(index, extent) or any(passed.get(v.name) == extent for v in index.variables):
                    periodic[read.func].add(axis)
    if not any(periodic.values()):
        return funcs

    new: dict[Func, Func] = {}

    def read_of(read: Read) -> Expr:
        if _is_input(read.func) and in_bounds(read.indices, read.func.shape) != ():  # it may rely on the zeros outside
            return read
        indices = tuple(_unwrapped(index, n) or index for index, n in zip(read.indices, read.func.shape, strict=True))
        return replace(read, func=new[read.func], indices=indices)

    for func in funcs:
        if func.load:
            new[func] = _alias(f"{func.name}%wrapped", func, wraps[func]) if wraps[func] else func
        else:
            new[func] = replace(_rewritten(func, read_of), wrapped=wraps[func], continues=True)
    return [new[func] for func in funcs]


def _is_input(func: Func) -> bool:
    """Whether it is one, or only rearranges and converts one."""
    return bool(func.load) or (func.only_selects and all(_is_input(read.func) for read in func.reads))


def _uses(func: Func, axis: int) -> list[tuple[Expr, int, Index]]:
    """The indices that depend on the axis, each with its expression and its place there."""
    indices = ((expr, k, index) for expr in func.exprs for k, index in enumerate(expr.indices))
    return [use for use in indices if any(v.name == func.axes[axis] for v in use[2].variables)]


def _commutes_with_shifts(func: Func, axis: int) -> bool:
    """Whether it is periodic along the axis if all that it reads is."""
    own, extent = variable(func.axes[axis], func.shape[axis]), func.shape[axis]
    return all(
        isinstance(expr, Read)
        and (expr.func.shape[k] == extent or _repeats(expr.func, k, extent))
        and in_bounds(expr.indices, expr.func.shape) == ()
        and (_unwrapped(index, extent) or index).terms == own.terms
        for expr, k, index in _uses(func, axis)
    )


def _repeats(func: Func, axis: int, period: int) -> bool:
    """Whether it only reads axes of this extent, modulo the extent, as wrapped padding does."""
    own = variable(func.axes[axis], func.shape[axis])
    return all(
        isinstance(expr, Read)
        and expr.func.shape[k] == period
        and in_bounds(expr.indices, expr.func.shape) == ()
        and (_unwrapped(index, period) or ZERO).terms == own.terms
        for expr, k, index in _uses(func, axis)
    )


def without_nested_clamps(funcs: list[Func]) -> list[Func]:
    """A clamp of a clamp would multiply the places that are read. Near the edges, selects among shifts do its work."""
    new: dict[Func, Func] = {}
    clamped: dict[Func, set[int]] = {}  # the axes, counted from the last, along which something behind it clamps
    for func in funcs:
        clamped[func] = {axis for read in func.reads for axis in (*clamped[read.func], *_clamped_axes(read))}

        def read_of(read: Read, reader: Func = func) -> Expr:
            source, indices = new[read.func], list(read.indices)
            for axis in (axis for axis in _clamped_axes(read) if axis in clamped[read.func]):
                name = f"{reader.name}%edges{reader.reads.index(read)}{axis}"
                if padded := _padded(name, source, axis % len(indices), indices[axis]):
                    (v,) = indices[axis].variables
                    source, indices[axis] = padded, variable(v.name, v.extent)
            return replace(read, func=source, indices=tuple(indices))

        new[func] = _rewritten(func, read_of) if clamped[func] else func
    return [new[func] for func in funcs]


def _clamped_axes(read: Read) -> list[int]:
    rank = len(read.indices)
    return [k - rank for k, index in enumerate(read.indices) if any(isinstance(atom, Ramp) for atom in _atoms(index))]


def _padded(name: str, source: Func, axis: int, index: Index) -> Func | None:
    """`source` at `index`, if that is a shift of its one variable but for a few points at the two ends."""
    if len(index.variables) != 1 or lower_bound(extent := index.variables[0].extent) <= 2 * MOST_EXCEPTIONS + 1:
        return None

    def shift_at(coordinate: Index) -> Index:
        return index.substitute(lambda _: coordinate) - coordinate

    usual = shift_at(variable("inner", extent - 2 * MOST_EXCEPTIONS) + MOST_EXCEPTIONS)
    shape = (*source.shape[:axis], extent, *source.shape[axis + 1 :])
    at = own_coordinates(name, shape)

    def read(shift: Index) -> Expr:
        return Read(dtype=source.dtype, indices=(*at[:axis], at[axis] + shift, *at[axis + 1 :]), func=source)

    value = read(usual)
    for end, inwards in ((ZERO, 1), (ZERO + (extent - 1), -1)):
        inner = usual
        for point in (end + k * inwards for k in reversed(range(MOST_EXCEPTIONS))):
            shift = shift_at(point)
            if usual.terms or shift.terms or is_dynamic(usual.constant, shift.constant):
                return None
            if shift != inner:
                beyond = Holds(dtype=dtypes.bool_, indices=((point - at[axis]) * inwards,))
                value, inner = Apply(dtype=source.dtype, operands=(beyond, read(shift), value), function="where"), shift
    return Func(name, shape, (value,))
