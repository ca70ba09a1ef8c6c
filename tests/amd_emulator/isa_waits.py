"""Wait counters. A memory instruction takes effect at once here, but counts as unfinished until a wait covers it.

It is a fault to read or overwrite a register that an unfinished load writes, or an LDS byte that an unfinished load
into LDS writes. A wave's own LDS accesses happen in order. Those that are unfinished when it reaches a barrier are
not ordered before what the other waves do next.
"""

import re
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from tests.amd_emulator.isa_state import NULL, VCC, Fault, Memory
from tests.amd_emulator.isa_syntax import Instruction

_FIRST_VECTOR = 256  # in a set of registers, the scalar ones come first


class MissingWait(Fault):
    """The kernel used a register or LDS before the wait that makes it ready."""


class Queue(NamedTuple):
    """Instructions of one `kind` that share a `counter`. Unless they finish `in_order`, only a wait for 0 tells."""

    counter: str
    kind: str
    in_order: bool = True


class Access(NamedTuple):
    """An unfinished instruction: the registers that it loads, and the LDS that it "reads", "writes" or "fills"."""

    text: str
    registers: int
    lds: np.ndarray | None
    verb: str | None


class Lds(Memory):
    """Each byte has a bit for each wave that `fills` it, and that still `reads` or `writes` it at the last barrier."""

    def __init__(self, data):
        super().__init__("LDS", data)
        self.located, self.at_barrier = [], []
        self.waves = {verb: np.zeros(len(data), np.uint32) for verb in ("fills", "reads", "writes")}

    def locate(self, address, size):
        self.located.append(at := super().locate(address, size))
        return at

    def meet(self, waves):
        """These waves have reached a barrier, and any others have ended."""
        if self.at_barrier:
            for marks in self.waves.values():
                marks[:] = 0
        self.at_barrier = [(w.counters.bit, access) for w in waves for access in w.counters.unfinished if access.verb]
        for bit, access in self.at_barrier:
            if access.verb == "fills":
                self.waves["fills"][access.lds] |= bit
            self.waves["reads" if access.verb == "reads" else "writes"][access.lds] |= bit


class Counters:
    """The unfinished instructions of the wave with this `number` in its workgroup."""

    def __init__(self, number, lds):
        self.bit, self.lds, self.queues, self.registers = np.uint32(1 << number), lds, defaultdict(deque), 0

    @property
    def unfinished(self):
        return [access for accesses in self.queues.values() for access in accesses]

    def wait(self, counts):
        filled = False
        for queue, accesses in self.queues.items():
            if (count := counts.get(queue.counter)) is not None and (queue.in_order or count == 0):
                while len(accesses) > count:
                    if (access := accesses.popleft()).verb == "fills":
                        self.lds.waves["fills"][access.lds] &= ~self.bit
                        filled = True
        self.registers = 0
        for access in self.unfinished:
            self.registers |= access.registers
            if filled and access.verb == "fills":
                self.lds.waves["fills"][access.lds] |= self.bit

    def check_registers(self, used, loaded, queues):
        """A load may follow another into the same registers, if the two finish in order."""
        for queue, accesses in self.queues.items():
            forbidden = used if queue in queues and queue.in_order else used | loaded
            if access := next((access for access in accesses if access.registers & forbidden), None):
                raise MissingWait(f"missing wait on {queue.counter}: a register is still to come from `{access.text}`")

    def check_lds(self, at, verb):
        marks, others = self.lds.waves, ~self.bit
        if (early := marks["fills"][at] & others if verb == "fills" else marks["fills"][at]).any():
            raise MissingWait(f"missing wait: LDS byte {at[early != 0][0]:#x} is still to come from a load into LDS")
        for did in (("writes",) if verb == "reads" else ("writes", "reads")) if self.lds.at_barrier else ():
            if (early := marks[did][at] & others).any():
                byte = at[early != 0][0]
                culprits = (access for bit, access in self.lds.at_barrier if bit != self.bit and byte in access.lds)
                text = next(access.text for access in culprits if (access.verb == "reads") == (did == "reads"))
                raise MissingWait(
                    f"missing wait before a barrier: another wave's `{text}` still {did} LDS byte {byte:#x}"
                )


def _registers(operands):
    """A set of registers, as two bits for each, since the halves of one can be loaded apart."""
    found = 0
    for op in operands:
        if op.file and (op.file, op.index) != ("s", NULL):
            halves = 1 << op.high if op.half else 4**op.count - 1
            found |= halves << 2 * (op.index + _FIRST_VECTOR * (op.file == "v"))
    return found


def _counts(text):
    """What a wait lets stay unfinished, by counter."""
    name, _, rest = text.partition(" ")
    if name == "s_waitcnt":
        return {counter: int(count) for counter, count in re.findall(r"(\w+)\((\d+)\)", rest)}
    counters = re.findall(r"[a-z]+cnt", name.removeprefix("s_waitcnt"))
    number = int(rest.split()[-1], 0) if counters else 0
    return dict(zip(counters, (number >> 8, number & 0xFF) if len(counters) == 2 else (number,), strict=False))


def _queues(family, name, returns):
    is_split = family == "gfx12"
    lds = "dscnt" if is_split else "lgkmcnt"
    loads, stores = {"gfx9": ("vmcnt", "vmcnt"), "gfx11": ("vmcnt", "vscnt"), "gfx12": ("loadcnt", "storecnt")}[family]
    memory = loads if returns or name == "global_inv" else stores
    if name.startswith("s_load"):
        return (Queue("kmcnt" if is_split else "lgkmcnt", "scalar", in_order=False),)
    if name.startswith("ds_"):
        return (Queue(lds, "LDS"),)
    if name.startswith("flat_") and not is_split:
        return Queue(memory, "flat", in_order=False), Queue(lds, "flat", in_order=False)
    if re.match(r"(global|buffer|scratch|flat)_(load|store|atomic|wb)|global_inv", name):
        return (Queue(memory, "memory"),)
    return ()


def counted(family, text, step):
    """`step`, which executes the instruction `text`, with the wait counters kept and checked."""
    if text.startswith("s_wait"):
        counts = _counts(text)
        return lambda w: w.counters.wait(counts)
    inst, *paired = map(Instruction, text.split(" :: "))
    name, mods, operands = inst.name, inst.mods, [op for each in (inst, *paired) for op in each.ops]
    fills = "lds" in mods or "_load_lds" in name
    swaps = "_rtn" in name or ("atomic" in name and ("sc0" in mods or "glc" in mods or "RETURN" in mods.get("th", "")))
    reads = bool(re.match(r"\w+_load|ds_(read|b?permute|swizzle)", name))
    queues = _queues(family, name, reads or swaps)
    loaded = _registers(operands[:1]) if queues and (reads or swaps) and not fills else 0
    used = _registers(operands[bool(loaded) and not name.startswith("buffer_atomic") :])
    if re.search(r"cbranch_vcc|dual_cndmask|div_fmas", text):
        used |= 3 << 2 * VCC
    is_lds = name.startswith("ds_") and not re.match(r"ds_(b?permute|swizzle)", name)
    verb = "fills" if fills else None if not is_lds else "reads" if reads else "writes"

    def checked(w):
        counters, at = w.counters, None
        if counters.registers & (used | loaded):
            counters.check_registers(used, loaded, queues)
        stop = step(w)
        if verb:
            at = np.concatenate([np.zeros(0, int), *(each.ravel() for each in w.lds.located)])
            w.lds.located.clear()
            counters.check_lds(at, verb)
            if fills:
                w.lds.waves["fills"][at] |= counters.bit
        for queue in queues:
            accesses = counters.queues[queue]
            if accesses or loaded or verb:  # a store matters only for its place behind a load
                accesses.append(Access(text, loaded, at, verb))
        counters.registers |= loaded
        if stop == "end":
            counters.wait({queue.counter: 0 for queue in counters.queues})
        return stop

    return checked
