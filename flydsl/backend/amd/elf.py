"""Reads the sections and symbols of an AMDGPU ELF file."""

from __future__ import annotations

import struct
from typing import NamedTuple

from flydsl.errors import CompileError

SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_HASH, SHT_DYNAMIC, SHT_NOTE, SHT_NOBITS = range(1, 9)
SHT_DYNSYM = 11
WRITE, ALLOC, EXEC = 1, 2, 4
EM_AMDGPU = 224
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")


class LinkError(CompileError):
    """A file that is no AMDGPU object, or one that cannot be linked."""


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    addr: int
    offset: int
    size: int
    link: int
    info: int
    align: int
    entsize: int


class Symbol(NamedTuple):
    name: str
    info: int
    other: int
    shndx: int
    value: int
    size: int

    @property
    def is_local(self) -> bool:
        return self.info >> 4 == 0

    @property
    def is_exported(self) -> bool:
        return not self.is_local and self.other & 3 in (0, 3)  # default or protected visibility


def _string(elf: bytes, offset: int) -> str:
    return elf[offset : elf.index(b"\0", offset)].decode()


def contents(elf: bytes, section: Section) -> bytes:
    return elf[section.offset : section.offset + section.size]


def read_sections(elf: bytes) -> list[Section]:
    if elf[:6] != b"\x7fELF\x02\x01" or len(elf) < 64 or struct.unpack_from("<H", elf, 18)[0] != EM_AMDGPU:
        raise LinkError("not a 64-bit little-endian AMDGPU ELF file")
    return sections_of(elf)


def sections_of(elf: bytes) -> list[Section]:
    """Of a 64-bit little-endian file for any machine."""
    (table,) = struct.unpack_from("<Q", elf, 40)
    count, names = struct.unpack_from("<HH", elf, 60)
    rows = [SECTION.unpack_from(elf, table + SECTION.size * index) for index in range(count)]
    names_offset = rows[names][4]
    return [Section(_string(elf, names_offset + row[0]), *row[1:]) for row in rows]


def read_symbols(elf: bytes, sections: list[Section], kind: int = SHT_SYMTAB) -> list[Symbol]:
    table = next((section for section in sections if section.type == kind), None)
    if table is None:
        raise LinkError("the file has no symbol table")
    names_offset = sections[table.link].offset
    return [Symbol(_string(elf, names_offset + row[0]), *row[1:]) for row in SYMBOL.iter_unpack(contents(elf, table))]
