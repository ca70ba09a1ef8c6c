"""LLVM IR to a linked code object."""

from __future__ import annotations

import re

from flydsl.abi import KernelIR
from flydsl.backend import llvm
from flydsl.backend.amd.linker import link
from flydsl.backend.codegen import BaseBackend, Binary
from flydsl.backend.pipeline import Pipeline
from flydsl.backend.resources import Usage
from flydsl.errors import CompileError

DATA_LAYOUT = (
    "e-p:64:64-p1:64:64-p2:32:32-p3:32:32-p4:64:64-p5:32:32-p6:32:32-p7:160:256:256:32-p8:128:128:128:48"
    "-p9:192:256:256:32-i64:64-v16:16-v24:32-v32:32-v48:64-v96:128-v192:256-v256:256-v512:512-v1024:1024"
    "-v2048:2048-n32:64-S32-A5-G1-ni:7:8:9"
)


class RocmBackend(BaseBackend):
    vendor = "amd"
    assembly_suffix = "s"

    def machine(self) -> llvm.Machine:
        return llvm.Machine("amdgcn-amd-amdhsa", self.target.arch, "", DATA_LAYOUT, emits_objects=True)

    def gpu_passes(self) -> Pipeline:
        return Pipeline().convert_gpu_to_rocdl(chipset=self.target.arch)

    def finish(self, kernel: KernelIR, generated: llvm.Generated) -> Binary:
        return Binary(link(generated.object), generated.assembly, _usage(kernel, generated.assembly))


def _usage(kernel: KernelIR, assembly: str) -> Usage:
    """Reads the metadata that ends the assembly, which is the code object's note in text."""
    metadata = assembly.rpartition("\t.amdgpu_metadata")[2]
    counts = {name: int(value) for name, value in re.findall(r"\.(\w+): +(\d+)$", metadata, re.MULTILINE)}
    if "vgpr_count" not in counts:
        raise CompileError(f"{kernel.name} is not marked as a kernel")
    return Usage(
        registers=counts["vgpr_count"],
        scalar_registers=counts["sgpr_count"],
        spills=counts.get("vgpr_spill_count", 0) + counts.get("sgpr_spill_count", 0),
        scratch_bytes=counts["private_segment_fixed_size"],
        static_shared_bytes=counts["group_segment_fixed_size"],
    )
