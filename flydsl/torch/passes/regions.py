"""Inlines the regions of `nested_compile_region`, once they have spared PyTorch the tracing of equal layers.

Equal layers compile once in any case, and without the calls the passes see masks and heads across a region's edge.
"""

from __future__ import annotations

import operator

from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.nodes import layout_of, name_of, tensors_of


def inline_regions(module: fx.GraphModule) -> None:
    graph = module.graph
    if any(node.target is private.auto_functionalized for node in graph.nodes):
        return  # its pass asks which tensors share memory, and a region's fake tensors do not tell
    for call in [node for node in graph.nodes if name_of(node) == "invoke_subgraph"]:
        source, _, *operands = call.args
        inline_regions(region := getattr(module, source.target))
        inputs = region.graph.find_nodes(op="placeholder")
        if _is_simple(call, region.graph) and list(map(_traced_as, inputs)) == list(map(_traced_as, operands)):
            with graph.inserting_before(call):
                results = graph.graph_copy(region.graph, dict(zip(inputs, operands, strict=True)))
            for user in list(call.users):
                user.replace_all_uses_with(results[user.args[1]])
                graph.erase_node(user)
            graph.erase_node(call)
            if not source.users:
                graph.erase_node(source)


def _is_simple(call: fx.Node, region: fx.Graph) -> bool:
    results = region.output_node().args[0]
    is_unpacked = all(
        user.target is operator.getitem and isinstance(results[user.args[1]], fx.Node) for user in call.users
    )
    return is_unpacked and not any(
        node.op == "get_attr" or node.target is private.auto_functionalized or node.meta.get("unbacked_bindings")
        for node in region.nodes
    )


def _traced_as(operand: object) -> str:
    if not isinstance(operand, fx.Node):
        return repr([operand])
    return layout_of(operand) if len(tensors_of(operand)) == 1 else repr(operand.meta.get("val"))
