"""Turns graph values into a region's scalar expressions, folding every view into the loads' indices.

The builder asks for a value at given coordinates and recomputes whatever is not in memory, so any group of
values that builds at all builds correctly. Whether the result is fast is the cost model's question.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flydsl import dtypes
from flydsl.graph.ir.core import Node, Number, Value
from flydsl.graph.ir.ranges import is_in_range
from flydsl.schedule.fusion import sorting
from flydsl.schedule.fusion.pictures import is_for_own_picture, picture_coordinates, picture_size
from flydsl.schedule.fusion.pieces import is_top_k, pieces
from flydsl.schedule.fusion.rewrites import column_deviations
from flydsl.schedule.ir.buffers import Buffer, slowest_first
from flydsl.schedule.ir.guards import Guards, in_bounds, together, within
from flydsl.schedule.ir.images import Images, WindowLoad, own_coordinates, strides_of
from flydsl.schedule.ir.index import ZERO, Index, dot, recombine, reshape, unflatten, variable
from flydsl.schedule.ir.index_values import as_clamped_index, as_index, fold_comparison, fold_index
from flydsl.schedule.ir.region import IterationSpace, Placement, Region, Store
from flydsl.schedule.ir.scalar import (
    BATCH,
    COL,
    FINAL,
    ROW,
    Apply,
    Call,
    Checked,
    Constant,
    Contraction,
    Expr,
    Holds,
    IndexValue,
    K,
    Load,
    M,
    N,
    Part,
    Prefix,
    Product,
    Reduced,
    Reduction,
    in_order,
)
from flydsl.schedule.plans.families import ATTENTION_OPS, attention_builder
from flydsl.schedule.plans.grouped import exprs as grouped
from flydsl.schedule.plans.scaled import exprs as scaled
from flydsl.sizes import Size, is_dynamic, provably_le, upper_bound

MAX_EXPRS = 400
MAX_INDEX_WEIGHT = 100
MAX_UNROLLED_TERMS = 4

Coordinates = tuple[Index, ...]
Request = tuple[Value, Coordinates, Guards]
Building = Generator[Request, Expr, Expr]
E = TypeVar("E", bound=Expr)


class Unfusable(Exception):
    """These values cannot share a kernel; the message says why."""


@dataclass(frozen=True)
class BufferView:
    """Where a value lies in memory. The strides are for the value's shape, which may differ from the buffer's."""

    buffer: Buffer
    strides: tuple[int, ...]

    def offset(self, coordinates: Coordinates) -> Index:
        return dot(coordinates, self.strides) + self.buffer.origin


def _depends_on(coordinates: Iterable[Index]) -> set[str]:
    return {name for c in coordinates for v in c.variables for name in (v.source.free if v.source else [v.name])}


class Builder:
    """`home_of` says where to load a value from, or None to compute it. A `bounded` one gives up on large regions."""

    RAMPS = False  # whether clamped positions fold into indices, as those of replicated and reflected padding

    def __init__(
        self, space: IterationSpace, view_of: Callable[[Value], BufferView | None], bounded: bool = False
    ) -> None:
        self.bounded = bounded
        self.space = space
        self.view_of = view_of
        self.stores: list[Store] = []
        self.aliases: dict[Value, Value | Expr] = {}  # what the inputs of a nested function stand for
        self._built: dict[Request, Expr] = {}
        self._shared: dict[Any, Any] = {}
        self._moments: dict[Expr, Reduction] = {}
        self._gathers: dict[Expr, str] = {}
        self._needed: set[Expr] = set()  # by the stores so far

    def region(self) -> Region:
        return Region(self.space, tuple(self.stores))

    def store(self, value: Value, view: BufferView) -> None:
        """Adds a store of `value`, laid over the iteration space in the way that needs the least new loading."""
        options: list[tuple[int, int, Store]] = []
        problem = ""
        for placement, coordinates in self._placements(value, view, lambda: not options):
            try:
                expr = self._run(self._compute(value, coordinates, ()))
            except Unfusable as error:
                problem = problem or str(error)
                continue
            if (FINAL in expr.free) != (placement == "column") or (placement == "column" and ROW in expr.free):
                continue
            new = sum(isinstance(e, Load | Reduction) for e in in_order([expr], self._needed.__contains__))
            options.append((new, len(options), Store(view.buffer, view.offset(coordinates), expr, placement)))
            if not new:
                break
        best = min(options)[-1] if options else self._store_after_convolution(value, view)
        best = best or self._store_for_each_picture(value, view)
        if not (stores := [best] if best else self._stores_in_pieces(value, view)):
            raise Unfusable(problem or f"{value.name} has another size than the kernel's other results")
        self.stores += stores
        self._needed.update(in_order((root for store in stores for root in store.roots), self._needed.__contains__))

    def _stores_in_pieces(self, value: Value, view: BufferView) -> list[Store]:
        stores = []
        for placement, at, inside in pieces(self, value):
            valid = self.make(Holds, dtype=dtypes.bool_, indices=inside) if inside else None
            expr = self._run(self._compute(value, at, inside))
            stores.append(Store(view.buffer, view.offset(at), expr, placement, valid=valid))
        return [] if any(FINAL in store.value.free for store in stores) else stores

    def _placements(
        self, value: Value, view: BufferView, failed: Callable[[], bool]
    ) -> Iterable[tuple[Placement, Coordinates]]:
        space, size, order = self.space, math.prod(value.shape), slowest_first(view.strides)
        row, col = variable(ROW, space.rows), variable(COL, space.cols)
        if size == space.rows * space.cols:
            yield "element", reshape(space.coordinates, space.shape, value.shape)
            yield "element", unflatten(row * space.cols + col, value.shape, order)
            if failed():  # the result of a reversed scan fits only this way round
                mirror = {COL: col * -1 + (space.cols - 1)}
                mirrored = [c.substitute(lambda v: mirror.get(v.name)) for c in space.coordinates]
                yield "element", reshape(mirrored, space.shape, value.shape)
        if size == space.rows != space.rows * space.cols:
            yield "row", reshape(*space.part(ROW), value.shape)
            yield "row", unflatten(row, value.shape, order)
        if size == space.cols and space.rows != 1:
            yield "column", reshape(*space.part(COL), value.shape)

    def _store_for_each_picture(self, value: Value, view: BufferView) -> Store | None:
        if (pixels := picture_size(self.space, value)) is None:
            return None
        at = picture_coordinates(self.space, value, pixels)
        try:
            expr = self._run(self._compute(value, at, ()))
        except Unfusable:
            return None
        runs = {e.run for e in in_order([expr]) if isinstance(e, Reduction)}
        return Store(view.buffer, view.offset(at), expr, "column") if runs == {pixels} else None

    def _store_after_convolution(self, value: Value, view: BufferView) -> Store | None:
        """Stores what follows from each element of a convolution's dot, wherever that goes, unless it is cropped."""
        if not (path := self._path_from_convolution(value)):
            return None
        at = self.space.coordinates
        inside: Guards = ()
        for x, y in itertools.pairwise(path):
            if y.node.op == "transpose":
                at = tuple(at[axis] for axis in y.node.attrs["axes"])
            elif y.node.op == "reshape":
                at = reshape(at, x.shape, y.shape)
            elif y.node.op == "slice":
                at = tuple(c - start for c, start in zip(at, y.node.attrs["starts"], strict=True))
                inside += in_bounds(at, y.shape) or ()
        valid = self.make(Holds, dtype=dtypes.bool_, indices=inside) if inside else None
        expr = self._run(self._compute(value, at, inside))
        return None if FINAL in expr.free else Store(view.buffer, view.offset(at), expr, "element", valid=valid)

    def _follows_convolution(self, node: Node) -> bool:
        return any(self.view_of(x) is None and self._path_from_convolution(x) for x in node.operands)

    def _path_from_convolution(self, value: Value) -> tuple[Value, ...]:
        """From the dot that has the iteration space's shape to `value`, by steps that use each element at most once."""
        stack: list[tuple[Value, ...]] = [(value,)]
        seen = set()
        while stack:
            x, *_ = path = stack.pop()
            if x.node.attrs.get("convolution") and x.shape == self.space.shape:
                return path
            crops = x.node.op == "slice" and set(x.node.attrs["steps"]) == {1}
            if x not in seen and (crops or x.node.op in ("elementwise", "iterate", "custom", "reshape", "transpose")):
                seen.add(x)
                stack += [(operand, *path) for operand in x.node.operands if self.view_of(operand) is None]
        return ()

    def _run(self, building: Generator[Request, Expr, Any]) -> Any:
        """Drives the generators with a stack of its own, since a graph can be deeper than Python's."""
        stack: list[tuple[Request | None, Generator[Request, Expr, Any]]] = [(None, building)]
        result: Any = None
        while stack:
            try:
                request = stack[-1][1].send(result)
            except StopIteration as stop:
                result = stop.value
                if finished := stack.pop()[0]:
                    self._built[finished] = result
                continue
            result = self._built.get(request) or self._load(*request)
            if self.bounded and len(self._shared) > MAX_EXPRS:
                raise Unfusable("one kernel for both would be too large")
            if result is None:
                stack.append((request, self._compute(*request)))
        return result

    def make(self, kind: type[E], **fields: Any) -> E:
        """An expression, or the equal one that the region already has."""
        # The text of a constant tells 0.0 from -0.0 and makes NaN equal to itself.
        key = (kind, *(repr(value) if name == "value" else value for name, value in fields.items()))
        if (expr := self._shared.get(key)) is None:
            expr = self._shared[key] = kind(**fields)
        return expr

    def _number(self, number: Number | Size, dtype: dtypes.DType) -> Expr:
        if isinstance(number, Size):
            return self.make(IndexValue, dtype=dtype, indices=(ZERO + number,))
        return self.make(Constant, dtype=dtype, value=number)

    def _select(self, guards: Guards, chosen: Expr, otherwise: Expr) -> Expr:
        if not guards:
            return chosen
        condition = self.make(Holds, dtype=dtypes.bool_, indices=guards)
        return self.make(Apply, dtype=chosen.dtype, operands=(condition, chosen, otherwise), function="where")

    def _load(self, value: Value, at: Coordinates, guards: Guards) -> Expr | None:
        if 0 in value.shape:  # only a position that is masked off, or a gather that is out of range, asks
            return self._number(0, value.dtype)
        if (view := self.view_of(value)) is None:
            return None
        return self.make(Load, dtype=value.dtype, indices=(view.offset(at), *guards), buffer=view.buffer)

    def _compute(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        """The coordinates are in range wherever the guards hold."""
        if value.node.op in ATTENTION_OPS:
            expr = yield from attention_builder().build(self, value, at, guards)
        else:
            expr = yield from getattr(self, f"_{value.node.op}")(value, at, guards)
        if value.named and expr.label is None:
            expr.label = value.name
        return expr

    def _all(
        self, values: Sequence[Value], at: Coordinates, guards: Guards
    ) -> Generator[Request, Expr, tuple[Expr, ...]]:
        exprs = []
        for value in values:
            exprs.append((yield value, at, guards))
        return tuple(exprs)

    def _input(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        alias = self.aliases[value]
        return alias if isinstance(alias, Expr) else (yield alias, at, guards)

    def _constant(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        yield from ()
        return self._number(value.node.attrs["value"], value.dtype)

    def _iota(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        yield from ()
        return self.make(IndexValue, dtype=value.dtype, indices=(at[value.node.attrs["axis"]],))

    _size = _constant

    def _elementwise(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        operands = yield from self._all(value.node.operands, at, guards)
        function = value.node.attrs["function"]
        if (index := fold_index(function, operands, value.dtype, self.RAMPS)) is not None:
            return self.make(IndexValue, dtype=value.dtype, indices=(index,))
        if (truth := fold_comparison(function, operands)) is not None:
            return self._number(truth, value.dtype)
        if function == "where" and isinstance(operands[0], Constant) and None not in map(as_index, operands[1:]):
            return operands[1 if operands[0].value else 2]
        return self.make(Apply, dtype=value.dtype, operands=operands, function=function)

    def _iterate(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        operands = yield from self._all(value.node.operands, at, guards)
        call = self.make(Call, dtype=value.node.results[0].dtype, operands=operands, indices=guards, node=value.node)
        return self.make(Part, dtype=value.dtype, operands=(call,), position=value.position)

    _custom = _iterate

    def _reshape(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        (x,) = value.node.operands
        moved = reshape(at, value.shape, x.shape)
        if self.bounded and sum(coordinate.weight for coordinate in moved) > MAX_INDEX_WEIGHT:
            raise Unfusable("the index arithmetic of one kernel for both would be too long")
        return (yield x, moved, guards)

    def _transpose(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        axes = value.node.attrs["axes"]
        return (yield value.node.operands[0], tuple(at[axes.index(axis)] for axis in range(len(at))), guards)

    def _broadcast(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        (x,) = value.node.operands
        return (yield x, tuple(ZERO if extent == 1 else c for c, extent in zip(at, x.shape, strict=True)), guards)

    def _slice(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        attrs = value.node.attrs
        moved = tuple(c * step + start for c, start, step in zip(at, attrs["starts"], attrs["steps"], strict=True))
        return (yield value.node.operands[0], moved, guards)

    def _concat(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        axis, operands = value.node.attrs["axis"], value.node.operands
        edges = [0, *itertools.accumulate(x.shape[axis] for x in operands)]
        result = None
        for x, (start, stop) in zip(operands, itertools.pairwise(edges), strict=True):
            inside = within(at[axis], start, stop)
            if inside is not None and (narrowed := together(guards, inside)) is not None:
                moved = (*at[:axis], at[axis] - start, *at[axis + 1 :])
                piece = yield x, moved, narrowed
                result = piece if result is None else self._select(inside, piece, result)
        return result or self._number(0, value.dtype)

    def _pad(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        (x,), before = value.node.operands, value.node.attrs["before"]
        padding = self._number(value.node.attrs["value"], value.dtype)
        moved = tuple(c - start for c, start in zip(at, before, strict=True))
        inside = in_bounds(moved, x.shape)
        if inside is None or (narrowed := together(guards, inside)) is None:
            return padding
        return self._select(inside, (yield x, moved, narrowed), padding)

    def _gather(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        x, *indices = value.node.operands
        exprs = yield from self._all(indices, at, guards)
        moved = tuple(self._coordinate(e, x.shape[axis], guards, value, indices[axis]) for axis, e in enumerate(exprs))
        result = yield x, moved, guards
        # A value that is the same all along an axis does not use the index, whose check must stay all the same.
        checks = {c: v.source for c in moved for v in c.variables if isinstance(v.source, Checked) and v.source.message}
        used = set(in_order([result])) if checks else set()
        return self._select(tuple(c for c, checked in checks.items() if checked not in used), result, result)

    def _im2col(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        (x,), (group, pixel, term), groups = value.node.operands, at, value.shape[0]
        window, positions, depth = (value.node.attrs[name] for name in ("window", "positions", "depth"))
        image, *position = unflatten(pixel, (x.shape[0], *positions))
        *tap, channel = unflatten(term, (*window.taps, depth))
        axes = zip(position, window.stride, tap, window.dilation, window.before, strict=True)
        source, channels = [p * step + t * gap - before for p, step, t, gap, before in axes], x.shape[-1] // groups
        inside = in_bounds((*source, channel), (*x.shape[1:-1], channels))
        if inside is None or (narrowed := together(guards, inside)) is None:
            return self._number(0, value.dtype)
        element = yield x, (image, *source, group * channels + channel), narrowed
        if not isinstance(element, Load):
            return self._select(inside, element, self._number(0, value.dtype))
        names = [v.name for v in (*pixel.variables, *term.variables)]
        if guards or group != variable(BATCH, groups) or len(names) != 2 or not {M, N, K}.issuperset(names):
            return element
        first = yield x, own_coordinates(x.shape), ()
        if not isinstance(first, Load) or first.guards or not (strides := strides_of(first.offset, len(x.shape))):
            return element
        hints = value.node.attrs["used"], value.node.attrs["loose"]
        images = Images(x.shape, strides, first.offset.constant, window, positions, groups, depth, *hints)
        fields = {"indices": element.indices, "buffer": element.buffer, "images": images, "pixel": names[0]}
        return self.make(WindowLoad, dtype=value.dtype, **fields)

    def _coordinate(self, index: Expr, extent: int, guards: Guards, user: Value, source: Value) -> Index:
        """A computed index as a coordinate: itself if it is affine and in range, and else a checked variable."""
        if (known := as_clamped_index(index)) is not None:
            known += extent if known.least < 0 else 0
            if known.least >= 0 and provably_le(known.bounds[1] + 1, extent):
                return known
        message = None
        if not user.node.attrs.get("drops") and not is_in_range(source, extent):
            axis = "its axis" if isinstance(extent, Size) else f"an axis of {extent}"
            message = user.node.attrs.get("message", f"an index is out of range for {axis}")
        checked = self.make(
            Checked, dtype=dtypes.uint64, operands=(index,), indices=guards, extent=extent, message=message
        )
        checked.origin = checked.origin or user.node.location
        name = self._gathers.setdefault(checked, f"gather{len(self._gathers)}")
        # An extent of 1 would drop the variable, and its check.
        return variable(name, 2 if upper_bound(extent) < 2 else extent, checked)

    def scatter(self, value: Value, view: BufferView, at: Coordinates | None = None) -> None:
        """Adds the store of a scatter's updates. Without their coordinates, the iteration space has their shape."""
        _, *operands = value.node.operands
        update, *indices = self._run(self._all(operands, self.space.coordinates if at is None else at, ()))
        at = tuple(self._coordinate(e, value.shape[k], (), value, operands[k + 1]) for k, e in enumerate(indices))
        valid = None
        for checked in (v.source for c in at for v in c.variables if isinstance(v.source, Checked)):
            (index,) = checked.operands
            wide = self.make(Apply, dtype=dtypes.int64, operands=(index,), function="cast")
            for function, bound in (("ge", -checked.extent), ("lt", checked.extent)):
                test = self.make(
                    Apply, dtype=dtypes.bool_, operands=(wide, self._number(bound, dtypes.int64)), function=function
                )
                valid = self.make(Apply, dtype=dtypes.bool_, operands=(valid, test), function="and") if valid else test
        self.stores.append(
            Store(view.buffer, view.offset(at), update, "element", True, value.node.attrs["combine"], valid)
        )

    def _dot(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        row = variable(ROW, self.space.rows)
        for first, second in ((0, 1), (1, 0)):
            a, b = value.node.operands[first], value.node.operands[second]
            (batches, m, k), n = a.shape, b.shape[1]
            is_own_row = batches * m == self.space.rows and recombine(at[0] * m + at[1 + first]) == row
            if is_own_row and (taken := self._rows_of_b(at[1 + second], n)) is not None:
                break
        else:
            raise Unfusable(f"{value.name} is not read once, element for element, by the kernel's results")
        batch, depth = variable(BATCH, batches), variable(K, k)
        operands = (yield a, (batch, variable(M, m), depth), ()), (yield b, (batch, taken, depth), ())
        if any(isinstance(e, Reduction | Contraction | Prefix) for e in in_order(operands)):
            raise Unfusable(f"an operand of {value.name} has to be complete before the product starts")
        options = {"tf32": value.node.attrs["tf32"], "holes": second if value.node.attrs.get("holes") else None}
        return self.make(
            Product, dtype=value.dtype, operands=operands, shape=(batches, m, self.space.cols, k), **options
        )

    def _rows_of_b(self, column: Index, n: int) -> Index | None:
        """Those that a product multiplies by, if the dot's result is read at this column. None if no product can."""
        return variable(N, n) if n == self.space.cols and column == variable(COL, n) else None

    def _grouped_dot(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        return grouped.build(self, value, at)

    def _scaled_dot(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        return scaled.build(self, value, at)

    def _sorted(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        return sorting.build(self, value, at)

    _smallest = _sorted

    def _scan(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        attrs = value.node.attrs
        along, others = at[attrs["axis"]], (c for axis, c in enumerate(at) if axis != attrs["axis"])
        whole = value.shape[attrs["axis"]] == self.space.cols and along == variable(COL, self.space.cols)
        if not whole or not _depends_on(others) <= {ROW} or (inside := in_bounds(at, value.shape)) is None:
            raise Unfusable(f"{value.name} does not scan along the kernel's rows")
        operands = yield from self._all(value.node.operands, at, inside)
        if any(FINAL in e.free for e in operands):
            raise Unfusable(f"{value.name} needs a reduction over all rows to have ended")
        options = {name: attrs[name] for name in ("combiner", "exclusive")}
        prefix = self.make(Prefix, dtype=operands[0].dtype, operands=operands, **options)
        return self.make(Part, dtype=value.dtype, operands=(prefix,), position=value.position)

    def _unrolled(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        """A reduction of a few terms, such as x, y and z, as plain arithmetic."""
        (x,), axes, combiner = value.node.operands, value.node.attrs["axes"], value.node.attrs["combiner"]
        total = self._number(combiner.identity[0], value.dtype)
        reductions: set[frozenset[Expr]] = set()  # those that each term needs
        for term in itertools.product(*(range(x.shape[axis]) for axis in axes)):
            kept, reduced = iter(at), iter(term)
            inner = tuple(ZERO + next(reduced) if axis in axes else next(kept) for axis in range(len(x.shape)))
            operands = total, (yield x, inner, guards)
            reductions.add(frozenset(e for e in in_order(operands[1:]) if isinstance(e, Reduction)))
            if self.bounded and len(reductions) > 1:
                raise Unfusable(f"each row would reduce again the other rows that {value.name} joins")
            total = self.make(Apply, dtype=value.dtype, operands=operands, function=combiner.builtin)
        return total

    def _reduce(self, value: Value, at: Coordinates, guards: Guards) -> Building:
        node, space = value.node, self.space
        axes, combiner, shape = node.attrs["axes"], node.attrs["combiner"], node.operands[0].shape
        extents = tuple(shape[axis] for axis in axes)
        length, needs, run = math.prod(extents), _depends_on(at), None
        if length == space.cols and needs <= {ROW}:
            over = COL
        elif length == space.rows != 1 and needs == {COL} and combiner.commutative:
            over = ROW
        elif combiner.commutative and is_for_own_picture(space, value, at, length) and self._follows_convolution(node):
            over, run = ROW, length
        elif (
            not is_dynamic(length)
            and combiner.builtin
            and (length <= MAX_UNROLLED_TERMS or is_top_k(self, node.operands[0], length))
        ):
            return (yield from self._unrolled(value, at, guards))
        else:
            raise Unfusable(f"{value.name} reduces along other axes than the kernel's rows and columns")

        along, space_extents = space.part(over)
        if run:
            along = unflatten(variable(ROW, space.rows) % run, extents)
        elif space_extents != extents or not combiner.commutative:
            along = unflatten(variable(over, length), extents)
        kept, reduced = iter(at), iter(along)
        inner = tuple(next(reduced) if axis in axes else next(kept) for axis in range(len(shape)))
        # The caller's guards may vary along the reduced axis, so they are made anew from the coordinates.
        if (inside := in_bounds(at, value.shape)) is None:
            return self._number(0, value.dtype)
        operands = yield from self._all(node.operands, inner, inside)
        waits = over == ROW and combiner.builtin == "add" and FINAL in operands[0].free
        is_statistic = waits and any(isinstance(e, WindowLoad) for e in in_order(operands))  # of a convolution
        if is_statistic and (total := column_deviations(operands[0], length, self._moments, run)):
            return total
        if any(FINAL in e.free for e in operands):
            raise Unfusable(f"{value.name} needs a reduction over all rows to have ended")
        fields = {"operands": operands, "combiner": combiner, "over": over, "run": run}
        reduction = self.make(Reduction, dtype=operands[0].dtype, **fields)
        return self.make(Reduced, dtype=value.dtype, operands=(reduction,), position=value.position)
