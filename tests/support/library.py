"""Helpers for tests of `flydsl.kernels`, whose references are PyTorch's in float64."""

import torch

from flydsl.targets import TARGETS


def randn(*shape, dtype=torch.bfloat16, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    return (torch.randn(shape, generator=generator) * scale).to(dtype)


def randint(low, high, *shape, dtype=torch.int32, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def wide(*tensors):
    return [None if x is None else x.double() for x in tensors]


def e4m3(target):
    return torch.float8_e4m3fnuz if TARGETS[target].fp8 == "fnuz" else torch.float8_e4m3fn


def close(actual, expected, dtype=torch.bfloat16, slack=1e-5):
    """Allows one rounding to `dtype`, and `slack` times the largest value for what came before it."""
    assert actual.dtype == dtype
    largest = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps, atol=slack * largest)
