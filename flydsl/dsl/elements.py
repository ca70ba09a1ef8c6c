"""How elements lie in memory: their sizes, alignments and names."""

from __future__ import annotations

from typing import Any

from flydsl.dsl.numeric import Boolean, Int8, Int16, Int32, Numeric
from flydsl.errors import ArgumentError


def stored_bits(dtype: type[Numeric]) -> int:
    """The room that one element takes in memory."""
    return 8 if dtype is Boolean else dtype.width


def stored_bytes(dtype: type[Numeric], count: int = 1) -> int:
    return -(-count * stored_bits(dtype) // 8)


def words(size: int) -> tuple[type[Numeric], int | None]:
    """The type in which `size` bytes travel: whole registers, so that LLVM unpacks no narrow elements in flight."""
    return {1: Int8, 2: Int16}.get(size, Int32), size // 4 if size > 4 else None


def type_name(dtype: type[Numeric]) -> str:
    if dtype.is_storage_only:
        return "f" + dtype.__name__.removeprefix("Float")
    return dtype.ir_name if dtype.signed or dtype is Boolean else "u" + dtype.ir_name


def check_alignment(alignment: Any, argument: str = "alignment") -> int:
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise ArgumentError(f"{argument}: {alignment!r} is not a power of two")
    return int(alignment)
