"""The branches and bodies of `torch.cond` and its like. PyTorch runs the control flow, and they are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from flydsl.torch.translate.nodes import name_of

# These call their graphs on plain tensors. Others, such as flex attention, transform theirs.
_CALLERS = ("cond", "invoke_subgraph", "map_impl", "scan", "while_loop", "while_loop_stack_output")


class _Compiled(torch.nn.Module):
    def __init__(self, run: Callable[[list[Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def forward(self, *arguments: Any) -> Any:
        return self._run(list(arguments))


def compile_subgraphs(module: fx.GraphModule, compile_graph: Callable[[fx.GraphModule], Any]) -> torch.nn.Module:
    """The attributes that `module`'s graph reads, with a compiled function in the place of each such subgraph."""
    root = torch.nn.Module()
    for node in module.graph.find_nodes(op="get_attr"):
        name = str(node.target).partition(".")[0]
        value = getattr(module, name)
        is_called = isinstance(value, fx.GraphModule) and all(name_of(user) in _CALLERS for user in node.users)
        if not hasattr(root, name):
            setattr(root, name, _Compiled(compile_graph(value)) if is_called else value)
    return root
