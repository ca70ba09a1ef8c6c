"""The gradient of a `loop` node: one loop that keeps the state before each step, and one that goes back over them."""

from __future__ import annotations

from flydsl.graph.autodiff.backward import Cotangents, Tape
from flydsl.graph.ir.core import Node
from flydsl.graph.ir.loop_nodes import split_operands
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops.creation import zeros_like
from flydsl.graph.ops.promotion import astype
from flydsl.graph.ops.recurrences import emit_loop
from flydsl.graph.tracing.tensor import Tensor

Tensors = list[Tensor]


def loop_gradient(
    node: Node, operands: Tensors, results: Tensors, cotangents: Tensors, wanted: list[bool]
) -> Cotangents:
    attrs, graph = node.attrs, results[0].graph
    replay, length, reverse, axes = (attrs[name] for name in ("replay", "length", "reverse", "axes"))
    first, sequences, rest = split_operands(node, operands)
    count = len(first)
    # Positions among the operands. Any float of the state may lie between a wanted operand and a result.
    of_state, of_sequences, of_rest = split_operands(node, range(len(operands)))
    of_state = [k for k in of_state if operands[k].dtype.is_float]
    of_sequences, of_rest = ([k for k in side if wanted[k]] for side in (of_sequences, of_rest))
    sources, of_ys = (
        [*of_state, *of_sequences, *of_rest],
        [k for k in range(count, len(results)) if results[k].dtype.is_float],
    )

    def keep(state: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        return replay(graph, [*state, *slices, *rest])[:count], state

    def back(carried: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        given, y_cotangents = [*slices[: count + len(sequences)], *rest], slices[count + len(sequences) :]

        def forward(*primals: Tensor) -> Tensors:
            chosen = dict(zip(sources, primals, strict=True))
            return list(replay(graph, [chosen.get(k, x) for k, x in enumerate(given)]))

        tape = Tape(forward, [given[k] for k in sources])
        outputs = [tape.returned[k] for k in (*of_state, *of_ys)]
        parts = dict(zip(sources, tape.pull_back(outputs, [*carried[: len(of_state)], *y_cotangents]), strict=True))
        totals = [x + astype(parts[k], x.dtype) for k, x in zip(of_rest, carried[len(of_state) :], strict=True)]
        return [*(parts[k] for k in of_state), *totals], [parts[k] for k in of_sequences]

    _, states = emit_loop(graph, keep, first, sequences, axes, 0, length, reverse)
    start = [cotangents[k] for k in of_state] + [
        zeros_like(operands[k], dtype=widened(operands[k].dtype)) for k in of_rest
    ]
    walked = [*states, *sequences, *(cotangents[k] for k in of_ys)]
    along = [*[0] * count, *axes, *(attrs["stacked"][k - count] for k in of_ys)]
    last, stacks = emit_loop(
        graph, back, start, walked, along, [axes[k - count] for k in of_sequences], length, not reverse
    )
    found = dict(zip((*of_state, *of_rest, *of_sequences), (*last, *stacks), strict=True))
    return [found.get(k) for k in range(len(operands))]
