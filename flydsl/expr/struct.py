"""Structs, unions, arrays, and their storage."""

from flydsl.compat.types import is_composite_type, is_specializable_struct_type, is_struct_type
from flydsl.dsl.shared import Arena, SharedAllocator
from flydsl.dsl.storage import Align, Array, Storage, Struct, Union, struct, union

__all__ = [
    "Align",
    "Arena",
    "Array",
    "SharedAllocator",
    "Storage",
    "Struct",
    "Union",
    "is_composite_type",
    "is_specializable_struct_type",
    "is_struct_type",
    "struct",
    "union",
]
