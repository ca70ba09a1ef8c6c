"""A wave's registers, the memories that it can reach, and its faults."""

import numpy as np

from tests.amd_emulator.pcode import (
    I64,
    U64,
)

MASK32, EXEC, VCC, M0, NULL, AGPR, POISON = 0xFFFFFFFF, 126, 106, 124, 128, 1024, 0xFF


class Fault(Exception):
    """The kernel did something that is an error, or undefined, on hardware."""


class Trap(Fault):
    """The kernel executed s_trap, as a failed assertion does."""


class Timeout(Fault):
    """A wave used up its budget of instructions."""


class Memory:
    """Bytes at [base, base + len); `valid` marks those a kernel may touch."""

    def __init__(self, name, data, base=0, valid=None):
        self.name, self.data, self.base, self.valid = name, data, base, valid

    def locate(self, address, size):
        at = (address - self.base)[:, None] + np.arange(size)
        if at.size and (
            at.min() < 0 or at.max() >= len(self.data) or (self.valid is not None and not self.valid[at].all())
        ):
            inside = (at >= 0) & (at < len(self.data))
            if self.valid is not None:
                inside &= self.valid[np.where(inside, at, 0)]
            raise Fault(f"{self.name} access of {size} bytes out of bounds at {int(address[~inside.all(1)][0]):#x}")
        return at


class Wave:
    def __init__(self, size, lanes, memory, lds, scratch_size):
        self.size, self.memory, self.lds, self.scratch_size = size, memory, lds, scratch_size
        self.lane, self.scc, self.pc, self._mask = np.arange(size), 0, 0, (None, None)
        self.v, self.s = np.full((AGPR + 256, size), MASK32, np.uint32), [0] * 130
        self.scratch = Memory("scratch", np.full(size * scratch_size, POISON, np.uint8))
        self.set_scalar(EXEC, 2, (1 << lanes) - 1)

    def scalar(self, index, count=1):
        return self.s[index] | self.s[index + 1] << 32 if count > 1 else self.s[index]

    def set_scalar(self, index, count, value):
        if index != NULL:
            self.s[index : index + count] = [value >> 32 * i & MASK32 for i in range(count)]

    def lane_mask(self, index):
        return self.scalar(index, self.size // 32)

    @property
    def active(self):
        if self._mask[0] != (value := self.lane_mask(EXEC)):
            self._mask = value, U64(value).astype(I64) >> self.lane & 1 == 1
        return self._mask[1]

    def read(self, op, kind="b32"):
        if op.file == "v":
            a = self.v[op.index].astype(I64)
            return a | self.v[op.index + 1].astype(I64) << 32 if op.count > 1 else a >> 16 if op.high else a
        if op.file == "s":
            return U64(self.scalar(op.index, op.count)).astype(I64)
        return I64(self.scc) if op.text == "src_scc" else op.constant(kind)

    def write(self, op, value, mask=None):
        if op.file == "s":
            return self.set_scalar(op.index, op.count, int(np.ravel(value)[0]))
        for i in range(op.count):
            np.copyto(self.v[op.index + i], value >> 32 * i, "unsafe", self.active if mask is None else mask)

    def read_bytes(self, op):
        return np.ascontiguousarray(self.v[op.index : op.index + op.count].T).view(np.uint8)

    def write_bytes(self, op, data):
        np.copyto(
            self.v[op.index : op.index + op.count], np.ascontiguousarray(data).view(np.uint32).T, where=self.active
        )
