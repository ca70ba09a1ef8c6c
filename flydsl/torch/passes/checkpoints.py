"""Selective checkpointing. A policy names PyTorch's attention kernels, and never meets them under this backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from flydsl.torch import private

_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_ON_GPUS = ("flash_attention", "efficient_attention", "cudnn_attention")


def translate_policies(module: fx.GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, fx.GraphModule) and private.POLICY in each.meta:
            each.meta[private.POLICY] = functools.partial(_contexts, each.meta[private.POLICY])


def _contexts(make: Callable[[], Any]) -> Any:
    contexts = make()
    for context in contexts:
        if hasattr(context, "policy_fn"):
            context.policy_fn = functools.partial(_decide, context.policy_fn)
    return contexts


def _decide(policy: Callable[..., Any], context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Attention is saved if the policy would save any kernel that eager mode might choose."""
    if operator is not torch.ops.flydsl.attention.default:
        return policy(context, operator, *args, **kwargs)
    for kernel in ("flash_attention_for_cpu",) if args[0].device.type == "cpu" else _ON_GPUS:
        decision = policy(context, getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default, *args[:3])
        if decision in _SAVING:
            break
    return decision
