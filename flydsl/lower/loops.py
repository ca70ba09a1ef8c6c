"""Decides where each `loop` node runs: in one kernel, or as kernels that the host launches for each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ir.loop_nodes import result_types
from flydsl.graph.ir.nodes import make_node, number_values
from flydsl.graph.ops.alternatives import for_target
from flydsl.graph.passes.chunked_scans import scans_as_loops
from flydsl.graph.passes.cleanup import with_rules_applied, without_dead_code
from flydsl.graph.passes.loops import has_loops, tidy_loops
from flydsl.graph.passes.rewriter import Rewriter
from flydsl.graph.passes.simplify import with_fmas
from flydsl.lower.steps import Lowered
from flydsl.schedule.plans.loop.placement import clocks_apart, clocks_on_chip
from flydsl.targets import Target

Lower = Callable[[Function], Lowered]


def with_tidy_loops(function: Function, target: Target) -> Function:
    return tidy_loops(function, lambda body: for_target(body, target.lineage))


def with_scans_as_loops(function: Function, target: Target) -> Function:
    """Returns `function` itself if no scan gains from it."""

    def pays(loop: Node, replaced: Sequence[Node]) -> bool:
        clocks = clocks_on_chip(loop, target)
        return clocks is not None and clocks < clocks_apart(replaced, target)

    if not {"dot", "scan"} <= {node.op for node in function.nodes}:
        return function
    plain = with_rules_applied(function)
    return function if (new := scans_as_loops(plain, pays)) is plain else with_tidy_loops(new, target)


def place_loops(function: Function, target: Target, lower: Lower, on_chip: bool = True) -> Function:
    """`lower` compiles the bodies that become kernels of their own, as all do without `on_chip`."""
    if not has_loops(function):
        return function
    rewriter = Rewriter(function, {})
    placed = without_dead_code(rewriter.run(partial(_place, rewriter, target, lower, on_chip)))
    number_values(placed)
    return placed


def _place(rewriter: Rewriter, target: Target, lower: Lower, on_chip: bool, node: Node) -> list[Value] | None:
    if node.op != "loop":
        return None
    attrs = node.attrs | {"body": with_fmas(node.attrs["body"])}
    loop = make_node(node.op, [rewriter.new[x] for x in node.operands], attrs, result_types(attrs), node.location, node)
    if on_chip and clocks_on_chip(loop, target) is not None:
        for rewrite in attrs["body"].rewrites:
            rewriter.note(rewrite)
        rewriter.function.nodes.append(loop)
        return list(loop.results)
    from flydsl.lower.host_loop import emit_host_loop  # late, as it brings in the kernel language

    return emit_host_loop(rewriter, node, lower)
