"""What a ROCm build of PyTorch hands the backend."""

import os
import subprocess
import sys

SCRIPT = """
import torch, flydsl.torch

torch.version.hip = "7.2"
x, c = torch.empty(2, 4, 8, 8, device="meta"), torch.empty(4, device="meta")
norm = lambda x, c: torch.miopen_batch_norm(x, c, c, c, c, False, 0.1, 1e-5)[0].relu()
with torch.no_grad(), flydsl.torch.record() as report:
    torch.compile(norm, backend="flydsl", options={"fallback": False})(x, c)
assert [len(program.kernels) for program in report.programs] == [1]
"""


def test_miopens_batch_norm_fuses_in_a_process_that_has_not_imported_inductor():
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}  # PyTorch would ask AMD's libraries about an NVIDIA card
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=no_gpu, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
