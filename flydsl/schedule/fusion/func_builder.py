"""Turns a group of graph values into a pipeline of funcs, in which a value that is read at several places stays one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from flydsl.graph.ir.core import Value
from flydsl.schedule.fusion.boundaries import without_nested_clamps, without_wrapping
from flydsl.schedule.fusion.builder import BufferView, Builder, Building, Coordinates, Unfusable
from flydsl.schedule.ir.buffers import slowest_first
from flydsl.schedule.ir.funcs import Fold, Func, Pipeline, Read, funcs_behind, own_coordinates
from flydsl.schedule.ir.guards import Guards, in_bounds
from flydsl.schedule.ir.index import ZERO, Index, Variable, reshape, variable
from flydsl.schedule.ir.index_values import as_index
from flydsl.schedule.ir.region import IterationSpace, Store
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, Load, Part
from flydsl.sizes import upper_bound

MAX_FUNCS = 160
MAX_TERMS = 4096  # of a reduction, which one thread makes alone
ROOT = "%results"  # no value has such a name
_VIEWS = ("reshape", "transpose", "broadcast", "slice", "gather")
_SUPPORTED = (*_VIEWS, "constant", "size", "iota", "elementwise", "pad", "concat", "reduce")


def build_pipeline(
    stored: Sequence[tuple[Value, BufferView]],
    view_of: Callable[[Value], BufferView | None],
    cone: Sequence[Value],
    kept: Collection[str],
) -> Pipeline:
    """`cone` holds the `computed_values`, and `kept` names some that are funcs even with one reader."""
    results = [value for value, _ in stored]
    builder = _FuncBuilder(view_of)
    for value in _funcs(cone, results, kept):
        builder.define(value)

    shape, strides = _space(*stored[-1], set(cone))
    own, stores = own_coordinates(ROOT, shape), []
    for value, view in stored:
        if math.prod(value.shape) != math.prod(shape):
            raise Unfusable(f"{value.name} has another size than the kernel's other results")
        at = _laid_over(value, view, own, shape, strides)
        stores.append(Store(view.buffer, view.offset(at), builder.result(value, at), "element"))
    root = Func(ROOT, shape, tuple(store.value for store in stores))
    for rewrite in (without_wrapping, without_nested_clamps):
        root = rewrite(funcs_behind(root))[-1]
    stores = [replace(store, value=value) for store, value in zip(stores, root.values, strict=True)]
    order = slowest_first(strides or [stores[-1].offset.step(name) for name in root.axes])
    return Pipeline(IterationSpace(shape, (), order), tuple(stores), root=root)


def _laid_over(
    value: Value, view: BufferView, own: Coordinates, shape: tuple[int, ...], strides: tuple[int, ...] | None
) -> Coordinates:
    """The value's coordinates at a point of the kernel's space: those of a transpose if it is one, else a reshape's."""
    if strides and [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
        mine, theirs = (
            [k for k in slowest_first(each) if extents[k] != 1]
            for each, extents in ((view.strides, value.shape), (strides, shape))
        )
        if [value.shape[k] for k in mine] == [shape[k] for k in theirs]:
            return tuple(own[theirs[mine.index(k)]] if k in mine else ZERO for k in range(len(value.shape)))
    return reshape(own, shape, value.shape)


def computed_values(results: Sequence[Value], view_of: Callable[[Value], BufferView | None]) -> list[Value]:
    """The values that the kernel computes, each after its operands."""
    order: dict[Value, None] = {}
    stack = list(results)
    while stack:
        value = stack[-1]
        node = value.node
        if node.op not in _SUPPORTED:
            raise Unfusable(f"{value.name} is a {node.op}, which cannot be computed inside a window")
        if (
            node.op == "reduce"
            and math.prod(upper_bound(node.operands[0].shape[k]) for k in node.attrs["axes"]) > MAX_TERMS
        ):
            raise Unfusable(f"{value.name} reduces too many terms for one thread")
        if waiting := [x for x in node.operands if x not in order and 0 not in x.shape and view_of(x) is None]:
            stack += waiting
        else:
            order[stack.pop()] = None
    return list(order)


def _is_view(value: Value) -> bool:
    """Padding by a gather is not one: as a func, it has plain shifts among its readers."""
    if value.node.op == "gather" and "window" not in value.node.attrs:
        source = value.node.operands[0]
        return len(source.shape) != len(value.shape) or source.shape == value.shape
    return value.node.op in _VIEWS


def _funcs(cone: Sequence[Value], results: Sequence[Value], kept: Collection[str]) -> list[Value]:
    """Those that hold data and that are read twice or at other coordinates. What depends on positions is an index."""
    uses = Counter(operand for value in cone for operand in set(value.node.operands))
    uses.update(results)
    moved: set[Value] = set()
    for value in reversed(cone):
        is_one_to_one = value.node.op in ("reshape", "transpose") and uses[value] == 1 and value not in moved
        if value.node.op in (*_VIEWS, "pad", "concat") and not is_one_to_one:
            moved.update(value.node.operands)
    positional: set[Value] = set()
    for value in cone:
        if positional.issuperset(value.node.operands) and value.node.op != "reduce":
            positional.add(value)
    computed = (value for value in cone if value not in positional)
    funcs = [v for v in computed if v.name in kept or (not _is_view(v) and (uses[v] > 1 or v in moved))]
    if len(funcs) > MAX_FUNCS:
        raise Unfusable("one kernel for both would be too large")
    return funcs


def _space(result: Value, view: BufferView, cone: Collection[Value]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The shape over which the kernel runs: the result's, from before any reshape that merged its axes."""
    best, seen, stack = result, {result}, [result]
    while stack:
        value = stack.pop()
        if sum(n != 1 for n in value.shape) > sum(n != 1 for n in best.shape):
            best = value
        if value.node.op in ("reshape", "elementwise"):
            new = [x for x in value.node.operands if x in cone and x not in seen and x.node.op != "broadcast"]
            seen.update(new)
            stack += new
    return best.shape, view.strides if best is result else None


class _FuncBuilder(Builder):
    RAMPS = True

    def __init__(self, view_of: Callable[[Value], BufferView | None]) -> None:
        super().__init__(IterationSpace((), (), ()), view_of)
        self.funcs: dict[Value, Func] = {}

    def define(self, value: Value) -> None:
        expr = self._run(self._compute(value, own_coordinates(value.name, value.shape), ()))
        self.funcs[value] = Func(value.name, value.shape, (expr,))

    def result(self, value: Value, at: Coordinates) -> Expr:
        return self._read(value, at) if value in self.funcs else self._run(self._compute(value, at, ()))

    def _read(self, value: Value, at: Coordinates) -> Expr:
        return self.make(Read, dtype=value.dtype, indices=at, func=self.funcs[value])

    def _load(self, value: Value, at: Coordinates, guards: Guards) -> Expr | None:
        if 0 in value.shape:
            return self._number(0, value.dtype)
        if value not in self.funcs and (view := self.view_of(value)):
            offset = view.offset(own_coordinates(value.name, value.shape))
            load = Load(dtype=value.dtype, indices=(offset,), buffer=view.buffer)
            self.funcs[value] = Func(value.name, value.shape, (load,))
        return self._read(value, at) if value in self.funcs else None

    def _coordinate(self, index: Expr, extent: int, guards: Guards, user: Value, source: Value) -> Index:
        if "side" in user.node.attrs and (known := as_index(index)) is not None:
            return known
        coordinate = super()._coordinate(index, extent, guards, user, source)
        if any(v.source for v in coordinate.variables):
            raise Unfusable("a gather by computed indices cannot be inside a window")
        return coordinate

    def _concat(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        """Pieces that go round one tensor, as in `roll` and circular padding, are one read at a wrapped coordinate."""
        axis = value.node.attrs["axis"]
        if not (rotation := _rotation(value)):
            return (yield from super()._concat(value, at, guards))
        source, shift = rotation
        return (yield source, (*at[:axis], (at[axis] + shift) % source.shape[axis], *at[axis + 1 :]), guards)

    def _pad(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        """An input is 0 outside its shape already, so padding it with zeros selects nothing."""
        padded = yield from super()._pad(value, at, guards)
        if isinstance(padded, Apply) and padded.function == "where":
            inside, chosen, padding = padded.operands
            is_zero = isinstance(padding, Constant) and repr(padding.value) in ("0", "0.0", "False")
            if is_zero and inside.indices and set(inside.indices) <= set(_zero_unless(chosen)):
                return chosen
        return padded

    def _reduce(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        node = value.node
        axes, shape, name = node.attrs["axes"], node.operands[0].shape, node.results[0].name
        over = {axis: Variable(f"{name}.term{axis}", shape[axis]) for axis in axes}
        kept = iter(at)
        inner = tuple(variable(over[k].name, n) if k in over else next(kept) for k, n in enumerate(shape))
        operands = yield from self._all(node.operands, inner, ())
        variables = tuple(over.values()) or (Variable(f"{name}.term", 1),)
        fold = self.make(
            Fold, dtype=operands[0].dtype, operands=operands, combiner=node.attrs["combiner"], over=variables
        )
        return self.make(Part, dtype=value.dtype, operands=(fold,), position=value.position)


def _piece(value: Value, axis: int) -> tuple[Value, int]:
    """The value that this one is a plain slice of along the axis, or else itself, and where it starts there."""
    if value.node.op == "slice" and set(value.node.attrs["steps"]) == {1}:
        (source,) = value.node.operands
        if all(k == axis or a == b for k, (a, b) in enumerate(zip(value.shape, source.shape, strict=True))):
            return source, value.node.attrs["starts"][axis]
    return value, 0


def _rotation(concat: Value) -> tuple[Value, int] | None:
    """The source and the first piece's start, if each piece but the last runs to its end and the next starts at 0."""
    axis, operands = concat.node.attrs["axis"], concat.node.operands
    (source, start), *others = pieces = [_piece(x, axis) for x in operands]
    ends = [first + x.shape[axis] == source.shape[axis] for x, (_, first) in zip(operands[:-1], pieces, strict=False)]
    return (source, start) if all(ends) and all(piece == (source, 0) for piece in others) else None


def _uncast(expr: Expr) -> Expr:
    while isinstance(expr, Apply) and expr.function == "cast" and expr.dtype.bits >= 16:
        (expr,) = expr.operands
    return expr


def _zero_unless(expr: Expr) -> Guards:
    """The guards that an expression is known to be 0 without."""
    if not isinstance(expr := _uncast(expr), Read):
        return ()
    if expr.func.load:
        return in_bounds(expr.indices, expr.func.shape) or ()
    given = dict(zip(expr.func.axes, expr.indices, strict=True))
    if not isinstance(source := _uncast(expr.func.values[0]), Read):
        return ()
    moved = tuple(index.substitute(lambda v: given[v.name]) for index in source.indices)
    return _zero_unless(Read(dtype=source.dtype, indices=moved, func=source.func))
