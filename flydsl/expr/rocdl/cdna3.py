"""What gfx942 has beyond `fx.rocdl`."""

from flydsl.dsl.rocdl.hints import s_waitcnt

__all__ = ["s_waitcnt"]
