"""Replaces `torch.nn.attention.flex_attention` by an embedded graph. One that flydsl cannot take is left to PyTorch."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.passes.embedded import (
    CannotEmbedError,
    Writer,
    describe,
    insert,
    is_plain,
    size_sources,
    untransformed,
    value_of,
)

_WHOLE = 1 << 30  # the size of the one block of a call without a block mask


def _callback(
    writer: Writer, module: fx.GraphModule, scalars: Sequence[Any], captures: Sequence[Any]
) -> dict[str, Any]:
    def function(*arguments: Any) -> Any:
        with private.subscripts_as_gathers():
            return module(*arguments)

    return {"graph": writer.graph(function, [*scalars, *map(value_of, captures)])}


def _embed(call: fx.Node, root: fx.GraphModule) -> None:
    *operands, score_mod, (*block_mask, mask_mod), scale, options, of_scores, of_mask = call.args
    outputs = sorted((user for user in call.users if user.users), key=lambda user: user.args[-1])
    if not outputs or any(user.target is not operator.getitem for user in call.users):
        raise CannotEmbedError
    used, block = [user.args[1] for user in outputs], [value_of(size) for size in block_mask[-2:]]
    if max(used) and options.get("BACKEND") == "FLASH":  # its logarithms have another base
        raise CannotEmbedError
    lists = [] if all(type(size) is int and size == _WHOLE for size in block) else list(filter(None, block_mask[2:6]))
    inputs = list(
        dict.fromkeys(x for x in (*operands, *of_scores, *of_mask, *lists) if isinstance(value_of(x), torch.Tensor))
    )
    if not all(is_plain(value_of(x)) for x in inputs):
        raise CannotEmbedError

    writer, positions, q = Writer(), {node: position for position, node in enumerate(inputs)}, value_of(operands[0])
    with q.fake_mode:
        score, at = q.new_empty((), dtype=torch.float32), [q.new_empty((), dtype=torch.int32) for _ in range(4)]
    arguments = [*writer.item(operands, positions), writer.item(value_of(scale))]
    for name, scalars, captures in ((score_mod, [score, *at], of_scores), (mask_mod, at, of_mask)):
        arguments.append(_callback(writer, root.get_submodule(name.target), scalars, captures))
        arguments.append(writer.item([x for x in captures if x in positions], positions))
    arguments += [writer.item(lists, positions), writer.item(block), 2 in used]
    steps = [["flydsl.flex_attention", arguments, {}, writer.item(list(value_of(call)))]]
    steps += [["getitem", [{"value": len(inputs)}, position], {}, None] for position in used]
    graph = {"steps": steps, "outputs": [{"value": len(inputs) + 1 + k} for k in range(len(used))]}

    sources, given, results = size_sources(call.graph, inputs), [*map(value_of, inputs)], [*map(value_of, outputs)]
    embedded, _ = describe(writer, graph, given, results, sources, value_of(call)[0], is_mean=used[0] == 0)
    with call.graph.inserting_before(call):
        insert(call.graph, embedded, inputs, [sources[symbol] for symbol in writer.symbols], outputs)
    for node in (*call.users, call, score_mod, mask_mod):
        if not node.users:
            call.graph.erase_node(node)


def embed_flex_attention(module: torch.nn.Module) -> None:
    for each, nodes in untransformed(module):
        operators = (node for node in nodes if isinstance(node.target, private.HigherOrderOperator))
        for call in [node for node in operators if node.target.name() == "flex_attention"]:
            with contextlib.suppress(CannotEmbedError):
                _embed(call, each)
                each.recompile()
