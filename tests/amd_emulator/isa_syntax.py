"""Reads an instruction's name, operands and modifiers from LLVM's text."""

import json
import re

from tests.amd_emulator.isa_state import AGPR, EXEC, M0, MASK32, NULL, VCC
from tests.amd_emulator.pcode import (
    Unsupported,
    bits,
    const,
)

SPECIAL = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (107, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (127, 1),
    "m0": (M0, 1),
    "null": (NULL, 2),
}


class Operand:
    def __init__(self, text):
        self.neg = self.abs = self.sext = self.high = False
        self.half = text.rstrip("|").endswith((".l", ".h"))
        if re.match(r"-[^\d]|neg\(", text):
            self.neg, text = True, text[1:] if text[0] == "-" else text[4:-1]
        if text[0] == "|":
            self.abs, text = True, text[1:-1]
        if m := re.fullmatch(r"(sext|lit|lit64)\((.*)\)", text):
            self.sext, text = m[1] == "sext", m[2]
        self.text, self.file, self.index, self.count = text, None, 0, 1
        self._constants = {}
        if m := re.fullmatch(r"(v|a|s|ttmp)(?:(\d+)(\.[lh])?|\[(\d+):(\d+)\])", text):
            first = int(m[2] or m[4])
            self.file, self.high = "v" if m[1] in "va" else "s", m[3] == ".h"
            self.index, self.count = first + {"a": AGPR, "ttmp": 108}.get(m[1], 0), int(m[5] or first) - first + 1
        elif text in SPECIAL:
            self.file, (self.index, self.count) = "s", SPECIAL[text]

    def constant(self, kind):
        if kind not in self._constants:
            self._constants[kind] = self._parse_constant(kind)
        return self._constants[kind]

    def _parse_constant(self, kind):
        if not re.match(r"-?\d", self.text):
            raise Unsupported(f"operand {self.text}")
        if "." in self.text:
            n = 64 if kind.endswith("64") else 16 if kind == "f16" else 32
            return bits(const(float(self.text), "f", n)) >> (16 if kind == "bf16" else 0)
        value = int(self.text, 0)
        if self.text.startswith("0x") and value <= MASK32:  # a 32-bit literal in a 64-bit operand
            value = value << 32 if kind == "f64" else (value ^ 2**31) - 2**31 if kind == "i64" else value
        return const(value, "i", 64).a


class Instruction:
    def __init__(self, text):
        full, _, rest = text.strip().partition(" ")
        self.name = re.sub(r"(_e32|_e64|_sdwa|_dpp)+$", "", full)
        self.suffixed = self.name != full
        self.mods, self.ops = {}, []
        for word in re.findall(r"(?:[^\s,(\[]|\([^)]*\)|\[[^\]]*\])+", rest):
            if m := re.fullmatch(
                r"(\w+):(.*)|(offen|idxen|lds|clamp|glc|slc|dlc|sc[01]|nt|nv|gds|tfe|scale_offset"
                r"|row_mirror|row_half_mirror|matrix_[ab]_reuse)",
                word,
            ):
                value = m[2] or "1"
                self.mods[m[1] or m[3]] = (
                    json.loads(value) if value[0] == "[" else int(value, 0) if re.match(r"-?\d", value) else value
                )
            else:
                self.ops.append(Operand(word))
