import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
from benchmarks.amd_code import main_loop
from benchmarks.amd_gemm import PEER
from flydsl import ArgumentError, TargetError
from flydsl.backend import simulator
from flydsl.kernels import gemm
from tests.support.library import close, randint, randn, wide

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
on_cdna = pytest.mark.parametrize("target", ["gfx942", "gfx950"])


@on_cdna
@pytest.mark.emulated
def test_ragged_tiles_and_an_odd_number_of_steps(target):
    x, weight = randn(131, 256)[:, :192], randn(144, 192)
    close(gemm.preshuffled_linear(x, gemm.preshuffle(weight)), F.linear(*wide(x, weight)))


@on_cdna
def test_no_bank_conflicts(target, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    x, weight = randn(128, 256, dtype=torch.float16), randn(128, 256, dtype=torch.float16, seed=1)
    shuffled = gemm.preshuffle(weight)
    with simulator.session() as run:
        close(gemm.preshuffled_linear(x, shuffled, torch.float32), F.linear(*wide(x, weight)), torch.float32)
    assert run.total.shared_requests and not run.total.bank_conflicts


def mxfp4(rows, k):
    codes, scales = randint(0, 16, rows, k, seed=rows), randint(124, 131, rows, k // 32, seed=rows + 1)
    values = torch.cat([E2M1, -E2M1])[codes] * 2.0 ** (scales - 127).repeat_interleave(32, 1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), scales.byte(), values


@pytest.mark.parametrize("target", ["gfx950"])
def test_mxfp4(target):
    (x, x_scales, left), (weight, scales, right) = mxfp4(133, 768), mxfp4(176, 768)
    result = gemm.mxfp4_linear(x, gemm.preshuffle(weight), x_scales, gemm.preshuffle_scales(scales), torch.float32)
    close(result, F.linear(left, right), torch.float32)


@pytest.mark.parametrize(("chip", "dtype"), PEER)
def test_the_main_loop_is_as_lean_as_the_peers(chip, dtype):
    x, weight = fg.spec((4096, 4096), dtype), fg.spec((256, 65536), dtype)
    (kernel,) = gemm.preshuffled_linear.compile(x, weight, target=chip).kernels
    loop, (instructions, matrix, valu, registers) = main_loop(kernel.assembly), PEER[chip, dtype]
    assert loop.matrix == matrix and loop.instructions <= instructions and loop.valu <= valu
    assert kernel.resources.registers <= registers and not kernel.resources.spills


def test_refusals():
    x, weight = randn(4, 64), randn(1, 1024)
    with pytest.raises(TargetError, match="runs on gfx942 and gfx950, not on sm_90"):
        gemm.preshuffled_linear.compile(x, weight, target="sm_90")
    with pytest.raises(ArgumentError, match=r"weight: expected shape \(N / 16, 1024\), got \(16, 64\)"):
        gemm.preshuffled_linear(x, randn(16, 64))
    with pytest.raises(ArgumentError, match="weight: the length of a row must be a positive multiple of 64, not 32"):
        gemm.preshuffle(randn(16, 32))
