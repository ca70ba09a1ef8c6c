"""Enumerations."""

from flydsl.dsl.atomics import AtomicOrdering, SyncScope
from flydsl.dsl.fastmath import FastMathFlags, RoundingMode
from flydsl.dsl.pointer import AddressSpace
from flydsl.dsl.vector import ReductionOp

__all__ = ["AddressSpace", "AtomicOrdering", "FastMathFlags", "ReductionOp", "RoundingMode", "SyncScope"]
