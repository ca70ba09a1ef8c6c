"""The scalar expressions that a region computes at each point of its (row, col) space."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.graph.ir.core import Combiner, Node, Number
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.guards import Guards
from flydsl.schedule.ir.index import Index, Variable, variable

ROW, COL = "row", "col"
BATCH, M, N, K = "batch", "m", "n", "k"  # the variables of a product's operands
FINAL = "final"  # not a variable: what depends on it waits for a reduction over all rows


@dataclass(eq=False, kw_only=True)
class Expr:
    """`inputs` are all the expressions that it needs, and `free` the variables that it depends on."""

    dtype: DType
    operands: tuple[Expr, ...] = ()
    indices: tuple[Index, ...] = ()
    label: str | None = None  # the user's name for the value
    inputs: tuple[Expr, ...] = field(init=False, repr=False)
    free: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        variables = [v for index in self.indices for v in index.variables]
        self.inputs = (*self.operands, *(v.source for v in variables if v.source))
        self.free = frozenset(v.name for v in variables if not v.source).union(*(e.free for e in self.inputs))


@dataclass(eq=False, kw_only=True)
class Constant(Expr):
    value: Number


@dataclass(eq=False, kw_only=True)
class Apply(Expr):
    function: str


@dataclass(eq=False, kw_only=True)
class IndexValue(Expr):
    """Its one index, as a number."""


@dataclass(eq=False, kw_only=True)
class Holds(Expr):
    """Whether its indices, as guards, hold."""


@dataclass(eq=False, kw_only=True)
class Checked(Expr):
    """A gather's index, brought into range. Its indices are the guards under which it is used."""

    extent: int
    message: str | None  # of the assertion that it was in range; None if it surely was, or may be clamped
    origin: Location | None = None  # the line of the first gather or scatter that uses it


@dataclass(eq=False, kw_only=True)
class Load(Expr):
    """Its indices are the offset from the buffer's lowest address, then guards. It is 0 where those fail."""

    buffer: Buffer

    @property
    def offset(self) -> Index:
        return self.indices[0]

    @property
    def guards(self) -> Guards:
        return self.indices[1:]


@dataclass(frozen=True)
class OnePass:
    """A combiner that does the work of two passes. `reducer` is its class in `blocks`; `explain` shows the names."""

    reducer: str
    name: str
    rewrite: str
    arguments: str = ""  # of the reducer
    builtin: ClassVar[None] = None
    commutative: ClassVar[bool] = True

    @property
    def of_parts(self) -> OnePass:
        """The combiner of its own partial results."""
        return self


# Takes (x, weight), and gives (max x, the sum of weight * exp(x - max x)).
ONLINE = OnePass("OnlineSoftmax", "online max and sum", "online softmax")
# Joins (count, mean, sum of squared deviations).
MOMENTS = OnePass("Moments", "moments", "one-pass variance")


@dataclass(eq=False, kw_only=True)
class Reduction(Expr):
    """The reduction of its operands over the variable `over`. `Reduced` picks one of its results."""

    combiner: Combiner | OnePass
    over: str
    run: int | None = None  # over the rows, it starts again after so many: a convolution's pixels in one picture

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free = frozenset({ROW} if self.over == COL else {COL, FINAL})

    @property
    def commutative(self) -> bool:
        return self.combiner.commutative


@dataclass(eq=False, kw_only=True)
class Reduced(Expr):
    position: int

    @property
    def reduction(self) -> Reduction:
        (reduction,) = self.operands
        if not isinstance(reduction, Reduction):
            raise TypeError(f"a Reduced needs a Reduction, not {type(reduction).__name__}")
        return reduction


@dataclass(eq=False, kw_only=True)
class Contraction(Expr):
    """A sum over variables of its own, in which its operands are written. Its `family` of plans runs the region."""

    family: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free = frozenset({ROW, COL})

    @property
    def extents(self) -> dict[str, int]:
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class Product(Contraction):
    """The sum over k of a(batch, m, k) * b(batch, n, k), where the region's row is (batch, m) and its col is n."""

    shape: tuple[int, int, int, int]  # the extents of batch, m, n and k
    tf32: bool
    holes: int | None = None  # the operand in which +0 stands for no term, if there is one
    family: ClassVar[str] = "dot"

    @property
    def extents(self) -> dict[str, int]:
        return dict(zip((BATCH, M, N, K), self.shape, strict=True))


@dataclass(eq=False, kw_only=True)
class Prefix(Expr):
    """The scan of its operands along the row. `Part` picks one of its results."""

    combiner: Combiner | OnePass
    exclusive: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free = frozenset({ROW, COL})


@dataclass(eq=False, kw_only=True)
class Call(Expr):
    """An `iterate` or a `custom` node at one element, under the guards in its indices. `Part` picks a result."""

    node: Node


@dataclass(eq=False, kw_only=True)
class Part(Expr):
    position: int


def results_of(reduction: Reduction) -> list[Reduced]:
    return [Reduced(dtype=e.dtype, operands=(reduction,), position=k) for k, e in enumerate(reduction.operands)]


def in_order(roots: Iterable[Expr], known: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Everything that the roots need, each after its inputs, leaving out what is `known` and all behind it."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            order.append(expr)
        elif expr not in seen and not known(expr):
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((e, False) for e in reversed(expr.inputs))
    return order


class Rewriter:
    """Copies expressions with some of them, and some variables, replaced."""

    def __init__(self, replacements: dict[Expr, Expr], variables: dict[str, Index] | None = None) -> None:
        self.done = dict(replacements)
        self.variables = variables or {}

    def _lookup(self, v: Variable) -> Index | None:
        return variable(v.name, v.extent, self.done[v.source]) if v.source else self.variables.get(v.name)

    def index(self, index: Index) -> Index:
        affected = any(v.source or v.name in self.variables for v in index.variables)
        return index.substitute(self._lookup) if affected else index

    def expr(self, root: Expr) -> Expr:
        for e in in_order([root], self.done.__contains__):
            operands = tuple(self.done[operand] for operand in e.operands)
            self.done[e] = replace(e, operands=operands, indices=tuple(map(self.index, e.indices)))
        return self.done[root]
