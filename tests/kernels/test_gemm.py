import os

import pytest
import torch
import torch.nn.functional as F

from flydsl import ArgumentError
from flydsl.kernels import gemm
from flydsl.schedule import MmaTile
from tests.support.graphs import plans
from tests.support.library import close, e4m3, randint, randn, wide

M, N, K = 37, 50, 96
X, WEIGHT, BIAS = randn(M, K), randn(N, K, scale=0.2), randn(N)
FP8_SUMS = 1e-3  # Hopper's tensor cores keep about 14 bits of a sum of FP8 products


def scales(*shape, seed=0):
    return randn(*shape, dtype=torch.float32, seed=seed).abs() + 0.5


@pytest.mark.emulated
def test_batched_product(target):
    a, b = randn(2, 1, 19, 33), randn(3, 33, 21)
    close(gemm.matmul(a, b), a.double() @ b.double())


@pytest.mark.emulated
def test_linear(target):
    close(gemm.linear(X, WEIGHT, BIAS, "gelu_tanh"), F.gelu(F.linear(*wide(X, WEIGHT, BIAS)), approximate="tanh"))


@pytest.mark.emulated
@pytest.mark.skipif(
    os.environ.get("HIP_EMULATOR_ARCH") in ("gfx950", "gfx1250"), reason="the instruction is not emulated"
)
def test_fp8_with_row_scales(target):
    x, weight, down, across = X.to(e4m3(target)), WEIGHT.to(e4m3(target)), scales(M, 1), scales(N)
    expected = F.linear(x.double() * down, weight.double() * across[:, None], BIAS.double())
    close(gemm.scaled_linear(x, weight, down, across, BIAS), expected, slack=FP8_SUMS)


@pytest.mark.parametrize("target", ["sm_90"])
def test_int8_products(target):
    x, weight = (randint(-128, 128, rows, K, dtype=torch.int8, seed=rows) for rows in (M, N))
    sums, scale = x.int() @ weight.int().T, scales()
    assert torch.equal(gemm.matmul(x, weight.T), sums)
    result = gemm.scaled_linear(x, weight, scale, scale, out_dtype=torch.float32)
    close(result, sums.double() * scale * scale, torch.float32)


@pytest.mark.emulated
def test_fp8_with_ragged_block_scales(target):
    x, weight, down, across = X.to(e4m3(target)), WEIGHT.to(e4m3(target)), scales(M, 2), scales(2, 2)
    left = x.float() * down.repeat_interleave(64, 1)[:, :K]
    right = weight.float() * torch.kron(across, torch.ones(32, 64))[:N, :K]
    result = gemm.block_scaled_linear(x, weight, down, across, x_block=(1, 64), weight_block=(32, 64))
    close(result, F.linear(*wide(left.bfloat16(), right.bfloat16())))


@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize(("m", "x_block", "tile"), [(M, (1, 128), (128, 64)), (300, (3, 256), (256, 128))])
def test_block_scales_at_the_rate_of_fp8(target, m, x_block, tile):
    n, k = 136, 272
    x, weight, bias = randn(m, k).to(torch.float8_e4m3fn), randn(n, k).to(torch.float8_e5m2), randn(n)
    down, across = scales(-(-m // x_block[0]), -(-k // x_block[1])), scales(-(-n // 128), 3, seed=1)
    left = x.double() * torch.kron(down, torch.ones(x_block))[:m, :k]
    right = weight.double() * torch.kron(across, torch.ones(128, 128))[:n, :k]
    plan = MmaTile(bm=tile[0], bn=tile[1])  # only a large product would choose these
    program = gemm.block_scaled_linear.compile(
        x, weight, down, across, bias, x_block, schedule=lambda s: s["out"].plan(plan)
    )
    assert [kernel.plan.bk for kernel in program.kernels] == [128]
    close(program(x, weight, down, across, bias), F.linear(left, right, bias.double()), slack=FP8_SUMS)


@pytest.mark.emulated
def test_int8_weight(target):
    weight, scale = randint(-128, 128, N, K, dtype=torch.int8), scales(N) / 128
    expected = F.linear(X[:3].double(), weight.double() * scale[:, None], BIAS.double()).relu()
    close(gemm.int8_linear(X[:3], weight, scale, BIAS, "relu"), expected)


@pytest.mark.parametrize(("rows", "zeros"), [(3, None), (M, randint(0, 16, N, 3, dtype=torch.uint8))])
@pytest.mark.emulated
def test_int4_weight(target, rows, zeros):
    codes, scale = randint(0, 16, N, K, dtype=torch.uint8), scales(N, 3).bfloat16()
    packed = gemm.pack_int4(codes)
    assert torch.equal(packed.view(torch.uint8), codes[:, ::2] | codes[:, 1::2] << 4)
    centred = codes.float() - (8 if zeros is None else zeros.repeat_interleave(32, 1))
    weight = (centred * scale.repeat_interleave(32, 1)).bfloat16()
    close(gemm.int4_linear(X[:rows], packed, scale, zeros), F.linear(*wide(X[:rows], weight)))


@pytest.mark.parametrize(
    ("target", "rows", "dtype", "zeros"),
    [("sm_90", 3, torch.bfloat16, None), ("sm_90", 19, torch.bfloat16, 256), ("sm_80", 16, torch.float16, 16)],
)
def test_int4_weight_streams_past_few_rows(target, rows, dtype, zeros):
    n, k = 36, 1152
    x, bias = randn(1, rows, k, dtype=dtype), randn(n)
    codes, scale = randint(0, 16, n, k, dtype=torch.uint8), scales(n, k // 96).to(dtype)
    zeros = zeros and randint(0, zeros, n, k // 96, dtype=torch.uint8)
    centred = codes.float() - (8 if zeros is None else zeros.repeat_interleave(96, 1))
    weight = (centred * scale.repeat_interleave(96, 1)).to(dtype)
    operands = x, (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32), scale, zeros, bias, "relu"
    assert plans(gemm.int4_linear.compile(*operands)) == ["KernelCall"]
    close(gemm.int4_linear(*operands), F.linear(*wide(x, weight, bias)).relu(), dtype)


BYTES = torch.zeros(M, K, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gemm.matmul(X, WEIGHT), r"b: expected shape \(..., 96, N\), got \(50, 96\)"),
        (lambda: gemm.linear(X, WEIGHT.half()), "weight: float16 is not supported; use one of bfloat16"),
        (lambda: gemm.linear(X, WEIGHT, None, "tanh"), "activation: 'tanh' is not supported; use one of None, 'relu'"),
        (lambda: gemm.scaled_linear(BYTES, BYTES, scales(1, M), scales()), "x_scale: expected one scale, or"),
        (lambda: gemm.block_scaled_linear(BYTES, BYTES, scales(M, 2), scales(1, 1)), r"x_scale: .* \(37, 1\)"),
        (lambda: gemm.int4_linear(X, randint(0, 9, N, 12), scales(N, 5)), "scales: 5 groups do not divide K"),
        (lambda: gemm.pack_int4(randint(0, 9, N, 12)), "codes: K must be a positive multiple of 8, not 12"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
