"""How much shared memory each chip has."""

from flydsl.compat.utils import SMEM_CAPACITY_MAP, check_smem_capacity

__all__ = ["SMEM_CAPACITY_MAP", "check_smem_capacity"]
