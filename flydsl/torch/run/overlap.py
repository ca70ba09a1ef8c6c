"""Finds the programs whose first kernel may start while the program before them still runs.

Such a kernel reads its weights at once. That is safe for an input of the graph that the graph never writes, once any
earlier launch of the graph has waited for all the work before it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.nodes import is_update, tensors_of


def settled_inputs(
    graph: fx.Graph, outer: fx.Graph, runs: Mapping[Callable[..., Any], fx.Graph]
) -> Iterator[tuple[Callable[..., Any], frozenset[int]]]:
    """For each call of `outer` that directly follows another of `runs`, which of its tensors nothing writes."""
    inputs, (arguments,) = graph.find_nodes(op="placeholder"), outer.find_nodes(op="placeholder")
    written = {node.args[0] for node in graph.nodes if is_update(node)}
    taken = (node for node in arguments.users if node.target is operator.getitem)
    settled = {node for node in taken if inputs[node.args[1]] not in written}
    device = None  # on which the latest launches have run, if they are ours
    for node in outer.nodes:
        if (run := runs.get(node.target)) is None:
            device = device if node.target is operator.getitem else None
            continue
        results = run.output_node().args[0]
        own = tensors_of(results[0])[0].device
        if own == device:
            pairs = zip(node.args, run.find_nodes(op="placeholder"), strict=True)
            tensors = (given for given, taken in pairs if tensors_of(taken))
            yield node.target, frozenset(k for k, given in enumerate(tensors) if given in settled)
        else:
            fresh = (tensor for result in results if not is_update(result) for tensor in tensors_of(result))
            device = own if any(private.statically_known_true(tensor.numel() > 0) for tensor in fresh) else None
