"""What FLIR spells differently from `fx`, among its layouts and thread indices."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from flydsl.compat.flir.modules import LaunchFuncOp
from flydsl.dsl import gpu
from flydsl.dsl.numeric import Index

gpu_ext = SimpleNamespace(LaunchFuncOp=LaunchFuncOp, barrier=gpu.barrier)


def thread_idx(axis: str = "x") -> Index:
    return gpu.along(gpu.thread_idx, axis)


def block_idx(axis: str = "x") -> Index:
    return gpu.along(gpu.block_idx, axis)


def block_dim(axis: str = "x") -> Index:
    return gpu.along(gpu.block_dim, axis)


def const_index(value: Any) -> Index:
    return Index(value)
