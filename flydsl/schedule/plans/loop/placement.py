"""What is asked about a loop before fusion: whether it fits on a chip, and how long it would take there."""

from __future__ import annotations

import math
from collections.abc import Sequence

from flydsl.errors import ScheduleError
from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ir.nodes import make_node
from flydsl.graph.passes.loops import add_input
from flydsl.schedule.fusion.builder import BufferView
from flydsl.schedule.fusion.cost import LAUNCH_BYTES
from flydsl.schedule.fusion.recurrences import recurrence_of
from flydsl.schedule.ir.buffers import Buffer, row_major
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.loop.estimate import GLOBAL_BYTES, estimate
from flydsl.schedule.plans.loop.grid import Tilings
from flydsl.schedule.plans.loop.planning import plan_loop
from flydsl.sizes import upper_bound
from flydsl.targets import Target


def _view(value: Value) -> BufferView:
    strides = row_major(value.shape)
    return BufferView(Buffer(value.name, "temporary", value.dtype, value.shape, strides), strides)


def clocks_on_chip(node: Node, target: Target) -> float | None:
    """With row-major operands and results. None if no block can hold the loop."""
    if any(0 in value.shape for each in node.attrs["body"].nodes for value in each.results):
        return None
    given = Function("operands")
    operands, types = (
        [add_input(given, x.shape, x.dtype) for x in node.operands],
        [(x.shape, x.dtype) for x in node.results],
    )
    alone = make_node("loop", operands, node.attrs, types, node.location)
    region = recurrence_of(
        alone, [(value, _view(value)) for value in alone.results], {x: _view(x) for x in operands}.get
    )
    try:
        fields = plan_loop(region, target, Pins(), margin=True)[0].plan.pinned()
    except ScheduleError:
        return None
    return estimate(node, Tilings(node).grid(fields["tile"]), fields["threads"], target).clocks


def clocks_apart(nodes: Sequence[Node], target: Target) -> float:
    """As a kernel for each dot and scan, which goes at the speed of memory and stores its result narrow."""
    anchors = [node for node in nodes if node.op in ("dot", "scan", "reduce")]
    elements = sum(upper_bound(math.prod(x.shape)) for node in anchors for x in (*node.operands, *node.results))
    narrowest = min(x.dtype.itemsize for node in anchors for x in node.operands)
    return (elements * narrowest + LAUNCH_BYTES * len(anchors)) / (GLOBAL_BYTES * target.units)
