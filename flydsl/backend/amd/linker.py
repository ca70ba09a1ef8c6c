"""Links one relocatable AMDGPU object into the shared object that AMD's loader wants."""

from __future__ import annotations

import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from flydsl.backend.amd import elf
from flydsl.backend.amd.elf import ALLOC, EXEC, WRITE, LinkError, Section, Symbol

PAGE = 0x1000
ET_REL, ET_DYN = 1, 3
PT_LOAD, PT_DYNAMIC, PT_NOTE, PT_PHDR = 1, 2, 4, 6
READ_ONLY, READ_EXECUTE, READ_WRITE = 4, 5, 6
DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT = 4, 5, 6, 10, 11
REL32, REL64, REL32_LO, REL32_HI = 4, 5, 10, 11
FILE_HEADER_SIZE, SEGMENT_COUNT = 64, 6
SEGMENT = struct.Struct("<IIQQQQQQ")
DYNAMIC = struct.Struct("<12Q")


def link(relocatable: bytes) -> bytes:
    """Uses `ld.lld` where ROCm or the PATH has a working one, and else `link_alone`."""
    rocm = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm"
    lld = shutil.which("ld.lld", path=os.path.join(rocm, "llvm", "bin")) or shutil.which("ld.lld")
    if lld is not None:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
            source.write_bytes(relocatable)
            command = [lld, "-shared", "--no-undefined", str(source), "-o", str(result)]
            if subprocess.run(command, capture_output=True, check=False).returncode == 0:
                return result.read_bytes()
    return link_alone(relocatable)  # also where lld is older than the code object's version


def link_alone(relocatable: bytes) -> bytes:
    """What `ld.lld -shared -Bsymbolic` gives. It refuses whatever would need a dynamic relocation."""
    return _Linker(relocatable).link()


def _string_table(names: Iterable[str]) -> tuple[bytes, dict[str, int]]:
    table, offsets = bytearray(b"\0"), {"": 0}
    for name in names:
        if name not in offsets:
            offsets[name] = len(table)
            table += name.encode() + b"\0"
    return bytes(table), offsets


@dataclass(eq=False)
class _Piece:
    """A loaded section of the result. Its address is also its offset in the file."""

    name: str
    type: int
    flags: int
    align: int
    data: bytearray
    entry_size: int = 0
    link: _Piece | None = None
    info: int = 0
    address: int = 0
    number: int = 0

    @property
    def end(self) -> int:
        return self.address + len(self.data)


class _Linker:
    def __init__(self, relocatable: bytes) -> None:
        self.source = relocatable
        self.sections = elf.read_sections(relocatable)
        if struct.unpack_from("<H", relocatable, 16)[0] != ET_REL:
            raise LinkError("not a relocatable object")
        self.symbols = elf.read_symbols(relocatable, self.sections)
        undefined = sorted(symbol.name for symbol in self.symbols[1:] if symbol.shndx == 0)
        if undefined:
            raise LinkError(f"undefined symbols: {', '.join(undefined)}")
        self.kept = {
            index: self._piece(section)
            for index, section in enumerate(self.sections)
            if section.flags & ALLOC and section.size
        }

    def _piece(self, section: Section) -> _Piece:
        zeroed = section.type == elf.SHT_NOBITS
        data = bytearray(section.size) if zeroed else bytearray(elf.contents(self.source, section))
        kind = elf.SHT_PROGBITS if zeroed else section.type
        return _Piece(section.name, kind, section.flags & (ALLOC | WRITE | EXEC), max(section.align, 1), data)

    def link(self) -> bytes:
        exported = [symbol for symbol in self.symbols if symbol.is_exported and symbol.shndx in self.kept]
        count = len(exported) + 1
        names, name_offsets = _string_table(symbol.name for symbol in exported)
        dynstr = _Piece(".dynstr", elf.SHT_STRTAB, ALLOC, 1, bytearray(names))
        dynsym = _Piece(".dynsym", elf.SHT_DYNSYM, ALLOC, 8, bytearray(elf.SYMBOL.size * count), 24, dynstr, info=1)
        one_chain = struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))
        hashes = _Piece(".hash", elf.SHT_HASH, ALLOC, 4, bytearray(one_chain), 4, dynsym)
        dynamic = _Piece(".dynamic", elf.SHT_DYNAMIC, ALLOC | WRITE, 8, bytearray(DYNAMIC.size), 16, dynstr)

        inputs = list(self.kept.values())
        notes = [piece for piece in inputs if piece.type == elf.SHT_NOTE]
        code = [piece for piece in inputs if piece.flags & EXEC]
        if not notes or not code:
            raise LinkError("the object holds no kernel")
        constants = [piece for piece in inputs if piece.type != elf.SHT_NOTE and not piece.flags & (WRITE | EXEC)]
        groups = {
            READ_ONLY: [*notes, dynsym, hashes, dynstr, *constants],
            READ_EXECUTE: code,
            READ_WRITE: [dynamic, *(piece for piece in inputs if piece.flags & WRITE)],
        }
        segments = [(PT_PHDR, READ_ONLY, FILE_HEADER_SIZE, SEGMENT.size * SEGMENT_COUNT, 8), *_place(groups)]
        segments.append((PT_DYNAMIC, READ_WRITE, dynamic.address, DYNAMIC.size, 8))
        segments.append((PT_NOTE, READ_ONLY, notes[0].address, notes[-1].end - notes[0].address, 4))

        self._relocate()
        dynsym.data[:] = self._symbol_table(exported, name_offsets)
        tags = {
            DT_SYMTAB: dynsym.address,
            DT_SYMENT: elf.SYMBOL.size,
            DT_STRTAB: dynstr.address,
            DT_STRSZ: len(names),
            DT_HASH: hashes.address,
        }
        dynamic.data[:] = DYNAMIC.pack(*(word for tag in tags.items() for word in tag), 0, 0)
        return self._write([piece for group in groups.values() for piece in group], segments)

    def _address(self, symbol: Symbol) -> int:
        return self.kept[symbol.shndx].address + symbol.value

    def _relocate(self) -> None:
        for section in self.sections:
            if section.type != elf.SHT_RELA or section.info not in self.kept:
                continue
            piece = self.kept[section.info]
            for offset, kind, index, addend in struct.iter_unpack("<QIIq", elf.contents(self.source, section)):
                symbol = self.symbols[index]
                if kind not in (REL32, REL64, REL32_LO, REL32_HI) or symbol.shndx not in self.kept:
                    raise LinkError(
                        f"relocation type {kind} against {symbol.name!r} needs ld.lld on the PATH; "
                        "or give functions and globals internal linkage or protected visibility"
                    )
                distance = self._address(symbol) + addend - (piece.address + offset)
                if kind == REL64:
                    struct.pack_into("<q", piece.data, offset, distance)
                else:
                    word = distance >> 32 if kind == REL32_HI else distance
                    struct.pack_into("<I", piece.data, offset, word & 0xFFFFFFFF)

    def _symbol_table(self, symbols: Sequence[Symbol], name_offsets: dict[str, int]) -> bytes:
        rows = [bytes(elf.SYMBOL.size)]
        for symbol in symbols:
            place = (self.kept[symbol.shndx].number, self._address(symbol), symbol.size)
            rows.append(elf.SYMBOL.pack(name_offsets[symbol.name], symbol.info, symbol.other, *place))
        return b"".join(rows)

    def _write(self, pieces: Sequence[_Piece], segments: Sequence[tuple[int, ...]]) -> bytes:
        named = [symbol for symbol in self.symbols if symbol.name and symbol.shndx in self.kept]
        named.sort(key=lambda symbol: not symbol.is_local)
        words = [*(symbol.name for symbol in named), *(piece.name for piece in pieces), ".symtab", ".strtab"]
        strings, offsets = _string_table(words)

        image = bytearray(pieces[-1].end)
        rows: list[tuple[int, ...]] = [(0,) * 10]
        for piece in pieces:
            image[piece.address : piece.end] = piece.data
            place = (piece.address, piece.address, len(piece.data))
            links = (piece.link.number if piece.link else 0, piece.info)
            rows.append((offsets[piece.name], piece.type, piece.flags, *place, *links, piece.align, piece.entry_size))

        def append(data: bytes) -> tuple[int, int]:
            image.extend(bytes(-len(image) % 8) + data)
            return len(image) - len(data), len(data)

        first_global = 1 + sum(symbol.is_local for symbol in named)
        where = append(self._symbol_table(named, offsets))
        rows.append((offsets[".symtab"], elf.SHT_SYMTAB, 0, 0, *where, len(rows) + 1, first_global, 8, elf.SYMBOL.size))
        rows.append((offsets[".strtab"], elf.SHT_STRTAB, 0, 0, *append(strings), 0, 0, 1, 0))
        table, _ = append(b"".join(elf.SECTION.pack(*row) for row in rows))

        image[:16] = self.source[:16]
        (flags,) = struct.unpack_from("<I", self.source, 48)
        struct.pack_into("<HHIQQQI", image, 16, ET_DYN, elf.EM_AMDGPU, 1, 0, FILE_HEADER_SIZE, table, flags)
        sizes = (FILE_HEADER_SIZE, SEGMENT.size, SEGMENT_COUNT, elf.SECTION.size, len(rows), len(rows) - 1)
        struct.pack_into("<6H", image, 52, *sizes)
        for index, (kind, access, start, size, align) in enumerate(segments):
            at = FILE_HEADER_SIZE + SEGMENT.size * index
            SEGMENT.pack_into(image, at, kind, access, start, start, start, size, size, align)
        return bytes(image)


def _place(groups: dict[int, list[_Piece]]) -> list[tuple[int, int, int, int, int]]:
    """Gives each piece its address and number, and returns a loadable segment for each kind of access."""
    segments = []
    start, end, number = 0, FILE_HEADER_SIZE + SEGMENT.size * SEGMENT_COUNT, 0
    for access, pieces in groups.items():
        for piece in pieces:
            number += 1
            piece.address, piece.number = end + -end % piece.align, number
            end = piece.end
        segments.append((PT_LOAD, access, start, end - start, PAGE))
        start = end = end + -end % PAGE
    return segments
