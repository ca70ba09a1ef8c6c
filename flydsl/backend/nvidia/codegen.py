"""LLVM IR to PTX, which the driver compiles when it loads it."""

from __future__ import annotations

import re
from dataclasses import replace

from flydsl.abi import KernelIR
from flydsl.backend.codegen import llvm
from flydsl.backend.codegen.binaries import BaseBackend, Binary
from flydsl.backend.codegen.pipeline import Pipeline
from flydsl.backend.codegen.resources import Usage

DATA_LAYOUT = "e-p6:32:32-i64:64-i128:128-i256:256-v16:16-v32:32-n16:32:64"
# A driver refuses PTX that is newer than itself, so a kernel asks for no more than its chip and its instructions need.
OLDEST_PTX = 80
_PTX_OF_CHIPS = {"sm_100": 86, "sm_120": 87}
_PTX_OF_INSTRUCTIONS = {
    r"st\.async": 81,
    r"\bmma\.sync\S*\.e[45]m[32]": 84,
    r"wgmma\S*\.(s8\.u8|u8\.s8)": 84,
}
_PTX_OF_ADA_CONVERSIONS = {r"e[45]m[32]x2": 81}


class CudaBackend(BaseBackend):
    vendor = "nvidia"
    assembly_suffix = "ptx"

    def machine(self) -> llvm.Machine:
        chip = "sm_90a" if self.target.arch == "sm_90" else self.target.arch  # wgmma and TMA need the "a" form
        features = f"+ptx{_PTX_OF_CHIPS.get(chip, OLDEST_PTX)}"
        provided = ("vprintf", "__assertfail", "malloc", "free")
        return llvm.Machine("nvptx64-nvidia-cuda", chip, features, DATA_LAYOUT, emits_objects=False, provided=provided)

    def machine_for(self, kernel: KernelIR) -> llvm.Machine:
        machine = self.machine()
        table = _PTX_OF_INSTRUCTIONS | (_PTX_OF_ADA_CONVERSIONS if self.target.arch == "sm_89" else {})
        needed = [version for pattern, version in table.items() if re.search(pattern, kernel.text)]
        features = re.sub(r"(?<=\+ptx)\d+", lambda least: str(max([int(least[0]), *needed])), machine.features)
        return replace(machine, features=features)

    def gpu_passes(self) -> Pipeline:
        return Pipeline().convert_gpu_to_nvvm()

    def finish(self, kernel: KernelIR, generated: llvm.Generated) -> Binary:
        usage = Usage(static_shared_bytes=kernel.static_shared_bytes)
        return Binary(generated.assembly.encode(), generated.assembly, usage)
