"""The region of a `loop` node that runs as one kernel, and the statements that its tile program adds to the tile IR."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from flydsl.dtypes import DType
from flydsl.graph.ir.core import Node, Value
from flydsl.schedule.ir.region import Region
from flydsl.schedule.ir.scalar import Expr
from flydsl.schedule.ir.tiles import Fetch

if TYPE_CHECKING:
    from flydsl.schedule.fusion.builder import BufferView


@dataclass(eq=False, kw_only=True)
class Steps(Expr):
    """All that a loop computes from its operands, each written in variables of its own. `Part` picks a result."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free = frozenset()


@dataclass(frozen=True, eq=False)
class Recurrence(Region):
    """`views` has the values in memory that the node's operands are made of, and the results that are stored."""

    node: Node = field(kw_only=True)
    views: dict[Value, BufferView] = field(kw_only=True)
    programs: dict[Any, Any] = field(kw_only=True, default_factory=dict)  # by plan and target, once they are made

    @property
    def family(self) -> str:
        return "loop"

    @property
    def is_elementwise(self) -> bool:
        return False

    @cached_property
    def extents(self) -> dict[str, int]:
        return {v.name: v.extent for e in self.exprs for index in e.indices for v in index.variables}


@dataclass(eq=False, kw_only=True)
class FetchMatrices(Fetch):
    """Each lane names a run of 16-bit elements, and gets its share of a matrix operand, as with `ldmatrix`."""

    transposed: bool


@dataclass(eq=False, kw_only=True)
class Butterfly(Expr):
    """Its operand's value in the lane whose number differs in the bits of `mask`."""

    mask: int


@dataclass(eq=False, kw_only=True)
class RoundPair(Expr):
    """Its two operands as 16-bit floats, which one instruction makes and one register holds. `Part` picks one."""


class Instruction(NamedTuple):
    """A matrix instruction. `family` names its class in `fx`."""

    family: str
    shape: tuple[int, int, int]
    dtype: DType


@dataclass(eq=False, kw_only=True)
class MultiplyAdd(Expr):
    """One matrix instruction. Its operands are a lane's elements of A, of B and of C, and `Part` picks one of D."""

    instruction: Instruction
    counts: tuple[int, int]  # of the elements of A and of B
