"""Structs, unions, arrays, and their storage."""

from flydsl.dsl.shared import Arena, SharedAllocator
from flydsl.dsl.storage import Align, Array, Storage, Struct, Union, struct, union

__all__ = ["Align", "Arena", "Array", "SharedAllocator", "Storage", "Struct", "Union", "struct", "union"]
