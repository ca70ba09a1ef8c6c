"""LLVM IR to PTX, which the driver compiles when it loads it."""

from __future__ import annotations

from flydsl.abi import KernelIR
from flydsl.backend.codegen import llvm
from flydsl.backend.codegen.binaries import BaseBackend, Binary
from flydsl.backend.codegen.pipeline import Pipeline
from flydsl.backend.codegen.resources import Usage

DATA_LAYOUT = "e-p6:32:32-i64:64-i128:128-i256:256-v16:16-v32:32-n16:32:64"
CHIPS = {"sm_90": ("sm_90a", "+ptx85")}  # wgmma and TMA need the "a" form
CHIPS |= {f"sm_{n}": (f"sm_{n}", f"+ptx{v}") for n, v in ((80, 80), (86, 80), (89, 84), (100, 86), (120, 87))}


class CudaBackend(BaseBackend):
    vendor = "nvidia"
    assembly_suffix = "ptx"

    def machine(self) -> llvm.Machine:
        chip, features = CHIPS[self.target.arch]
        provided = ("vprintf", "__assertfail", "malloc", "free")
        return llvm.Machine("nvptx64-nvidia-cuda", chip, features, DATA_LAYOUT, emits_objects=False, provided=provided)

    def gpu_passes(self) -> Pipeline:
        return Pipeline().convert_gpu_to_nvvm()

    def finish(self, kernel: KernelIR, generated: llvm.Generated) -> Binary:
        usage = Usage(static_shared_bytes=kernel.static_shared_bytes)
        return Binary(generated.assembly.encode(), generated.assembly, usage)
