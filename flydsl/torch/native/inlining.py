"""Makes a `@fg.jit` function without a schedule part of the program around it, under our own backend.

The function is recorded while the model is compiled, and its guards join Dynamo's. When they fail, the model is
compiled once more, with a call that runs the function's own program and so follows any number of further changes.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

import flydsl.graph as fg
from flydsl.graph.autodiff.recording import Recording
from flydsl.graph.ir.outlines import handwritten_code
from flydsl.graph.tracing.jit import JitFunction
from flydsl.runtime.guards import Guards
from flydsl.torch import private
from flydsl.torch.aten.table import lowers
from flydsl.torch.native.callees import Call, Derivative
from flydsl.torch.native.sites import SITES
from flydsl.torch.passes import operators
from flydsl.torch.translate.nodes import is_view


class _Body(NamedTuple):
    callee: Call | Derivative
    function: JitFunction  # of flat tensors


_bodies: list[_Body] = []
_changing: weakref.WeakSet[JitFunction] = weakref.WeakSet()


@operators.operator("inlined(int position, Tensor[] tensors) -> Tensor[]", lambda k, xs: _bodies[k].function(*xs))
def _inlined(position: int, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return _bodies[position].callee.describe(tensors)[0]


@lowers("inlined", namespace="flydsl")
def _lower(out: Any, position: int, tensors: Sequence[fg.Tensor]) -> Any:
    return _bodies[position].function.function(*tensors)


def inline_jit_functions(graph: fx.Graph) -> None:
    """For a graph that still has the derivatives beside their calls, or has none."""
    calls = graph.find_nodes(op="call_function", target=torch.ops.flydsl.call.default)
    recordings: dict[Any, Recording | None] = {}
    positions: dict[Any, int] = {}  # equal calls get one, so that equal layers still share their program

    def replace(node: fx.Node, key: Any, body: Callable[..., Any]) -> None:
        if (position := positions.setdefault((node.args[0], key), len(_bodies))) == len(_bodies):
            _bodies.append(_Body(_callee(node), fg.jit(lambda *tensors: body(*tensors))))
        node.meta["val"] = node.meta["val"][: len(node.meta["val"]) - node.args[3]]
        node.target, node.args = torch.ops.flydsl.inlined.default, (position, node.args[1])

    for node in [node for node in calls if isinstance(_callee(node), Call)] if private.any_tracing_context() else ():
        tensors, tokens = [x.meta["val"] for x in node.args[1]], _tokens(node)
        derivatives = [user for token in tokens for user in token.users if user not in tokens]
        if not all(user.target is node.target and not _tokens(user) for user in derivatives):
            continue
        if (key := (node.args[0], *(f"{x.dtype}{x.shape}" for x in tensors))) not in recordings:
            recordings[key] = _guarded_recording(_callee(node), tensors)
        if (recording := recordings[key]) is not None:
            for user in derivatives:
                replace(user, key, _callee(user).of(recording, range(len(tensors))))
            for token in reversed(tokens):
                graph.erase_node(token)
            replace(node, key, recording)


def _callee(node: fx.Node) -> Any:
    return SITES[node.args[0]].callee


def _tokens(call: fx.Node) -> list[fx.Node]:
    """The token that a call gives, and its views."""
    last = len(call.meta["val"]) - 1
    found = [user for user in call.users if call.args[3] and user.target is operator.getitem and user.args[1] == last]
    for token in found:
        found += filter(is_view, token.users)
    return found


def _guarded_recording(call: Call, tensors: Sequence[torch.Tensor]) -> Recording | None:
    function = call.function
    if function.schedule or function.target or function in _changing or call.takes_defaults:
        return None
    recording = call.record(tensors)
    if Guards(function.function).doubt:
        return None
    recording.is_code_unchanged = functools.partial(Guards(handwritten_code(recording.nodes)).hold, True)
    private.add_guard(
        lambda: functools.partial(_is_unchanged, function, Guards(function.function)),
        f"{function.name} reads what it did",
    )
    return recording


def _is_unchanged(function: JitFunction, guards: Guards) -> bool:
    if guards.hold():
        return True
    _changing.add(function)
    return False
