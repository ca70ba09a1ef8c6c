"""Waiting for gfx1250's tensor copies."""

from flydsl.dsl.rocdl.tdm import tensor_wait

__all__ = ["tensor_wait"]
