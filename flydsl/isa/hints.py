"""Instructions that change only when things happen."""

from __future__ import annotations

from flydsl.isa.meaning import Effect
from flydsl.isa.table import AMD, GFX12, GFX950, HOPPER, NVIDIA, intrinsic, ptx

_NOTHING = Effect(lambda lanes, *operands: None)

intrinsic("prefetch", HOPPER, "llvm.nvvm.prefetch.global.L2", (), _NOTHING)
ptx("prefetch", NVIDIA - HOPPER, "prefetch.global.L2 [$0];", (), _NOTHING)  # LLVM selects the intrinsic only on sm_90
ptx("prefetch_bulk", HOPPER, "cp.async.bulk.prefetch.L2.global [$0], $1;", (), _NOTHING)
intrinsic("sleep", NVIDIA, "llvm.nvvm.nanosleep", (), _NOTHING)  # in nanoseconds
intrinsic("sleep", AMD, "llvm.amdgcn.s.sleep", (), _NOTHING)  # in steps of 64 clocks
intrinsic("sched_barrier", AMD, "llvm.amdgcn.sched.barrier", (), _NOTHING)
intrinsic("sched_group_barrier", AMD, "llvm.amdgcn.sched.group.barrier", (), _NOTHING)
intrinsic("s_waitcnt", AMD - GFX12 - GFX950, "llvm.amdgcn.s.waitcnt", (), _NOTHING)
intrinsic("s_setprio", AMD, "llvm.amdgcn.s.setprio", (), _NOTHING)
intrinsic("s_nop", AMD, "llvm.amdgcn.s.nop", (), _NOTHING)
intrinsic("iglp_opt", AMD, "llvm.amdgcn.iglp.opt", (), _NOTHING)
for _counter in "loadcnt", "storecnt", "dscnt":
    intrinsic(f"s_wait_{_counter}", GFX12, f"llvm.amdgcn.s.wait.{_counter}", (), _NOTHING)
