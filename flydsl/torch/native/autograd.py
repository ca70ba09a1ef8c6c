"""A call or a derivative as one step of autograd, forward-mode AD, `torch.func` and PyTorch's tracers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from flydsl.errors import TraceError
from flydsl.graph.tracing.trees import Tree
from flydsl.torch import private
from flydsl.torch.native import sites
from flydsl.torch.native.callees import Call, Derivative, Origin
from flydsl.torch.passes.operators import LIBRARY


def is_traced(arrays: Sequence[Any]) -> bool:
    """Whether PyTorch is building a graph, in which a call has to appear as an operator."""
    modes = (private.get_proxy_mode, private.active_fake_mode)
    return any(map(private.is_fake, arrays)) or torch.jit.is_tracing() or any(mode() is not None for mode in modes)


def is_differentiated(arrays: Sequence[Any]) -> bool:
    tensors = [x for x in arrays if isinstance(x, torch.Tensor)]
    if private.are_transforms_active() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return True
    return private.dual_level() >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


@dataclass
class Step:
    """One invocation. It learns `tree` and `source` when it runs."""

    callee: Call | Derivative
    parent: Origin | torch.Tensor | None = None  # a tensor is the origin's token, in a graph of PyTorch's
    tree: Tree = None  # type: ignore[assignment]
    source: Origin | torch.Tensor | None = None

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Any]:
        if not is_differentiated(arrays):
            return self.evaluate(arrays, record=False)
        results: Sequence[Any] = (_Transformable if private.are_transforms_active() else _Function).apply(self, *arrays)
        return results

    def evaluate(self, arrays: Sequence[Any], record: bool) -> list[Any]:
        parent = self.parent
        if not is_traced(arrays):
            if isinstance(parent, torch.Tensor) and isinstance(self.callee, Derivative):
                parent = sites.origin_of(parent, self.callee, arrays)
            results, self.tree, self.source = self.callee.run(arrays, parent, record)
            return results
        like = next(x for x in arrays if isinstance(x, torch.Tensor))
        tensors = [x if isinstance(x, torch.Tensor) else torch.tensor(np.array(x), device=like.device) for x in arrays]
        with private.untraced():
            self.tree = self.callee.describe(tensors)[1]
            token = sites.token_for(parent, like) if isinstance(parent, Origin) else parent
        with private.below_autograd():
            results = torch.ops.flydsl.call(sites.position_of(self.callee, self.tree), tensors, token, record)
        self.source = results.pop() if record else None
        return list(results)

    def derive(
        self, arrays: Sequence[Any], given: Sequence[Any], wanted: Any, present: Any, forward: bool = False
    ) -> Sequence[Any]:
        step = Step(Derivative(self.callee, tuple(wanted), tuple(present), forward), self.source)
        return step([*arrays, *(x for x in given if x is not None)])


def _save(ctx: Any, step: Step, arrays: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
    ctx.step, ctx.floats = step, [x.is_floating_point() for x in results]
    ctx.others = [None if isinstance(x, torch.Tensor) else x.copy() for x in arrays]
    tensors = [x if isinstance(x, torch.Tensor) else None for x in arrays]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> list[Any]:
    return [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


def _spread(values: Sequence[Any], places: Sequence[bool]) -> tuple[Any, ...]:
    remaining = iter(values)
    return tuple(next(remaining) if is_taken else None for is_taken in places)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *arrays: Any) -> Any:
        results = tuple(step.evaluate(arrays, record=True))
        _save(ctx, step, arrays, results)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        wanted, present = ctx.needs_input_grad[1:], [x is not None for x in cotangents]
        if not any(present):
            return (None,) * len(ctx.needs_input_grad)
        return None, *_spread(ctx.step.derive(_saved(ctx), cotangents, wanted, present), wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        wanted = [x is not None for x in tangents]
        if not (any(wanted) and any(ctx.floats)):
            return (None,) * len(ctx.floats)
        return _spread(ctx.step.derive(_saved(ctx), tangents, wanted, ctx.floats, forward=True), ctx.floats)


class _Transformable(_Function):
    """The form that `torch.func` needs. PyTorch takes longer to call it."""

    @staticmethod
    def forward(step: Step, *arrays: Any) -> Any:  # type: ignore[override]
        return tuple(step.evaluate(arrays, record=True))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], step: Step, *arrays: Any) -> tuple[Any, Any]:
        """One call for each element of the batch."""
        rows, graphs = [], []
        for k in range(info.batch_size):
            row = [x if axis is None else x.select(axis, k) for x, axis in zip(arrays, axes[1:], strict=True)]
            rows.append(_Transformable.apply(step, *row))
            graphs.append(step.source.recording.outline if isinstance(step.source, Origin) else None)
        if not rows or graphs.count(graphs[0]) < len(graphs):
            raise TraceError("torch.vmap needs a batch that is not empty, and a jit function with one graph for all")
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0


def _with_autograd(position: int, tensors: Sequence[Any], token: torch.Tensor | None, record: bool) -> list[Any]:
    """A traced graph may itself be differentiated."""
    if not is_differentiated(tensors):
        with private.below_autograd():
            return list(torch.ops.flydsl.call(position, tensors, token, record))
    step = Step(sites.SITES[position].callee, token)
    results = list(step(tensors))
    own = sites.token_for(step.source, tensors[0]) if record and isinstance(step.source, Origin) else step.source
    return [*results, own] if record else results


LIBRARY.impl("call", _with_autograd, "Autograd")
