"""AMD's buffer tensors, atoms and scheduling hints."""

from flydsl.compat.buffer_ops import BufferResourceDescriptor, get_buffer_rsrc
from flydsl.compat.lazy import names_from
from flydsl.compat.matrix import MFMA_INTRINSICS as _MFMA_INTRINSICS
from flydsl.compat.types import CopyOpCDNA3BufferCopyType
from flydsl.dsl.rocdl.buffer import make_buffer_ptr, make_buffer_tensor, s_buffer_load
from flydsl.dsl.rocdl.copies import (
    BufferAtomic,
    BufferAtomicAdd,
    BufferAtomicMax,
    BufferAtomicMin,
    BufferAtomicPkAdd,
    BufferCopy,
    BufferCopy8b,
    BufferCopy16b,
    BufferCopy32b,
    BufferCopy64b,
    BufferCopy128b,
)
from flydsl.dsl.rocdl.cross_lane import ballot, permlane16_swap, permlane32_swap, readfirstlane, readlane
from flydsl.dsl.rocdl.hints import (
    SyncScope,
    iglp_opt,
    s_barrier,
    s_nop,
    s_setprio,
    s_waitcnt,
    sched_barrier,
    sched_dsrd,
    sched_dswr,
    sched_group_barrier,
    sched_mfma,
    sched_vmem,
)
from flydsl.dsl.rocdl.lds import (
    BufferCopyLDS,
    BufferCopyLDS32b,
    BufferCopyLDS64b,
    BufferCopyLDS128b,
    asyncmark,
    wait_asyncmark,
)
from flydsl.dsl.rocdl.matrix import MFMA, WMMA, WMMAScale
from flydsl.dsl.rocdl.tdm import TDM, advance_tdm_atom, make_tdm_atom, tensor_wait
from flydsl.expr.rocdl import cdna3, cdna4, cdna5, cluster, enum, rdna3, rdna4, tdm_ops, universal

__all__ = [
    "MFMA",
    "TDM",
    "WMMA",
    "BufferAtomic",
    "BufferAtomicAdd",
    "BufferAtomicMax",
    "BufferAtomicMin",
    "BufferAtomicPkAdd",
    "BufferCopy",
    "BufferCopy8b",
    "BufferCopy16b",
    "BufferCopy32b",
    "BufferCopy64b",
    "BufferCopy128b",
    "BufferCopyLDS",
    "BufferCopyLDS32b",
    "BufferCopyLDS64b",
    "BufferCopyLDS128b",
    "BufferResourceDescriptor",
    "CopyOpCDNA3BufferCopyType",
    "SyncScope",
    "WMMAScale",
    "advance_tdm_atom",
    "asyncmark",
    "ballot",
    "cdna3",
    "cdna4",
    "cdna5",
    "cluster",
    "enum",
    "get_buffer_rsrc",
    "iglp_opt",
    "make_buffer_ptr",
    "make_buffer_tensor",
    "make_tdm_atom",
    "permlane16_swap",
    "permlane32_swap",
    "rdna3",
    "rdna4",
    "readfirstlane",
    "readlane",
    "s_barrier",
    "s_buffer_load",
    "s_nop",
    "s_setprio",
    "s_waitcnt",
    "sched_barrier",
    "sched_dsrd",
    "sched_dswr",
    "sched_group_barrier",
    "sched_mfma",
    "sched_vmem",
    "tdm_ops",
    "tensor_wait",
    "universal",
    "wait_asyncmark",
]

# mfma_f32_16x16x16f16 and the rest.
globals().update(_MFMA_INTRINSICS)
__all__ += list(_MFMA_INTRINSICS)

# The rest of MLIR's `rocdl` dialect, such as `rcp` and `cvt_pk_fp8_f32`.
__getattr__ = names_from(__name__, "flydsl._mlir.dialects.rocdl")
