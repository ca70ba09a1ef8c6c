import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
from flydsl import ArgumentError
from flydsl.kernels import norm
from tests.support.library import close, e4m3, randint, randn, wide

WIDTH = 203
X, RESIDUAL, GRAD = (randn(2, 3, WIDTH, seed=seed) for seed in range(3))
WEIGHT, BIAS = randn(WIDTH), randn(WIDTH, seed=1)
REFERENCES = {
    "rms_norm": (lambda x, weight: F.rms_norm(x, (WIDTH,), weight, 1e-6), [WEIGHT]),
    "layer_norm": (lambda x, *affine: F.layer_norm(x, (WIDTH,), *affine), [WEIGHT, BIAS]),
}
each_norm = pytest.mark.parametrize("name", REFERENCES)


@each_norm
@pytest.mark.emulated
def test_norm_of_a_sum(target, name):
    reference, affine = REFERENCES[name]
    y, h = getattr(norm, f"add_{name}")(X, RESIDUAL, *affine)
    assert torch.equal(h, X + RESIDUAL)
    close(y, reference(*wide(h, *affine)))


@each_norm
@pytest.mark.emulated
def test_norm_and_its_gradients(target, name):
    reference, affine = REFERENCES[name]
    primals = [x.requires_grad_() for x in wide(X, *affine)]
    expected = reference(*primals)
    close(getattr(norm, name)(X, *affine), expected)
    gradients = getattr(norm, f"{name}_backward")(GRAD, X, *affine)
    for ours, theirs in zip(gradients, torch.autograd.grad(expected, primals, GRAD.double()), strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("target", ["sm_90"])
def test_autograd_passes_through_a_float32_residual(target):
    ours = [x.clone().requires_grad_() for x in (X, RESIDUAL.float(), WEIGHT)]
    y, h = norm.add_rms_norm(*ours)
    assert (y.dtype, h.dtype) == (torch.bfloat16, torch.float32)
    torch.autograd.backward([y, h], [GRAD, GRAD.float()])
    theirs = [x.requires_grad_() for x in wide(X, RESIDUAL, WEIGHT)]
    h = theirs[0] + theirs[1]
    torch.autograd.backward([REFERENCES["rms_norm"][0](h, theirs[2]), h], wide(GRAD, GRAD))
    for mine, reference in zip(ours, theirs, strict=True):
        close(mine.grad, reference.grad, mine.dtype)


@pytest.mark.parametrize(("name", "residual"), [("rms_norm", None), ("layer_norm", RESIDUAL)])
@pytest.mark.emulated
def test_quantising_norm(target, name, residual):
    (reference, affine), x, dtype = REFERENCES[name], X.clone(), e4m3(target)
    x[0, 0] = 0
    values, scale, *sums = getattr(norm, f"{name}_fp8")(x, *affine, residual, dtype=dtype)
    h = x if residual is None else x + residual
    assert [torch.equal(each, h) for each in sums] == [True] * (residual is not None)
    expected = reference(*wide(h, *affine))
    close(scale, expected.abs().amax(-1, keepdim=True) / torch.finfo(dtype).max, torch.float32)
    assert values.dtype == dtype
    torch.testing.assert_close(values.double() * scale, expected, rtol=0.0626, atol=1e-4)


@pytest.mark.emulated
def test_softmax_and_its_gradient(target):
    x = (X.float() * 4).requires_grad_()
    expected = x.double().softmax(-1)
    y = norm.softmax(x.detach())
    close(y, expected, torch.float32)
    close(norm.softmax_backward(GRAD, y), torch.autograd.grad(expected, x, GRAD.double())[0].double(), torch.float32)


@pytest.mark.parametrize(("target", "reduction"), [("gfx942", "mean"), ("gfx1100", "sum"), ("sm_90", "none")])
@pytest.mark.emulated
def test_cross_entropy_and_its_gradient(target, reduction):
    logits, labels = randn(7, 1001, scale=3), randint(0, 1001, 7, dtype=torch.int64)
    labels[2] = -100
    primal = logits.double().requires_grad_()
    expected = F.cross_entropy(primal, labels, reduction=reduction)
    close(norm.cross_entropy(logits, labels, reduction=reduction), expected, torch.float32)
    grad = randn(*expected.shape, dtype=torch.float32)
    expected.backward(grad.double())
    close(norm.cross_entropy_backward(grad, logits, labels, reduction=reduction), primal.grad)


@pytest.mark.parametrize("target", ["sm_90"])
def test_a_label_that_is_no_class_gives_nan(target):
    logits, labels = randn(4, 5), torch.tensor([-1, 4, 5, -100])
    losses = norm.cross_entropy(logits, labels, reduction="none")
    slopes = norm.cross_entropy_backward(torch.ones(4), logits, labels, reduction="none")
    assert losses.isnan().tolist() == slopes.isnan().all(1).tolist() == [True, False, True, False]


def test_a_quantising_norm_of_a_sum_is_one_kernel():
    rows, weight = fg.spec((4096, 8192), fg.bfloat16), fg.spec((8192,), fg.bfloat16)
    (kernel,) = norm.rms_norm_fp8.compile(rows, weight, rows, target="gfx950").kernels
    assert kernel.resources.spills == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: norm.rms_norm(X.int()), "x: int32 is not supported; use one of float16, bfloat16, float32"),
        (lambda: norm.layer_norm(X, WEIGHT[:1]), r"weight: expected shape \(203\), got \(1,\)"),
        (lambda: norm.add_rms_norm(X, X[0]), "residual: expected shape"),
        (lambda: norm.quantize_fp8(X, torch.int8), "dtype: int8 is not supported; use one of float8_e4m3fn"),
        (lambda: norm.cross_entropy(X, randint(0, 3, 2, 3), reduction="max"), "reduction: 'max' is not supported"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message) as caught:
        call()
    assert "test_norm.py" in str(caught.value)
