"""LLVM IR to a linked code object."""

from __future__ import annotations

from dataclasses import replace

from flydsl.abi import KernelIR
from flydsl.backend.amd.elf import SHT_NOTE, contents, read_sections
from flydsl.backend.amd.linker import link
from flydsl.backend.codegen import llvm
from flydsl.backend.codegen.binaries import BaseBackend, Binary
from flydsl.backend.codegen.pipeline import Pipeline
from flydsl.backend.codegen.resources import Usage
from flydsl.errors import CompileError

DATA_LAYOUT = (
    "e-p:64:64-p1:64:64-p2:32:32-p3:32:32-p4:64:64-p5:32:32-p6:32:32-p7:160:256:256:32-p8:128:128:128:48"
    "-p9:192:256:256:32-i64:64-v16:16-v24:32-v32:32-v48:64-v96:128-v192:256-v256:256-v512:512-v1024:1024"
    "-v2048:2048-n32:64-S32-A5-G1-ni:7:8:9"
)
# These read every lane, but LLVM 22 does not mark all of their machine instructions as convergent. It then sinks one
# into the branch that uses its result, such as a masked store, where some of those lanes are off.
IMMOVABLE = ("llvm.amdgcn.wmma", "llvm.amdgcn.mfma.scale")
# gfx950 needs 20 wait states after this one, and LLVM 22 overlooks a reader that comes after exactly 19. A no-op before
# every instruction makes up the last one.
LONGEST_MFMA = "llvm.amdgcn.mfma.scale.f32.32x32x64"
_PADDING = "-amdgpu-snop-padding"
# A pipelined loop starts as it ends, and LLVM moves the work that both share into the loop's head. If that kept the
# test there, the loop would copy all its accumulators in every turn.
_SCHEDULED = ("llvm.amdgcn.mfma", "llvm.amdgcn.sched.barrier")


class RocmBackend(BaseBackend):
    vendor = "amd"
    assembly_suffix = "s"

    def machine(self) -> llvm.Machine:
        # Where three-operand instructions take DPP, LLVM 22 can fold a shuffle into v_mad_co_u64_u32, which does not.
        folding = f"-amdgpu-dpp-combine={int(self.target.arch.startswith('gfx9'))}"
        return llvm.Machine(
            "amdgcn-amd-amdhsa",
            self.target.arch,
            "",
            DATA_LAYOUT,
            emits_objects=True,
            immovable=IMMOVABLE,
            options=(folding, f"{_PADDING}=0"),
        )

    def machine_for(self, kernel: KernelIR) -> llvm.Machine:
        machine = self.machine()
        if all(name in kernel.text for name in _SCHEDULED):
            machine = replace(machine, loop_head=512)
        return replace(machine, options=(*machine.options, f"{_PADDING}=1")) if LONGEST_MFMA in kernel.text else machine

    def gpu_passes(self) -> Pipeline:
        return Pipeline().convert_gpu_to_rocdl(chipset=self.target.arch)

    def finish(self, kernel: KernelIR, generated: llvm.Generated) -> Binary:
        return Binary(link(generated.object), generated.assembly, _usage(kernel, generated.object))


def _count(metadata: bytes, key: str) -> int | None:
    """In MessagePack a short key follows its length. A count is a byte below 128, or 1 to 8 bytes after a tag."""
    _, found, value = metadata.partition(bytes([0xA0 + len(key)]) + key.encode())
    if not found:
        return None
    return value[0] if value[0] < 0x80 else int.from_bytes(value[1 : 1 + (1 << value[0] - 0xCC)], "big")


def _usage(kernel: KernelIR, elf: bytes) -> Usage:
    metadata = b"".join(contents(elf, section) for section in read_sections(elf) if section.type == SHT_NOTE)
    if (registers := _count(metadata, ".vgpr_count")) is None:
        raise CompileError(f"{kernel.name} is not marked as a kernel")
    return Usage(
        registers=registers,
        scalar_registers=_count(metadata, ".sgpr_count"),
        spills=sum(_count(metadata, f".{kind}_spill_count") or 0 for kind in ("vgpr", "sgpr")),
        scratch_bytes=_count(metadata, ".private_segment_fixed_size"),
        static_shared_bytes=_count(metadata, ".group_segment_fixed_size") or 0,
    )
