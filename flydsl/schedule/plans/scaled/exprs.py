"""The expression of a block-scaled product, and how a `scaled_dot` node becomes one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from flydsl.graph.ir.core import Value
from flydsl.schedule.ir.index import variable
from flydsl.schedule.ir.scalar import COL, ROW, Contraction, K, M, N, Prefix, Product, Reduction, in_order

if TYPE_CHECKING:
    from flydsl.schedule.fusion.builder import Builder, Building, Coordinates


@dataclass(eq=False, kw_only=True)
class ScaledProduct(Product):
    """Its third and fourth operands are the scales of the first two, at each of their elements."""

    family: ClassVar[str] = "scaled"


def build(builder: Builder, value: Value, at: Coordinates) -> Building:
    from flydsl.schedule.fusion.builder import Unfusable

    node, space, (m, n) = value.node, builder.space, value.shape
    if (m, n) != (space.rows, space.cols) or at != (variable(ROW, m), variable(COL, n)):
        raise Unfusable(f"{value.name} is not read once, element for element, by the kernel's results")
    k, factors, scales = node.operands[0].shape[1], [], []
    for side, row in enumerate((variable(M, m), variable(N, n))):
        height, length = node.attrs["blocks"][side]
        factors.append((yield node.operands[side], (row, variable(K, k)), ()))
        scales.append((yield node.operands[side + 2], (row // height, variable(K, k) // length), ()))
    if any(isinstance(e, Reduction | Contraction | Prefix) for e in in_order([*factors, *scales])):
        raise Unfusable(f"an operand of {value.name} has to be complete before the product starts")
    return builder.make(ScaledProduct, dtype=value.dtype, operands=(*factors, *scales), shape=(1, m, n, k), tf32=False)
