"""Each lowering against eager PyTorch, with the graph evaluated by NumPy."""

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.usefixtures("without_kernels")
FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac isfinite isinf isnan
log log10 log1p log2 logical_not nan_to_num neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt square
tan tanh trunc"""
BINARY = """add atan2 copysign div eq fmax fmin fmod ge gt hypot le logaddexp logical_and logical_xor lt maximum
minimum mul ne pow remainder sub"""


def with_specials(dtype):
    specials = torch.tensor([0.0, -0.0, 0.5, 1.0, -1.0, 2.5, float("inf"), float("-inf"), float("nan")])
    return torch.cat([specials, torch.randn(23) * 2]).to(dtype)


@FLOATS
def test_unary(matches_eager, dtype):
    functions = [getattr(torch, name) for name in UNARY.split()]
    functions += [F.silu, F.softplus, F.elu, F.leaky_relu, F.hardtanh, F.mish]
    matches_eager(lambda x: [function(x) for function in functions], with_specials(dtype))


@FLOATS
def test_binary(matches_eager, dtype):
    functions = [getattr(torch, name) for name in BINARY.split()]
    x = with_specials(dtype)
    matches_eager(lambda a, b: [function(a, b) for function in functions], x[:, None].clone(), x)


@FLOATS
def test_scalars(matches_eager, dtype):
    def function(x, y):
        powers = x**2, x**3, x**-2, x.abs() ** 0.5, 2**x
        divided = x / 3, 3 / x, x // 0.75, x % -0.75, x.div(y, rounding_mode="trunc")
        activations = F.gelu(x), F.gelu(x, approximate="tanh"), x.clamp(-0.3, 0.4), x.masked_fill(y > 0, -0.1)
        return x * 0.1, 1 - x, torch.add(x, y, alpha=0.3), x.lerp(y, 0.25), *powers, *divided, *activations

    matches_eager(function, torch.randn(5, 7, dtype=dtype), torch.randn(7, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64], ids=str)
def test_integers(matches_eager, dtype):
    def function(a, b):
        divided = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b
        bits = a & b, a | 3, a ^ b, ~a, a << b, a >> b
        return a * b + 100, -a, a.abs(), a.sign(), a**2, a.pow(b), a * 0.5, a.sum(0), a.prod(1), *divided, *bits

    a, b = torch.randint(-100, 100, (6, 9)).to(dtype), torch.tensor([-70, -3, -1, 1, 2, 5, 8, 64, 99]).to(dtype)
    matches_eager(function, a, b)


def test_promotion(matches_eager):
    def function(half, brain, integer, scalar, flag):
        mixed = half + brain, integer * half, half * scalar, integer + scalar, flag + flag, flag * 2, flag + 0.5
        return *mixed, torch.where(flag, integer, brain), torch.cat([integer, half]), flag > ~flag, flag.sum()

    floats = torch.randn(8).half(), torch.randn(8).bfloat16()
    matches_eager(function, *floats, torch.arange(8).int(), torch.tensor(1.5).double(), torch.randn(8) > 0)


def test_conversions_are_eagers():
    def function(x):
        narrow = [(x * 9).to(dtype).view(torch.uint8) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
        return x.to(torch.uint8), x.to(torch.int16), x.bool(), x.half(), x.view(torch.int32), *narrow

    x = torch.randn(64) * 50
    results = torch.compile(function, backend="flydsl", options={"fallback": False})(x)
    torch.testing.assert_close(results, function(x), rtol=0, atol=0)


@FLOATS
def test_reductions(matches_eager, dtype):
    def function(x, weight):
        plain = x.sum(), x.sum((0, 2), keepdim=True), x.mean(1), x.prod(1), x.amax((1, 2)), x.min(), x.norm(dim=1)
        spread = x.var(2), x.std((0, 1), correction=0), *torch.var_mean(x, 1), x.logsumexp(0)
        found = *x.max(1), *x.min(2, keepdim=True), x.argmax(), x.argmin(1), (x > 1).any(0), (x > -1).all()
        rows = x.softmax(1), x.log_softmax(-1), F.layer_norm(x, (6,), weight, weight), F.rms_norm(x, (6,), weight)
        return *plain, *spread, *found, *rows, x[0, 0, 0].sum(0), x[:, :0].sum(1), F.group_norm(x, 5)

    matches_eager(function, torch.randn(4, 5, 6, dtype=dtype), torch.randn(6, dtype=dtype))


def test_shapes_and_indexing(matches_eager):
    def function(x, index):
        views = x.permute(2, 0, 1) + 1, x[1:, ::2, -1] * 2, x[:, None].expand(4, 3, 5, 6).clone(), x.mT.reshape(4, -1)
        moved = x.flip(0, 2), x.roll(2, 1), x.repeat(2, 1, 1, 2), torch.stack(x.unbind(1)), x.tril(1)
        padded = F.pad(x, (1, -2, 0, 3), value=7.0), F.pad(x, (2, 1), mode="reflect")
        picked = x[index], x[:, index, 2], x[index, :, index], x.index_select(2, index[0]), F.embedding(index, x[0])
        loss = F.cross_entropy(x[0, :3], index[0], ignore_index=1), x[0].gather(1, index)
        made = torch.arange(2, 17, 3) + x[0, :, 0], torch.full_like(x, 2.5), torch.eye(3), x.new_zeros(2)
        changed = x.clone()
        changed[1] = 0
        changed[:, 1::2] *= 2
        return *views, *moved, *padded, *picked, *loss, *made, changed

    matches_eager(function, torch.randn(4, 5, 6), torch.tensor([[0, 3, 1], [2, 2, 0]]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
def test_an_implicit_cast_wraps_as_to_does(matches_eager, dtype):
    def function(x, base):
        folded = x.sum(dtype=dtype), x.prod(dtype=dtype), x.cumsum(0, dtype=dtype), x.cumprod(0, dtype=dtype)
        written = base.clone()
        written[1, :3] = x
        placed = base[0].slice_scatter(x, end=3), base[:, :3].select_scatter(x, 0, 1), base.diagonal_scatter(x)
        return *folded, written, *placed, torch.empty_like(x, dtype=dtype).copy_(x)

    x = torch.tensor([-3.0, 10.0, 40001.0])
    matches_eager(function, x, torch.zeros(3, 16, dtype=dtype))
    total = torch.compile(lambda x: x.nansum(dtype=dtype), backend="flydsl", fullgraph=True)(x)
    assert torch.equal(total, x.to(dtype).sum(dtype=dtype))  # PyTorch 2.11 has no such nansum on a CPU


def test_the_norms_of_constant_rows_are_zero():
    def function(x):
        planes = F.group_norm(x, 2), F.instance_norm(x), F.batch_norm(x, None, None, training=True)
        return F.layer_norm(x, (768,)), *planes, x.std(), torch.var_mean(x, 2)[1] - x[..., 0]

    for result in torch.compile(function, backend="flydsl", fullgraph=True)(torch.full((3, 6, 768), 54321.1)):
        assert not result.any()
