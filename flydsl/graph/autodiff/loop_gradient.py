"""The gradient of a `loop` node: it also stacks the state before each step, and a second loop goes back over those."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace

from flydsl.graph.autodiff.backward import Cotangents, Tape
from flydsl.graph.ir.core import Node, Output, Value
from flydsl.graph.ir.loop_nodes import result_types, split_operands
from flydsl.graph.ir.nodes import operation
from flydsl.graph.ir.rounding import widened
from flydsl.graph.ops import reductions
from flydsl.graph.ops.creation import zeros_like
from flydsl.graph.ops.manipulation import permute_dims, reshape
from flydsl.graph.ops.products import dot_general
from flydsl.graph.ops.promotion import astype
from flydsl.graph.ops.recurrences import emit_loop
from flydsl.graph.tracing.tensor import Tensor

Tensors = list[Tensor]
Total = Callable[[Iterator[Tensor]], Tensor]  # takes what it needs of the stacked tensors, in their order
MOST_DEPTH = 32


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
    sources = [*of_state, *of_sequences, *of_rest]
    of_ys = [k for k in range(count, len(results)) if results[k].dtype.is_float]
    later: dict[int, Total] = {}
    stacked = [axes[k - count] for k in of_sequences]

    def back(carried: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        given, y_cotangents = [*slices[: count + len(sequences)], *rest], slices[count + len(sequences) :]

        def forward(*primals: Tensor) -> Tensors:
            chosen = dict(zip(sources, primals, strict=True))
            return list(replay(graph, [chosen.get(k, x) for k, x in enumerate(given)]))

        tape = Tape(forward, [given[k] for k in sources])
        outputs = [tape.returned[k] for k in (*of_state, *of_ys)]
        parts = dict(zip(sources, tape.pull_back(outputs, [*carried[: len(of_state)], *y_cotangents]), strict=True))
        state, ys = [parts[k] for k in of_state], [parts[k] for k in of_sequences]
        for k, total in zip(of_rest, carried[len(of_state) :], strict=True):
            terms: Tensors = []
            if found := _total_after_loop(parts[k], terms):
                later[k] = found
                ys += terms
                stacked.extend([0] * len(terms))
            state.append(total if found else total + astype(parts[k], total.dtype))
        return state, ys

    states = [Tensor(graph, value) for value in _stack_states(node)]
    start = [cotangents[k] for k in of_state]
    start += [zeros_like(operands[k], dtype=widened(operands[k].dtype)) for k in of_rest]
    walked = [*states, *sequences, *(cotangents[k] for k in of_ys)]
    along = [*[0] * count, *axes, *(attrs["stacked"][k - count] for k in of_ys)]
    last, stacks = emit_loop(graph, back, start, walked, along, stacked, length, not reverse)
    gradients = dict(zip((*of_state, *of_rest, *of_sequences), (*last, *stacks), strict=False))
    kept = iter(stacks[len(of_sequences) :])
    gradients |= {k: total(kept) for k, total in later.items()}
    return [gradients.get(k) for k in range(len(operands))]


def _stack_states(node: Node) -> tuple[Value, ...]:
    """Gives the loop further results, unless it has them: its state before each step."""
    attrs, count = node.attrs, node.attrs["carried"]
    if attrs["replay"].echoed != count:
        body = replace(attrs["body"], outputs=[*attrs["body"].outputs, *map(Output, attrs["body"].inputs[:count])])
        attrs |= {
            "body": body,
            "stacked": (*attrs["stacked"], *[0] * count),
            "replay": replace(attrs["replay"], echoed=count),
        }
        new = list(enumerate(result_types(attrs)))[-count:]
        node.results += tuple(Value(node, position, shape, dtype, "") for position, (shape, dtype) in new)
    return node.results[len(node.results) - count :]


def _total_after_loop(term: Tensor, kept: Tensors, depth: int = 0) -> Total | None:
    """How to sum a term over the steps after the loop, if it is itself a sum, as a weight's gradient is over a batch.

    The loop's parts then stay independent, and one large dot takes the place of one for each step. What the loop has
    to stack for that is added to `kept`.
    """
    node, shape = term.value.node, term.shape
    operands, name = [Tensor(term.graph, x) for x in node.operands], operation(node)
    if name == "dot":
        kept += [x.mT for x in operands]
        precision = "tf32" if node.attrs["tf32"] else None
        product = functools.partial(dot_general, batch=((1,), (1,)), precision=precision, out_dtype=term.dtype)
        return lambda stacks: product(next(stacks), next(stacks), ((0, 2), (0, 2)))
    if name == "reduce" and node.attrs["combiner"].builtin == "add" and node.attrs["axes"]:
        kept += operands
        return lambda stacks: reductions.sum(next(stacks), (0, *(axis + 1 for axis in node.attrs["axes"])))
    if name not in ("add", "cast", "reshape", "transpose") or depth == MOST_DEPTH:
        return None
    inner = [total for x in operands if x.dtype.is_float and (total := _total_after_loop(x, kept, depth + 1))]
    if len(inner) < len(operands):
        return None
    if name == "transpose":
        return lambda stacks: permute_dims(inner[0](stacks), node.attrs["axes"])
    return lambda stacks: reshape(functools.reduce(operator.add, [total(stacks) for total in inner]), shape)
