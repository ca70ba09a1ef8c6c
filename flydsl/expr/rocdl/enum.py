"""AMD's scopes for atomics and fences."""

from flydsl.compat.types import TargetAddressSpace
from flydsl.dsl.rocdl.hints import SyncScope

__all__ = ["SyncScope", "TargetAddressSpace"]
