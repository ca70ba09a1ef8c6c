"""Where a thread is: its indices, and the extents of its block and grid."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

import numpy as np

from flydsl.isa import build
from flydsl.isa.meaning import Array, Effect, Lanes, unsigned
from flydsl.isa.table import ALL, AMD, GFX12, GFX1250, HOPPER, NVIDIA, composite, emit, intrinsic
from flydsl.targets import Target

if TYPE_CHECKING:
    from mlir import ir

_LARGEST_I32 = 2**31 - 1
# The start of the hidden arguments that HIP appends to a kernel's own: the grid's extents, then the block's.
_HIDDEN = struct.Struct("<3I3H")


def _reads(name: str, axis: int = 0) -> Effect:
    return Effect(lambda lanes: lanes.index(name, axis))


for _axis, _letter in enumerate("xyz"):
    for _name, _register in ("thread_id", "tid"), ("block_id", "ctaid"), ("block_dim", "ntid"), ("grid_dim", "nctaid"):
        _spelling = f"llvm.nvvm.read.ptx.sreg.{_register}.{_letter}"
        intrinsic(f"{_name}.{_letter}", NVIDIA, _spelling, ("i32",), _reads(_name, _axis))
    for _name, _register in ("thread_id", "workitem"), ("block_id", "workgroup"):
        intrinsic(f"{_name}.{_letter}", AMD, f"llvm.amdgcn.{_register}.id.{_letter}", ("i32",), _reads(_name, _axis))

intrinsic("lane_id", NVIDIA, "llvm.nvvm.read.ptx.sreg.laneid", ("i32",), _reads("lane_id"))
intrinsic("cluster_rank", HOPPER, "llvm.nvvm.read.ptx.sreg.cluster.ctarank", ("i32",), _reads("cluster_rank"))
intrinsic("cluster_rank", GFX1250, "llvm.amdgcn.cluster.workgroup.flat.id", ("i32",), _reads("cluster_rank"))
intrinsic("wave_id", GFX12, "llvm.amdgcn.wave.id", ("i32",), _reads("wave_id"))


@composite("thread_id", ALL)
def _thread_id(target: Target, axis: int, limit: int | None = None) -> list[ir.Value]:
    """`limit` is the block's extent, where that is known."""
    return emit(f"thread_id.{'xyz'[axis]}", target, limit=limit or target.max_threads)


@composite("block_id", ALL)
def _block_id(target: Target, axis: int) -> list[ir.Value]:
    return emit(f"block_id.{'xyz'[axis]}", target, limit=_LARGEST_I32)


@composite("block_dim", NVIDIA)
def _block_dim_nvidia(target: Target, axis: int) -> list[ir.Value]:
    return emit(f"block_dim.{'xyz'[axis]}", target, limit=target.max_threads + 1)


@composite("grid_dim", NVIDIA)
def _grid_dim_nvidia(target: Target, axis: int) -> list[ir.Value]:
    return emit(f"grid_dim.{'xyz'[axis]}", target)


def _hidden_arguments(lanes: Lanes) -> Array:
    extents = [int(lanes.index(name, axis)) for name in ("grid_dim", "block_dim") for axis in range(3)]
    return lanes.constant(_HIDDEN.pack(*extents))


intrinsic("hidden_arguments", AMD, "llvm.amdgcn.implicitarg.ptr", ("!llvm.ptr<4>",), Effect(_hidden_arguments))


def _load_hidden(target: Target, offset: int, type: str) -> ir.Value:
    from mlir.dialects import llvm

    (base,) = emit("hidden_arguments", target)
    byte, loaded = build.types(["i8", type])
    address = llvm.getelementptr(base.type, base, [], [offset], byte, llvm.GEPNoWrapFlags.inbounds)
    return llvm.load(loaded, address, invariant=True)


@composite("block_dim", AMD)
def _block_dim_amd(target: Target, axis: int) -> list[ir.Value]:
    from mlir.dialects import arith

    return [arith.extui(build.types(["i32"])[0], _load_hidden(target, 12 + 2 * axis, "i16"))]


@composite("grid_dim", AMD)
def _grid_dim_amd(target: Target, axis: int) -> list[ir.Value]:
    return [_load_hidden(target, 4 * axis, "i32")]


def _count_lanes_below(first: int) -> Effect:
    def count(lanes: Lanes, bits: Array, start: Array) -> Array:
        below = (np.int64(1) << np.clip(lanes.index("lane_id") - first, 0, 32)) - 1
        return start + np.bitwise_count(unsigned(bits) & below)

    return Effect(count)


intrinsic("mbcnt.lo", AMD, "llvm.amdgcn.mbcnt.lo", ("i32",), _count_lanes_below(0))
intrinsic("mbcnt.hi", AMD, "llvm.amdgcn.mbcnt.hi", ("i32",), _count_lanes_below(32))


@composite("lane_id", AMD)
def _lane_id_amd(target: Target) -> list[ir.Value]:
    everyone = build.constant(-1)
    (low,) = emit("mbcnt.lo", target, everyone, build.constant(0), limit=min(target.wave, 33))
    return emit("mbcnt.hi", target, everyone, low, limit=target.wave) if target.wave > 32 else [low]
