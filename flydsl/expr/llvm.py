"""Atomics, fences, and ordered loads and stores."""

from flydsl.dsl.atomics import (
    AtomicOrdering,
    SyncScope,
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_fmax,
    atomic_fmin,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_sub,
    atomic_xchg,
    atomic_xor,
    generic_load,
    generic_store,
    memory_fence,
)
from flydsl.dsl.extern import Extern

__all__ = [
    "AtomicOrdering",
    "Extern",
    "SyncScope",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_fmax",
    "atomic_fmin",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_sub",
    "atomic_xchg",
    "atomic_xor",
    "generic_load",
    "generic_store",
    "memory_fence",
]
