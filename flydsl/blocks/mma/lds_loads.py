"""gfx950's loads from a buffer straight into LDS, with waits that leave later loads in flight."""

from __future__ import annotations

from typing import Any

import flydsl.expr as fx
from flydsl.blocks.memory.access import Value

LANE_BYTES = 16  # what each lane loads. A wave's lanes fill consecutive addresses


def wave_share(array: Any) -> Any:
    """Where this wave's loads land, when each thread of the block loads a vector of `array` in turn.

    LLVM makes a read of LDS wait for every load into the same array, whichever stage that fills. It cannot tell the
    array from an address that went through an integer, so the waits are left to `wait_asyncmark`.
    """
    address = fx.ptrtoint(array) + fx.Int32(fx.thread_idx.x) * LANE_BYTES
    kind = fx.PointerType.get(array.dtype, fx.AddressSpace.Shared, LANE_BYTES)
    return fx.inttoptr(kind, fx.rocdl.readfirstlane(fx.Int32, address))


def load_into_lds(source: Any, destination: Any, soffset: Value = 0) -> None:
    """Starts copying each lane's vector from a buffer pointer, to some distance from a `wave_share`."""
    atom = fx.make_copy_atom(fx.rocdl.cdna4.BufferLoadAsyncLDS128b(), destination.dtype)
    layout = fx.make_layout(8 * LANE_BYTES // destination.dtype.width, 1)
    fx.copy(atom, fx.make_view(source, layout), fx.make_view(destination, layout), soffset=soffset)


def lds_barrier() -> None:
    """Orders the waves' own reads and writes of LDS. `fx.barrier` would also wait for every load into LDS."""
    fx.rocdl.s_waitcnt(lgkmcnt=0)
    fx.rocdl.s_barrier()
