"""Values that some targets compute in another way. A graph keeps all the ways until it is compiled."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from flydsl.graph.ir.core import Function
from flydsl.graph.passes.rewriter import Rewriter


@dataclass(frozen=True)
class Choice:
    """The scalar function of a node whose operands are the default, and then a value for each of `targets`."""

    targets: tuple[str, ...]

    def __call__(self, default: Any, *others: Any) -> Any:
        return default


def for_target(function: Function, lineage: tuple[str, ...]) -> Function:
    """Keeps, of each choice, the value for the first target in `lineage` that has one, or else the default."""
    chosen = {
        node: node.operands[next((choice.targets.index(name) + 1 for name in lineage if name in choice.targets), 0)]
        for node in function.nodes
        if isinstance(choice := node.attrs.get("function"), Choice)
    }
    if not chosen:
        return function
    needed = {output.value.node for output in function.outputs} | {value.node for value in function.inputs}
    for node in reversed(function.nodes):
        if node in needed:
            needed.update(value.node for value in ([chosen[node]] if node in chosen else node.operands))
    rewriter = Rewriter(replace(function, nodes=[node for node in function.nodes if node in needed]), {})
    return rewriter.run(lambda node: rewriter.new[chosen[node]] if node in chosen else None)
