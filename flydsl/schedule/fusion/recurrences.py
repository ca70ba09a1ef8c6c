"""Makes the region of a `loop` node. Views and cheap functions of its operands fold into the kernel's loads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from flydsl.graph.ir.core import Node, Value
from flydsl.schedule.fusion.builder import BufferView, Builder
from flydsl.schedule.ir.funcs import own_coordinates
from flydsl.schedule.ir.index import ZERO
from flydsl.schedule.ir.recurrence import Recurrence, Steps
from flydsl.schedule.ir.region import IterationSpace, Store
from flydsl.schedule.ir.scalar import Part

NO_SPACE = IterationSpace((), (), ())


def recurrence_of(
    node: Node, stored: Sequence[tuple[Value, BufferView]], view_of: Callable[[Value], BufferView | None]
) -> Recurrence:
    views = dict(stored)

    def noting(value: Value) -> BufferView | None:
        if view := view_of(value):
            views[value] = view
        return view

    builder = Builder(NO_SPACE, noting)
    requests = [(x, own_coordinates(f"operand{k}", x.shape)) for k, x in enumerate(node.operands)]
    operands = [builder._run(builder._all([x], at, ()))[0] for x, at in requests]
    steps = Steps(dtype=node.results[0].dtype, operands=tuple(operands))
    parts = [Part(dtype=value.dtype, operands=(steps,), position=value.position) for value, _ in stored]
    stores = [Store(view.buffer, ZERO, part, "row") for (_, view), part in zip(stored, parts, strict=True)]
    return Recurrence(NO_SPACE, tuple(stores), node=node, views=views)
