"""A region as a pipeline of funcs, in Halide's sense: each defines a value at any coordinates, from other funcs.

Nothing here says where or when a value is computed; a `LoopNest` does. A func may be evaluated outside its shape, as
in a halo or past a ragged edge. An input is 0 there, and any other func gives a value that no result depends on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from flydsl.dtypes import DType
from flydsl.graph.ir.core import Combiner
from flydsl.schedule.ir.index import Index, Variable, variable
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, Holds, IndexValue, Load, in_order


def axis_name(func: str, axis: int) -> str:
    return f"{func}.{axis}"


def own_coordinates(func: str, shape: Sequence[int]) -> tuple[Index, ...]:
    return tuple(variable(axis_name(func, axis), extent) for axis, extent in enumerate(shape))


@dataclass(frozen=True, eq=False, repr=False)
class Func:
    """`values` are written in its own coordinates. An input's is a `Load`, and only a pipeline's root has several."""

    name: str
    shape: tuple[int, ...]
    values: tuple[Expr, ...]
    wrapped: frozenset[int] = frozenset()  # the axes along which it takes its coordinates modulo its shape
    continues: bool = False  # it is periodic along some axis, so results do depend on its values outside its shape

    def __repr__(self) -> str:
        return self.name

    @property
    def dtype(self) -> DType:
        return self.values[0].dtype

    @cached_property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis_name(self.name, axis) for axis in range(len(self.shape)))

    @cached_property
    def load(self) -> Load | None:
        return self.values[0] if isinstance(self.values[0], Load) else None

    @cached_property
    def is_source(self) -> bool:
        """Whether evaluating it is one load: it is an input, or the periodic continuation of one."""
        if not (self.wrapped and isinstance(read := self.values[0], Read) and read.func.load):
            return bool(self.load)
        return read.func.shape == self.shape and read.indices == own_coordinates(self.name, self.shape)

    def inside(self, axis: int, coordinate: Index) -> Index:
        """The value of the axis's variable at a coordinate."""
        return coordinate % self.shape[axis] if axis in self.wrapped else coordinate

    @cached_property
    def exprs(self) -> list[Expr]:
        """Its own expressions, without those of the funcs that it reads."""
        return local_order(self.values)

    @cached_property
    def reads(self) -> list[Read]:
        return [expr for expr in self.exprs if isinstance(expr, Read)]

    @cached_property
    def folds(self) -> list[Fold]:
        return [expr for expr in self.exprs if isinstance(expr, Fold)]

    @cached_property
    def only_selects(self) -> bool:
        """Whether it picks among its inputs and constants without arithmetic, as padding does."""
        return all(
            isinstance(expr, Read | Load | Holds | Constant | IndexValue)
            or (isinstance(expr, Apply) and expr.function in ("where", "cast"))
            for expr in self.exprs
        )


@dataclass(eq=False, kw_only=True)
class Read(Expr):
    """A func's value at the coordinates in `indices`."""

    func: Func

    def __post_init__(self) -> None:
        super().__post_init__()
        self.inputs = self.func.values


@dataclass(eq=False, kw_only=True)
class Fold(Expr):
    """The reduction of its operands over variables of its own, the first outermost. `Part` picks a result."""

    combiner: Combiner
    over: tuple[Variable, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free -= {v.name for v in self.over}


def local_order(roots: Sequence[Expr], into_folds: bool = True) -> list[Expr]:
    """The expressions of one func that the roots need, each after its operands."""
    order: dict[Expr, None] = {}
    stack = list(reversed(roots))
    while stack:
        operands = stack[-1].operands if into_folds or not isinstance(stack[-1], Fold) else ()
        if waiting := [operand for operand in operands if operand not in order]:
            stack += reversed(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


def funcs_behind(root: Func) -> list[Func]:
    """Each after those that it reads, so the root is last."""
    reads = (expr for expr in in_order(root.values) if isinstance(expr, Read))
    return [*dict.fromkeys(read.func for read in reads), root]


@dataclass(frozen=True, eq=False)
class Pipeline(Region):
    """Its stores are written in the coordinates of `root`, whose values they are, and which it iterates over."""

    root: Func = field(kw_only=True)

    @property
    def family(self) -> str:
        return "nest"

    @cached_property
    def funcs(self) -> list[Func]:
        return funcs_behind(self.root)

    @cached_property
    def inputs(self) -> list[Func]:
        return [func for func in self.funcs if func.load]

    @cached_property
    def folds(self) -> list[Fold]:
        return [fold for func in self.funcs for fold in func.folds]

    @cached_property
    def extents(self) -> dict[str, int]:
        return dict(self._variables())

    def _variables(self) -> Iterator[tuple[str, int]]:
        for func in self.funcs:
            yield from zip(func.axes, func.shape, strict=True)
        yield from ((v.name, v.extent) for fold in self.folds for v in fold.over)
