"""What gfx950 has beyond `fx.rocdl`."""

from flydsl.compat.amd import cvt_sr_f32_to_bf16
from flydsl.dsl.rocdl.hints import s_waitcnt
from flydsl.dsl.rocdl.lds import (
    BufferLoadAsyncLDS,
    BufferLoadAsyncLDS32b,
    BufferLoadAsyncLDS96b,
    BufferLoadAsyncLDS128b,
    GlobalLoadAsyncLDS,
    GlobalLoadAsyncLDS32b,
    GlobalLoadAsyncLDS96b,
    GlobalLoadAsyncLDS128b,
    LDSReadTrans,
    LDSReadTrans8_64b,
    LDSReadTrans16_64b,
)
from flydsl.dsl.rocdl.matrix import MFMA_Scale, MFMAScale

__all__ = [
    "BufferLoadAsyncLDS",
    "BufferLoadAsyncLDS32b",
    "BufferLoadAsyncLDS96b",
    "BufferLoadAsyncLDS128b",
    "GlobalLoadAsyncLDS",
    "GlobalLoadAsyncLDS32b",
    "GlobalLoadAsyncLDS96b",
    "GlobalLoadAsyncLDS128b",
    "LDSReadTrans",
    "LDSReadTrans8_64b",
    "LDSReadTrans16_64b",
    "MFMAScale",
    "MFMA_Scale",
    "cvt_sr_f32_to_bf16",
    "s_waitcnt",
]
